// Shows up to three models' images of one sample side by side. A slider reveals each layer over
// the previous one.

const MAX_PANES = 3;

// Builds the viewer's elements. `selection` holds the reader's choices by name, and is updated.
function createViewerElements({ samples, layers, models, urls }, selection) {
  const createImage = (urlIndex, alt) => createElement("img", { src: urls[urlIndex], alt });
  const createDiv = (properties, children) => createElement("div", properties, ...children);

  const slider = createElement("input", { type: "range", max: layers.length - 1, step: 0.01 });
  slider.ariaLabel = `From ${layers.join(" to ")}`;
  slider.value = selection.layer ?? Math.min(1, layers.length - 1);
  const panes = models.slice(0, MAX_PANES).map((_, paneIndex) => {
    const options = models.map((name) => createElement("option", {}, name));
    const selector = createElement("select", { ariaLabel: `Pane ${paneIndex + 1}` }, ...options);
    const modelIndex = models.indexOf(selection.models[paneIndex]);
    selector.selectedIndex = modelIndex < 0 ? paneIndex : modelIndex;
    selector.onchange = () => {
      selection.models[paneIndex] = models[selector.selectedIndex];
      render();
    };
    const layerStack = createElement("div", { className: "layers" });
    return { selector, layerStack, caption: createElement("figcaption", { className: "muted" }) };
  });
  const printSheet = createElement("div", { className: "print-sheet" });
  const sampleButtons = samples.map((sample) => {
    const thumbnail = createImage(sample.images.flat()[0], "");
    const label = sample.label || sample.name;
    const button = createElement("button", { title: sample.name }, thumbnail, label);
    button.onclick = () => {
      selection.sample = sample.name;
      render();
    };
    return button;
  });

  function clipLayers() {
    selection.layer = slider.value;
    for (const { layerStack } of panes) {
      [...layerStack.children].forEach((image, layerIndex) => {
        const hiddenFraction = Math.min(1, Math.max(0, layerIndex - slider.value));
        image.style.clipPath = `inset(0 ${100 * hiddenFraction}% 0 0)`;
      });
    }
  }

  // In print, each sample becomes one row with every layer of the selected models.
  function createPrintRow(sample) {
    const labels = new Map();
    layers.forEach((layer, layerIndex) => {
      for (const { selector } of panes) {
        const urlIndex = sample.images[selector.selectedIndex][layerIndex];
        labels.set(urlIndex, labels.has(urlIndex) ? layer : `${layer}: ${selector.value}`);
      }
    });
    labels.delete(undefined);
    const cells = [...labels].map(([index, label]) => createDiv({}, [createImage(index, label), label]));
    const title = [sample.label, sample.name].filter(Boolean).join(": ");
    return createElement("figure", {}, createElement("figcaption", {}, title), createDiv({}, cells));
  }

  function render() {
    const sample = samples.find(({ name }) => name === selection.sample) ?? samples[0];
    sampleButtons.forEach((button, index) => (button.ariaPressed = samples[index] === sample));
    for (const { selector, layerStack, caption } of panes) {
      const urlIndices = sample.images[selector.selectedIndex];
      layerStack.replaceChildren(...urlIndices.map((urlIndex, index) => createImage(urlIndex, layers[index])));
      const text = urlIndices.length ? sample.captions[selector.selectedIndex] : "no image";
      caption.textContent = [sample.name, text].filter(Boolean).join(": ");
    }
    printSheet.replaceChildren(...samples.map(createPrintRow));
    clipLayers();
  }

  const layerButtons = layers.map((layer, layerIndex) => {
    const button = createElement("button", {}, layer);
    button.onclick = () => {
      slider.value = layerIndex;
      clipLayers();
    };
    return button;
  });
  slider.oninput = clipLayers;
  const figures = panes.map(({ selector, layerStack, caption }) =>
    createElement("figure", {}, selector, layerStack, caption),
  );
  render();
  return [
    createDiv({ className: "samples" }, sampleButtons),
    createDiv({ className: "slider", hidden: layers.length < 2 }, [slider, createDiv({}, layerButtons)]),
    createDiv({ className: "panes" }, figures),
    printSheet,
  ];
}

// `container.update(source)` takes the data of another viewer element, and retains the selection.
function initImageViewer(container) {
  const selection = { models: [] };
  container.update = (source) => {
    const viewer = JSON.parse(source.querySelector("script").textContent);
    container.replaceChildren(...createViewerElements(viewer, selection));
  };
  container.update(container);
}

document.querySelectorAll(".image-viewer").forEach(initImageViewer);

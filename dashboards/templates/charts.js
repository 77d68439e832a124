// Draws one chart per event loop task, so that the page stays responsive.

function readFigure(container) {
  return JSON.parse(container.querySelector("script").textContent);
}

// Draws the chart. `container.update(source)` redraws it with the data of another chart element.
function drawChart(container) {
  const draw = ({ data, layout }) => {
    const defaultLayout = {
      font: { family: "system-ui, sans-serif", size: 12, color: "#1d2329" },
      margin: { l: 50, r: 20, t: 10, b: 40 },
      legend: { orientation: "h", font: { size: 11 }, x: 0, y: 1, yanchor: "bottom" },
      showlegend: !container.previousElementSibling, // the charts of one block share their markers
      hovermode: "closest",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      uirevision: layout.xaxis?.title?.text ?? true, // retains the zoom and the hidden traces
    };
    Plotly.react(container, data, { ...defaultLayout, ...layout }, { displayModeBar: false, responsive: true });
  };
  container.update = (source) => draw(readFigure(source));
  draw(container.figure ?? readFigure(container));
}

const pendingCharts = [...document.querySelectorAll(".chart")];
for (const container of pendingCharts) {
  container.figure = readFigure(container);
  container.update = (source) => (container.figure = readFigure(source));
}

function drawNextChart() {
  drawChart(pendingCharts.shift());
  if (!pendingCharts.length) document.body.dataset.drawn = performance.now();
}

function drawChartsIncrementally() {
  if (!pendingCharts.length) return;
  drawNextChart();
  setTimeout(drawChartsIncrementally);
}

addEventListener("DOMContentLoaded", drawChartsIncrementally);
addEventListener("beforeprint", () => {
  while (pendingCharts.length) drawNextChart();
});

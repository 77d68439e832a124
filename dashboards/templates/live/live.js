// Polls the page's own URL and applies the differences in place, so that the reader's scroll
// position, sort order, filter and zoom survive. Also sends the requests of the action buttons.

const MIN_POLL_INTERVAL_MS = 400;
const CONTAINER_SELECTOR = "main, header, section, article, details, .charts";
const widgetSources = new WeakMap();
let version = null;

function getMatchKey(element) {
  return `${element.tagName} ${element.dataset.key || element.id || element.classList[0]}`;
}

// Shows the log's latest text, unless the reader has scrolled up or is selecting text in it.
function followLog(log) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  const hasSelection = !getSelection().isCollapsed && log.contains(getSelection().anchorNode);
  if (!isAtEnd || hasSelection || log.textContent === log.latestText) return;
  log.textContent = log.latestText;
  log.scrollTop = log.scrollHeight;
}

function initLog(log) {
  log.latestText = log.textContent;
  log.scrollTop = log.scrollHeight;
  log.onscroll = () => followLog(log);
  document.addEventListener("selectionchange", log.onscroll);
  log.update = (source) => {
    log.latestText = source.textContent;
    followLog(log);
  };
}

// An error in one widget must not block the updates of the rest of the page.
function callIsolated(action) {
  try {
    action();
  } catch (error) {
    reportError(error);
  }
}

function initNewWidgets() {
  const initializers = { ".table": initTable, ".image-viewer": initImageViewer, ".chart": drawChart, ".live-log": initLog };
  for (const [selector, initialize] of Object.entries(initializers)) {
    for (const element of document.querySelectorAll(selector)) {
      if (!element.update) callIsolated(() => initialize(element));
    }
  }
}

// Makes `element` show the content of `fresh`, and returns whichever of the two is to be displayed.
function updateElement(element, fresh) {
  if (element.update) {
    const source = fresh.outerHTML;
    element.style.height = fresh.style.height;
    if (widgetSources.get(element) !== source) callIsolated(() => element.update(fresh));
    widgetSources.set(element, source);
  } else if (element.matches(CONTAINER_SELECTOR)) {
    updateChildren(element, fresh);
  } else if (!element.isEqualNode(fresh)) {
    element.remove();
    return fresh;
  }
  return element;
}

function updateChildren(parent, freshParent) {
  const unmatched = [...parent.children];
  const children = [...freshParent.children].map((fresh) => {
    const index = unmatched.findIndex((child) => getMatchKey(child) === getMatchKey(fresh));
    return index < 0 ? fresh : updateElement(unmatched.splice(index, 1)[0], fresh);
  });
  for (const child of unmatched) {
    // plotly.js holds a chart through a window listener until it is purged.
    if (child.matches(".chart")) Plotly.purge(child);
    child.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
    child.remove();
  }
  // Moving an element would remove its focus, so only misplaced ones are inserted.
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

function showMessage(id, text) {
  Object.assign(document.getElementById(id), { textContent: text, hidden: !text });
}

// Resolves to the response, or throws an error whose message is for the reader.
async function sendRequest(url, options) {
  const response = await fetch(url, { cache: "no-store", ...options }).catch(() => {
    throw new Error("The server does not respond. Is `sweep ui` still running?");
  });
  if (response.status >= 400) throw new Error(await response.text());
  return response;
}

async function refreshPage() {
  const response = await sendRequest(location.pathname, { headers: version ? { "If-None-Match": version } : {} });
  if (response.status === 304) return;
  const freshDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  updateChildren(document.querySelector("main"), freshDocument.querySelector("main"));
  initNewWidgets();
  version = response.headers.get("ETag");
}

// Waiting at least as long as the last refresh took limits the server to half of one core.
async function pollPage() {
  const startTime = performance.now();
  try {
    if (!document.hidden) await refreshPage();
    showMessage("connection-error", "");
  } catch (error) {
    showMessage("connection-error", `This page is not up to date. ${error.message}`);
  }
  setTimeout(pollPage, Math.max(MIN_POLL_INTERVAL_MS, performance.now() - startTime));
}

addEventListener("click", async (event) => {
  showMessage("action-result", "");
  const button = event.target.closest("button[data-url]");
  if (!button || !confirm(button.dataset.confirmation)) return;
  showMessage("action-result", `${button.textContent}: waiting…`);
  try {
    const response = await sendRequest(button.dataset.url, { method: "POST" });
    showMessage("action-result", await response.text());
  } catch (error) {
    showMessage("action-result", error.message);
  }
});

addEventListener("DOMContentLoaded", () => {
  history.replaceState(null, "", location.pathname + location.hash); // The cookie has the token now.
  initNewWidgets();
  setTimeout(pollPage, MIN_POLL_INTERVAL_MS);
});

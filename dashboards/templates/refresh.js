// The driver periodically rewrites a running sweep's report. The page reloads itself until the
// reader sorts, filters or selects something, because a reload would discard that state.

const RELOAD_INTERVAL_MS = 15000;

// A driver that was killed cannot record that in the report, so a missed update indicates it.
function showSweepAsStopped() {
  const command = `sweep report ${document.querySelector("h1").textContent}`;
  document.getElementById("sweep-state").textContent = "Stopped updating";
  document.querySelector(".summary p:last-child").replaceChildren(
    "The sweep has stopped, unless this file is a copy or its driver is stalled. ",
    createElement("code", {}, command),
    " shows its current state, and its original command resumes it.",
  );
  for (const table of document.querySelectorAll(".table")) {
    table.replaceValues("state", "running", "unfinished");
  }
  for (const chart of document.querySelectorAll(".chart")) {
    for (const trace of chart.figure.data) if (trace.name === "running") trace.name = "unfinished";
  }
}

function scheduleReload() {
  const statusElement = document.getElementById("refresh-status");
  const timer = setTimeout(() => location.reload(), RELOAD_INTERVAL_MS);
  statusElement.textContent = "· auto-refresh is on";
  const cancelReload = (event) => {
    if (!event.target.closest("button, input, select, summary, td a, .chart")) return;
    clearTimeout(timer);
    statusElement.textContent = "· reload for newer results";
  };
  for (const type of ["pointerdown", "keydown", "input"]) addEventListener(type, cancelReload);
}

if ("expiryTime" in document.body.dataset) {
  if (Date.now() > 1000 * document.body.dataset.expiryTime) showSweepAsStopped();
  scheduleReload();
}

// Opens a trial's log in a dialog when its name is clicked. The report embeds the end of each log.

const LOG_URL_PREFIX = "#log/";
const trialLogs = JSON.parse(document.getElementById("trial-logs").textContent);

function showLog(link) {
  const trial = decodeURIComponent(link.hash.slice(LOG_URL_PREFIX.length));
  const [trialName] = link.textContent.split(" ");
  const command = `sweep log ${document.querySelector("h1").textContent}/${trialName}`;
  const log = trialLogs[trial];
  const output = log
    ? createElement("pre", { tabIndex: 0 }, log)
    : createElement("p", {}, log === "" ? "This trial printed nothing." : "This report does not include this log.");
  const dialog = createElement(
    "dialog",
    { className: "log", onclose: () => dialog.remove() },
    createElement("button", { onclick: () => dialog.close() }, "Close"),
    createElement("h3", {}, `Log of ${link.textContent}`),
    createElement("p", { className: "muted" }, createElement("code", {}, command), " prints all of it."),
    output,
  );
  document.body.append(dialog);
  dialog.showModal();
  output.scrollTop = output.scrollHeight;
}

addEventListener("click", (event) => {
  const link = event.target.closest(`a[href^="${LOG_URL_PREFIX}"]`);
  if (!link) return;
  event.preventDefault();
  showLog(link);
});

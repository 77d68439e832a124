// Sorting, filtering and paging of tables. User text is inserted only as text nodes, never as HTML.

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const MAX_ROWS_WITHOUT_FILTER = 8;
const ROWS_PER_PAGE = 200;
const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;

// Empty and NaN cells sort last in both directions.
function sortRows(rows, columnIndex, direction) {
  const entries = rows.map((row) => {
    const cell = row.cells[columnIndex];
    const text = cell.textContent;
    return { row, text, number: parseCellNumber(cell), isEmpty: !text || text === "NaN" };
  });
  const compare = (a, b) => a.number - b.number || compareNaturally(a.text, b.text);
  entries.sort((a, b) => a.isEmpty - b.isEmpty || direction * compare(a, b));
  return entries.map(({ row }) => row);
}

// Returns the filter box's placeholder, with an example bound if the first row has a plain number.
function formatFilterPlaceholder(firstRow, columns) {
  const cell = firstRow?.querySelector("[data-value]");
  const text = cell?.textContent.trim();
  const name = cell && columns[cell.cellIndex].replace(/ \(.*\)$/, "");
  return `Filter: any text${cell && Number.isFinite(Number(text)) ? `, or ${name}<${text}` : ""}`;
}

// `container.update(source)` takes the data of another table element, and retains the reader's
// sort order, filter and row limit.
function initTable(container) {
  const table = container.querySelector("table");
  const filterInput = createElement("input", { type: "search", oninput: render });
  const countLabel = createElement("span");
  const moreButton = createElement("button", { onclick: showMoreRows }, "Show more");
  const footer = createElement("p", { className: "muted", role: "status" }, countLabel, moreButton);
  let columns = [];
  let rows = [];
  let sort = {};
  let initialRowLimit = 0;
  let extraRowCount = 0;

  function renderRows(rowLimit) {
    const { predicates, hint } = parseFilter(filterInput.value, columns);
    const matchingRows = rows.filter((row) => predicates.every((predicate) => predicate(row)));
    const visibleRows = matchingRows.slice(0, rowLimit);
    visibleRows.forEach((row) => (row.hidden = false));
    table.tBodies[0].replaceChildren(...visibleRows);
    countLabel.textContent = matchingRows.length
      ? `${visibleRows.length} of ${matchingRows.length} rows `
      : `No row matches. ${hint}`;
    moreButton.hidden = visibleRows.length === matchingRows.length;
  }

  function render() {
    renderRows(initialRowLimit + extraRowCount);
  }

  function showMoreRows() {
    extraRowCount += ROWS_PER_PAGE;
    render();
  }

  function applySort() {
    const columnIndex = columns.indexOf(sort.column);
    table.querySelectorAll("th").forEach((header, index) => {
      header.ariaSort = index === columnIndex ? sort.order : null;
    });
    if (columnIndex >= 0) rows = sortRows(rows, columnIndex, sort.order === "ascending" ? 1 : -1);
    render();
  }

  function loadHeaders(headers) {
    const names = headers.map((header) => header.textContent);
    if (JSON.stringify(names) === JSON.stringify(columns)) return;
    columns = names;
    for (const header of headers) {
      const column = header.textContent;
      const onclick = () => {
        sort = { column, order: header.ariaSort === "ascending" ? "descending" : "ascending" };
        applySort();
      };
      header.replaceChildren(createElement("button", { onclick }, ...header.childNodes));
    }
    table.tHead.rows[0].replaceChildren(...headers);
  }

  container.update = (source) => {
    loadHeaders([...source.querySelectorAll("th")]);
    rows = [...source.querySelector("tbody").rows];
    initialRowLimit = Number(source.dataset.visibleRows);
    table.style.cssText = source.querySelector("table").style.cssText;
    filterInput.placeholder = filterInput.ariaLabel = formatFilterPlaceholder(rows[0], columns);
    const isShort = rows.length <= Math.min(initialRowLimit, MAX_ROWS_WITHOUT_FILTER);
    filterInput.hidden = footer.hidden = isShort && !filterInput.value;
    applySort();
  };
  container.replaceValues = (column, oldText, newText) => {
    const cells = rows.map((row) => row.cells[columns.indexOf(column)]);
    for (const cell of cells) if (cell?.textContent === oldText) cell.textContent = newText;
  };
  // A printout has no "Show more" button, so tables of up to ROWS_PER_PAGE rows are printed in full.
  addEventListener("beforeprint", () => rows.length <= ROWS_PER_PAGE && renderRows(ROWS_PER_PAGE));
  addEventListener("afterprint", render);
  container.prepend(filterInput);
  container.append(footer);
  container.update(container);
}

document.querySelectorAll(".table").forEach(initTable);

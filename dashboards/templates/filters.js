// The query language of table filters: words to find, and comparisons such as "loss<=0.1".

const ORDER_OPERATORS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

// Returns the cell's sort value, or else the number that its text starts with, or else NaN.
function parseCellNumber(cell) {
  return parseFloat(cell.dataset.value ?? cell.textContent);
}

// A number equals the cell's exact value or its rounded text. A trial's name may omit its label,
// and a choice such as "1 (int)" its type.
function isCellEqual(cell, value) {
  const text = cell.textContent.trim().toLowerCase();
  if (text === value || text.startsWith(cell.querySelector("a") ? `${value} ` : `${value} (`)) return true;
  return text !== "" && [cell.dataset.value, text].some((number) => Number(number) === Number(value));
}

// Maps each spelling of a column to its index: "loss (select)" is also "loss".
function indexColumns(columns) {
  const names = columns.map((name) => name.toLowerCase());
  const shortNames = names.map((name) => name.replace(/ \(.*\)$/, ""));
  return new Map([shortNames, names].flatMap((list) => list.map((name, index) => [name, index])));
}

// Returns one row predicate per term of the query, and a hint to show if no row matches.
function parseFilter(query, columns) {
  const predicates = [];
  let hint = "";
  const columnIndices = indexColumns(columns);
  const names = [...columnIndices.keys()].map((name) => name.replace(/[^\w ]/g, "\\$&"));
  const comparison = new RegExp(`(?:^|\\s)(${names.join("|")})\\s*([<>!=]=|[<>=])\\s*(\\S*)`, "g");
  const normalizedQuery = query
    .toLowerCase()
    .replaceAll("≤", "<=")
    .replaceAll("≥", ">=")
    .replace(/,(?=\s|$)|\sand(?=\s)/g, "");
  const words = normalizedQuery.replace(comparison, (_, name, operator, value) => {
    const getCell = (row) => row.cells[columnIndices.get(name)];
    if (!value) return ""; // the reader is still typing
    if (operator in ORDER_OPERATORS) {
      if (Number.isNaN(Number(value))) hint = `Expected a number after ${name}${operator}, got ${value}.`;
      predicates.push((row) => ORDER_OPERATORS[operator](parseCellNumber(getCell(row)), Number(value)));
    } else {
      predicates.push((row) => isCellEqual(getCell(row), value) === (operator !== "!="));
    }
    return "";
  });
  const unknownColumn = words.match(/([^\s<>!=]+)\s*!?[<>=]/)?.[1];
  if (unknownColumn) hint = `There is no column ${unknownColumn}. The columns are ${columns.join(", ")}.`;
  for (const word of words.match(/\S+/g) ?? []) {
    predicates.push((row) => [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(word)));
  }
  return { predicates, hint };
}

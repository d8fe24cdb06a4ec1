// Which rows the table lists: the folds, the search and the order.
// A search has folds of its own, so the reader's are as they were once it is cleared.
const listing = { query: "", sorting: null };
const foldKey = () => (listing.query ? "openInSearch" : "open");
const isOpen = (row) => row === tree || !!row[foldKey()];
const setOpen = (row, open) => (row[foldKey()] = open);

// A match can be opened to show all that is below it. The rows above a match show only the way to it.
const isListed = (row) => !listing.query || row.leadsToMatch || row.inMatch;

function search(text) {
  const query = (listing.query = text.trim().toLowerCase());
  const has = (text = "") => text.toLowerCase().includes(query);
  for (const row of rows) {
    // A name begins with its parent's, which alone makes no match.
    row.matches = !!query && (has(row.label) || (has(row.name) && !has(row.parent.name)));
    row.inMatch = row.matches || row.parent.inMatch;
    row.leadsToMatch = row.openInSearch = false;
  }
  for (const row of rows.toReversed()) {
    if (row.matches || row.leadsToMatch) row.parent.leadsToMatch = row.parent.openInSearch = true;
  }
}

function compareRows(a, b) {
  const { column, sign } = listing.sorting;
  const [x, y] = [a, b].map((row) => (column < 0 ? row.label : row.values[column]));
  if (x === null || y === null) return (x === null) - (y === null);
  return sign * (typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y);
}

function listedRows({ all = false } = {}) {
  const listed = [];
  const stack = [tree];
  while (stack.length) {
    const row = stack.pop();
    if (row !== tree) listed.push(row);
    if (!all && !isOpen(row)) continue;
    const children = row.children.filter((child) => all || isListed(child));
    if (listing.sorting) children.sort(compareRows);
    for (const child of children.reverse()) stack.push(child);
  }
  return listed;
}

// At first a small tree is open, and a large one along its costly rows.
const isCostly = (row) => row.sizes[0] > 0.3 && row.children.length <= 12;
for (const row of rows) row.open = rows.length <= 20 || row.depth === 0 || isCostly(row);

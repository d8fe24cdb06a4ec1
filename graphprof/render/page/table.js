// The table of calls. Only the rows in view get elements, except in print.
// The focus stays on the scroller, and a cursor marks the current row, so scrolling never loses it.
const ROW_HEIGHT = 26;
const ROWS_DRAWN = 60;
const scroller = $("#scroller");
let listed = [];
let current = rows[0];
let printing = false;
let firstDrawn = 0;

function firstToDraw() {
  const first = Math.min(Math.floor(scroller.scrollTop / ROW_HEIGHT) - 15, listed.length - ROWS_DRAWN);
  return printing ? 0 : Math.max(first, 0);
}

function drawRow(body, row, position) {
  const line = add(body, "tr", { class: "row", role: "row", "aria-level": row.depth + 1 });
  line.setAttribute("aria-rowindex", position + 2);
  line.setAttribute("aria-selected", state.selected.has(row.node));
  if (row.children.length) line.setAttribute("aria-expanded", printing || isOpen(row));
  if (row === current) line.id = "current-row";
  const style = `${hue(row.node)}--depth:${row.depth};--size:${percent(row.sizes[state.measure] ?? 0)}`;
  const name = add(line, "td", { class: "text", role: "gridcell", style, title: row.name });
  const arrow = add(name, "i");
  add(name, row.matches ? "mark" : "span", {}, row.label);
  row.cells.forEach((cell, column) => {
    add(line, "td", { role: "gridcell", class: data.columns[column].isText ? "text" : "" }, cell);
  });
  line.onclick = ({ target }) => {
    current = row;
    if (target === arrow) fold(row, !isOpen(row));
    else selectCurrent();
  };
}

function drawRows() {
  const body = $("#scroller tbody");
  const scrolled = scroller.scrollTop;
  const first = (firstDrawn = firstToDraw());
  const shown = printing ? listed : listed.slice(first, first + ROWS_DRAWN);
  const space = (count) => add(body, "tr", { style: `height:${count * ROW_HEIGHT}px`, "aria-hidden": true });
  body.replaceChildren();
  space(first);
  shown.forEach((row, offset) => drawRow(body, row, first + offset));
  space(listed.length - first - shown.length);
  scroller.scrollTop = scrolled;
}

function relist() {
  listed = listedRows({ all: printing });
  if (!listed.includes(current)) current = listed[0];
  const count = (some) => some.length.toLocaleString("en");
  const found = listing.query && !printing ? `${count(rows.filter((row) => row.matches))} found; ` : "";
  $("#count").textContent = `${found}${count(listed)} of ${count(rows)} rows`;
  scroller.setAttribute("aria-rowcount", listed.length + 1);
  drawRows();
}

function fold(row, open) {
  setOpen(row, open);
  relist();
}

function moveTo(position) {
  position = Math.min(Math.max(position, 0), listed.length - 1);
  current = listed[position];
  const top = position * ROW_HEIGHT; // Below the header, which is one row high.
  scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, top + 2 * ROW_HEIGHT - scroller.clientHeight), top);
  drawRows();
}

const moveBy = (steps) => moveTo(listed.indexOf(current) + steps);
const selectCurrent = () => current && select([current.node], current.name, figuresOf(current));
const canFold = (open) => current?.children.length && isOpen(current) !== open;
onKeys(scroller, {
  ArrowDown: () => moveBy(1),
  ArrowUp: () => moveBy(-1),
  PageDown: () => moveBy(20),
  PageUp: () => moveBy(-20),
  Home: () => moveTo(0),
  End: () => moveTo(Infinity),
  ArrowRight: () => (canFold(true) ? fold(current, true) : current?.children.length && moveBy(1)),
  ArrowLeft: () => (canFold(false) ? fold(current, false) : current?.depth && moveTo(listed.indexOf(current.parent))),
  Enter: selectCurrent,
});

// Columns have fixed widths, or they would shift as other rows come into view.
function drawHeader() {
  let sum = 0;
  [{ header: "Name", isText: true }, ...data.columns].forEach(({ header, isText }, index) => {
    const column = index - 1;
    const cell = add($("#scroller thead tr"), "th", { role: "columnheader", class: isText ? "text" : "" });
    if (index) {
      const width = rows.reduce((most, row) => Math.max(most, row.cells[column].length), header.length + 0.5) + 1.5;
      cell.style.setProperty("--width", `${width}ch`);
      sum += width;
    }
    add(cell, "button", { type: "button" }, header).onclick = () => {
      const usual = isText ? 1 : -1;
      const sign = listing.sorting?.column !== column ? usual : listing.sorting.sign === usual ? -usual : 0;
      listing.sorting = sign ? { column, sign } : null;
      for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
      if (sign) cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      relist();
    };
  });
  $("#scroller table").style.setProperty("--figures", `${sum}ch`);
}

function openWhere(test) {
  for (const row of rows) setOpen(row, test(row));
  relist();
}

$("#expand").onclick = () => openWhere(() => true);
$("#collapse").onclick = () => openWhere((row) => row.depth === 0);
$("#search").oninput = () => {
  search($("#search").value);
  scroller.scrollTop = 0;
  relist();
};
scroller.setAttribute("aria-activedescendant", "current-row");
scroller.onscroll = () => firstToDraw() !== firstDrawn && drawRows();
on("measure", drawRows);
on("select", drawRows);
on("reveal", () => {
  const chosen = rows.filter((row) => state.selected.has(row.node));
  search(($("#search").value = ""));
  for (const row of chosen) for (let above = row.parent; above !== tree; above = above.parent) above.open = true;
  relist();
  moveTo(listed.findIndex((row) => state.selected.has(row.node)));
  scroller.focus();
  scroller.scrollIntoView({ block: "center" });
});
for (const name of ["beforeprint", "afterprint"]) {
  addEventListener(name, () => {
    printing = name === "beforeprint";
    relist();
  });
}
$("#table-section").hidden = !rows.length;
drawHeader();
relist();

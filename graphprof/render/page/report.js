"use strict";
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);

// Names only ever reach the page as text nodes.
function add(parent, tag, attributes = {}, text = "") {
  const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(space, tag));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

const whole = { children: [], depth: -1, open: true, values: [] };
const rows = [];
for (const [name, label, depth, muted, values, cells] of data.rows) {
  let parent = rows.at(-1) ?? whole;
  while (parent.depth >= depth) parent = parent.parent;
  const row = { name, label, depth, muted, values, cells, parent, children: [], order: rows.length };
  row.searched = `${name} ${label}`.toLowerCase();
  parent.children.push(row);
  rows.push(row);
}
// Calls that were in no run stay out of the flame chart and the shares, unless there are no others.
const runs = whole.children.slice(0, data.runs || undefined);
for (const row of rows) row.apart = row.parent === whole ? !runs.includes(row) : row.parent.apart;
for (const [, column] of data.measures) whole.values[column] = runs.reduce((sum, row) => sum + row.values[column], 0);
const amount = (row) => (!row.apart && row.values[$("#measure").value]) || 0;
const share = (row) => amount(row) / (amount(whole) || 1);

// The graph: a column for each level, leaves stacked in order, and each caller level with its callees.
function drawGraph() {
  const boxes = data.boxes.map(([name, label, figures, fill]) => ({ name, label, figures, fill, below: [] }));
  for (const [source, target] of data.arrows) {
    if (source < target && !boxes[target].above) boxes[source].below.push(boxes[target]), (boxes[target].above = true);
  }
  const widths = [];
  const forward = data.arrows.filter(([source, target]) => source < target);
  boxes.forEach((box, index) => {
    box.level = Math.max(0, ...forward.filter((arrow) => arrow[1] === index).map(([s]) => boxes[s].level + 1));
    box.text = box.label.length > 36 ? `\u2026${box.label.slice(-35)}` : box.label;
    widths[box.level] = Math.max(widths[box.level] ?? 0, box.text.length * 7.4 + 20, box.figures.length * 6.6 + 16);
  });
  let height = 8;
  const place = (box) => {
    box.below.forEach(place);
    box.y = box.below.length ? (box.below[0].y + box.below.at(-1).y) / 2 : (height += 50) - 25;
    box.x = widths.slice(0, box.level).reduce((sum, width) => sum + width + 56, 16);
    box.width = widths[box.level];
  };
  boxes.filter((box) => !box.above).forEach(place);
  const width = Math.max(0, ...boxes.map((box) => box.x + box.width)) + 16;
  const svg = add($("#graph"), "svg", { viewBox: `0 0 ${width} ${height + 8}`, width, role: "img" });
  const arrivals = new Map();
  for (const [source, target, calls, marked] of data.arrows) {
    const [from, to] = [boxes[source], boxes[target]];
    const nth = arrivals.get(to) ?? 0;
    arrivals.set(to, nth + 1);
    const [x, y] = [from.x + from.width, to.y + Math.min(nth * 14, 18)];
    const d = `M${x} ${from.y}C${x + 30} ${from.y} ${to.x - 44} ${y} ${to.x} ${y}m-5 -3l5 3l-5 3`;
    add(svg, "path", { d, class: marked ? "marked" : calls ? "" : "unused" });
    add(svg, "text", { x: to.x - 7, y: y - 4, class: "calls" }, calls.toLocaleString("en"));
  }
  for (const box of boxes) {
    const group = add(svg, "g", { transform: `translate(${box.x} ${box.y})` });
    add(group, "title", {}, box.name);
    add(group, "rect", { y: -20, width: box.width, height: 40, rx: 6, fill: box.fill });
    add(group, "text", { x: box.width / 2, y: -3, class: "name" }, box.text);
    add(group, "text", { x: box.width / 2, y: 12 }, box.figures);
    group.onclick = () => {
      $("#search").value = box.name.replace(/ ?\.\.\. .*|\d+(,\d+|\.\.\d+).*/, "");
      $("#search").oninput();
      $("#scroller").scrollIntoView({ block: "nearest" });
    };
  }
}

// The flame chart draws only bars wide enough to see, so its cost does not follow the model's size.
let zoomed = whole;
function drawFlame() {
  const flame = $("#flame");
  const thinnest = 150 / (flame.clientWidth || 1000);
  flame.replaceChildren();
  let deepest = 0;
  const bar = (row, left, width) => {
    const own = 1 - row.children.reduce((sum, child) => sum + amount(child), 0) / (amount(row) || 1);
    const color = `hsl(${38 - 24 * Math.max(own, 0)} 92% ${84 - 14 * Math.max(own, 0)}%)`;
    const title = `${row.name}\n${row.cells[$("#measure").value]}, ${(100 * share(row)).toFixed(1)}%`;
    const style = `left:${left}%;width:${width}%;top:${row.depth * 22}px;background:${color}`;
    add(flame, "div", { style, title }, width > 12 * thinnest ? row.label : "").onclick = () => {
      zoomed = row.depth || zoomed === whole ? row : whole;
      drawFlame();
    };
    deepest = Math.max(deepest, row.depth);
  };
  for (let row = zoomed; row !== whole; row = row.parent) bar(row, 0, 100);
  const pending = [[zoomed, 0, 100]];
  for (let [row, left, width] of pending) {
    // Children that ran at once can add up to more than their caller.
    const scale = width / Math.max(amount(row), row.children.reduce((sum, child) => sum + amount(child), 0));
    let drawn = left;
    for (const child of row.children) {
      const end = left + amount(child) * scale;
      if (end - drawn >= thinnest) {
        bar(child, drawn, end - drawn);
        if (end - left >= thinnest) pending.push([child, left, end - left]);
        drawn = end;
      }
      left = end;
    }
  }
  flame.style.height = `${(deepest + 1) * 22}px`;
}

// The table builds only the rows in view.
const ROW_HEIGHT = 26;
let listed = [];
let sorting = null;
function compare(a, b) {
  const [x, y] = [a, b].map((row) => (sorting.column < 0 ? row.label : row.values[sorting.column]));
  if (x === null || y === null) return (x === null) - (y === null);
  return sorting.sign * (typeof x === "string" ? x.localeCompare(y, "en", { numeric: true }) : x - y);
}

function listRows() {
  listed = [];
  const stack = [whole];
  while (stack.length) {
    const row = stack.pop();
    if (row !== whole) listed.push(row);
    if (!row.open) continue;
    const children = row.children.filter((child) => child.wanted);
    if (sorting) children.sort(compare);
    for (const child of children.reverse()) stack.push(child);
  }
  $("#count").textContent = `${listed.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
  drawRows();
}

function drawRows(focused) {
  const body = $("tbody");
  const scrolled = $("#scroller").scrollTop;
  const first = Math.max(0, Math.min(Math.floor(scrolled / ROW_HEIGHT) - 10, listed.length - 50));
  const shown = listed.slice(first, first + 50);
  body.replaceChildren();
  add(body, "tr", { style: `height:${first * ROW_HEIGHT}px`, "aria-hidden": true });
  for (const row of shown) {
    const line = add(body, "tr", { class: row.muted ? "row muted" : "row" });
    const style = `padding-left:${6 + row.depth * 16}px;--share:${100 * share(row)}%`;
    const name = add(line, "td", { class: "text", style, title: row.name });
    const toggle = add(name, "button", { type: "button", "aria-expanded": !!row.open, "aria-label": "Fold" });
    toggle.disabled = !row.children.length;
    toggle.onclick = () => {
      row.open = !row.open;
      listRows();
      drawRows(row);
    };
    if (row === focused) toggle.focus({ preventScroll: true });
    add(name, "span", {}, row.label);
    row.cells.forEach((cell, column) => add(line, "td", data.columns[column][1] ? { class: "text" } : {}, cell));
  }
  add(body, "tr", { style: `height:${(listed.length - first - shown.length) * ROW_HEIGHT}px`, "aria-hidden": true });
  $("#scroller").scrollTop = scrolled;
}

function openWhere(test) {
  for (const row of rows) row.open = test(row);
  listRows();
}

$("#search").oninput = () => {
  const query = $("#search").value.trim().toLowerCase();
  for (const row of rows) row.wanted = row.searched.includes(query);
  for (const row of rows.toReversed()) row.parent.wanted ||= row.wanted;
  $("#scroller").scrollTop = 0;
  openWhere((row) => query !== "" || row.depth === 0 || share(row) > 0.25);
};
[["Name", true], ...data.columns].forEach(([header, isText], index) => {
  const cell = add($("thead tr"), "th", isText ? { class: "text" } : {});
  add(cell, "button", { type: "button" }, header).onclick = () => {
    const usual = isText ? 1 : -1;
    const again = sorting?.column === index - 1;
    sorting = again && sorting.sign !== usual ? null : { column: index - 1, sign: again ? -usual : usual };
    for (const other of cell.parentNode.children) other.removeAttribute("aria-sort");
    if (sorting) cell.setAttribute("aria-sort", sorting.sign > 0 ? "ascending" : "descending");
    listRows();
  };
});
for (const [label, column] of data.measures) add($("#measure"), "option", { value: column }, label);
$("#measure").onchange = () => (drawFlame(), drawRows());
$("#expand").onclick = () => openWhere(() => true);
$("#collapse").onclick = () => openWhere((row) => row.depth === 0);
$("#scroller").onscroll = () => drawRows();
$("#theme").onclick = () => {
  const root = document.documentElement.style;
  const dark = root.colorScheme ? root.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = dark ? "light" : "dark";
};
onresize = drawFlame;
drawGraph();
drawFlame();
$("#search").oninput();

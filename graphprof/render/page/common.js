// The report's data, the state that the panels share, and small helpers. webpage.py joins the scripts in one.
"use strict";
const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const state = { measure: 0, selected: new Set() }; // A position in data.measures, and node numbers.

// Users' text only ever reaches the page as text nodes and attribute values.
function add(parent, tag, attributes = {}, text = "") {
  const space = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(space, tag));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return element;
}

// The panels tell each other of changes by events: "measure", "select" and "reveal".
const on = (name, listener) => addEventListener(`report-${name}`, listener);
const announce = (name) => dispatchEvent(new Event(`report-${name}`));

// Sets --hue to the colour of the node's stage.
const hue = (node) => `--hue:var(--hue-${data.hues[node] ?? 0});`;
const percent = (fraction) => `${100 * fraction}%`;

// The call tree: a row for each chain of callers, parents first.
const tree = { children: [], depth: -1, open: true };
const rows = [];
for (const [node, name, label, depth, sign, sizes, values, cells] of data.rows) {
  let parent = rows.at(-1) ?? tree;
  while (parent.depth >= depth) parent = parent.parent;
  const row = { node, name, label, depth, sign, sizes, values, cells, parent, children: [], index: rows.length };
  parent.children.push(row);
  rows.push(row);
}

function figuresOf(row) {
  const figures = row.cells.map((cell, column) => (cell === "-" ? "" : `${data.columns[column].header} ${cell}`));
  return figures.filter(Boolean).join(" \xb7 ");
}

function select(nodes, name = "", figures = "") {
  state.selected = new Set(nodes);
  $("#selection").hidden = !nodes.length;
  $("#selection b").textContent = name;
  $("#selection span").textContent = figures;
  announce("select");
}

// Where a dotted name does not fit it loses its middle, since its two ends tell it from the others.
function addName(parent, name) {
  const [, first, rest] = name.match(/^([^. ]{3,}\.(?!\.))?(.*)$/s);
  const element = add(parent, "span", { class: "name" });
  if (first) add(element, "span", {}, first);
  add(add(element, "span", { class: /^[^ ]+\.\w/.test(name) ? "tail" : "" }), "bdi", {}, rest);
}

// Makes a button select some nodes, and show whether they are selected.
const selectedTests = new WeakMap();
function selects(button, nodes, name, figures) {
  const isSelected = () => nodes.length === state.selected.size && nodes.every((node) => state.selected.has(node));
  selectedTests.set(button, isSelected);
  button.setAttribute("aria-pressed", isSelected());
  button.title = `${name}\n${figures}`;
  button.onclick = () => select(isSelected() ? [] : nodes, name, figures);
}
on("select", () => {
  for (const button of document.querySelectorAll("main [aria-pressed]")) {
    button.setAttribute("aria-pressed", selectedTests.get(button)());
  }
});

// Runs the action that is named after a key, when the element itself has the focus.
function onKeys(element, actions) {
  element.onkeydown = (event) => {
    const action = actions[event.key === " " ? "Enter" : event.key];
    if (!action || event.target !== element || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  };
}

// The graph, as views/layout.py placed it. Widths are fractions of the panel, so text keeps its size in any window.
function drawGraph() {
  const { boxes, edges, height } = data.graph;
  const LINE = 56;
  const columns = Math.max(...boxes.map((box) => box.place[0])) + 1;
  const GAP = 0.26; // Of a column.
  const left = (column) => column / (columns - GAP);
  const right = (column) => left(column + 1 - GAP);
  const graph = $("#graph");
  graph.replaceChildren();
  graph.style.cssText = `height:${height * LINE}px;--columns:${columns}`;
  const svg = add(graph, "svg", { viewBox: `0 0 1000 ${height * LINE}`, preserveAspectRatio: "none" });
  const at = (x, y) => `left:${percent(x)};top:${y * LINE}px;`;
  const point = (x, y) => `${1000 * x} ${y * LINE}`;

  for (const { route, times, unused, marked } of edges.toSorted((a, b) => a.marked - b.marked)) {
    const isBack = route[0][0] > route[1][0];
    const [enter, leave] = isBack ? [right, left] : [left, right];
    // An edge that closes a cycle runs a little lower, clear of the one that it answers.
    const places = route.map(([column, y]) => [column, isBack ? y + 0.2 : y]);
    const stretches = places.slice(1).map(([to, y1], step) => [leave(places[step][0]), places[step][1], enter(to), y1]);
    const curves = stretches.map(([x0, y0, x1, y1]) => {
      const middle = (x0 + x1) / 2;
      return `${point(x0, y0)}C${point(middle, y0)} ${point(middle, y1)} ${point(x1, y1)}`;
    });
    const look = `${marked ? "marked" : ""} ${unused ? "unused" : ""} ${isBack ? "back" : ""}`;
    add(svg, "path", { d: `M${curves.join("L")}`, class: look });
    const [x0, y0, x1, y1] = stretches.at(-1);
    add(graph, "i", { class: look, style: at(x1, y1) });
    if (times) add(graph, "small", { style: at(0.4 * x0 + 0.6 * x1, 0.3 * y0 + 0.7 * y1) }, times);
  }
  const inReadingOrder = boxes.toSorted((a, b) => a.place[0] - b.place[0] || a.place[1] - b.place[1]);
  for (const { name, label, nodes, place, parts } of inReadingOrder) {
    const [size, share, amount] = parts[state.measure];
    const style = `${at(left(place[0]), place[1])}width:${percent(right(0))};${hue(nodes[0])}--size:${percent(size)}`;
    const button = add(graph, "button", { type: "button", style });
    addName(button, label);
    // An amount with no room wraps whole, and out of sight.
    add(button, "span", {}, share === "-" ? share : `${share} \xb7\xa0${amount.replaceAll(" ", "\xa0")}`);
    selects(button, nodes, name, `total ${data.measures[state.measure].name} ${amount} \xb7 ${share}`);
  }
}
if (data.graph) on("measure", drawGraph);
else $("#graph-section").hidden = true;

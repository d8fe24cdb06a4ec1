// The lists of bars that the page opens on.
function drawShares() {
  const { name, note, lists } = data.measures[state.measure];
  $("#measure-note").textContent = note;
  $("#shares").replaceChildren();
  $("#shares-section").hidden = !lists.length;
  for (const [id, title, kind, bars] of lists) {
    const list = add($("#shares"), "div", { id });
    const heading = add(list, "header");
    add(heading, "h2", {}, title);
    add(heading, "span", { class: "faint" }, `${kind} ${name}`);
    const frame = add(list, "div", { class: "bars" });
    for (const [label, depth, nodes, [size, share, amount], isRest] of bars) {
      const hues = new Set(nodes.map((node) => data.hues[node]));
      const style = `${hue(hues.size === 1 ? nodes[0] : null)}--size:${percent(size)};--depth:${depth}`;
      const button = add(frame, "button", { type: "button", class: isRest ? "share rest" : "share", style });
      addName(button, label);
      add(button, "span", { class: "faint" }, amount);
      add(button, "b", {}, share);
      selects(button, nodes, label, `${isRest ? "" : kind} ${name} ${amount} \xb7 ${share}`);
    }
  }
}
on("measure", drawShares);

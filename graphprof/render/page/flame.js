// The call tree with each row as wide as its share of the measure, the costliest first.
const showFlame = makeChart($("#flame"), { describe: (bar) => figuresOf(bar.row) });

on("measure", () => {
  const size = (row) => row.sizes[state.measure];
  const top = { start: 0, end: 1, lane: -1, children: [] };
  const bars = [top];
  for (const parent of bars) {
    const children = (parent.row ?? tree).children.filter(size).sort((a, b) => size(b) - size(a));
    // Callees that share weights can add up to more than their caller.
    const scale = Math.min((parent.end - parent.start) / children.reduce((sum, row) => sum + size(row), 0), 1);
    let start = parent.start;
    for (const row of children) {
      const bar = { start, end: (start += size(row) * scale), lane: parent.lane + 1, row, parent, children: [] };
      parent.children.push(bar);
      bars.push(bar);
    }
  }
  $("#flame-section").hidden = bars.length < 3;
  showFlame(bars.slice(1), 1);
});

// One kept run, in the lanes that views/lanes.py chose. Times are in nanoseconds.
const timeUnit = (ns) => [[1e9, "s"], [1e6, "ms"], [1e3, "us"]].find(([size]) => ns >= size) ?? [1, "ns"];

function duration(ns) {
  const [size, unit] = timeUnit(ns);
  return `${(ns / size).toLocaleString("en", { maximumSignificantDigits: 3 })} ${unit}`;
}

function drawAxis(from, to) {
  const power = 10 ** Math.floor(Math.log10(Math.max(to - from, 10) / 8));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => (to - from) / size <= 8);
  const [size, unit] = timeUnit(to);
  $("#axis").replaceChildren();
  $("#axis").style.marginRight = `${$("#timeline").offsetWidth - $("#timeline").clientWidth}px`; // Its scroll bar.
  for (let tick = Math.ceil(from / step) * step; tick < to - step / 2; tick += step) {
    const text = `${(tick / size).toLocaleString("en", { maximumFractionDigits: 9 })} ${unit}`;
    add($("#axis"), "span", { style: `left:${percent((tick - from) / (to - from))}` }, text);
  }
}

function describeCall({ row, start, end, track, waited, failed }) {
  const parts = [`this call ${row.sign}${duration(end - start)}`, `began at ${duration(start)}`, track];
  return [...parts, !waited && "not waited for", failed && "failed"].filter(Boolean).join(" \xb7 ");
}

const showTimeline = makeChart($("#timeline"), { describe: describeCall, onZoom: drawAxis });

function drawRun() {
  const { spans, tracks } = data.timelines[$("#run").selectedIndex];
  const top = { children: [] };
  const bars = [];
  for (const [row, above, start, end, lane, track, waited, failed] of spans) {
    const parent = bars[above] ?? top;
    const look = `${waited ? "" : "unwaited"} ${failed ? "failed" : ""}`;
    bars.push({ row: rows[row], parent, start, end, lane, track: tracks[track], waited, failed, look, children: [] });
    parent.children.push(bars.at(-1));
  }
  $("#unwaited-note").hidden = bars.every((bar) => bar.waited);
  showTimeline(bars, bars.reduce((last, bar) => Math.max(last, bar.end), 0));
}

for (const { label } of data.timelines) add($("#run"), "option", {}, label);
$("#run").onchange = drawRun;
if (data.timelines.length) drawRun();
else $("#timeline-section").hidden = true;

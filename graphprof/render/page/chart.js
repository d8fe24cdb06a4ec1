// Bars in lanes that can be zoomed, for the timeline and the flame chart.
// A bar has start, end, lane, row, parent and children, and may have a class name as `look`.
// Only those that can be seen get an element. The focus stays on the chart itself, so redrawing never loses it.
const LANE = 22;
const MIN_BAR_PIXELS = 3;
const clamp = (fraction) => Math.min(Math.max(fraction, 0), 1);

// A narrow bar loses the type after its name, and then all text.
function fitted(label, pixels) {
  const room = (pixels - 6) / 7;
  const text = label.length > room ? label.replace(/ \([^(]*\)$/, "") : label;
  return room >= Math.min(text.length, 5) ? text : "";
}

function makeChart(element, { describe, onZoom = () => {} }) {
  const back = element.parentNode.querySelector(".back");
  const reset = element.parentNode.querySelector(".reset");
  const canvas = add(element, "div");
  let lanes = []; // The bars of each, from left to right.
  let zooms = []; // The stretches that were shown, the whole first.
  let cursor = null;
  const barOf = new WeakMap();

  function draw() {
    if (!zooms.length) return;
    const [from, to] = zooms.at(-1);
    const pixels = canvas.clientWidth || 1000;
    const place = (time) => clamp((time - from) / (to - from || 1));
    const least = MIN_BAR_PIXELS / pixels;
    canvas.replaceChildren();
    const box = (lane, left, right, attributes, style = "") => {
      style += `left:${percent(left)};width:${percent(right - left)};top:${lane * LANE}px`;
      return add(canvas, "div", { ...attributes, style });
    };
    const first = Math.max(0, Math.floor(element.scrollTop / LANE) - 20);
    for (const bars of lanes.slice(first, first + 70)) {
      const runs = []; // Of bars that are too thin to tell apart.
      for (const bar of bars) {
        if (bar.end < from || bar.start > to) continue;
        const [left, right] = [place(bar.start), place(bar.end)];
        if (right - left >= least || bar === cursor) {
          const selected = state.selected.has(bar.row.node);
          const look = `bar ${bar.look ?? ""} ${bar === cursor ? "cursor" : ""}`;
          const attributes = { class: look, role: "option", "aria-selected": selected, "aria-label": bar.row.name };
          const drawn = box(bar.lane, left, right, attributes, hue(bar.row.node));
          drawn.textContent = fitted(bar.row.label, (right - left) * pixels);
          if (bar === cursor) drawn.id = `${element.id}-cursor`;
          barOf.set(drawn, bar);
        } else if (right > left) {
          const run = runs.at(-1);
          const joins = run && left - run.right < least && hue(run.bar.row.node) === hue(bar.row.node);
          if (joins) Object.assign(run, { right, busy: run.busy + right - left });
          else runs.push({ bar, left, right, busy: right - left });
        }
      }
      for (const { bar, left, right, busy } of runs) {
        const style = `${hue(bar.row.node)}opacity:${Math.max(busy / Math.max(right - left, 1 / pixels), 0.25)};`;
        box(bar.lane, left, right, { class: "thin", title: "Too small to draw: zoom in" }, style);
      }
    }
    back.disabled = reset.disabled = zooms.length === 1;
    onZoom(from, to);
  }

  function zoom(from, to) {
    const [start, end] = zooms.at(-1);
    if (to > from && (from !== start || to !== end)) zooms.push([from, to]);
    draw();
  }

  function unzoom(count) {
    zooms.length = Math.max(count, 1);
    element.focus({ preventScroll: true }); // The button that did it may now be disabled.
    draw();
  }

  function pick(bar) {
    cursor = bar;
    select([bar.row.node], bar.row.name, describe(bar));
    zoom(bar.start, bar.end);
  }

  function move(bar) {
    if (!bar) return;
    cursor = bar;
    while (zooms.length > 1 && (bar.end <= zooms.at(-1)[0] || bar.start >= zooms.at(-1)[1])) zooms.pop();
    const top = bar.lane * LANE;
    element.scrollTop = Math.min(Math.max(element.scrollTop, top + LANE - element.clientHeight), top);
    draw();
  }

  const sibling = (step) => cursor.parent.children[cursor.parent.children.indexOf(cursor) + step];
  const widest = (bars) => bars.reduce((a, b) => (b.end - b.start > a.end - a.start ? b : a), bars[0]);
  onKeys(element, {
    ArrowLeft: () => move(sibling(-1)),
    ArrowRight: () => move(sibling(1)),
    ArrowUp: () => move(cursor.parent.row && cursor.parent),
    ArrowDown: () => move(widest(cursor.children)),
    Enter: () => pick(cursor),
    Backspace: () => unzoom(zooms.length - 1),
    Home: () => unzoom(1),
  });
  back.onclick = () => unzoom(zooms.length - 1);
  reset.onclick = () => unzoom(1);

  // A press that moves sideways zooms to the stretch that it covers. Any other is a click.
  canvas.onpointerdown = (down) => {
    if (down.button) return;
    const { left, width } = canvas.getBoundingClientRect();
    const covered = (event) => [down, event].map(({ clientX }) => clamp((clientX - left) / width)).sort((a, b) => a - b);
    const isDrag = (event) => Math.abs(event.clientX - down.clientX) > 5;
    const brush = add(canvas, "div", { class: "brush" });
    canvas.setPointerCapture(down.pointerId);
    canvas.onpointermove = (event) => {
      const [a, b] = covered(event);
      if (isDrag(event)) brush.style.cssText = `left:${percent(a)};width:${percent(b - a)}`;
    };
    canvas.onpointerup = canvas.onpointercancel = (up) => {
      canvas.onpointermove = canvas.onpointerup = canvas.onpointercancel = null;
      brush.remove();
      const [from, to] = zooms.at(-1);
      if (up.type === "pointercancel") return;
      if (isDrag(up)) zoom(...covered(up).map((part) => from + part * (to - from)));
      else if (barOf.has(down.target)) pick(barOf.get(down.target));
    };
  };
  canvas.onpointerover = ({ target }) => {
    if (barOf.has(target)) target.title = `${barOf.get(target).row.name}\n${describe(barOf.get(target))}`;
  };
  element.setAttribute("aria-activedescendant", `${element.id}-cursor`);
  element.onscroll = draw;
  addEventListener("resize", draw);
  on("select", draw);

  // Shows new bars, parents first, from 0 to `length`. The parent of the top ones has only `children`.
  return (bars, length) => {
    lanes = [];
    for (const bar of bars) (lanes[bar.lane] ??= []).push(bar);
    lanes = Array.from(lanes, (lane = []) => lane.sort((a, b) => a.start - b.start));
    canvas.style.height = `${lanes.length * LANE}px`;
    zooms = [[0, length]];
    cursor = bars[0];
    draw();
  };
}

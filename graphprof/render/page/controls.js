// The controls of the whole page. It comes last, and has every panel drawn.
function chooseMeasure(measure) {
  state.measure = measure;
  [...$("#measures").children].forEach((button, index) => button.setAttribute("aria-pressed", index === measure));
  announce("measure");
}

data.measures.forEach(({ name }, index) => {
  const label = name[0].toUpperCase() + name.slice(1);
  add($("#measures"), "button", { type: "button" }, label).onclick = () => chooseMeasure(index);
});
$("#measures").hidden = data.measures.length < 2;
if (data.measures.length) chooseMeasure(0);
else $("#shares-section").hidden = $("#flame-section").hidden = true;

$("#theme").onclick = () => {
  const root = document.documentElement.style;
  const dark = root.colorScheme ? root.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = dark ? "light" : "dark";
};
$("#reveal").onclick = () => announce("reveal");
$("#clear").onclick = () => select([]);
addEventListener("keydown", ({ key, target }) => key === "Escape" && target !== $("#search") && select([]));

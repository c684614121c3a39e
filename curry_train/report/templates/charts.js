const byId = (id) => document.getElementById(id);
const { steps, loss, layers, series, logRange, flags } = JSON.parse(byId("data").textContent);
// Okabe and Ito's palette, which colour-blind readers can tell apart. Flags are named in text too.
const FAMILIES = { numeric: "#d55e00", signal: "#0072b2", activation: "#e69f00", step: "#cc79a7", capacity: "#56b4e9", data: "#009e73" };
const cells = Object.fromEntries(Object.entries(series).map(([name, text]) => [name, atob(text)]));

function valueAt(name, column, row) {
  const cell = cells[name].charCodeAt(column * layers.length + row);
  if (!cell) return null;
  const share = (cell - 1) / 254;
  return name === "inactive" ? share : 10 ** (logRange[0] + share * (logRange[1] - logRange[0]));
}

function columnOf(step) {
  const column = steps.findIndex((sampled) => sampled >= step);
  return column < 0 ? steps.length - 1 : column;
}

function add(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

const short = (x) => (x === 0 || (Math.abs(x) >= 0.01 && Math.abs(x) < 1e4) ? String(+x.toPrecision(3)) : x.toExponential(0));

function plot(svg, lines, { width = 480, labels = steps, unit = "step", marks = [], linear = false } = {}) {
  const [height, left, top, bottom] = [190, 52, 24, 22];
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  const known = lines.flatMap((line) => line.values).filter((value) => value !== null);
  if (!known.length) return add(svg, "text", { x: left, y: height / 2 }, "not measured");
  const least = known.reduce((a, b) => Math.min(a, b)), most = known.reduce((a, b) => Math.max(a, b));
  const logarithmic = !linear && least > 0 && most / least > 20;
  const scale = logarithmic ? Math.log10 : (value) => value;
  const low = scale(least), span = scale(most) - low || 1;
  const x = (index) => left + ((width - left - 12) * index) / Math.max(1, labels.length - 1);
  const y = (scaled) => height - bottom - ((height - top - bottom) * (scaled - low)) / span;
  for (const share of [0, 0.5, 1]) {
    const scaled = low + share * span;
    add(svg, "line", { x1: left, x2: width - 12, y1: y(scaled), y2: y(scaled), stroke: "#8884" });
    add(svg, "text", { x: left - 6, y: y(scaled) + 4, "text-anchor": "end" }, short(logarithmic ? 10 ** scaled : scaled));
    const index = Math.round(share * (labels.length - 1));
    add(svg, "text", { x: x(index), y: height - 5, "text-anchor": ["start", "middle", "end"][share * 2] }, `${unit} ${labels[index].toLocaleString("en")}`);
  }
  lines.forEach(({ values, name }, number) => {
    const points = values.flatMap((value, index) => (value === null ? [] : [`${x(index)},${y(scale(value))}`]));
    const style = { fill: "none", stroke: number ? "#888" : "#0072b2", "stroke-width": 2, "stroke-dasharray": ["", "6 3", "2 3"][number] };
    add(svg, "polyline", { points: points.join(" "), ...style });
    add(svg, "line", { x1: left + 130 * number, x2: left + 130 * number + 20, y1: 9, y2: 9, ...style });
    add(svg, "text", { x: left + 130 * number + 25, y: 13 }, name);
  });
  marks.slice(0, 9).forEach((flag, number) => {
    const at = x(columnOf(flag.steps[0])), flipped = at > width / 2;
    add(svg, "line", { x1: at, x2: at, y1: top, y2: height - bottom, stroke: FAMILIES[flag.family], "stroke-width": 2 });
    add(svg, "text", { x: at + (flipped ? -5 : 5), y: top + 26 + 14 * number, "text-anchor": flipped ? "end" : "start" }, flag.name);
  });
}

function drawMap() {
  const canvas = byId("map"), [width, gutter] = [1000, 220];
  const rowHeight = Math.max(1, Math.min(20, Math.floor(12000 / layers.length))), cell = (width - gutter) / steps.length;
  [canvas.width, canvas.height] = [width, rowHeight * layers.length];
  const pen = canvas.getContext("2d"), ink = getComputedStyle(document.body).color;
  const fill = (row, rows, from, to) => pen.fillRect(Math.round(gutter + from * cell), row * rowHeight, Math.round(gutter + (to + 1) * cell) - Math.round(gutter + from * cell), rows * rowHeight - (rowHeight > 3));
  pen.font = `${Math.min(12, rowHeight)}px system-ui, sans-serif`;
  layers.forEach((name, row) => {
    pen.fillStyle = ink;
    pen.globalAlpha = 1;
    if (rowHeight >= 9) pen.fillText(name.length > 34 ? `…${name.slice(-33)}` : name, 0, (row + 0.75) * rowHeight, gutter - 8);
    steps.forEach((_, column) => {
      const ratio = valueAt("update", column, row);
      pen.globalAlpha = ratio === null ? 0 : Math.min(0.45, Math.max(0.04, (Math.log10(ratio) + 6) / 14));
      fill(row, 1, column, column);
    });
  });
  pen.globalAlpha = 1;
  for (const flag of flags.toReversed()) {
    const [from, to] = flag.steps.map(columnOf), everywhere = flag.row === null;
    pen.fillStyle = FAMILIES[flag.family];
    fill(flag.row ?? 0, everywhere ? layers.length : 1, everywhere ? to : from, to);
    pen.fillStyle = flag.family === "signal" ? "#fff" : "#000";
    if (!everywhere && rowHeight >= 9) pen.fillText(flag.name, gutter + from * cell + 4, (flag.row + 0.75) * rowHeight);
  }
  canvas.onclick = (event) => showLayer(Math.min(layers.length - 1, Math.floor((event.offsetY / canvas.clientHeight) * layers.length)));
}

function showLayer(row) {
  byId("layer").selectedIndex = row;
  byId("history").replaceChildren();
  const names = { gradient: "gradient norm", update: "update over weight", weight: "weight norm", inactive: "share of outputs off or pinned" };
  for (const [key, name] of Object.entries(names)) {
    const values = steps.map((_, column) => valueAt(key, column, row));
    plot(add(byId("history"), "svg", { role: "img", "aria-label": name }), [{ name, values }], { linear: key === "inactive" });
  }
}

function quantile(column, share) {
  const ratios = layers.map((_, row) => valueAt("update", column, row)).filter((ratio) => ratio !== null).sort((a, b) => a - b);
  return ratios[Math.round(share * (ratios.length - 1))] ?? null;
}

plot(byId("loss"), [{ name: "loss, at the sampled steps", values: loss }], { width: 1000, marks: flags });
for (const [family, colour] of Object.entries(FAMILIES)) {
  const key = byId("legend").appendChild(document.createElement("span"));
  [key.textContent, key.style.borderColor] = [family, colour];
}
byId("legend").append("A stronger grey is a larger update. Click a layer for its history.");
if (layers.length) {
  drawMap();
  matchMedia("(prefers-color-scheme: dark)").onchange = drawMap;
  const profile = (column) => ({ name: `step ${steps[column]}`, values: layers.map((_, row) => valueAt("gradient", column, row)) });
  plot(byId("profile"), [profile(steps.length - 1), profile(0)], { labels: layers.map((_, row) => row + 1), unit: "layer" });
  const spread = Object.entries({ "median layer": 0.5, fastest: 1, slowest: 0 });
  plot(byId("updates"), spread.map(([name, share]) => ({ name, values: steps.map((_, column) => quantile(column, share)) })));
  byId("layer").append(...layers.map((name) => new Option(name)));
  byId("layer").onchange = (event) => showLayer(event.target.selectedIndex);
  showLayer(flags.find((flag) => flag.row !== null)?.row ?? 0);
}

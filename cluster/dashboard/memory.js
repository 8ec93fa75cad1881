// A device's bytes by model over time, as a stacked step chart. Its height is the device's memory.

import { coloured, svgElement } from "./dom.js";
import { bytes, period } from "./wording.js";

const WIDTH = 300;
const HEIGHT = 100;
const SPANS = [60, 300, 900];

// Returns the seconds that all charts show: few on a new server, and then all that the controller keeps.
export function timeSpan(histories, now) {
  const oldest = Object.values(histories).reduce((time, changes) => Math.min(time, changes[0]?.time ?? now), now);
  return SPANS.find((span) => now - oldest <= span) ?? SPANS.at(-1);
}

// Of hundreds of charts, only those near the screen are drawn. The others keep their text for screen readers.
const charts = new WeakMap();
const watcher = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => charts.get(target).setInView(isIntersecting)),
  { rootMargin: "300px" },
);

export class MemoryChart {
  isInView = false;
  bands = new Map(); // by model. They stay from poll to poll, and so does a tooltip.

  constructor(device) {
    this.device = device;
    this.known = svgElement("rect", { height: HEIGHT });
    const frame = { class: "memory", role: "img", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
    this.element = svgElement("svg", frame, this.known);
    charts.set(this.element, this);
    watcher.observe(this.element);
  }

  discard() {
    watcher.unobserve(this.element);
  }

  setInView(isInView) {
    this.isInView = isInView;
    if (isInView) this.draw();
  }

  // Each change holds until the next, so the last one before the span is its first step.
  show(changes, now, span) {
    const start = now - span;
    const shown = changes.slice(Math.max(0, changes.findLastIndex((change) => change.time <= start)));
    const place = (time) => Math.min(WIDTH, Math.max(0, (WIDTH * (time - start)) / span));
    this.edges = [...shown.map((change) => place(change.time)), WIDTH];
    this.series = byModel(shown);
    const summary = this.series.map(describe).join(" ") || "No model has used it.";
    const label = `Memory of ${this.device.id} over the last ${period(span)}. ${summary}`;
    if (this.element.ariaLabel !== label) this.element.ariaLabel = label;
    if (this.isInView) this.draw();
  }

  draw() {
    const { edges, series } = this;
    this.known.setAttribute("x", edges[0]);
    this.known.setAttribute("width", WIDTH - edges[0]);
    const former = this.bands;
    this.bands = new Map();
    let floor = edges.slice(1).map(() => HEIGHT);
    for (const each of series) {
      const top = each.amounts.map((amount, step) => floor[step] - (HEIGHT * amount) / this.device.memory_bytes);
      const band = former.get(each.model) ?? this.addBand(each.model);
      band.setAttribute("d", outline(edges, floor, top));
      band.firstChild.textContent = describe(each);
      this.bands.set(each.model, band);
      floor = top;
    }
    for (const [model, band] of former) if (!this.bands.has(model)) band.remove();
  }

  addBand(model) {
    return this.element.appendChild(coloured(svgElement("path", {}, svgElement("title", {})), model));
  }
}

// Returns each model's bytes at each step. They are sorted by name, so that the bands keep their order.
function byModel(changes) {
  const amounts = new Map();
  changes.forEach((change, step) => {
    for (const [model, amount] of Object.entries(change.bytes)) {
      if (!amounts.has(model)) amounts.set(model, new Array(changes.length).fill(0));
      amounts.get(model)[step] = amount;
    }
  });
  return [...amounts.keys()].sort().map((model) => ({ model, amounts: amounts.get(model) }));
}

function describe({ model, amounts }) {
  const [least, most] = [Math.min(...amounts.filter(Boolean)), Math.max(...amounts)].map(bytes);
  if (!amounts.at(-1)) return `${model} had up to ${most}, and has left.`;
  return `${model} has ${bytes(amounts.at(-1))}${least === most ? "" : `, and had from ${least} to ${most}`}.`;
}

// Returns a closed shape for each stretch in which a model was there: along its top, and back along its floor.
function outline(edges, floor, top) {
  const corner = (edge, y) => `${edges[edge].toFixed(1)} ${y.toFixed(1)}`;
  const isThere = (step) => top[step] < floor[step];
  let path = "";
  let corners = [];
  top.forEach((_, step) => {
    if (!isThere(step)) return;
    corners.unshift(corner(step + 1, floor[step]), corner(step, floor[step]));
    corners.push(corner(step, top[step]), corner(step + 1, top[step]));
    if (isThere(step + 1)) return;
    path += `M${corners.join(" ")}z`;
    corners = [];
  });
  return path;
}

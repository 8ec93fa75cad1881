// The controller's events, newest first.

import { coloured, el } from "./dom.js";

const RESIZES = ["rebuilt", "rolled_back", "rebalanced", "not_rebalanced"];

const list = document.querySelector("#events");
const onlyResizes = document.querySelector("#only-resizes");

let events = [];

export function showEvents(data) {
  if (list.firstChild && JSON.stringify(data.events.at(-1)) === JSON.stringify(events.at(-1))) return;
  events = data.events;
  draw();
}

function draw() {
  const shown = events.filter((event) => !onlyResizes.checked || RESIZES.includes(event.kind));
  list.replaceChildren(...(shown.length ? shown.toReversed().map(item) : [el("li", "hint", "Nothing yet.")]));
}

function item({ time, kind, model, message }) {
  const pill = el("span", "pill", kind.replace("_", " "));
  pill.dataset.kind = kind;
  const when = el("time", "", new Date(1000 * time).toLocaleTimeString([], { hour12: false }));
  when.title = new Date(1000 * time).toLocaleString();
  return el("li", "", el("div", "row", pill, model && coloured(el("b", "", model), model), when), el("p", "", message));
}

onlyResizes.onchange = draw;

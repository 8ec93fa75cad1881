// Each node is a grid with a column per device. A group is a bar across its block.

import { coloured, el, setText, styled } from "./dom.js";
import { MemoryChart, timeSpan } from "./memory.js";
import { bytes, period } from "./wording.js";

const list = document.querySelector("#nodes");
const noDevices = el("p", "hint", "No node offers a device.");

let rows = new Map(); // by node

export function showDevices({ nodes, devices, groups, memory_history, time }) {
  const devicesOf = Map.groupBy(devices, (device) => device.node);
  const nodeOf = new Map(devices.map((device) => [device.id, device.node]));
  const groupsOf = Map.groupBy(groups, (group) => nodeOf.get(group.devices[0]));
  const span = timeSpan(memory_history, time);
  setText(document.querySelector("#memory-span"), `charts show memory by model over the last ${period(span)}`);
  const former = rows;
  rows = new Map();
  for (const node of nodes.filter(({ id, state }) => devicesOf.has(id) || state !== "ready")) {
    const row = former.get(node.id) ?? new NodeRow();
    row.show(title(node), devicesOf.get(node.id) ?? [], groupsOf.get(node.id) ?? []);
    for (const chart of row.charts) chart.show(memory_history[chart.device.id] ?? [], time, span);
    rows.set(node.id, row);
  }
  for (const [id, row] of former) if (!rows.has(id)) row.replaceCharts([]);
  const elements = rows.size ? [...rows.values()].map((row) => row.element) : [noDevices];
  const isSame = elements.length === list.children.length && elements.every((each, i) => each === list.children[i]);
  if (!isSame) list.replaceChildren(...elements);
}

// A node is drawn again only when it changes, and stays scrolled to where it was.
class NodeRow {
  notes = el("div");
  scroller = el("div", "scroll");
  element = el("div", "node", this.notes, this.scroller);
  charts = [];

  show(heading, devices, groups) {
    const signature = JSON.stringify([heading, devices, groups]);
    if (signature === this.drawn) return;
    this.drawn = signature;
    const shape = JSON.stringify(devices.map((device) => [device.id, device.memory_bytes]));
    if (shape !== this.shape) this.replaceCharts(devices);
    this.shape = shape;
    const faults = new Set(devices.map((device) => device.error).filter(Boolean));
    this.notes.replaceChildren(...[heading, ...faults].map((text) => el("p", "hint", text)));
    this.scroller.replaceChildren(nodeGrid(devices, groups, this.charts));
  }

  replaceCharts(devices) {
    for (const chart of this.charts) chart.discard();
    this.charts = devices.map((device) => new MemoryChart(device));
  }
}

function title({ id, state, memory_bytes, host_cache_bytes, host_cache_used_bytes, offloaded_bytes }) {
  const tiers = host_cache_bytes ? ` · host tiers hold ${bytes(host_cache_used_bytes)} of ${bytes(host_cache_bytes)}` : "";
  const offloaded = offloaded_bytes ? ` · models offload ${bytes(offloaded_bytes)} to its ${bytes(memory_bytes)} of host memory` : "";
  return `node ${id.slice(0, 8)}${state === "ready" ? "" : ` is ${state}`}${tiers}${offloaded}`;
}

function nodeGrid(devices, groups, charts) {
  const ids = devices.map((device) => device.id);
  const grid = styled(el("div", "grid"), { "--devices": devices.length });
  const depths = devices.map(() => 0);
  const bars = groups.map((group) => {
    const first = ids.indexOf(group.devices[0]);
    const last = first + group.devices.length;
    const row = Math.max(...depths.slice(first, last)) + 1;
    depths.fill(row, first, last);
    const detail = group.state === "ready" ? bytes(group.bytes) + (last - first > 1 ? " each" : "") : group.state;
    const bar = coloured(el("div", `group ${group.state}`, el("b", "", group.model), el("span", "", detail)), group.model);
    bar.title = `${group.model}, ${group.id}`;
    return styled(bar, { "grid-area": `${row + 1} / ${first + 1} / auto / ${last + 1}` });
  });
  const rows = Math.max(1, ...depths);
  devices.forEach((device, index) => {
    const own = groups.filter((group) => group.devices.includes(device.id));
    const label = el("div", "label", el("b", "", device.id.split("/")[1]), `${bytes(device.used_bytes)} of ${bytes(device.memory_bytes)}`);
    grid.append(
      styled(el("div", "pane"), { "grid-area": `1 / ${index + 1} / ${rows + 2}` }),
      styled(el("div", "device", label, charts[index].element, meter(device, own)), { "grid-area": `1 / ${index + 1}` }),
    );
    if (!own.length) grid.append(styled(el("div", "vacant", device.error ? "unusable" : "free"), { "grid-area": `2 / ${index + 1}` }));
  });
  grid.append(...bars);
  return grid;
}

function meter({ memory_bytes, in_transit_bytes }, groups) {
  const part = (element, amount) => styled(element, { width: `${(100 * amount) / memory_bytes}%` });
  const parts = groups.map((group) => part(coloured(el("i"), group.model), group.bytes));
  const bar = el("div", "meter", ...parts, in_transit_bytes > 0 && part(el("i", "transit"), in_transit_bytes));
  if (in_transit_bytes) bar.title = `${bytes(in_transit_bytes)} in transit between models`;
  return bar;
}

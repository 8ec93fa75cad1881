// Each node is a grid with a column per device. A group is a bar across its block.

import { coloured, el, styled } from "./dom.js";
import { bytes } from "./wording.js";

let drawn;

export function showDevices({ nodes, devices, groups }) {
  const signature = JSON.stringify([nodes.map(title), devices, groups]);
  if (signature === drawn) return;
  drawn = signature;
  const byNode = Map.groupBy(devices, (device) => device.node);
  const rows = nodes
    .filter(({ id, state }) => byNode.has(id) || state !== "ready")
    .map((each) => (byNode.has(each.id) ? node(title(each), byNode.get(each.id), groups) : el("p", "hint", title(each))));
  document.querySelector("#nodes").replaceChildren(...(rows.length ? rows : [el("p", "hint", "No node offers a device.")]));
}

function title({ id, state, host_cache_bytes, host_cache_used_bytes }) {
  const tiers = host_cache_bytes ? ` · host tiers hold ${bytes(host_cache_used_bytes)} of ${bytes(host_cache_bytes)}` : "";
  return `node ${id.slice(0, 8)}${state === "ready" ? "" : ` is ${state}`}${tiers}`;
}

function node(heading, devices, groups) {
  const ids = devices.map((device) => device.id);
  const grid = styled(el("div", "grid"), { "--devices": devices.length });
  const depths = devices.map(() => 0);
  const bars = groups.filter((group) => ids.includes(group.devices[0])).map((group) => {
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
    const parts = own.map((group) => styled(coloured(el("i"), group.model), { width: `${(100 * group.bytes) / device.memory_bytes}%` }));
    const label = el("div", "label", el("b", "", device.id.split("/")[1]), `${bytes(device.used_bytes)} of ${bytes(device.memory_bytes)}`);
    grid.append(
      styled(el("div", "pane"), { "grid-area": `1 / ${index + 1} / ${rows + 2}` }),
      styled(el("div", "device", label, el("div", "meter", ...parts)), { "grid-area": `1 / ${index + 1}` }),
    );
    if (!own.length) grid.append(styled(el("div", "vacant", device.error ? "unusable" : "free"), { "grid-area": `2 / ${index + 1}` }));
  });
  grid.append(...bars);
  const faults = [...new Set(devices.map((device) => device.error).filter(Boolean))].map((fault) => el("p", "hint", fault));
  return el("div", "node", el("p", "hint", heading), ...faults, el("div", "scroll", grid));
}

// The bars that show how full a model's KV cache pools and host tiers are, and how often its slots have what a step needs.

import { el, styled } from "./dom.js";
import { bytes, count, number } from "./wording.js";

export function poolBars({ replicas, host_cache }) {
  const onDevices = replicas.flatMap((replica) => pools(replica, replicas.length > 1));
  const onHosts = host_cache?.tiers.map((tier) => hostTier(tier, host_cache.bytes)) ?? [];
  return [...onDevices, ...onHosts];
}

const meter = (parts) => el("div", "meter", ...parts.map(([state, amount]) => styled(el("i", state), { "flex-grow": amount })));

// The state pool is counted in slots, and the others in tokens.
function pools(replica, named) {
  const rows = Object.entries({ full: "Full pool", swa: "Window pool", state: "State slots" }).map(([key, title]) => {
    const unit = key === "state" ? 1 : replica.geometry.page_size;
    const parts = ["locked", "cached", "free"].map((state) => [state, replica[key][state] * unit]);
    if (parts.every(([, amount]) => !amount)) return null;
    const legend = parts.map(([state, amount]) => el("span", "", el("i", state), `${number(amount)} ${state}`));
    return el("div", "pool", el("span", "", title), meter(parts), el("span", "legend", ...legend));
  });
  const heading = replica.id + (replica.waits_for ? " · the rebuild waits for it" : "");
  const lookups = [hitBar("Expert slots", replica.moe_cache), hitBar("Hot buffers", replica.hisparse)];
  return [named && el("p", "hint", heading), ...rows, ...lookups].filter(Boolean);
}

// The totals are those since the replica started.
function hitBar(title, totals) {
  if (!totals) return null;
  const { hits, misses, hit_rate, fetched_bytes } = totals;
  const share = (state, value, noun) => el("span", "", el("i", state), `${hit_rate === null ? "no" : `${(100 * value).toFixed(1)}%`} ${noun}`);
  const shares = [share("locked", hit_rate, "hits"), share("free", 1 - hit_rate, "misses")];
  const legend = el("span", "legend", ...shares, el("span", "", `${bytes(fetched_bytes)} fetched`));
  return el("div", "pool", el("span", "", title), meter(Object.entries({ locked: hits, free: misses })), legend);
}

function hostTier(tier, size) {
  const bar = meter(Object.entries({ cached: tier.used_bytes, free: size - tier.used_bytes }));
  const held = el("span", "", el("i", "cached"), `${number(tier.num_tokens)} cached`);
  const snapshots = tier.snapshots ? [el("span", "", count(tier.snapshots, "snapshot"))] : [];
  const legend = el("span", "legend", held, ...snapshots, el("span", "", `${bytes(tier.used_bytes)} of ${bytes(size)}`));
  bar.title = `On node ${tier.node.slice(0, 8)}`;
  return el("div", "pool", el("span", "", "Host tier"), bar, legend);
}

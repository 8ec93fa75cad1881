// One card per model. Cards are made once and then updated, so that keyboard focus stays where it is.

import { call } from "./api.js";
import { charts } from "./charts.js";
import { ago, bytes, coloured, count, el, number, prefillReason, setText, styled } from "./dom.js";
import { openRebuild } from "./rebuild.js";

const cards = new Map();

export function showModels(data) {
  const names = data.models.map((model) => model.name);
  if (JSON.stringify(names) !== JSON.stringify([...cards.keys()])) {
    cards.clear();
    for (const name of names) cards.set(name, new Card(name));
    document.querySelector("#models").replaceChildren(...[...cards.values()].map((card) => card.element));
  }
  for (const model of data.models) cards.get(model.name).show(model, data);
}

class Card {
  constructor(name) {
    this.element = coloured(document.querySelector("#model").content.firstElementChild.cloneNode(true), name);
    this.element.setAttribute("aria-label", name);
    this.refusal = "";
    setText(this.part("h3"), name);
    for (const button of this.element.querySelectorAll("button")) button.onclick = () => this.act(button);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  async act(button) {
    if (button.ariaDisabled === "true") return;
    if (button.dataset.action === "rebuild") return openRebuild(this.model.cache);
    this.refusal = "";
    button.ariaBusy = "true";
    await call(`v1/models/${button.dataset.action}`, { body: { model: this.model.name } }).catch((error) => {
      this.refusal = error.message;
    });
    button.ariaBusy = "false";
  }

  show(model, { time, history, bucket_seconds }) {
    this.model = model;
    const { cache } = model;
    const state = ["deferred", "rebuilding"].includes(cache.state) ? cache.state : model.state;
    const present = ["ready", "loading"].includes(model.state);
    setText(this.part(".state"), state);
    this.part(".state").dataset.kind = state;
    // Unlike a disabled button, one that only says so keeps the focus.
    this.part("[data-action=load]").ariaDisabled = present;
    this.part("[data-action=unload]").ariaDisabled = !present || model.pinned;
    this.part("[data-action=rebuild]").ariaDisabled = !cache.geometry;
    setText(this.part(".facts"), facts(model, time).filter(Boolean).join(" · "));
    setText(this.part(".error"), model.error ?? this.refusal);
    this.showProgress(model.progress);
    const own = history[model.name] ?? [];
    const shown = cache.replicas.length > 0 || own.some((bucket) => bucket.requests);
    this.part(".charts").replaceChildren(...(shown ? charts(own, bucket_seconds, cache.replicas) : []));
    const onDevices = cache.replicas.flatMap((replica) => pools(replica, cache.replicas.length > 1));
    const onHosts = cache.host_cache?.tiers.map((tier) => hostTier(tier, cache.host_cache.bytes)) ?? [];
    this.part(".pools").replaceChildren(...onDevices, ...onHosts);
    const limit = cache.replicas.length > 0 && `Prefill limit ${number(cache.effective_prefill_tokens)} tokens: ${prefillReason(cache)}.`;
    setText(this.part(".prefill"), limit || "");
  }

  showProgress(progress) {
    this.part(".progress").hidden = !progress;
    if (!progress) return;
    const { phase, done_bytes, total_bytes } = progress;
    const counted = total_bytes > 0 && phase !== "warming_up";
    // A bar without a value shows only that something is under way.
    if (counted) this.part("progress").value = done_bytes / total_bytes;
    else this.part("progress").removeAttribute("value");
    const amount = counted ? `, ${bytes(done_bytes)} of ${bytes(total_bytes)}` : "";
    setText(this.part(".progress span"), phase.replace("_", " ") + amount);
  }
}

function facts({ pinned, last_used, configured_replicas, cache }, time) {
  return [
    pinned && "pinned",
    last_used ? `used ${ago(time - last_used)}` : "never used",
    configured_replicas > 1 && `${cache.replicas.length} of ${count(configured_replicas, "replica")}`,
    cache.weight_formats && `${bytes(cache.weight_bytes)} of weights in ${cache.weight_formats.join(", ")}`,
    cache.geometry && `${bytes(cache.geometry.bytes)} of cache in ${cache.kv_cache_dtype}`,
    cache.replicas.length > 0 && lastLoad(cache.replicas),
    cache.revision > 0 && `revision ${cache.revision}`,
    Object.keys(cache.config_drift).length > 0 && "differs from the configuration",
  ];
}

// Of several replicas, the slowest is shown.
function lastLoad(replicas) {
  const { load_seconds, weight_cache } = replicas.toSorted((a, b) => b.load_seconds - a.load_seconds)[0];
  return `loaded in ${load_seconds.toFixed(1)} s${weight_cache === "off" ? "" : ` (weight cache ${weight_cache})`}`;
}

function pools(replica, named) {
  const rows = Object.entries({ full: "Full pool", swa: "Window pool" }).map(([key, title]) => {
    const tokens = ["locked", "cached", "free"].map((state) => [state, replica[key][state] * replica.geometry.page_size]);
    if (tokens.every(([, amount]) => !amount)) return null;
    const bar = el("div", "meter", ...tokens.map(([state, amount]) => styled(el("i", state), { "flex-grow": amount })));
    const legend = tokens.map(([state, amount]) => el("span", "", el("i", state), `${number(amount)} ${state}`));
    return el("div", "pool", el("span", "", title), bar, el("span", "legend", ...legend));
  });
  const heading = [named && replica.id, replica.waits_for && `The rebuild waits: ${replica.waits_for}.`].filter(Boolean);
  return [heading.length > 0 && el("p", "hint", heading.join(" · ")), ...rows].filter(Boolean);
}

function hostTier(tier, size) {
  const parts = Object.entries({ cached: tier.used_bytes, free: size - tier.used_bytes });
  const bar = el("div", "meter", ...parts.map(([state, amount]) => styled(el("i", state), { "flex-grow": amount })));
  const held = el("span", "", el("i", "cached"), `${number(tier.num_tokens)} cached`);
  const legend = el("span", "legend", held, el("span", "", `${bytes(tier.used_bytes)} of ${bytes(size)}`));
  bar.title = `On node ${tier.node.slice(0, 8)}`;
  return el("div", "pool", el("span", "", "Host tier"), bar, legend);
}

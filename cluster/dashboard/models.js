// One card per model. A card is made once and then updated, so that its focus, messages and dialog stay.

import { AdapterDialog, AdapterList } from "./adapters.js";
import { call, NoAnswer } from "./api.js";
import { charts, poolingCharts } from "./charts.js";
import { coloured, fromTemplate, onPress, setShown, setText } from "./dom.js";
import { refresh } from "./poll.js";
import { poolBars } from "./pools.js";
import { RebuildDialog } from "./rebuild.js";
import { RemovalDialog } from "./remove.js";
import { ago, bytes, count, isRebuilding, number, period, poolingKind, prefillReason, rebuildNews, sentence, withUnits } from "./wording.js";

// How long a card shows the outcome of an action.
const NEWS_SECONDS = 60;

const ACTIONS = {
  load: { goal: "ready", pending: "Loading…", failure: "Could not load it." },
  unload: { goal: "unloaded", pending: "Unloading…", failure: "Could not unload it." },
};

const list = document.querySelector("#models");
const cards = new Map();

export function showModels(data) {
  const names = new Set(data.models.map((model) => model.name));
  for (const [name, card] of cards) {
    if (names.has(name)) continue;
    cards.delete(name);
    card.discard();
  }
  data.models.forEach((model, index) => {
    if (!cards.has(model.name)) cards.set(model.name, new Card(model.name));
    const card = cards.get(model.name);
    if (list.children[index] !== card.element) list.insertBefore(card.element, list.children[index] ?? null);
    card.show(model, data);
  });
}

export const focusCard = (name) => cards.get(name)?.element.focus();

// For when the server is back. The cards then show what came of the calls that it did not answer.
export function forgetUnanswered() {
  for (const card of cards.values()) if (card.problem?.error instanceof NoAnswer) card.problem = null;
}

class Card {
  pending = null; // the load or unload that awaits its answer
  problem = null; // the last action that failed
  dialog = null;

  constructor(name) {
    this.element = coloured(fromTemplate("#model"), name);
    this.element.ariaLabel = name;
    setText(this.part("h3"), name);
    for (const button of this.element.querySelectorAll("button")) button.ariaDescribedByElements = [this.part(".standing")];
    for (const action of Object.keys(ACTIONS)) onPress(this.button(action), () => this.ask(action));
    const complain = (problem) => this.complain(problem);
    onPress(this.button("rebuild"), () => (this.dialog = new RebuildDialog(this.model, complain)));
    onPress(this.button("remove"), () => (this.dialog = new RemovalDialog("model", this.model, complain)));
    onPress(this.button("adapter"), () => (this.dialog = new AdapterDialog(name, complain)));
    this.adapters = new AdapterList(this.part(".adapters"), {
      heir: this.button("adapter"),
      onRemove: (adapter) => this.askToRemove(adapter),
    });
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  button(action) {
    return this.part(`[data-action=${action}]`);
  }

  async ask(action) {
    const asked = { ...ACTIONS[action] };
    this.pending = asked;
    this.problem = null;
    this.showMessages();
    try {
      await call(`v1/models/${action}`, { body: { model: this.model.name } });
      await refresh();
    } catch (error) {
      if (this.pending === asked) this.complain({ text: `${asked.failure} ${error.message}`, error, goal: asked.goal });
    }
    if (this.pending === asked) this.pending = null;
    this.showMessages();
  }

  askToRemove(adapter) {
    this.dialog = new RemovalDialog("adapter", adapter, (problem) => this.complain(problem));
    // The button that opened the dialog goes with its row, so the browser cannot give it the focus again.
    this.dialog.element.addEventListener("close", () => {
      if (!this.adapters.rows.has(adapter.name)) this.button("adapter").focus({ preventScroll: true });
    });
  }

  // Shows a failure until it is old, or until the model is in the state `goal` after all.
  complain({ text, error, goal }) {
    this.problem = { text, error, goal, until: Date.now() + 1000 * NEWS_SECONDS };
    this.showMessages();
    refresh();
  }

  discard() {
    this.dialog?.modelIsGone();
    const heir = document.querySelector("#add-model");
    if (this.dialog?.element.open) this.dialog.element.addEventListener("close", () => heir.focus());
    if (this.element.contains(document.activeElement)) heir.focus({ preventScroll: true });
    this.element.remove();
  }

  show(model, { time, history, bucket_seconds }) {
    this.model = model;
    this.time = time;
    const { cache } = model;
    const state = isRebuilding(cache) ? cache.state : model.state;
    const present = ["ready", "loading"].includes(model.state);
    setText(this.part(".state"), state);
    this.part(".state").dataset.kind = state;
    const pooling = poolingKind(model);
    setText(this.part(".task"), pooling ?? "");
    this.part(".task").hidden = !pooling;
    setShown(this.button("rebuild"), !pooling, this.element);
    this.button("load").ariaDisabled = present;
    this.button("unload").ariaDisabled = !present || model.pinned;
    this.button("rebuild").ariaDisabled = !cache.geometry;
    setText(this.part(".facts"), facts(model, time).filter(Boolean).join(" · "));
    setText(this.part(".standing"), standing(model).filter(Boolean).join(" "));
    setText(this.part(".shortfall"), shortfall(model));
    this.part(".added").hidden = !model.added;
    if (this.problem && (this.problem.goal === model.state || Date.now() > this.problem.until)) this.problem = null;
    this.showMessages();
    this.showProgress(model.progress);
    const own = history[model.name] ?? [];
    const shown = cache.replicas.length > 0 || own.some((bucket) => bucket.requests);
    const chartsOf = pooling ? poolingCharts : charts;
    this.part(".charts").replaceChildren(...(shown ? chartsOf(own, bucket_seconds, cache.replicas, speculates(model)) : []));
    this.part(".pools").replaceChildren(...poolBars(cache));
    setText(this.part(".prefill"), cache.replicas.length > 0 ? stepLimit(model) : "");
    this.adapters.show(model.adapters);
    this.dialog?.follow?.(cache);
  }

  showMessages() {
    const { cache, error, progress, shortfall, state } = this.model;
    const rebuild = cache.last_rebuild;
    const isNews = rebuild && (!rebuild.status || this.time < rebuild.ended_at + NEWS_SECONDS);
    const pending = this.pending && this.pending.goal !== state && !progress && this.pending.pending;
    setText(this.part(".news"), pending || (isNews ? rebuildNews(cache) : ""));
    // The model's own error is often quoted by the refusal of a load, and by the shortfall. It is said once.
    const quotesIt = (text) => error && text?.includes(error);
    const causes = [!quotesIt(this.problem?.text) && this.problem?.text, !quotesIt(shortfall) && error];
    setText(this.part(".error"), withUnits(causes.filter(Boolean).join("\n")));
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

// Says why the model is not loaded, and why any of its buttons is greyed out.
function standing({ state, task, pinned, why_unloaded, cache }) {
  const why = why_unloaded ? `: ${why_unloaded}` : "";
  return [
    state === "draining" && `It is being unloaded${why}.`,
    state === "unloaded" && `It is not loaded${why}. A request will load it.`,
    state === "failed" && "It is not loaded.",
    pinned && "It is pinned, so it cannot be unloaded.",
    !cache.geometry && !poolingKind({ task }) && "It cannot be rebuilt until its files are read and a device has room for it.",
  ];
}

function shortfall({ shortfall, cache }) {
  return shortfall ? sentence(`It ${cache.replicas.length ? "is short of replicas" : "has no replica"}: ${withUnits(shortfall)}`) : "";
}

function stepLimit({ task, cache }) {
  if (!poolingKind({ task })) return `Prefill limit ${number(cache.effective_prefill_tokens)} tokens: ${prefillReason(cache)}.`;
  return `A step packs up to ${count(cache.max_running_requests, "input")} and ${count(cache.requested_prefill_tokens, "token")}.`;
}

function facts(model, time) {
  const { task, dimensions, max_model_len, last_used, idle_timeout, speculation, cache } = model;
  const pooling = poolingKind({ task });
  return [
    dimensions && count(dimensions, "dimension"),
    pooling && `inputs of up to ${count(max_model_len, "token")}`,
    last_used ? `used ${ago(time - last_used)}` : "never used",
    idle_timeout && `unloads after ${period(idle_timeout)} idle`,
    replicaCount(model),
    cache.weight_formats && `${bytes(cache.weight_bytes)} of weights in ${cache.weight_formats.join(", ")}`,
    cache.moe_cache && expertSlots(cache.moe_cache),
    cache.hisparse && `HiSparse keeps ${number(cache.hisparse.device_buffer_size)} entries of each request on the device`,
    offloadedBytes(cache) > 0 && `${bytes(offloadedBytes(cache))} of host memory for each rank`,
    cache.adapter_bytes > 0 && `${bytes(cache.adapter_bytes)} for adapters`,
    pooling ? "no KV cache" : cache.geometry && `${bytes(cache.geometry.bytes)} of cache in ${cache.kv_cache_dtype}`,
    !pooling && cache.geometry && (cache.elastic ? "the cache follows demand" : "the cache is fixed"),
    speculates({ speculation }) && drafting(speculation),
    cache.drafter && `${bytes(cache.drafter.bytes)} for the drafter`,
    cache.replicas.length > 0 && lastLoad(cache.replicas),
    cache.revision > 0 && `revision ${cache.revision}`,
    Object.keys(cache.config_drift).length > 0 && "differs from the configuration",
  ];
}

function expertSlots({ slots, experts }) {
  return `slots for ${slots < experts ? `${number(slots)} of` : "all"} ${number(experts)} experts`;
}

const offloadedBytes = ({ moe_cache, hisparse }) => (moe_cache?.host_bytes ?? 0) + (hisparse?.host_bytes ?? 0);

function replicaCount({ configured_replicas, wanted_replicas, max_replicas, replicas, cache }) {
  const ready = cache.replicas.length;
  if (max_replicas === configured_replicas) return max_replicas > 1 && `${ready} of ${count(max_replicas, "replica")}`;
  if (!replicas.length) return `from ${configured_replicas} to ${max_replicas} replicas`;
  return `${count(ready, "replica")} ready, ${wanted_replicas} wanted of at most ${max_replicas}`;
}

const speculates = ({ speculation }) => Boolean(speculation) && speculation.method !== "off";

function drafting({ method, model, num_speculative_tokens }) {
  const source = { ngram: "by n-gram lookup", draft_model: `with ${model}`, mtp: model ? `by MTP with ${model}` : "by MTP" }[method];
  return `drafts up to ${count(num_speculative_tokens, "token")} ${source}`;
}

// Of several replicas, the slowest is shown.
function lastLoad(replicas) {
  const { load_seconds, weight_cache } = replicas.toSorted((a, b) => b.load_seconds - a.load_seconds)[0];
  return `loaded in ${load_seconds.toFixed(1)} s${weight_cache === "off" ? "" : ` (weight cache ${weight_cache})`}`;
}

// The rebuild form. Only what has been previewed by a dry run can be applied, and only at the revision previewed.

import { call } from "./api.js";
import { el, isGreyedOut, onPress, openDialog, setShown, setText } from "./dom.js";
import { refresh } from "./poll.js";
import { aboutRebuild, bytes, count, number, prefillReason, rebuildNews, sentence } from "./wording.js";

const STALE = "The model has been rebuilt since this preview. Preview again.";

// One opening of the form, for one model. A failure that comes after it has closed goes to `complain`.
export class RebuildDialog {
  previewed = null; // the request that Apply sends
  edits = 0; // a preview that returns after an edit is of other values
  isApplying = false;
  isUnderWay = false; // by the server's reports, whoever asked for it
  isGone = false;
  news = "";
  failure = null;

  constructor({ name, cache }, complain) {
    this.name = name;
    this.complain = complain;
    this.element = openDialog("#rebuild", `Rebuild ${name}`);
    const form = this.element.querySelector("form");
    this.controls = form.elements;
    this.sizes = [...form.querySelectorAll("input")];
    for (const label of form.querySelectorAll("[data-window]")) label.hidden = !cache.geometry.num_swa_pages;
    form.querySelector("[data-state]").hidden = !cache.geometry.num_state_slots;
    form.querySelector("[data-experts]").hidden = !cache.moe_cache;
    if (cache.moe_cache) {
      const { min_slots, experts } = cache.moe_cache;
      setText(form.querySelector("[data-experts] span"), `Expert slots, ${number(min_slots)} to ${number(experts)}`);
    }
    this.pageSize = cache.geometry.page_size;
    this.lastEnded = cache.last_rebuild?.status ? cache.last_rebuild.started_at : 0;
    form.oninput = () => this.startOver();
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!isGreyedOut(this.controls.preview)) this.attempt(() => this.preview());
    };
    onPress(this.controls.apply, () => this.attempt(() => this.apply()));
    onPress(this.controls.cancel, () => this.attempt(() => this.rollBack()));
    this.follow(cache);
  }

  // Takes in a cache report, from a poll or a reply. A poll may still tell of a rebuild that a reply has ended.
  follow(cache) {
    if (cache.geometry) {
      const now = { ...cache.geometry, max_prefill_length: cache.requested_prefill_tokens };
      for (const input of this.sizes) input.placeholder = `now ${now[input.name].toLocaleString("en-US")}`;
    }
    const wasResized = JSON.stringify(cache.geometry) !== JSON.stringify(this.cache?.geometry);
    this.cache = cache;
    const rebuild = cache.last_rebuild;
    if (rebuild?.started_at > this.lastEnded) {
      if (this.isUnderWay && rebuild.status) this.dropPreview();
      if (rebuild.status) this.lastEnded = rebuild.started_at;
      if (this.failure?.code !== "stale") this.failure = null;
      this.isUnderWay = !rebuild.status;
      this.news = rebuildNews(cache);
    } else if (this.isUnderWay) {
      this.isUnderWay = false; // The server has restarted, or the model's keys have changed.
      this.startOver();
    }
    // An automatic resize raises no revision, so the preview can still be applied. Its figures are renewed.
    const isPreviewed = this.previewed?.if_revision === cache.revision && !this.isApplying && !this.isUnderWay;
    if (wasResized && isPreviewed && this.element.open) this.attempt(() => this.dryRun(this.previewed));
    this.draw();
  }

  modelIsGone() {
    this.isGone = true;
    this.isUnderWay = false;
    this.startOver();
  }

  dropPreview() {
    this.previewed = null;
    this.edits += 1;
    this.element.querySelector(".plan").replaceChildren();
  }

  startOver() {
    this.dropPreview();
    this.failure = null;
    if (!this.isUnderWay) this.news = "";
    this.draw();
  }

  draw() {
    const { preview, apply, cancel, elastic } = this.controls;
    for (const input of this.sizes) input.disabled = elastic.value !== "";
    setText(this.element.querySelector(".sizing"), this.sizingNote());
    const isBusy = this.isApplying || this.isUnderWay;
    preview.ariaDisabled = isBusy || this.isGone;
    apply.ariaDisabled = isBusy || !this.previewed;
    setShown(cancel, this.isUnderWay, preview);
    const news = this.news || (this.isApplying ? "Applying…" : "");
    const aside = this.isUnderWay ? " It goes on if you close this." : "";
    setText(this.element.querySelector(".news"), this.isGone ? "" : news + aside);
    setText(this.element.querySelector(".error"), this.isGone ? "This model has been removed." : this.explain(this.failure));
  }

  sizingNote() {
    const { elastic, num_tokens } = this.controls;
    if (!this.cache.elastic) return elastic.value === "true" ? "Its cache will follow demand." : "Its cache is fixed.";
    const stops = elastic.value === "" ? num_tokens.value !== "" : elastic.value === "false";
    return stops ? "Its cache will stop following demand." : "Its cache follows demand. Setting the full pool stops that.";
  }

  explain(error) {
    if (!error) return "";
    return error.code === "stale" ? STALE : sentence(aboutRebuild(error.message, this.pageSize));
  }

  async attempt(work) {
    try {
      await work();
    } catch (error) {
      this.startOver();
      this.failure = error;
      if (!this.element.open) this.complain({ text: `Could not rebuild it. ${this.explain(error)}`, error });
    }
    this.draw();
    refresh();
  }

  async preview() {
    this.startOver();
    const { elastic, mode } = this.controls;
    const sizes = this.sizes.filter((input) => input.value !== "").map((input) => [input.name, input.valueAsNumber]);
    const given = elastic.value ? [["elastic", elastic.value === "true"]] : sizes;
    if (!given.length) throw new Error("Enter at least one new size.");
    await this.dryRun({ model: this.name, mode: mode.value, ...Object.fromEntries(given) });
  }

  async dryRun(body) {
    const asked = this.edits;
    try {
      const reply = await call("v1/cache/rebuild", { body: { ...body, dry_run: true } });
      if (asked !== this.edits) return;
      this.previewed = { ...body, if_revision: reply.revision };
      this.element.querySelector(".plan").replaceChildren(...plan(reply));
    } catch (error) {
      if (asked === this.edits && this.element.open && !this.isApplying) throw error;
    }
  }

  async apply() {
    this.isApplying = true;
    this.news = "";
    this.draw();
    try {
      const applied = call("v1/cache/rebuild", { body: this.previewed });
      refresh();
      await applied;
      this.element.close();
    } catch (error) {
      const wasRolledBack = error.reply?.last_rebuild?.error === error.message;
      if (!wasRolledBack) throw error;
      this.follow(error.reply);
    } finally {
      this.isApplying = false;
    }
  }

  async rollBack() {
    try {
      this.follow(await call("v1/cache/rebuild/cancel", { body: { model: this.name } }));
    } catch (error) {
      if (error.code !== "no_rebuild") throw error; // It has just ended, and the next poll says how.
    }
  }
}

function plan(reply) {
  const hasWindow = reply.plan.geometry.num_swa_pages > 0;
  const hasState = reply.plan.geometry.num_state_slots > 0;
  const hasExperts = reply.plan.geometry.moe_cache_size > 0;
  const rows = [
    ["Full pool", (report) => number(report.geometry.num_tokens)],
    hasWindow && ["Window pool", (report) => number(report.geometry.swa_num_tokens)],
    hasState && ["State pool", (report) => count(report.geometry.num_state_slots, "slot")],
    [hasExperts ? "Memory of the pools" : "Memory", (report) => bytes(report.geometry.bytes)],
    hasExperts && ["Expert slots", (report) => number(report.geometry.moe_cache_size)],
    reply.plan.drafter?.cache_bytes && ["Drafter's cache", (report) => bytes(report.drafter.cache_bytes)],
    ["Prefill limit", (report) => number(report.effective_prefill_tokens)],
  ];
  const cells = rows.filter(Boolean).map(([title, read]) => {
    const changed = read(reply) !== read(reply.plan);
    return el("tr", "", el("th", "", title), el("td", "", read(reply)), el("td", changed ? "changed" : "", read(reply.plan)));
  });
  const { full, swa } = reply.plan.evicted_tokens;
  const evicted = hasWindow ? `${number(full)} full and ${number(swa)} window` : `${number(full)} cached`;
  const snapshots = reply.plan.evicted_snapshots;
  const losses = [full + swa && `${evicted} tokens`, snapshots && count(snapshots, "snapshot")].filter(Boolean);
  const loss = losses.length ? `Evicts ${losses.join(" and ")}.` : "Everything cached is kept.";
  return [
    el("table", "", el("tr", "", el("td"), el("th", "", "Now"), el("th", "", "After")), ...cells),
    el("p", "hint", `${loss} Prefill limit: ${prefillReason(reply.plan)}.`),
  ];
}

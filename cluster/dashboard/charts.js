// A model's figures, each with its recent history.

import { el, svgElement } from "./dom.js";
import { number } from "./wording.js";

const WIDTH = 240;
const HEIGHT = 40;
const RECENT_BUCKETS = 12;

const sum = (buckets, field) => buckets.reduce((total, bucket) => total + (bucket[field] ?? 0), 0);
const ratio = (buckets, part, whole) => (sum(buckets, whole) ? sum(buckets, part) / sum(buckets, whole) : null);

function duration(ms) {
  if (ms >= 1000) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms < 10 ? ms.toFixed(1) : number(ms)} ms`;
}

const percent = (share) => `${number(100 * share)}%`;

export function charts(history, bucketSeconds, replicas, speculates) {
  const recent = history.slice(-RECENT_BUCKETS);
  const ratios = (part, of) => [ratio(recent, part, of), history.map((bucket) => ratio([bucket], part, of))];
  const drafted = ratio(recent, "accepted_draft_tokens", "generated_tokens");
  const drafts = { top: 1, aside: drafted ? `${percent(drafted)} of output` : "" };
  return [
    chart("Tokens/s", ...rates(history, "generated_tokens", bucketSeconds), number),
    chart("First token", ...ratios("first_token_ms", "requests"), duration),
    chart("Per token", ...ratios("decode_ms", "decode_tokens"), duration),
    chart("Prefix hits", ...ratios("cached_tokens", "prompt_tokens"), percent, { top: 1 }),
    ...(speculates ? [chart("Draft hits", ...ratios("accepted_draft_tokens", "draft_tokens"), percent, drafts)] : []),
    queueChart(history, replicas),
  ];
}

// An embedder or a reranker generates nothing and caches nothing, so its work is what it reads.
export function poolingCharts(history, bucketSeconds, replicas) {
  const rate = (value) => (value > 0 && value < 10 ? value.toFixed(1) : number(value));
  return [
    chart("Requests/s", ...rates(history, "requests", bucketSeconds), rate),
    chart("Input tokens/s", ...rates(history, "prompt_tokens", bucketSeconds), rate),
    queueChart(history, replicas),
  ];
}

// Returns the latest rate and all of them. One over the bucket that is still filling would read too low.
function rates(history, field, bucketSeconds) {
  const values = history.slice(0, -1).map((bucket) => (bucket[field] ?? 0) / bucketSeconds);
  return [values.at(-1), values];
}

function queueChart(history, replicas) {
  const queue = history.map((bucket) => bucket.waiting ?? 0);
  return chart("Queue", sum(replicas, "waiting"), queue, number, { aside: `and ${sum(replicas, "running")} running` });
}

function chart(title, now, values, format, { top, aside = "" } = {}) {
  const peak = Math.max(0, ...values.filter((value) => value !== null));
  const step = WIDTH / values.length;
  const height = (value) => Math.max(1.5, (HEIGHT * value) / (top ?? peak));
  const bars = values.map((value, i) => (value ? `M${i * step} ${HEIGHT}v${-height(value)}h${step * 0.8}V${HEIGHT}z` : ""));
  const svg = svgElement("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" });
  svg.append(svgElement("path", { d: bars.join("") }));
  const caption = el("figcaption", "", title, peak > 0 && el("span", "", `peak ${format(peak)}`));
  const reading = el("p", "", el("b", "", now === null ? "–" : format(now)), el("span", "", aside));
  return el("figure", "", caption, reading, svg);
}

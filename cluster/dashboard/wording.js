// Figures and the server's messages, in the words that the page uses.

const NUMBERS = new Intl.NumberFormat("en-US");

export const number = (value) => NUMBERS.format(Math.round(value));
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");

export function bytes(value) {
  if (value >= 2 ** 40) return `${(value / 2 ** 40).toFixed(2)} TiB`;
  if (value >= 2 ** 30) return `${(value / 2 ** 30).toFixed(1)} GiB`;
  return value > 0 && value < 2 ** 20 ? `${number(value / 2 ** 10)} KiB` : `${number(value / 2 ** 20)} MiB`;
}

// What the page calls the models that generate no text, by their task.
export const poolingKind = ({ task }) => ({ embed: "embedder", rerank: "reranker" })[task];

const TIME_UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

export function ago(seconds) {
  if (seconds < 2) return "just now";
  const [unit, length] = TIME_UNITS.find(([, length]) => seconds >= length);
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

// Uses the largest unit that leaves no remainder.
export function period(seconds) {
  const [unit, length] = TIME_UNITS.find(([, length]) => seconds % length === 0) ?? TIME_UNITS.at(-1);
  return `${seconds / length} ${unit}`;
}

export function prefillReason(report) {
  return {
    swa_pool: `the window pool lowers it from ${number(report.requested_prefill_tokens)}`,
    requested_and_swa_pool: "all that the window pool allows",
    requested_limit: report.prefill_may_grow ? "the default, which may grow" : "as set",
  }[report.prefill_limiting_reason];
}

// An amount of memory is known by the words before it. A damaged file's size is not one, and stays exact.
const MEMORY = /(?<=fits in |takes? |the |up to |offload )([\d,]+) bytes|(?<=may have |bytes where |node that has |where node \w+ has )(\d+(?:,\d{3})*)/g;

// Messages quote the names of models, which must stay as they are.
const QUOTED = /((?<!\w)'[^']*'|"[^"]*")/;
const outsideQuotes = (message, change) => message.split(QUOTED).map((part, i) => (i % 2 ? part : change(part))).join("");

export function withUnits(message) {
  const inUnits = (_, withUnit, bare) => bytes(Number((withUnit ?? bare).replaceAll(",", "")));
  return outsideQuotes(message, (text) => text.replace(MEMORY, inUnits));
}

const KEY_NAMES = {
  num_tokens: "the full pool",
  swa_num_tokens: "the window pool",
  swa_full_tokens_ratio: "the window pool's ratio",
  num_state_slots: "the number of state slots",
  moe_cache_size: "the number of expert slots",
  hisparse_config: "HiSparse",
  max_prefill_length: "the prefill limit",
  max_model_len: "the context length",
  max_running_requests: "the limit on running requests",
  memory_ratio: "the model's share of a device",
  tensor_parallel_size: "the tensor-parallel size",
  host_cache: "the host tier",
};
const KEY = new RegExp(`\\b(${Object.keys(KEY_NAMES).join("|")})\\b`, "g");

// Rewords what the server says of a rebuild: labels for keys, tokens for pages, and MiB for bytes.
export function aboutRebuild(message, pageSize) {
  const tokens = (pages) => number(pages * pageSize);
  const inTokens = (_, held, pool, most) => `hold ${tokens(held)} tokens of the ${pool} pool, and only ${tokens(most)} fit`;
  return outsideQuotes(withUnits(message), (text) =>
    text
      .replace(/lock (\d+) state slots, and the target is (\d+)/g, "hold $1 state slots, and only $2 fit")
      .replace(/lock (\d+) (\w+) pages, and the target is (\d+)/g, inTokens)
      .replace(/only moe_cache_size (\d+) \(all the experts\) takes none/, "only all $1 slots take none")
      .replace("mode is if_idle, and", "the model is not idle:")
      .replace("elastic is true, but the server's elastic_cache is false", "elastic caches are turned off on this server")
      .replace(KEY, (key) => KEY_NAMES[key])
      .replace(/(?<= )\d{4,}\b/g, (digits) => number(Number(digits))),
  );
}

export const isRebuilding = (cache) => ["deferred", "rebuilding"].includes(cache.state);

// Says what a rebuild that is under way waits for, or how the last one ended.
export function rebuildNews(cache) {
  const { status, error, target } = cache.last_rebuild;
  if (status === "ok") return `Rebuilt as revision ${cache.revision}.`;
  if (status) return `The rebuild was rolled back, and the sizes are as before: ${aboutRebuild(error, target.page_size)}.`;
  const wait = cache.replicas.find((replica) => replica.waits_for)?.waits_for;
  return wait ? `The rebuild is waiting: ${aboutRebuild(wait, target.page_size)}.` : "Rebuilding…";
}

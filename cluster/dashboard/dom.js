// Building elements and wording figures. Everything from the server goes in as a text node, never as markup.

export function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

// Leaves equal text alone, so that a selection survives and a screen reader does not repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const number = (value) => Math.round(value).toLocaleString("en-US");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const bytes = (value) => (value >= 2 ** 30 ? `${(value / 2 ** 30).toFixed(1)} GiB` : `${number(value / 2 ** 20)} MiB`);

export function ago(seconds) {
  if (seconds < 2) return "just now";
  const [unit, length] = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]].find(([, length]) => seconds >= length);
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

const HUES = [215, 160, 30, 285, 345, 190, 75, 250];
const hues = new Map();

// A model has one colour wherever it appears.
export function coloured(element, model) {
  if (!hues.has(model)) hues.set(model, HUES[hues.size % HUES.length]);
  return styled(element, { "--hue": hues.get(model) });
}

export function prefillReason(report) {
  return {
    swa_pool: `the window pool lowers it from ${number(report.requested_prefill_tokens)}`,
    requested_and_swa_pool: "max_prefill_length, and all that the window pool allows",
    requested_limit: report.prefill_may_grow ? "the default, which may grow" : "max_prefill_length",
  }[report.prefill_limiting_reason];
}

// The form that adds a model. It keeps what was typed until the model has been added, even while it is closed.

import { call } from "./api.js";
import { isGreyedOut, setText } from "./dom.js";
import { focusCard } from "./models.js";
import { refresh } from "./poll.js";
import { withUnits } from "./wording.js";

const dialog = document.querySelector("#add");
const form = dialog.querySelector("form");
const { add, close, further, ignore_room, model, pinned } = form.elements;
const fields = [...form.querySelectorAll(".fields :is(input, select)")];
const whileClosed = document.querySelector("#adding");

// `key: value` or `key=value`, as in a file: the value may be quoted, and a comment may follow.
const LINE = /^([^\s:=]+)\s*[:=]\s*(?:"(.*?)"|'(.*?)'|(.+?))(?:\s+#.*)?$/;

// Values go as text. The server reads each as its key's type, and says what is wrong with it.
function readKeys() {
  const given = fields.filter((input) => input.value.trim() !== "");
  const keys = new Map(given.map((input) => [input.name, input.type === "number" ? input.valueAsNumber : input.value.trim()]));
  if (pinned.checked) keys.set("pinned", true);
  further.value.split("\n").forEach((text, index) => {
    const line = text.trim();
    if (!line || line.startsWith("#")) return;
    const [, key, ...values] = line.match(LINE) ?? [];
    if (!key) throw new Error(`Line ${index + 1} of the further keys is not of the form "key: value".`);
    if (keys.has(key)) throw new Error(`The key ${key} is given twice.`);
    keys.set(key, values.find((value) => value !== undefined));
  });
  return Object.fromEntries(keys);
}

function showProgress({ checking = "", error = "" }) {
  add.ariaDisabled = Boolean(checking);
  for (const input of [...fields, further]) input.readOnly = Boolean(checking);
  setText(dialog.querySelector(".news"), checking);
  setText(dialog.querySelector(".error"), error);
  whileClosed.className = error ? "error" : "news";
  setText(whileClosed, dialog.open ? "" : checking || (error && `Could not add the model. ${error}`));
}

document.querySelector("#add-model").onclick = () => {
  setText(whileClosed, "");
  dialog.showModal();
};

close.onclick = () => dialog.close();

dialog.onclose = () => {
  if (isGreyedOut(add)) showProgress({ checking: dialog.querySelector(".news").textContent });
};

form.onsubmit = async (event) => {
  event.preventDefault();
  if (isGreyedOut(add)) return;
  showProgress({ checking: `Checking ${model.value.trim()}. This takes a few seconds…` });
  try {
    const { name } = await call(`v1/models?ignore_room=${ignore_room.checked}`, { body: readKeys() });
    await refresh();
    form.reset();
    showProgress({});
    if (!dialog.open) return;
    dialog.close();
    focusCard(name);
  } catch (error) {
    showProgress({ error: withUnits(error.message) });
    dialog.querySelector(".error").scrollIntoView({ block: "nearest" });
  }
};

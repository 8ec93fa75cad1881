// A model's LoRA adapters: their rows on its card, and the dialog that adds one.

import { call } from "./api.js";
import { fromTemplate, isGreyedOut, onPress, openDialog, setText } from "./dom.js";
import { refresh } from "./poll.js";
import { bytes, withUnits } from "./wording.js";

// A row is made once and then updated, so that its button keeps the focus. When the row goes, `heir` takes that.
export class AdapterList {
  rows = new Map();

  constructor(element, { heir, onRemove }) {
    this.element = element;
    this.heir = heir;
    this.onRemove = onRemove;
  }

  show(adapters) {
    const names = new Set(adapters.map((adapter) => adapter.name));
    for (const [name, row] of this.rows) {
      if (names.has(name)) continue;
      if (row.contains(document.activeElement)) this.heir.focus({ preventScroll: true });
      this.rows.delete(name);
      row.remove();
    }
    adapters.forEach((adapter, index) => {
      if (!this.rows.has(adapter.name)) this.rows.set(adapter.name, fromTemplate("#adapter"));
      const row = this.rows.get(adapter.name);
      if (this.element.children[index] !== row) this.element.insertBefore(row, this.element.children[index] ?? null);
      this.draw(row, adapter);
    });
    this.element.hidden = adapters.length === 0;
  }

  draw(row, adapter) {
    const { name, model, state, error, rank, added } = adapter;
    const facts = [rank && `rank ${rank}`, adapter.bytes && bytes(adapter.bytes), added && "added at run time", model !== name && model];
    setText(row.querySelector("b"), name);
    setText(row.querySelector(".pill"), state);
    row.querySelector(".pill").dataset.kind = state;
    setText(row.querySelector(".hint"), facts.filter(Boolean).join(" · "));
    setText(row.querySelector(".error"), withUnits(error ?? ""));
    const button = row.querySelector("button");
    button.ariaLabel = `Remove adapter ${name}`;
    onPress(button, () => this.onRemove(adapter));
  }
}

// A failure that comes after the dialog has closed goes to `complain`.
export class AdapterDialog {
  constructor(baseModel, complain) {
    this.baseModel = baseModel;
    this.complain = complain;
    this.element = openDialog("#add-adapter", `Add an adapter to ${baseModel}`);
    this.inputs = [...this.element.querySelectorAll("input")];
    this.button = this.element.querySelector("[name=add]");
    this.element.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      if (!isGreyedOut(this.button)) this.add();
    };
  }

  modelIsGone() {
    this.draw({ error: "This model has been removed.", isOpenToAdd: false });
  }

  draw({ news = "", error = "", isOpenToAdd }) {
    setText(this.element.querySelector(".news"), news);
    setText(this.element.querySelector(".error"), error);
    this.button.ariaDisabled = !isOpenToAdd;
    for (const input of this.inputs) input.readOnly = !isOpenToAdd;
  }

  async add() {
    const keys = Object.fromEntries(this.inputs.map((input) => [input.name, input.value.trim()]).filter(([, value]) => value));
    this.draw({ news: `Checking ${keys.model}. This takes a few seconds…`, isOpenToAdd: false });
    try {
      await call("v1/adapters", { body: { ...keys, base_model: this.baseModel } });
      await refresh();
      this.element.close();
    } catch (error) {
      this.draw({ error: withUnits(error.message), isOpenToAdd: true });
      if (!this.element.open) this.complain({ text: `Could not add the adapter ${keys.model}. ${error.message}`, error });
    }
  }
}

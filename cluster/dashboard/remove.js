// Asks before a model or an adapter is removed.

import { call } from "./api.js";
import { onPress, openDialog, setText } from "./dom.js";
import { refresh } from "./poll.js";

// A failure that comes after the dialog has closed goes to `complain`.
export class RemovalDialog {
  isRemoving = false;

  constructor(kind, { name, added, adapters = [] }, complain) {
    this.kind = kind; // "model" or "adapter"
    this.name = name;
    this.complain = complain;
    this.element = openDialog("#remove", `Remove ${name}?`);
    this.element.querySelector(added ? "[data-added]" : "[data-of-the-file]").hidden = false;
    this.element.querySelector("[data-adapters]").hidden = adapters.length === 0;
    this.button = this.element.querySelector("[name=remove]");
    onPress(this.button, () => this.remove());
  }

  // The reply waits for the last request, but the model or adapter leaves its list at once.
  modelIsGone() {
    if (this.isRemoving) this.element.close();
    else this.draw({ error: `This ${this.kind} has been removed already.`, isOpenToRemove: false });
  }

  draw({ news = "", error = "", isOpenToRemove }) {
    setText(this.element.querySelector(".news"), news);
    setText(this.element.querySelector(".error"), error);
    this.button.ariaDisabled = !isOpenToRemove;
  }

  async remove() {
    this.isRemoving = true;
    this.draw({ news: "Removing…", isOpenToRemove: false });
    try {
      // A browser takes these for steps in the path, however they are escaped.
      if ([".", ".."].includes(this.name)) throw new Error("A browser cannot send this name. Use muntin remove.");
      await call(`v1/${this.kind}s/${encodeURIComponent(this.name)}`, { method: "DELETE" });
      this.element.close();
    } catch (error) {
      this.isRemoving = false;
      this.draw({ error: error.message, isOpenToRemove: true });
      if (!this.element.open) this.complain({ text: `Could not remove ${this.kind === "model" ? "it" : this.name}. ${error.message}`, error });
    }
    refresh();
  }
}

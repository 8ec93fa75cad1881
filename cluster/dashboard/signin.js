// Puts a form for the admin key in the page's place, for as long as the server wants one.

import { keys } from "./api.js";
import { setShown, setText } from "./dom.js";
import { refresh } from "./poll.js";

const form = document.querySelector("#sign-in");
const main = document.querySelector("main");
const complaint = form.querySelector(".error");

export function lock() {
  if (!form.hidden) return;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close(); // An open one would block the form.
  main.hidden = true;
  form.hidden = false;
  form.elements.key.focus();
}

export function unlock() {
  main.hidden = false;
  setShown(form, false, main);
  setText(complaint, "");
}

// A key is called wrong only if it has just been typed. One that was kept has been changed on the server.
export function refuseKey(key) {
  if (key && key === keys.admin) {
    keys.admin = "";
    setText(complaint, form.hidden ? "The server's admin key has changed." : "That is not the admin key.");
  }
  lock();
}

form.onsubmit = (event) => {
  event.preventDefault();
  keys.admin = form.elements.key.value.trim();
  form.reset();
  setText(complaint, "");
  refresh();
};

// What each named API key has used.

import { el } from "./dom.js";
import { number } from "./wording.js";

const section = document.querySelector("#keys");

let drawn;

export function showKeys({ keys = [] }) {
  const signature = JSON.stringify(keys);
  if (signature === drawn) return;
  drawn = signature;
  section.hidden = keys.length === 0;
  section.querySelector("tbody").replaceChildren(...keys.map(row));
}

function row({ name, requests, prompt_tokens, generated_tokens, refused }) {
  const figures = [requests, prompt_tokens, generated_tokens, refused].map((value) => el("td", "", number(value)));
  return el("tr", "", el("th", "", name), ...figures);
}

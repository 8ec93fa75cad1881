// A small streaming chat. A model without a chat template continues the text instead.

import { events, request } from "./api.js";
import { el, number, setText } from "./dom.js";

const MAX_TOKENS = 256;

const form = document.querySelector("#chat");
const transcript = document.querySelector("#transcript");
const { model, key, message } = form.elements;
const send = form.querySelector("button");

let chatting = new Set();
let messages = [];
let running = null;

export function askForApiKey(needed) {
  key.hidden = !needed;
}

export function showChatModels(models) {
  chatting = new Set(models.filter((each) => each.chats).map((each) => each.name));
  const names = models.map((each) => each.name);
  if (JSON.stringify(names) !== JSON.stringify([...model.options].map((option) => option.value))) {
    model.replaceChildren(...names.map((name) => new Option(name, name)));
  }
  message.placeholder = chatting.has(model.value) ? "Say something" : "Text to continue";
}

model.onchange = () => {
  running?.abort();
  messages = [];
  transcript.replaceChildren();
};

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = message.value.trim();
  if (!content) return;
  message.value = "";
  running = new AbortController();
  setText(send, "Stop");
  const [reply, note] = [el("p", "reply"), el("p", "hint", "waiting…")];
  transcript.append(el("p", "question", content), reply, note);
  try {
    await answer(content, reply, note);
  } catch (error) {
    note.className = error.name === "AbortError" ? "hint" : "error";
    setText(note, error.name === "AbortError" ? "stopped" : error.message);
  }
  transcript.scrollTop = transcript.scrollHeight;
  running = null;
  setText(send, "Send");
};

async function answer(content, reply, note) {
  const [conversation, question, chats] = [messages, { role: "user", content }, chatting.has(model.value)];
  const body = { model: model.value, max_tokens: MAX_TOKENS, temperature: 0.7, stream: true, stream_options: { include_usage: true } };
  Object.assign(body, chats ? { messages: [...conversation, question] } : { prompt: content });
  transcript.scrollTop = transcript.scrollHeight;
  const path = chats ? "v1/chat/completions" : "v1/completions";
  for await (const { choices, usage } of events(await request(path, { body, key: key.value.trim(), signal: running.signal }))) {
    if (choices.length) reply.append(chats ? choices[0].delta.content : choices[0].text);
    const cached = usage?.prompt_tokens_details.cached_tokens;
    setText(note, usage ? `${number(usage.completion_tokens)} tokens; ${number(cached)} of ${number(usage.prompt_tokens)} from cache` : "");
    transcript.scrollTop = transcript.scrollHeight;
  }
  conversation.push(question, { role: "assistant", content: reply.textContent });
}

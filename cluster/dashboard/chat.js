// A small streaming chat, in which the turns on screen are exactly those that the next request carries.
// A model without a chat template continues each text by itself instead.

import { events, request } from "./api.js";
import { el, setShown, setText } from "./dom.js";
import { count, number, poolingKind } from "./wording.js";

const MAX_REPLY_TOKENS = 1024;
const MAX_CONTINUATION_TOKENS = 256; // A model without a chat template seldom stops by itself.
const FILL_THE_CONTEXT = -1;

const form = document.querySelector("#chat");
const transcript = document.querySelector("#transcript");
const notice = form.querySelector(".error");
const { model, key, message, send, stop, restart } = form.elements;

const REMOVED = "This model has been removed. Choose another to start a new chat.";
const WAIT = "Wait for the reply to end, or press Stop.";

let models = new Map();
let messages = [];
let running = null;

export function askForApiKey(needed) {
  setShown(key, needed, message);
}

// Offers the models that generate, each followed by its adapters, which have its template and load with it.
export function showChatModels(listed) {
  const withAdapters = (base) => [base, ...base.adapters.map(({ name }) => ({ ...base, name, base: base.name }))];
  const offered = listed.filter((each) => !poolingKind(each)).flatMap(withAdapters);
  models = new Map(offered.map((each) => [each.name, each]));
  drawModels();
}

// The chosen model stays chosen. If it is removed, it stays listed for as long as its conversation is on screen.
function drawModels() {
  const chosen = model.value;
  const options = [...models.values()].map(({ name, base }) => [base ? `${name} (adapter of ${base})` : name, name]);
  const isRemoved = !models.has(chosen) && transcript.hasChildNodes();
  if (isRemoved) options.push([`${chosen} (removed)`, chosen]);
  if (JSON.stringify(options) !== JSON.stringify([...model.options].map((option) => [option.textContent, option.value]))) {
    model.replaceChildren(...options.map(([text, name]) => new Option(text, name, false, name === chosen)));
  }
  if (isRemoved) setText(notice, REMOVED);
  else withdraw(REMOVED);
  const hint = models.get(model.value)?.chats ? "Say something" : "Text to continue";
  message.placeholder = options.length ? hint : "No model here generates text";
}

function withdraw(text) {
  if (notice.textContent === text) setText(notice, "");
}

function setRunning(controller) {
  running = controller;
  send.ariaDisabled = Boolean(running);
  setShown(stop, Boolean(running), message);
  withdraw(WAIT);
}

function newChat() {
  running?.abort();
  setRunning(null);
  messages = [];
  transcript.replaceChildren();
  setText(notice, "");
  drawModels();
}

// Keeps the end of the transcript in view across `change`, unless the reader has scrolled away from it.
function following(change) {
  const wasAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 2;
  change();
  if (wasAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

model.onchange = newChat;
stop.onclick = () => running.abort();
restart.onclick = () => {
  newChat();
  message.focus();
};

form.onsubmit = (event) => {
  event.preventDefault();
  if (!message.value.trim() || !models.has(model.value)) return;
  if (running) setText(notice, WAIT);
  else takeTurn(message.value.trim());
};

async function takeTurn(content) {
  const controller = new AbortController();
  const reasoning = el("p", "reasoning");
  const reply = el("p", "reply");
  const note = el("p", "hint", models.get(model.value).state === "ready" ? "waiting…" : "loading the model…");
  const turn = el("div", "turn", el("p", "question", content), reasoning, reply, note);
  message.value = "";
  setText(notice, "");
  setRunning(controller);
  transcript.append(turn);
  transcript.scrollTop = transcript.scrollHeight;
  message.scrollIntoView({ block: "nearest" }); // The first turn opens the transcript, which pushes the field down.
  const failure = await stream(content, controller.signal, { reasoning, reply, note }).catch((error) => error);
  if (running !== controller) return; // A new chat has begun.
  setRunning(null);
  const cause = failure && !controller.signal.aborted ? explain(failure) : "";
  if (failure && !reply.textContent && !reasoning.textContent) {
    turn.remove();
    message.value = `${content} ${message.value}`.trim();
    setText(notice, cause);
    return;
  }
  messages.push({ role: "user", content }, { role: "assistant", content: reply.textContent });
  if (failure) following(() => markCut(note, cause ? `Cut short. ${cause}` : "Stopped."));
}

async function stream(content, signal, { reasoning, reply, note }) {
  const { chats } = models.get(model.value);
  const prompt = chats ? { messages: [...messages, { role: "user", content }] } : { prompt: content };
  const body = { model: model.value, ...prompt, temperature: 0.7, stream: true, stream_options: { include_usage: true } };
  const path = chats ? "v1/chat/completions" : "v1/completions";
  const ask = (max_tokens) => request(path, { body: { ...body, max_tokens }, key: key.value.trim(), signal });
  const response = await ask(chats ? MAX_REPLY_TOKENS : MAX_CONTINUATION_TOKENS).catch((error) => {
    if (error.code !== "context_length_exceeded") throw error;
    return ask(FILL_THE_CONTEXT);
  });
  let ending = null;
  for await (const { choices, usage } of events(response)) {
    following(() => {
      for (const { delta, text, finish_reason } of choices) {
        if (delta?.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta?.content || text) reply.append(delta?.content ?? text);
        ending = finish_reason ?? ending;
      }
      if (!usage) setText(note, "");
      else if (ending === "length") markCut(note, `Cut short at the length limit. ${figures(usage)}`);
      else setText(note, figures(usage));
    });
  }
}

function figures({ completion_tokens, prompt_tokens, prompt_tokens_details }) {
  const cached = `${number(prompt_tokens_details.cached_tokens)} of ${number(prompt_tokens)} from cache`;
  return `${count(completion_tokens, "token")}; ${cached}`;
}

function markCut(note, text) {
  note.classList.add("cut");
  setText(note, text);
}

function explain(error) {
  if (error.status === 401) return key.value.trim() ? "The server does not accept this API key." : "Enter an API key.";
  if (error.code !== "context_length_exceeded") return error.message;
  const isConversation = messages.length > 0 && models.get(model.value)?.chats;
  return `${error.message} ${isConversation ? "Press New chat to start again." : "Shorten the message."}`;
}

// Polls the cluster and hands each answer to the page's parts.

import { call, keys } from "./api.js";
import { askForApiKey, showChatModels } from "./chat.js";
import { showDevices } from "./devices.js";
import { count, setText } from "./dom.js";
import { showEvents } from "./events.js";
import { showModels } from "./models.js";

const POLL_MS = 1500;
const PATIENCE_MS = 10000;

const signIn = document.querySelector("#sign-in");

function showConnection(text, kind) {
  const pill = document.querySelector("#connection");
  setText(pill, text);
  pill.dataset.kind = kind;
  document.querySelector("main").classList.toggle("stale", kind !== "ready");
}

function show(data) {
  const loaded = data.models.filter((model) => model.state === "ready").length;
  const nodes = new Set(data.devices.map((device) => device.node)).size;
  const hardware = `${count(data.devices.length, "device")} on ${count(nodes, "node")}`;
  const { ready, configured } = data.gateways;
  const gateways = configured > 1 ? ` · ${ready} of ${count(configured, "gateway")} ready` : "";
  setText(document.querySelector("#summary"), `${loaded} of ${count(data.models.length, "model")} loaded · ${hardware}${gateways}`);
  showModels(data);
  showDevices(data);
  showEvents(data);
  showChatModels(data.models);
  document.querySelector("main").hidden = false;
}

function askForAdminKey(complaint) {
  showConnection("locked", "unloaded");
  document.querySelector("main").hidden = true;
  signIn.hidden = false;
  setText(signIn.querySelector(".error"), complaint);
  signIn.elements.key.focus();
  return new Promise((resolve) => {
    signIn.onsubmit = (event) => {
      event.preventDefault();
      keys.admin = signIn.elements.key.value.trim();
      signIn.reset();
      signIn.hidden = true;
      resolve();
    };
  });
}

let needs;
for (;;) {
  try {
    needs ??= await call("dashboard/access");
    askForApiKey(needs.api_key);
    if (needs.admin_key && !keys.admin) await askForAdminKey("");
    if (!document.hidden) {
      show(await call("dashboard/data", { signal: AbortSignal.timeout(PATIENCE_MS) }));
      showConnection("live", "ready");
    }
  } catch (error) {
    if (error.status === 401) {
      await askForAdminKey("That is not the admin key.");
      continue;
    }
    showConnection(error.status ? error.message : "no answer; retrying", "failed");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}

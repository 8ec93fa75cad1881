// Polls the cluster and hands each answer to the page's parts.

import "./add.js";
import { call, keys, NoAnswer } from "./api.js";
import { askForApiKey, showChatModels } from "./chat.js";
import { showDevices } from "./devices.js";
import { setText } from "./dom.js";
import { showEvents } from "./events.js";
import { showKeys } from "./keys.js";
import { forgetUnanswered, showModels } from "./models.js";
import { keepPolling } from "./poll.js";
import { lock, refuseKey, unlock } from "./signin.js";
import { count } from "./wording.js";

const PATIENCE_MS = 10000;

const pill = document.querySelector("#connection");

function showConnection(text, kind, trouble = "") {
  setText(pill, text);
  pill.dataset.kind = kind;
  setText(document.querySelector("#trouble"), trouble);
  document.querySelector("main").classList.toggle("stale", kind !== "ready");
}

function show(data) {
  const loaded = data.models.filter((model) => model.state === "ready").length;
  const nodes = new Set(data.devices.map((device) => device.node)).size;
  const hardware = `${count(data.devices.length, "device")} on ${count(nodes, "node")}`;
  const { ready, configured } = data.gateways;
  const gateways = configured > 1 ? ` · ${ready} of ${count(configured, "gateway")} ready` : "";
  setText(document.querySelector("#summary"), `${loaded} of ${count(data.models.length, "model")} loaded · ${hardware}${gateways}`);
  if (pill.dataset.kind !== "ready") forgetUnanswered();
  showModels(data);
  showDevices(data);
  showKeys(data);
  showEvents(data);
  showChatModels(data.models);
}

async function poll() {
  const options = { key: keys.admin, signal: AbortSignal.timeout(PATIENCE_MS) };
  try {
    const needs = await call("dashboard/access", options); // A restart or a new configuration may change this.
    askForApiKey(needs.api_key);
    if (needs.admin_key && !options.key) {
      lock();
      showConnection("locked", "unloaded");
    } else {
      show(await call("dashboard/data", options));
      unlock();
      showConnection("live", "ready");
    }
  } catch (error) {
    if (error.status === 401) {
      refuseKey(options.key);
      showConnection("locked", "unloaded");
    } else if (error instanceof NoAnswer) {
      showConnection("offline", "failed", `${error.message} This page may be out of date, and keeps trying.`);
    } else {
      showConnection("not live", "failed", error.message);
    }
  }
}

keepPolling(poll);

"""The script of `helm test`. It waits for the server at MUNTIN_URL, then tries each pinned model and its adapters."""

import json
import os
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import yaml

PATIENCE = 240  # seconds, which is less than Helm's own limit of five minutes


def find_key():
    """Return a key without limits, or None. A keys file may hold only digests, or limit every key."""
    if key := os.environ.get("MUNTIN_API_KEYS", "").split(",")[0].strip():
        return key
    file = Path(os.environ.get("KEYS_FILE", ""))
    try:
        for entry in yaml.load(file.read_bytes(), yaml.BaseLoader) if file.is_file() else []:
            if entry.keys() == {"name", "key"}:
                return (entry["key"] if isinstance(entry["key"], str) else entry["key"][0]).strip()
    except (yaml.YAMLError, TypeError, AttributeError, LookupError):  # YAML's own message would quote the file.
        sys.exit("The keys file is wrong; the gateway's log has the cause.")
    return None


def call(path, body=None, key=None):
    headers = {"content-type": "application/json"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    request = Request(os.environ["MUNTIN_URL"] + path, body and json.dumps(body).encode(), headers)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as reply:
            return json.load(reply)
    except HTTPError as error:
        raise OSError(f"{path} answered {error.code}: {error.read().decode(errors='replace')}") from None


def wait_until_healthy():
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call("/health")
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(2)


def try_model(name, task, key):
    """Send the model a small request of its kind, and say what came back."""
    if task == "embed":
        (result,) = call("/v1/embeddings", {"model": name, "input": "Hello"}, key)["data"]
        return f"embedded a text in {len(result['embedding'])} dimensions"
    if task == "rerank":
        results = call("/v1/rerank", {"model": name, "query": "Hi", "documents": ["Hello"]}, key)["results"]
        return f"ranked {len(results)} document"
    reply = call("/v1/completions", {"model": name, "prompt": "Hello", "max_tokens": 1, "ignore_eos": True}, key)
    return f"generated {reply['usage']['completion_tokens']} token"


try:
    wait_until_healthy()
    key = find_key()
    if not key and "KEYS_FILE" in os.environ:
        print("The server is healthy. Nothing was generated, since this test can read no key that is without limits.")
        sys.exit()
    cards = call("/v1/models", key=key)["data"]
    print("models:", ", ".join(card["id"] for card in cards))
    tasks = {card["id"]: card.get("task") for card in cards}
    for pinned in sys.argv[1:]:
        for name in [pinned, *(card["id"] for card in cards if card.get("parent") == pinned)]:
            print(f"{name}: {try_model(name, tasks.get(pinned), key)}")
except OSError as error:
    sys.exit(str(error))

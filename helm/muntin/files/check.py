"""The script of `helm test`. It waits for the server at MUNTIN_URL, then has each pinned model generate a token."""

import json
import os
import sys
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

PATIENCE = 240  # seconds, which is less than Helm's own limit of five minutes


def call(path, body=None):
    headers = {"content-type": "application/json"}
    if key := os.environ.get("MUNTIN_API_KEYS", "").split(",")[0].strip():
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


try:
    wait_until_healthy()
    print("models:", ", ".join(model["id"] for model in call("/v1/models")["data"]))
    for name in sys.argv[1:]:
        reply = call("/v1/completions", {"model": name, "prompt": "Hello", "max_tokens": 1, "ignore_eos": True})
        print(f"{name}: generated {reply['usage']['completion_tokens']} token")
except OSError as error:
    sys.exit(str(error))

"""The script of `helm test`. It waits for the server at MUNTIN_URL, then has each pinned model generate a token."""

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


try:
    wait_until_healthy()
    key = find_key()
    if not key and "KEYS_FILE" in os.environ:
        print("The server is healthy. Nothing was generated, since this test can read no key that is without limits.")
        sys.exit()
    print("models:", ", ".join(model["id"] for model in call("/v1/models", key=key)["data"]))
    for name in sys.argv[1:]:
        reply = call("/v1/completions", {"model": name, "prompt": "Hello", "max_tokens": 1, "ignore_eos": True}, key)
        print(f"{name}: generated {reply['usage']['completion_tokens']} token")
except OSError as error:
    sys.exit(str(error))

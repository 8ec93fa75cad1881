"""Timed completions from any OpenAI-compatible server. `OPENAI_API_KEY`, if set, is sent as the bearer token."""

import json
import os
import random
import time
from dataclasses import dataclass
from itertools import pairwise
from urllib.request import Request, urlopen

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT_NEO = "EleutherAI/gpt-neo-125m"

_SILENT_SECONDS = 3600
"""How long a server may send nothing. The last of many long prompts can wait over ten minutes on a busy CPU."""


class BadReply(Exception):
    pass


@dataclass(frozen=True)
class Timing:
    sent: float
    chunks: list[float]  # when each chunk with a choice arrived
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int = 0
    text: str = ""

    @property
    def first_token(self) -> float:
        return self.chunks[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunks)]

    @property
    def whole(self) -> float:
        return self.chunks[-1] - self.sent


def tokens(count: int) -> list[int]:
    """Fresh ones, which no cache holds, and which any common vocabulary has."""
    return [random.randrange(300, 30_000) for _ in range(count)]


def _request(url: str, body: dict) -> Request:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    return Request(url, json.dumps(body).encode() if body else None, headers)


def call(url: str, **body: object) -> dict:
    with urlopen(_request(url, body), timeout=_SILENT_SECONDS) as reply:
        return json.load(reply)


def complete(url: str, model: str, prompt: list[int], count: int, **options: object) -> Timing:
    """A server that does not know `ignore_eos` may send fewer than `count` tokens."""
    body = {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True} | options
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    sent = time.perf_counter()
    chunks = []
    text = ""
    usage = None
    with urlopen(_request(f"{url}/v1/completions", body), timeout=_SILENT_SECONDS) as reply:
        for line in reply:
            if line.startswith((b"data: {", b"data:{")):
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise BadReply(f"its stream ended with {chunk['error']}")
                usage = chunk.get("usage") or usage
                if chunk.get("choices"):
                    chunks.append(time.perf_counter())
                    text += chunk["choices"][0].get("text") or ""
    if not chunks or not usage:
        raise BadReply("it did not stream a reply with its usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Timing(sent, chunks, len(prompt), usage["completion_tokens"], cached_tokens=cached, text=text)

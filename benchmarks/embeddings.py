"""Embedding speed through HTTP, against sentence-transformers in its own process, with PyTorch and with ONNX Runtime.

Each round starts `muntin serve`, measures it and stops it, and then runs each peer alone.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

from openai import OpenAI

from benchmarks.launched import launched

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_BATCH_SIZE = 32
SMALL_BATCH_SIZE = 8
"""Smaller batches than sentence-transformers' default have less padding, and stay in the processor's cache."""


def mixed_texts(count: int) -> list[str]:
    """Cut passages of 4 to 160 words out of Python's language reference. Each doubling of length is as likely."""
    words = [word for topic in sorted(topics) for word in topics[topic].split() if word.strip(".,").isalpha()]
    chance = random.Random(0)
    lengths = [round(4 * 40 ** chance.random()) for _ in range(count)]
    return [" ".join(words[(start := chance.randrange(len(words) - length)) : start + length]) for length in lengths]


def time_muntin(model: str, dtype: str, texts: list[str], call_sizes: list[int]) -> list[float]:
    """Return the seconds for each size of call. One OpenAI client sends its calls one after another."""
    args = {"models": [{"model": model, "pinned": True, "dtype": dtype}]}
    with launched(Path(__file__).parents[1], args) as server:
        client = OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused")
        tokens = client.embeddings.create(model=model, input=texts).usage.prompt_tokens
        print(f"{len(texts)} texts have {tokens} tokens.", file=sys.stderr)
        seconds = []
        for size in call_sizes:
            began = time.perf_counter()
            for start in range(0, len(texts), size):
                client.embeddings.create(model=model, input=texts[start : start + size])
            seconds.append(time.perf_counter() - began)
        return seconds


def time_peer(python: str, backend: str, model: str, texts: list[str], cases: list[dict[str, int]]) -> list[float]:
    job = json.dumps({"model": model, "backend": backend, "texts": texts, "cases": cases})
    command = [python, "-m", "benchmarks.embedding_peer"]
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    finished = subprocess.run(command, input=job, env=env, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"the {backend} peer failed:\n{finished.stderr[-4000:]}")
    return json.loads(finished.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--dtype", default="float32", help="Muntin's; the peers run in float32")
    parser.add_argument("--onnx-python", help="the Python of an environment with sentence-transformers[onnx]")
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = mixed_texts(options.texts)
    call_sizes = [DEFAULT_BATCH_SIZE, len(texts)]
    cases = [
        {"texts_per_call": size, "batch_size": batch_size}
        for batch_size in (DEFAULT_BATCH_SIZE, SMALL_BATCH_SIZE)
        for size in call_sizes
    ]
    peers = {"torch": sys.executable} | ({"onnx": options.onnx_python} if options.onnx_python else {})

    rates: defaultdict[tuple[str, int], list[float]] = defaultdict(list)  # by contestant and size of call
    for _ in range(options.rounds):
        for size, seconds in zip(call_sizes, time_muntin(options.model, options.dtype, texts, call_sizes), strict=True):
            rates["Muntin", size].append(len(texts) / seconds)
        for backend, python in peers.items():
            for case, seconds in zip(cases, time_peer(python, backend, options.model, texts, cases), strict=True):
                rates[f"{backend}, batches of {case['batch_size']}", case["texts_per_call"]].append(
                    len(texts) / seconds
                )
    for (name, size), rounds in sorted(rates.items(), key=lambda entry: entry[0][1]):
        ratio = median(rates["Muntin", size]) / median(rounds)
        each = " ".join(f"{rate:.0f}" for rate in rounds)
        print(f"calls of {size:4}  {name:22} {median(rounds):6.1f} texts/s ({each})  Muntin is {ratio:.2f}x")


if __name__ == "__main__":
    main()

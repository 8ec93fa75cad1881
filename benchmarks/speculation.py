"""What speculative decoding gains on one stream, and what the default costs where it cannot gain.

One `serve run` serves the same model under each setting, and the settings take turns at every request, so that all
meet the same noise. Peers take their turns too, and every other server is paused meanwhile.
A speed counts the reply's tokens over the request's whole time, which includes its prompt.
"""

import argparse
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import exp, log, sqrt
from statistics import mean, stdev
from urllib.request import Request, urlopen
from uuid import uuid4

from benchmarks.client import SMOLLM, tokens
from benchmarks.launched import LaunchedServer
from benchmarks.server import SPARE_SECONDS, URL, serving
from benchmarks.speculation_texts import CHATS, EDITS
from benchmarks.started import started

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FIRST_PEER_PORT = 8001
CATCH_UP_SECONDS = 1
"""For a server that has been paused to run its overdue timers."""
METHODS = ("off", "ngram", "draft_model")


@dataclass(frozen=True)
class Task:
    prompts: tuple[str, ...]
    max_tokens: int
    temperature: float = 0.0

    def bodies(self) -> list[dict]:
        """The sampling keys that a peer would default otherwise are given too."""
        sampling = {"temperature": self.temperature, "top_p": 1, "top_k": 0, "min_p": 0}
        return [
            {"messages": [{"role": "user", "content": prompt}], "max_tokens": self.max_tokens, "seed": seed, **sampling}
            for seed, prompt in enumerate(self.prompts)
        ]


TASKS = {
    "edit": Task(EDITS, max_tokens=512),
    "edit-0.7": Task(EDITS, max_tokens=512, temperature=0.7),
    "chat": Task(CHATS, max_tokens=128),
    "chat-0.7": Task(CHATS, max_tokens=128, temperature=0.7),
}


def _chats(streams: int, temperature: float) -> list[dict]:
    prompts = tuple(random.choices(CHATS, k=streams))
    return [body | {"ignore_eos": True} for body in Task(prompts, max_tokens=64, temperature=temperature).bodies()]


def _random_prompts(streams: int, temperature: float) -> list[dict]:
    sampling = {"max_tokens": 64, "temperature": temperature, "ignore_eos": True}
    return [{"prompt": tokens(32), "seed": seed, **sampling} for seed in range(streams)]


LOADS: dict[str, Callable[[int], list[dict]]] = {
    "chat": lambda streams: _chats(streams, temperature=0),
    "chat-1.0": lambda streams: _chats(streams, temperature=1),
    "random": lambda streams: _random_prompts(streams, temperature=0),
    "noise": lambda streams: _random_prompts(streams, temperature=2),
}


def _ask(url: str, model: str, body: dict) -> tuple[str, Counter[str]]:
    """Stream one reply, without help from any prefix cache. Return its text, and its counts with its seconds."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    uncached = {"cache_salt": uuid4().hex} if url == URL else {"cache_prompt": False}
    body = body | uncached | {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    sent = time.perf_counter()
    with urlopen(Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
        lines = list(reply)
    seconds = time.perf_counter() - sent
    chunks = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
    usage = chunks[-1]["usage"]
    details = usage.get("completion_tokens_details") or {}
    counts = {
        "seconds": seconds,
        "tokens": usage["completion_tokens"],
        "accepted": details.get("accepted_prediction_tokens", 0),
        "rejected": details.get("rejected_prediction_tokens", 0),
    }
    return text, Counter(counts)


@contextmanager
def _serving_each(model: str, settings: dict[str, dict], **keys: object) -> Iterator[LaunchedServer]:
    """Serve `model` under the name of each `speculative_config`, and let each answer once."""
    common = {"model": model, "pinned": True, "max_model_len": 2048, **keys}
    models = [{"name": name, "speculative_config": each, **common} for name, each in settings.items()]
    with serving({"models": models}) as process:
        for name in settings:
            _warm_up(URL, name)
        time.sleep(SPARE_SECONDS)
        yield LaunchedServer(process, port=8000)


def _warm_up(url: str, model: str) -> None:
    _ask(url, model, Task(("Count from one to ten.",), max_tokens=16).bodies()[0])


def _in_turn(names: list[str], turn: int) -> list[str]:
    return names[:: -1 if turn % 2 else 1]


def _speed(counts: Counter[str]) -> float:
    return counts["tokens"] / counts["seconds"]


def _drafts(counts: Counter[str]) -> str:
    drafted = counts["accepted"] + counts["rejected"]
    return f"{counts['accepted']:,} of {drafted:,} draft tokens accepted in {counts['tokens']:,} tokens"


def report_gains(options: argparse.Namespace) -> None:
    drafters = {"draft_model": {"model": options.drafter}}
    settings = {method: {"method": method, **drafters.get(method, {})} for method in options.methods}
    with ExitStack() as stack:
        peers = {}
        for port, (name, command) in enumerate(options.peer, start=FIRST_PEER_PORT):
            url = f"http://127.0.0.1:{port}"
            process = stack.enter_context(started(command.replace("{port}", str(port)), url))
            _warm_up(url, name)
            process.suspend()
            stack.callback(process.resume)
            peers[name] = url, process
        muntin = stack.enter_context(_serving_each(options.model, settings, num_tokens=4096))

        def ask(name: str, body: dict) -> tuple[str, Counter[str]]:
            if name in settings:
                return _ask(URL, name, body)
            url, process = peers[name]
            with muntin.paused():
                process.resume()
                reply = _ask(url, name, body)
                process.suspend()
            time.sleep(CATCH_UP_SECONDS)
            return reply

        for task, *names in options.task or [[task] for task in TASKS]:
            _report_gain(task, names or [*settings, *peers], ask)


def _report_gain(task: str, names: list[str], ask: Callable[[str, dict], tuple[str, Counter[str]]]) -> None:
    """Compare the speed and the replies of each setting or peer with those of the first."""
    totals: dict[str, Counter[str]] = {name: Counter() for name in names}
    for turn, body in enumerate(TASKS[task].bodies()):
        replies = {name: ask(name, body) for name in _in_turn(names, turn)}
        for name, (text, counts) in replies.items():
            totals[name].update(counts, same=text == replies[names[0]][0])
    for name, counts in totals.items():
        print(
            f"{task}, {name}: {_speed(counts):.1f} tokens/s, {_speed(counts) / _speed(totals[names[0]]):.2f}x; "
            f"{_drafts(counts)}; {counts['same']} of {len(TASKS[task].prompts)} replies as from {names[0]}",
            flush=True,
        )


def report_costs(options: argparse.Namespace) -> None:
    settings = {"off": {"method": "off"}, "ngram": {"method": "ngram"}}
    with _serving_each(options.model, settings):
        for streams in options.streams:
            for load in options.loads:
                _report_cost(load, streams, options.seconds)


def _report_cost(load: str, streams: int, seconds: float) -> None:
    """Send the same requests with and without drafts, in pairs of rounds, until the time is up."""
    log_ratios: list[float] = []
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(streams) as pool:
        while time.monotonic() < deadline or len(log_ratios) % 2:
            bodies = LOADS[load](streams)
            spent = {}
            for name in _in_turn(["off", "ngram"], len(log_ratios)):
                sent = time.perf_counter()
                replies = [pool.submit(_ask, URL, name, body) for body in bodies]
                totals[name] += sum((reply.result()[1] for reply in replies), Counter[str]())
                spent[name] = time.perf_counter() - sent
            log_ratios.append(log(spent["off"] / spent["ngram"]))
    print(
        f"{load}, {streams} streams: {exp(mean(log_ratios)):.3f}x ± {stdev(log_ratios) / sqrt(len(log_ratios)):.3f} "
        f"in {len(log_ratios)} pairs; {_drafts(totals['ngram'])}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    gains = parts.add_parser("gains", help="one stream, under each method")
    gains.add_argument("--model", default=TARGET)
    gains.add_argument("--drafter", default=SMOLLM)
    gains.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    gains.add_argument(
        "--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"), help="{port} stands for its port"
    )
    gains.add_argument(
        "--task",
        nargs="+",
        action="append",
        metavar=("TASK", "NAME"),
        help=f"one of {', '.join(TASKS)}, and the methods and peers that run it; by default, all run all",
    )
    gains.set_defaults(report=report_gains)
    costs = parts.add_parser("costs", help="the default against `off`, on replies that are hard to guess")
    costs.add_argument("--model", default=SMOLLM)
    costs.add_argument("--streams", nargs="+", type=int, default=[1, 16, 64])
    costs.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    costs.add_argument("--seconds", type=float, default=60, help="for each load and number of streams")
    costs.set_defaults(report=report_costs)
    options = parser.parse_args()
    options.report(options)


if __name__ == "__main__":
    main()

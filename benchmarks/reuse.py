"""The share of a common prefix that is served from the cache, on a sliding-window model and on a recurrent one.

The models are tiny and random, since the shares depend on neither the weights nor the machine. With `--peer`, another
server gets the same cases on the recurrent model.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.client import SMOLLM, call, complete, tokens
from benchmarks.launched import launched
from benchmarks.random_qwen3_5 import SHAPE
from benchmarks.started import started
from benchmarks.tiny import SMOLLM_VOCABULARY

ROOT = Path(__file__).parents[1]
LENGTH = 12_000
PEER_URL = "http://127.0.0.1:8001"
NARROW = {"vocab_size": SMOLLM_VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "eos_token_id": 2}
SMALL_CACHE = {"num_tokens": 32_768, "max_running_requests": 4, "max_model_len": 16_384}


def _write(folder: Path, config: transformers.PreTrainedConfig) -> str:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOLLM, name), folder / name)
    return str(folder)


def _sliding_window_config() -> transformers.PreTrainedConfig:
    """Five layers with a window, and one of full attention."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    return transformers.Gemma3TextConfig(**NARROW, **heads, num_hidden_layers=6, sliding_window=128)


def _recurrent_config() -> transformers.PreTrainedConfig:
    """Three recurrent layers and one of full attention, with the heads of Qwen3.5-0.8B."""
    return transformers.Qwen3_5TextConfig(**SHAPE | NARROW | {"num_hidden_layers": 4})


def _shares(url: str, model: str, between: Callable[[], None]) -> Iterator[tuple[str, float]]:
    """Run the cases one after another, and call `between` before each that starts on a new prompt."""

    def cached(prompt: list[int], reply: int = 4) -> int:
        return complete(url, model, prompt, reply).cached_tokens

    between()
    prompt = tokens(LENGTH)
    cached(prompt, reply=400)
    yield "a resend after a long reply", cached(prompt) / LENGTH
    yield "the next turn", cached(prompt + tokens(50)) / LENGTH

    for place, kept in {"in the last 40 tokens": LENGTH - 40, "at 85%": 10_200, "at 50%": 6000}.items():
        between()
        prompt = tokens(LENGTH)
        cached(prompt)
        yield f"an edit {place}", cached(prompt[:kept] + tokens(LENGTH - kept)) / kept

    between()
    system = tokens(6000)
    cached(system + tokens(6000))
    for user in ("second", "third"):
        yield f"a system prompt, for its {user} user", cached(system + tokens(6000)) / len(system)

    between()
    chats = [tokens(4000) for _ in range(6)]
    for chat in chats:
        cached(chat)
    yield "six chats in turn", sum(cached(chat + tokens(50)) for chat in chats) / sum(map(len, chats))


def _report(label: str, url: str, model: str, chats: int) -> None:
    def send_unrelated_chats() -> None:
        for _ in range(chats):
            complete(url, model, tokens(200), 4)

    print(f"{label}, with {chats} unrelated chats before each case")
    for case, share in _shares(url, model, between=send_unrelated_chats):
        print(f"  {case}: {share:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, nargs="+", default=[0, 40], help="short ones, before each case")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="COMMAND",
        help=f"a server to measure in Muntin's place, at {PEER_URL}; {{model}} stands for the model's folder",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        window = _write(Path(folder, "window"), _sliding_window_config())
        recurrent = _write(Path(folder, "recurrent"), _recurrent_config())
        for command in options.peer:
            with started(command.replace("{model}", recurrent), PEER_URL):
                for chats in options.chats:
                    _report(command, PEER_URL, recurrent, chats)
        if options.peer:
            return
        models = [
            {"name": "sliding-window", "model": window, **SMALL_CACHE},
            {"name": "recurrent", "model": recurrent},
            {"name": "recurrent-small-cache", "model": recurrent, **SMALL_CACHE},
        ]
        with launched(ROOT, {"elastic_cache": False, "models": models}) as server:
            url = f"http://127.0.0.1:{server.port}"
            for name in (model["name"] for model in models):
                for chats in options.chats:
                    _report(name, url, name, chats)
                print(f"  its cache: {call(f'{url}/v1/cache/status?model={name}')['geometry']}")
                call(f"{url}/v1/models/unload", model=name)


if __name__ == "__main__":
    main()

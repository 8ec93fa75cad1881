"""Routing traces for the expert cache: a made-up one with drift and long prompts, and one from a trained model."""

import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TRAINED_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHUNK_ROWS = 128


class RoutedStep(NamedTuple):
    counts: NDArray[Any]  # [layer, expert]: the rows that chose it
    rows: int


def drifting_trace(
    layers: int,
    experts: int,
    top_k: int,
    *,
    steps: int,
    seed: int,
    prompt_rows: int = 1024,
    skew: float = 1.0,
    stickiness: float = 0.5,
    requests: int = 1,
    topic_steps: int = 200,
) -> list[RoutedStep]:
    """Decode `requests` at a time, under preferences that drift slowly and change at once with each new prompt.

    A token's scores are its layer's lasting preferences, its topic's, and noise. `skew` scales the first two, and
    `stickiness` is the correlation of the noise from token to token.
    """
    luck = np.random.default_rng(seed)
    lasting = luck.normal(size=(layers, experts))
    noise = luck.normal(size=(requests, layers, experts))
    trace = []
    for step in range(steps):
        if step % topic_steps == 0:
            topic = luck.normal(size=(layers, experts))
            for _ in range(prompt_rows // CHUNK_ROWS):
                scores = skew * (lasting + topic) / 2 + luck.normal(size=(CHUNK_ROWS, layers, experts))
                trace.append(_routed(scores.argsort()[..., -top_k:], experts))
        topic = _drifted(topic, 0.995, luck)
        noise = _drifted(noise, stickiness, luck)
        trace.append(_routed((skew * (lasting + topic) / 2 + noise).argsort()[..., -top_k:], experts))
    return trace


def trained_trace(choices: list[NDArray[Any]], experts: int, prompt_rows: int, requests: int) -> list[RoutedStep]:
    """Replay documents, `requests` at a time: the start of each as its prompt, and the rest token by token."""
    trace = []
    for first in range(0, len(choices), requests):
        documents = choices[first : first + requests]
        for document in documents:
            trace += [_routed(document[at : at + CHUNK_ROWS], experts) for at in range(0, prompt_rows, CHUNK_ROWS)]
        trace += [_routed(rows, experts) for rows in np.stack(documents, axis=1)[prompt_rows:]]
    return trace


def record_choices(tokens: int) -> tuple[list[NDArray[Any]], int]:
    """Return the trained model's choices for some documents, each [token, layer, choice], and its experts a layer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TRAINED_MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(TRAINED_MODEL, dtype=torch.bfloat16)
    chosen: list[torch.Tensor] = []

    def note_choices(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        (weight,) = router.parameters()
        chosen.append((inputs[0].flatten(0, -2) @ weight.T).float().topk(model.config.num_experts_per_tok).indices)

    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_pre_hook(note_choices)
    documents = []
    for text in _documents():
        with torch.no_grad():
            model.model(tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids)
        documents.append(torch.stack(chosen, dim=1).numpy())
        chosen.clear()
    return documents, model.config.num_local_experts


def _documents() -> Iterator[str]:
    """Yield prose, code and data in turn, from Python's own library."""
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    for topic, module in (("execmodel", "argparse"), ("specialnames", "heapq"), ("formatstrings", "tarfile")):
        yield topics[topic]
        yield (library / f"{module}.py").read_text()[-12_000:]
    yield (library / "LICENSE.txt").read_text()
    yield json.dumps([{"id": index, "square": index**2, "hex": hex(7919 * index)} for index in range(400)])


def _drifted(values: NDArray[Any], correlation: float, luck: np.random.Generator) -> NDArray[Any]:
    return np.asarray(correlation * values + (1 - correlation**2) ** 0.5 * luck.normal(size=values.shape))


def _routed(choices: NDArray[Any], experts: int) -> RoutedStep:
    """Count choices of [row, layer, choice]."""
    counts = [np.bincount(layer.ravel(), minlength=experts) for layer in choices.swapaxes(0, 1)]
    return RoutedStep(np.stack(counts), rows=len(choices))

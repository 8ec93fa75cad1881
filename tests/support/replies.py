"""Runs a reply through a model's parser, and samples one from its grammar, without an engine."""

import json
import random
from dataclasses import replace

import numpy as np

from cluster.serving.choice import ChoiceBuilder
from cluster.serving.messages import Generation, PartKind
from workers.engine.grammars import GrammarCompiler
from workers.messages import FinishReason, RequestOutput

VOCABULARY = 300


def task_for(model, chat):
    return model._build_tasks(Generation([chat]))[0]  # without the grammar's trial, which takes a process


def read(model, chat, reply, finish=FinishReason.STOP, stops=(), step=10_000):
    """Parse a reply in outputs of `step` tokens, and return the whole choice."""
    tokens = model.tokenizer.encode(reply, 10_000) if isinstance(reply, str) else reply
    builder, parts = ChoiceBuilder(0, model, task_for(model, chat), stops), []
    for start in range(0, len(tokens) + 1, step):
        builder.add(
            RequestOutput("", tokens[start : start + step], [], 0, finish if start + step > len(tokens) else None)
        )
        choice = builder.take()
        for part in choice.parts:
            part.append_to(parts)
        if builder.finished:
            return replace(choice, parts=parts)


def calls_in(choice):
    return [(part.name, json.loads(part.text)) for part in choice.parts if part.kind is PartKind.CALL]


def is_json(text):
    try:
        return json.loads(text) is not None
    except ValueError:
        return False


def sample_reply(model, folder, chat, seed):
    """Sample a reply that the grammar allows. Markers and punctuation are favoured, or it would never end."""
    request, generator = task_for(model, chat).request, random.Random(seed)
    matcher, tokens = GrammarCompiler(folder).make(request), []
    liked = {*model.tokenizer.added.values(), *(1 + byte for byte in b'"}]</think>')}
    weights = np.array([(40.0 if token in liked else 1.0) * (token != 0 or 0.3) for token in range(VOCABULARY)])
    while not tokens or tokens[-1] not in request.stop_tokens:
        allowed = np.flatnonzero(~matcher.forbidden(VOCABULARY))
        assert not matcher.failed and len(tokens) < 5000
        tokens += generator.choices(allowed.tolist(), weights[allowed])
        matcher.advance(tokens[-1])
    return replace(read(model, chat, tokens), tokens=tokens)


def prompt_of(model, chat):
    return model.detokenize(model.tokenize(chat, False))

"""Judges an engine with an FP8 KV cache by transformers, whose keys and values are rounded by torch."""

import os
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support import oracle
from tests.support.engines import generate, rebuild
from tests.support.models import tokens

FP8 = "float8_e4m3fn"


class _RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        def rounded(numbers):
            scales = [numbers.abs().amax(dim=-1, keepdim=True) / level for level in (240, *range(256, 449, 32))]
            tries = torch.stack([(numbers / scale).to(torch.float8_e4m3fn).float() * scale for scale in scales])
            best = (tries - numbers).norm(dim=-1, keepdim=True).argmin(dim=0, keepdim=True)
            return tries.take_along_dim(best, dim=0)[0]

        return super().update(rounded(keys), rounded(values), *arguments, **options)


@cache
def _model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def check(folder, prompt, reply, reported):
    """The scores are far nearer to those with rounding than to those without. A tie may round either way."""
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):  # The new name is recent.
        ids = torch.tensor([prompt + reply[:-1]])
        model = _model(folder)
        logits = model(ids, past_key_values=_RoundingCache(config=model.config), logits_to_keep=len(reply)).logits[0]
    rounded, plain = (
        each[range(len(reply)), reply] for each in (logits.log_softmax(-1), oracle.logprobs(folder, prompt, reply))
    )
    assert (torch.tensor(reported) - rounded).abs().mean() < (plain - rounded).abs().mean() / 5


def generate_and_check(engine, folder, prompt, count):
    (output,) = generate(engine, [prompt], count)
    check(folder, prompt, output.tokens, [each.chosen for each in output.logprobs])
    return output.cached_tokens


@contextmanager
def host_tier():
    descriptor = os.memfd_create("tier")
    try:
        os.ftruncate(descriptor, 64 << 20)
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


def check_hits_rebuilds_and_the_tier(start, folder, length):
    """`start(**options)` runs an engine on `folder`."""
    prompt = tokens(length, seed=length)
    whole_pages = (length - 1) // 16 * 16
    with host_tier() as tier:
        with start(kv_cache_dtype=FP8, host_tier=tier) as engine:
            kept = length // 16 + 8
            for pool in engine.cache.pools.all:  # The prompt takes pages that a shrink must move.
                pool._free.sort(key=lambda page: page >= kept)
            assert generate_and_check(engine, folder, prompt, 6) == 0
            assert rebuild(engine, full_pages=kept, window_pages=engine.cache.geometry.window_pages).moved_pages
            assert generate_and_check(engine, folder, prompt, 6) == whole_pages
        with start(kv_cache_dtype=FP8, host_tier=tier) as engine:
            assert generate_and_check(engine, folder, prompt, 6) == whole_pages
        with start(host_tier=tier) as engine:
            assert generate(engine, [prompt], 1)[0].cached_tokens == 0

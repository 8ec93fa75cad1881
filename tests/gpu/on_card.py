"""What only a GPU can show. Needs no pytest, since the GPU benchmark uses it."""

import os
from pathlib import Path

import torch

from tests.support.engines import generate_and_check, rebuild, running
from tests.support.models import tokens
from workers.spec import DeviceKind


def check_that_a_shrink_returns_memory(folder):
    """The driver gets back what the cache gives up, the last short slab's share too, and the graphs go on."""
    with running(folder, kind=DeviceKind.GPU, num_tokens=1 << 19) as engine:
        torch.cuda.empty_cache()
        large = engine.cache.geometry
        before = torch.cuda.memory_reserved()
        rebuild(engine, full_pages=large.full_pages // 4)
        returned = before - torch.cuda.memory_reserved()
        assert abs(returned / (0.75 * large.bytes) - 1) < 0.05, f"{returned:,} of {large.bytes:,} bytes came back"
        generate_and_check(engine, folder, [tokens(20, seed=0)], 8)


def check_the_pinned_host_tier(folder):
    """A prompt that one engine computed is served to the next from the host tier, and the reply is still right."""
    prompt = tokens(300, seed=0)
    with open(os.memfd_create("tier"), "wb") as file:
        file.truncate(8 << 20)
        for cached in (0, 288):
            with running(folder, kind=DeviceKind.GPU, host_tier=Path(f"/proc/self/fd/{file.fileno()}")) as engine:
                (output,) = generate_and_check(engine, folder, [prompt], 8)
                assert output.cached_tokens == cached

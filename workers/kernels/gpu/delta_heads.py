"""What the decode and the prefill kernels of the gated delta rule share: where a head's inputs and its state lie.

A row of `convolved` holds the queries, the keys and the values, and a row of `rates` the b of each value head and then
its a. `slots` holds the addresses of each row's source and target. A state is [key_dim, value_dim].
"""

from functools import cache

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.rowwise import softplus
from workers.kernels.interface import DeltaRuleLayer
from workers.kernels.transfer import upload

_LEAST_LOG_DECAY = tl.constexpr(-30.0)
"""A token that keeps less of the state keeps as good as nothing. Lower values would cost a chunk's sums digits."""


def head_arguments(layer: DeltaRuleLayer, device: torch.device) -> dict[str, object]:
    """Return the arguments by which a kernel finds a value head's query, key and value in `convolved`."""
    return {
        "key_head_of": _table(layer.heads.key_head_of, device),
        "CHANNELS": layer.channels,
        "HEADS": len(layer.heads.value_heads),
        "KEYS": len(layer.heads.key_heads) * layer.key_dim,  # the channels of all keys, or of all queries
        "KEY_DIM": layer.key_dim,
        "VALUE_DIM": layer.value_dim,
    }


@cache
def _table(values: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Keep a small table on the device. The pass that comes before a graph's capture uploads it."""
    return upload(values, device).int()


@triton.jit
def load_rates(
    rates: tl.tensor,  # points to the rows
    head: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Return beta and the logarithm of the decay."""
    beta = 1 / (1 + tl.exp(-tl.load(rates + head).to(tl.float32)))
    step = softplus(tl.load(rates + HEADS + head).to(tl.float32) + tl.load(dt_bias + head))
    log_decay = -tl.load(decay_rates + head) * step
    return beta, tl.where(log_decay < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, log_decay)  # unlike a maximum, keeps a NaN

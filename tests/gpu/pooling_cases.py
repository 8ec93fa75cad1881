"""Work for the kernels of a model that has no KV cache. See `tests.gpu.cases`."""

from dataclasses import replace
from functools import partial

import torch

from workers.kernels.interface import AttentionHeads
from workers.kernels.packing import Weights
from workers.model.sharding import HeadShard

STEPS = [(3, 141, 1, 64), (5, 1, 18), (1,)]
"""The inputs' lengths: more than a tile beside short ones, a padded step, and a single token."""


def uncached_attention(rig, head_dim, heads=range(2), group_size=1, is_causal=False, window=None, extras=False):
    """With `extras`: RoPE, norms, sinks and a soft cap. Two inputs overflow, on either side of the longest."""
    kernels = rig.start_uncached()
    kv_heads = range(heads[0] // group_size, heads[-1] // group_size + 1)
    layer = AttentionHeads(
        heads=HeadShard(heads, kv_heads, group_size),
        head_dim=head_dim,
        scale=head_dim**-0.5,
        window=window,
        is_causal=is_causal,
    )
    if extras:
        norms = {name: rig.norm(head_dim) for name in ("query_norm", "key_norm", "value_norm")}
        rope = {name: rig.cos_sin(head_dim) for name in ("query_cos_sin", "key_cos_sin")}
        layer = replace(layer, **norms, **rope, soft_cap=2.0, sinks=rig.random(len(heads), scale=2))
    qkv = rig.inputs(len(heads) + 2 * len(kv_heads), head_dim)
    qkv[[0, 144]] = torch.nan
    return rig.run_inputs(lambda: kernels.attend_uncached(kernels.look_up(qkv), layer), len(heads) * head_dim, STEPS)


def encoder_embedding(rig, width=72):
    """Token types and positions are added, and the normed sum stays in float32."""
    kernels = rig.start_uncached()
    vocabulary = range(5, 200)
    table = kernels.matrix([Weights(rig.random(len(vocabulary), width))])
    tables = {"positions": rig.inputs(width), "token_types": rig.random(2, width)}
    norm = rig.norm(width, centred=True)

    def forward():
        normed = kernels.norm_residual(kernels.embed(table, vocabulary, 1.0, **tables), norm)
        assert normed.dtype is torch.float32
        return normed

    return rig.run_inputs(forward, width, STEPS)


POOLING_CASES = {
    "uncached-32": partial(uncached_attention, head_dim=32),
    "uncached-64-extras-uneven-shard": partial(
        uncached_attention, head_dim=64, heads=range(2, 5), group_size=3, extras=True
    ),
    "uncached-80-causal-window": partial(uncached_attention, head_dim=80, is_causal=True, window=33),
    "uncached-128-causal-extras": partial(uncached_attention, head_dim=128, group_size=2, is_causal=True, extras=True),
    "uncached-512": partial(uncached_attention, head_dim=512, heads=range(1)),
    "encoder-embedding": encoder_embedding,
}

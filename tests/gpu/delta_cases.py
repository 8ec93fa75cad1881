"""Work for the kernels of Gated DeltaNet, in the form of `tests.gpu.cases`."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from tests.gpu.rig import SLOTS, STATE_POOL, with_spans
from workers.batch import NO_PAGE_CHANGES, NO_STATE, Batch, RowStates
from workers.kernels.interface import DeltaRuleLayer
from workers.model.sharding import DeltaHeadShard

STATE_SLOTS = 11
_TOKENS_PER_STEP = 150


class Work(NamedTuple):
    """One request's part of a step."""

    source: int
    segments: dict[int, int]  # the rows that go to each target, in order


STEPS = [
    [Work(NO_STATE, {4: 2})],  # shorter than the history
    # More than a tile and than a chunk, which ends in the slot where it began. Beside it, a first token alone.
    [Work(4, {0: 70, 8: 1, 4: 66}), Work(NO_STATE, {7: 2}), Work(NO_STATE, {1: 1})],
    # These are padded, and padding names slot 0. It holds a snapshot, which two requests read.
    [Work(4, {5: 2, 9: 1, 4: 17}), Work(0, {7: 1}), Work(0, {1: 1, 2: 2})],
    [Work(4, {4: 1, 10: 1}), Work(7, {7: 1}), Work(8, {1: 3})],
    [Work(10, {4: 1}), Work(7, {3: 1}), Work(1, {1: 1})],
    [Work(9, {4: 1})],
]
"""No step writes slot 6."""


def layer_of(rig, key_head_of, key_dim, value_dim, taps=4, slots=STATE_SLOTS):
    """Start a back end, and return it with a layer of random weights. Its heads forget at very different rates."""
    heads = len(key_head_of)
    shard = DeltaHeadShard(range(heads), key_heads=range(max(key_head_of) + 1), key_head_of=tuple(key_head_of))
    channels = shard.channels(key_dim, value_dim)
    kernels = rig.start_recurrent((heads, key_dim, value_dim), (taps - 1, channels), slots=slots)
    layer = DeltaRuleLayer(
        heads=shard,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=rig.random(taps, channels, scale=0.5),
        decay_rates=torch.linspace(-7, 1, heads, device=rig.device).exp(),
        dt_bias=rig.random(heads),
        norm=replace(rig.norm(value_dim), epsilon=0.01),  # A small one would magnify heads whose terms have cancelled.
        state=rig.layout.region(1, 0),
        history=rig.layout.region(1, 1),
    )
    return kernels, layer


def batch_of(step, first_token=0, slots=SLOTS):
    """Return a step's batch. Its tokens count its rows."""
    targets = [np.repeat(list(work.segments), list(work.segments.values())) for work in step]
    sources = [[work.source, *each[:-1]] for work, each in zip(step, targets, strict=True)]
    lengths = list(map(len, targets))
    rows = np.arange(sum(lengths), dtype=np.int32)
    return Batch(
        tokens=first_token + rows,
        positions=np.zeros_like(rows),
        slots=slots[: len(step)].repeat(lengths),
        sampled=rows,
        page_changes=NO_PAGE_CHANGES,
        states=RowStates(np.concatenate(sources, dtype=np.int32), np.concatenate(targets, dtype=np.int32)),
    )


def delta_rule(rig, key_head_of, key_dim, value_dim, taps=4, alter=None):
    """Return the outputs and then, unless the inputs are altered, what every slot holds in the end."""
    kernels, layer = layer_of(rig, key_head_of, key_dim, value_dim, taps)
    width = len(key_head_of) * value_dim
    projected = rig.inputs(layer.channels + width + 2 * len(key_head_of))
    if alter:
        alter(projected[_TOKENS_PER_STEP:], layer)  # from the long step on
    batches = [batch_of(step, first_token=_TOKENS_PER_STEP * number) for number, step in enumerate(STEPS)]
    outputs = rig.run_cached(lambda: kernels.gated_delta_rule(kernels.look_up(projected), layer), width, batches)
    # Where a row's terms cancel, their rounding errors do not. A further column makes them count against all rows.
    largest = outputs.nan_to_num(0, 0, 0).abs().max()
    outputs = torch.cat([outputs, largest.expand(len(outputs), 1)], dim=1)
    if alter:
        return outputs
    slots = torch.stack([rig.storage.pools[STATE_POOL].page(slot) for slot in range(STATE_SLOTS)])
    slots = functional.pad(slots, (0, -slots.shape[1] % (width + 1)))
    return torch.cat([outputs, slots.view(-1, width + 1)])


def _overflow(projected, layer):
    """Spoil each head in another way, in the middle of a chunk. The outputs and snapshots before that stay whole."""
    heads = len(layer.heads.value_heads)
    projected[20, 0] = torch.nan  # A query spoils no state.
    projected[80, heads * layer.key_dim] = torch.inf  # a key
    projected[90, layer.channels - 3 * layer.value_dim] = torch.nan  # a value
    projected[100, -heads - 2] = torch.nan  # b
    projected[110, -1] = torch.nan  # a
    projected[30, -1] = torch.inf  # This one only clears the state.


def _repeat_the_key(projected, layer):
    """Give every token the same key, and let it replace what the state has for that key."""
    heads = len(layer.heads.value_heads)
    keys = 2 * len(layer.heads.key_heads) * layer.key_dim
    projected[:, :keys] = projected[0, : keys // 2].repeat(2)
    projected[:, -2 * heads : -heads] = 8
    projected[:, -heads:] = -8


DELTA_CASES = {
    "delta-rule-uneven-shard": partial(delta_rule, key_head_of=(0, 1, 1), key_dim=24, value_dim=40),
    "delta-rule-2-taps": partial(delta_rule, key_head_of=(0, 1, 0), key_dim=32, value_dim=24, taps=2),
    "delta-rule-16-taps": partial(delta_rule, key_head_of=(0, 0), key_dim=16, value_dim=16, taps=16),
    "delta-rule-overflow": partial(delta_rule, key_head_of=range(4), key_dim=16, value_dim=16, alter=_overflow),
    "delta-rule-equal-keys": partial(delta_rule, key_head_of=(0,), key_dim=16, value_dim=16, alter=_repeat_the_key),
    "delta-rule-spans": partial(with_spans, case=delta_rule, max_span=31, key_head_of=(0,), key_dim=24, value_dim=40),
    "delta-rule-128-spans": partial(
        with_spans, case=delta_rule, max_span=31, key_head_of=(0, 0), key_dim=128, value_dim=128
    ),
    "delta-rule-128": partial(delta_rule, key_head_of=(0, 0), key_dim=128, value_dim=128),
}

"""Times a Gated DeltaNet layer, between its projections, at the published shapes and beside the card's roofline."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.gpu.card import IS_REAL, Card, size
from benchmarks.gpu.jobs import Job
from tests.gpu.delta_cases import Work, batch_of, layer_of
from tests.gpu.rig import STATE_POOL, Rig
from workers.kernels.gpu.device_batch import BatchArrays, DeviceBatch
from workers.kernels.gpu.needs import STATE_CHUNK_ROWS

KEY_HEADS = size(16, 1)
HEAD_DIM = size(128, 16)
VALUE_HEADS = (16, 32, 64) if IS_REAL else (2,)

BATCHES = [(1, 1), (32, 1), (256, 1), (1, 512), (8, 1024), (1, 8192)] if IS_REAL else [(2, 1), (1, 70)]
"""Requests, and how many tokens each computes."""


def jobs() -> Iterator[Job]:
    for heads in VALUE_HEADS:
        yield Job(f"time kernel delta rule, {heads} value heads on {KEY_HEADS}", partial(_time, heads))


def _time(heads: int) -> None:
    card = Card()
    rig = Rig(card.dtype)
    slots = max(requests for requests, _ in BATCHES)
    key_head_of = [head * KEY_HEADS // heads for head in range(heads)]
    kernels, layer = layer_of(rig, key_head_of, key_dim=HEAD_DIM, value_dim=HEAD_DIM, slots=slots)
    states = rig.storage.pools[STATE_POOL]
    for slot in range(slots):
        states.page(slot).zero_()

    for requests, rows in BATCHES:
        batch = batch_of([Work(slot, {slot: rows}) for slot in range(requests)], slots=np.arange(requests))
        arrays = BatchArrays.of(batch, kernels.page_tables)
        device_batch = DeviceBatch(arrays.shape, kernels.page_tables, max_length=rows)
        device_batch.fill(arrays)
        projected = card.random(len(batch), layer.channels + heads * HEAD_DIM + 2 * heads)
        work = partial(kernels.gated_delta_rule, projected, layer)
        outputs = kernels.run(work, device_batch)  # The kernels keep this batch for later calls.
        assert torch.isfinite(outputs).all()

        moved_bytes = 2 * requests * states.page(0).nbytes + projected.nbytes + outputs.nbytes
        flops = len(batch) * heads * HEAD_DIM * (6 * HEAD_DIM + (8 * STATE_CHUNK_ROWS if rows > 1 else 0))
        label = f"prefill of {requests} x {rows:,} tokens" if rows > 1 else f"decode of {requests} requests"
        card.report(label, card.seconds(work), moved_bytes, flops)
        for name, seconds in card.trace(work).seconds_by_kernel.most_common(4) if IS_REAL else ():
            print(f"    {1e6 * seconds:9,.1f} us  {name[:90]}")

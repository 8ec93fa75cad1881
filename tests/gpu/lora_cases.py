"""Work for the LoRA kernels, over plain and packed matrices. See `tests.gpu.cases`."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from tests.gpu.matrix_cases import CLAMPED, FORMATS, random_weights
from workers.batch import NO_ADAPTER
from workers.kernels.interface import LoRAWeights
from workers.model.lora import ADAPTER_SLOTS

LAST_SLOT = ADAPTER_SLOTS - 1


def random_update(rig, table, rank, inputs, outputs, first_output=0):
    a, b = rig.random(rank, inputs, scale=inputs**-0.5), rig.random(outputs, rank, scale=rank**-0.5)
    return LoRAWeights(table=table, a=a.cpu(), b=b.cpu(), first_output=first_output)


def _batch(rig, rows_by_slot, sampled=slice(None)):
    """Return a batch of one request for each adapter."""
    batch = rig.whole_inputs(list(rows_by_slot.values()))
    adapters = np.array(list(rows_by_slot), np.int32)[batch.slots]
    return replace(batch, sampled=batch.sampled[sampled], adapters=adapters if adapters.max() != NO_ADAPTER else None)


def fused_parts(rig, inputs, sizes, packing=None, gated=False):
    """Each adapter has other ranks, and leaves out other parts. Between steps, adapters are replaced and removed."""
    kernels = rig.start_uncached()
    parts = [random_weights(rig, packing, size, inputs) for size in sizes]
    matrix = kernels.matrix(parts[1:], gate=parts[0]) if gated else kernels.matrix(parts)
    table = kernels.lora_table(matrix)
    rows = rig.inputs(inputs)
    rows[9] = torch.nan

    def set_ranks(slot, ranks):
        places = zip(ranks, sizes, accumulate(sizes, initial=0), strict=False)
        updates = [random_update(rig, table, rank, inputs, size, first) for rank, size, first in places if rank]
        kernels.set_adapter(slot, updates)

    def batches():
        set_ranks(0, [4, 4, 4])
        set_ranks(3, [0, 21])
        yield _batch(rig, {NO_ADAPTER: 2, 0: 37, 3: 5, LAST_SLOT: 1})
        yield _batch(rig, {NO_ADAPTER: 1, 0: 1, 3: 9})
        set_ranks(0, [1])
        set_ranks(LAST_SLOT, [0, 40, 16])
        set_ranks(3, [])
        yield _batch(rig, {0: 2, 3: 1, LAST_SLOT: 8})
        yield _batch(rig, {NO_ADAPTER: 4})

    def forward():
        return kernels.linear(kernels.look_up(rows), matrix, CLAMPED if gated else None, table)

    return rig.run_uncached(forward, sizes[1] if gated else sum(sizes), batches())


def many_adapters_and_a_head(rig, width=64):
    """A step has more adapters than a launch has programs for, and the second layer takes only the sampled rows."""
    kernels = rig.start_uncached()
    first, head = (kernels.matrix([random_weights(rig, None, width, width)]) for _ in range(2))
    tables = kernels.lora_table(first), kernels.lora_table(head)
    rows = rig.inputs(width + 8)
    for slot in range(12):
        kernels.set_adapter(slot, [random_update(rig, table, 1 + slot, width, width) for table in tables])

    def forward():
        hidden_states = kernels.linear(kernels.columns(kernels.look_up(rows), range(width)), first, lora=tables[0])
        return kernels.linear(kernels.select_sampled(hidden_states), head, lora=tables[1])

    batches = [
        _batch(rig, dict.fromkeys(range(12), 2), sampled=slice(None, None, 3)),
        _batch(rig, {5: 40}, sampled=slice(0)),
        _batch(rig, {NO_ADAPTER: 7, 2: 1, 11: 40}, sampled=[47, 6, 7, 8]),
    ]
    return rig.run_uncached(forward, width, batches)


LORA_CASES = {
    "lora-fused": partial(fused_parts, inputs=1056, sizes=(136, 24, 24)),
    "lora-odd-sizes": partial(fused_parts, inputs=77, sizes=(5, 131, 9)),
    "lora-gated-packed": partial(fused_parts, inputs=256, sizes=(48, 48), packing=FORMATS["Q4_K"], gated=True),
    "lora-act-order": partial(fused_parts, inputs=128, sizes=(16, 8), packing=FORMATS["gptq-act-order"]),
    "lora-many-and-head": many_adapters_and_a_head,
}

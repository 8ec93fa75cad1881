"""LoRA updates to a linear layer, for a step whose rows have different adapters.

Two instructions come before the layer's own. `shrink` multiplies the rows by their adapter's A, which gives their
latents, and `expand` multiplies those by B. The layer's epilogue adds the result, whatever format its weights have.

The tape never changes, so the kernels find all else through two addresses, and `adapters` writes what is there:

- `op.lora` is the layer's table: how many adapters it has, and then for each slot the address of an entry, or 0.
- `op.lora_plan` lists the step's runs. A run is one tile of rows that have the same adapter.
"""

from typing import NamedTuple

from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    elements,
    floats,
    load,
    operands,
    per_word,
    prefetch,
    reduce_sum,
    store,
)
from workers.kernels.cpu.tape import Instruction
from workers.kernels.cpu.tile import COLUMNS, Tile, accumulate, accumulate_lanes, by_rows, store_tile, tile_columns

# The fields of a plan.
RUN_COUNT = 0
FIRST_ADAPTED_ROW = 1  # The base model's rows come before all others.
LATENTS = 2  # the address of [rows, rank] operands
LATENT_STRIDE = 3
RUNS = 4  # where they begin; each is a first row, a number of rows and a slot
RUN_SIZE = 3

# The fields of an entry.
A = 0  # the address of the A of all its updates, as [pair of ranks, vector along the inputs, rank, lane]
RANK = 1  # the sum of theirs, each of which is padded to an even number
UPDATE_COUNT = 2
UPDATES = 3  # where they begin

# The fields of an update.
B = 0  # the address of [panel, word along the rank, column]
FIRST_PANEL = 1  # of those that its outputs reach into
STOP_PANEL = 2
FIRST_LATENT = 3
UPDATE_RANK = 4
UPDATE_SIZE = 5

TASKS_PER_THREAD = 2
PREFETCH_BYTES = 4096


class _RunPart(NamedTuple):
    """One task: a part of the ranks or of the outputs of one run."""

    first_row: int
    rows: int
    entry: Pointer  # at address 0 if the run's adapter leaves this layer alone
    latents: Pointer
    latent_stride: int
    part: int
    parts: int


@kernel
def is_idle(op: Instruction) -> bool:
    """Say whether no row of this step can get an update at this layer."""
    return not (addresses(op.lora_plan)[RUN_COUNT] and addresses(op.lora)[0])


@kernel
def first_updated_row(op: Instruction, stop: int) -> int:
    """Return the first row that a linear layer has an update for, or `stop` if there is none."""
    return stop if not op.lora or is_idle(op) else addresses(op.lora_plan)[FIRST_ADAPTED_ROW]


@kernel
def _count_parts(op: Instruction, threads: int) -> int:
    return -(-TASKS_PER_THREAD * threads // max(1, addresses(op.lora_plan)[RUN_COUNT]))


@kernel
def count_tasks(op: Instruction, threads: int) -> int:
    return 0 if is_idle(op) else addresses(op.lora_plan)[RUN_COUNT] * _count_parts(op, threads)


@kernel
def _share_of(op: Instruction, threads: int, task: int, example: Pointer) -> _RunPart:
    plan = addresses(op.lora_plan)
    parts = _count_parts(op, threads)
    run = plan + (RUNS + task // parts * RUN_SIZE)
    return _RunPart(
        first_row=run[0],
        rows=run[1],
        entry=addresses(addresses(op.lora)[1 + run[2]]),
        latents=operands(plan[LATENTS], example) + run[0] * plan[LATENT_STRIDE],
        latent_stride=plan[LATENT_STRIDE],
        part=task % parts,
        parts=parts,
    )


@by_rows
def _dot_pair(zeros: Tile, source: Pointer, stride: int, depth: int, pair: Pointer, sums: Pointer) -> None:
    """Multiply a tile of rows by two rows of A, lane by lane."""
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = zeros
        for i in range(0, depth, LANES):
            left = pair + (2 * i + column)
            prefetch(address_of(left) + PREFETCH_BYTES)
            tile = accumulate_lanes(tile, source + i, stride, left, left + LANES)
        store_tile(tile, sums + column, COLUMNS)


@kernel
def shrink(op: Instruction, threads: int, task: int, scratch: Pointer) -> None:
    share = _share_of(op, threads, task, scratch)
    pairs = share.entry[RANK] // 2 if address_of(share.entry) else 0
    source = operands(op.source, scratch) + share.first_row * op.source_stride
    sums = floats(address_of(scratch))
    for pair in range(pairs * share.part // share.parts, pairs * (share.part + 1) // share.parts):
        weights = elements(share.entry[A], scratch) + 2 * pair * op.depth
        _dot_pair(share.rows, source, op.source_stride, op.depth, weights, sums)
        for row in range(share.rows):
            for side in range(2):
                latent = reduce_sum(load(sums + (row * COLUMNS + side * LANES)))
                store(share.latents + (row * share.latent_stride + 2 * pair + side), latent)


@by_rows
def _expand_panels(zeros: Tile, op: Instruction, share: _RunPart, start: int, stop: int, example: Pointer) -> None:
    """Write a run's updates to some panels of the outputs. Two updates may reach into one panel, or none."""
    pack = per_word(example)
    update_count = share.entry[UPDATE_COUNT] if address_of(share.entry) else 0
    for panel in range(start, stop):
        for column in range(0, COLUMNS, tile_columns(zeros)):
            tile = zeros
            for index in range(update_count):
                update = share.entry + (UPDATES + index * UPDATE_SIZE)
                if update[FIRST_PANEL] <= panel < update[STOP_PANEL]:
                    rank = update[UPDATE_RANK]
                    weights = elements(update[B], example) + (panel - update[FIRST_PANEL]) * rank * COLUMNS
                    latents = share.latents + update[FIRST_LATENT]
                    for i in range(0, rank, pack):
                        left = weights + (i * COLUMNS + column * pack)
                        prefetch(address_of(left) + PREFETCH_BYTES)
                        prefetch(address_of(left + LANES * pack) + PREFETCH_BYTES)
                        tile = accumulate(tile, latents + i, share.latent_stride, left, left + LANES * pack)
            target = floats(op.target) + (share.first_row * op.target_stride + panel * COLUMNS + column)
            store_tile(tile, target, op.target_stride)


@kernel
def expand(op: Instruction, threads: int, task: int, scratch: Pointer) -> None:
    share = _share_of(op, threads, task, scratch)
    start = op.panels * share.part // share.parts
    _expand_panels(share.rows, op, share, start, op.panels * (share.part + 1) // share.parts, scratch)

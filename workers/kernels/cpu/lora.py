"""LoRA updates to a linear layer, for a step whose rows have different adapters.

`shrink` is an instruction before the layer's own. It multiplies the rows by their adapter's A, which gives their
latents. The layer's epilogue calls `expand`, which adds the latents times B to a tile's sums while they are in cache.
So the layer's weights may have any format.

The tape never changes, so the kernels find all else through two addresses, and `adapters` writes what is there:

- `op.lora` is the layer's table: how many adapters it has, and then for each slot the address of an entry, or 0.
- `op.lora_plan` lists the step's runs. A run is up to one tile of rows that have the same adapter.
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
from workers.kernels.cpu.tile import (
    COLUMNS,
    ROWS,
    Tile,
    accumulate,
    accumulate_lanes,
    add_stored,
    by_heights,
    by_rows,
    store_tile,
    tile_columns,
)

# The fields of a plan.
RUN_COUNT = 0
FIRST_ADAPTED_ROW = 1  # The base model's rows come before all others.
LATENTS = 2  # the address of [rows, rank] operands
LATENT_STRIDE = 3
RUN_OF_ROW = 4  # the address of each row's index among the runs
RUNS = 5  # where they begin; each is a first row, the row after its last and a slot
RUN_SIZE = 3

# The fields of an entry. Its matrices follow them, and `A` and `B` say how many bytes from its start.
A = 0  # the A of all its updates, as [pair of ranks, vector along the inputs, rank, operand]
RANK = 1  # the sum of theirs, each of which is padded to an even number
UPDATE_COUNT = 2
UPDATES = 3  # where they begin

# The fields of an update. A strip is 16 outputs, which is half a panel.
B = 0  # [strip, word along the rank, column]
FIRST_STRIP = 1  # of those that its outputs reach into
STOP_STRIP = 2
FIRST_LATENT = 3
UPDATE_RANK = 4
UPDATE_SIZE = 5

TASKS_PER_THREAD = 2
PREFETCH_BYTES = 4096


class _Run(NamedTuple):
    first_row: int
    stop_row: int
    entry: Pointer  # at address 0 if the run's adapter leaves this layer alone
    latents: Pointer  # of the step's first row
    latent_stride: int


@kernel
def is_idle(op: Instruction) -> bool:
    """Say whether no row of this step can get an update at this layer."""
    return not (addresses(op.lora_plan)[RUN_COUNT] and addresses(op.lora)[0])


@kernel
def _count_parts(op: Instruction, threads: int) -> int:
    """Return among how many tasks a run's ranks are shared."""
    return -(-TASKS_PER_THREAD * threads // max(1, addresses(op.lora_plan)[RUN_COUNT]))


@kernel
def count_tasks(op: Instruction, threads: int) -> int:
    return 0 if is_idle(op) else addresses(op.lora_plan)[RUN_COUNT] * _count_parts(op, threads)


@kernel
def _read_run(op: Instruction, index: int, example: Pointer) -> _Run:
    plan = addresses(op.lora_plan)
    run = plan + (RUNS + index * RUN_SIZE)
    return _Run(
        first_row=run[0],
        stop_row=run[1],
        entry=addresses(addresses(op.lora)[1 + run[2]]),
        latents=operands(plan[LATENTS], example),
        latent_stride=plan[LATENT_STRIDE],
    )


@by_rows
def _dot_pair(zeros: Tile, source: Pointer, stride: int, depth: int, pair: Pointer, sums: Pointer) -> None:
    """Multiply a tile of rows by two rows of A, lane by lane."""
    step = LANES * per_word(source)
    for column in range(0, COLUMNS, tile_columns(zeros)):
        tile = zeros
        for i in range(0, depth, step):
            left = pair + (2 * i + column * per_word(source))
            prefetch(address_of(left) + PREFETCH_BYTES)
            prefetch(address_of(left + step) + PREFETCH_BYTES)
            tile = accumulate_lanes(tile, source + i, stride, left, left + step)
        store_tile(tile, sums + column, COLUMNS)


@kernel
def shrink(op: Instruction, threads: int, task: int, scratch: Pointer) -> None:
    """Run one task: a part of the ranks of one run."""
    parts = _count_parts(op, threads)
    index, part = divmod(task, parts)
    run = _read_run(op, index, scratch)
    rows = run.stop_row - run.first_row
    pairs = run.entry[RANK] // 2 if address_of(run.entry) else 0
    source = operands(op.source, scratch) + run.first_row * op.source_stride
    sums = floats(address_of(scratch))
    for pair in range(pairs * part // parts, pairs * (part + 1) // parts):
        a = elements(address_of(run.entry) + run.entry[A], scratch) + 2 * pair * op.depth
        _dot_pair(rows, source, op.source_stride, op.depth, a, sums)
        for row in range(rows):
            for side in range(2):
                latent = reduce_sum(load(sums + (row * COLUMNS + side * LANES)))
                store(run.latents + ((run.first_row + row) * run.latent_stride + 2 * pair + side), latent)


@by_heights(lowest=1, highest=ROWS, vectors=1)
def _expand_tile(
    zeros: Tile, run: _Run, row: int, strips: tuple[int, int], sums: Pointer, stride: int, example: Pointer
) -> None:
    """Update two strips of some of a run's rows, and fetch those two further on. Two updates may reach into a strip."""
    for index in range(run.entry[UPDATE_COUNT]):
        update = run.entry + (UPDATES + index * UPDATE_SIZE)
        rank = update[UPDATE_RANK]
        latents = run.latents + (row * run.latent_stride + update[FIRST_LATENT])
        first_b = elements(address_of(run.entry) + update[B], example)
        for side in range(2):
            if update[FIRST_STRIP] <= strips[side] < update[STOP_STRIP]:
                b = first_b + (strips[side] - update[FIRST_STRIP]) * rank * LANES
                tile = zeros
                for i in range(0, rank, per_word(b)):
                    prefetch(address_of(b + (2 * rank + i) * LANES))
                    tile = accumulate(tile, latents + i, run.latent_stride, b + i * LANES, b)
                store_tile(add_stored(tile, sums + side * LANES, stride), sums + side * LANES, stride)


@kernel
def expand(
    op: Instruction, sums: Pointer, stride: int, first_row: int, rows: int, panel: int, example: Pointer
) -> None:
    """Add each row's update to its `sums` for one panel. In a gated layer, all the gate's strips come first."""
    left = op.first_strip + panel * (1 if op.gated else 2)
    right = left + (op.panels if op.gated else 1)
    plan = addresses(op.lora_plan)
    row = max(first_row, plan[FIRST_ADAPTED_ROW])
    while row < first_row + rows:
        run = _read_run(op, addresses(plan[RUN_OF_ROW])[row], example)
        count = min(run.stop_row, first_row + rows) - row
        if address_of(run.entry):
            _expand_tile(count, run, row, (left, right), sums + (row - first_row) * stride, stride, example)
        row += count

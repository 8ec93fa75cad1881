"""Linear layers of many rows in float32 with AVX-512, which take two of `linear`'s panels at once.

A float32 product has no other work to hide its loads behind, so they limit it. A tile of 6 rows and 64 columns loads 10
operands for 24 FMAs, where `linear`'s loads as many for 16.
"""

from workers.kernels.cpu import linear
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.linear import STRANDS, TASKS_PER_THREAD
from workers.kernels.cpu.simd import LANES, Pointer, address_of, floats, per_word, prefetch
from workers.kernels.cpu.tape import Instruction
from workers.kernels.cpu.tile import COLUMNS, HAS_AVX512, accumulate, add_stored, store_tile, zeros_of

TILE_ROWS = 6
TILE_COLUMNS = 2 * COLUMNS
MIN_BLOCK_ROWS = 48
MAX_BLOCK_ROWS = 264
BLOCK_BYTES = 600 << 10
"""The most of a block's inputs, which must stay in the second-level cache while all panels pass them."""

SLICE_WORDS = 96
"""The most words of each strand that all of a block's tiles pass before the next ones."""

SUMS_BYTES = 4 * MAX_BLOCK_ROWS * TILE_COLUMNS

_PIECES = 16
"""The next slice is prefetched in this many pieces, each by one tile: half of each strand of both panels."""

_zeros = zeros_of(TILE_ROWS, vectors=TILE_COLUMNS // LANES)


@kernel
def _count_pairs(op: Instruction) -> int:
    return -(-op.panels // 2)


@kernel
def suits(op: Instruction, rows: int, threads: int, example: Pointer) -> bool:
    """Say whether this kernel is the one for an unquantised linear layer. It must have enough tasks for all threads."""
    return HAS_AVX512 and per_word(example) == 1 and rows // MIN_BLOCK_ROWS * _count_pairs(op) >= 2 * threads


@kernel
def _count_blocks(op: Instruction, rows: int, threads: int) -> int:
    most_tiles = max(_PIECES, min(MAX_BLOCK_ROWS, BLOCK_BYTES // (4 * op.depth)) // TILE_ROWS)
    wanted = min(-(-TASKS_PER_THREAD * threads // _count_pairs(op)), rows // MIN_BLOCK_ROWS)
    return max(wanted, -(-rows // (most_tiles * TILE_ROWS)))


@kernel
def count_tasks(op: Instruction, rows: int, threads: int) -> int:
    return _count_blocks(op, rows, threads) * _count_pairs(op)


@kernel
def _panel(op: Instruction, pair: int, side: int) -> Pointer:
    """Return one panel of a pair. An odd one at the end is its own partner."""
    return floats(op.weights) + min(2 * pair + side, op.panels - 1) * op.depth * COLUMNS


@kernel
def _multiply_tile(op: Instruction, pair: int, row: int, start: int, stop: int, upcoming: int, sums: Pointer) -> None:
    """Multiply a tile by a slice, going on from the `sums` of the slices before it. Prefetch from `upcoming` on."""
    strand_size = op.depth // STRANDS * COLUMNS
    stride = op.source_stride
    source = floats(op.source) + row * stride
    left = _panel(op, pair, 0)
    right = _panel(op, pair, 1)
    tile = add_stored(_zeros(), sums, TILE_COLUMNS) if start else _zeros()
    for word in range(start, stop):
        prefetch(upcoming + (word - start) * 4 * LANES)
        for strand in range(STRANDS):
            offset = strand * strand_size + word * COLUMNS
            tile = accumulate(tile, source + (word * STRANDS + strand), stride, left + offset, right + offset)
    store_tile(tile, sums, TILE_COLUMNS)


@kernel
def _piece_of_slice(op: Instruction, pair: int, start: int, words: int, piece: int) -> int:
    """Return the address of one of the `_PIECES` of the slice that has so many words from `start` on."""
    side, half_strand = divmod(piece, 2 * STRANDS)
    strand, half = divmod(half_strand, 2)
    return address_of(_panel(op, pair, side) + (strand * (op.depth // STRANDS) + start + half * words // 2) * COLUMNS)


@kernel
def _prefetch_target(op: Instruction, pair: int, first_row: int) -> None:
    """Fetch what the epilogue will write. A gated layer writes half as many columns."""
    columns = TILE_COLUMNS // (1 + op.gated)
    for row in range(first_row, first_row + TILE_ROWS):
        for column in range(pair * columns, (pair + 1) * columns, LANES):
            prefetch(address_of(floats(op.target) + (row * op.target_stride + column)))


@kernel
def run(op: Instruction, rows: int, threads: int, task: int, scratch: Pointer) -> None:
    """Run one task: one block of rows times a pair of panels. The last tile may compute rows that it then drops."""
    blocks = _count_blocks(op, rows, threads)
    block, pair = divmod(task, _count_pairs(op))
    tiles = -(-rows // TILE_ROWS)
    first_tile = tiles * block // blocks
    words = op.depth // STRANDS
    slices = -(-words // SLICE_WORDS)
    for index in range(slices):
        start = words * index // slices
        stop = words * (index + 1) // slices
        is_last = stop == words
        next_pair = (pair + 1) % _count_pairs(op) if is_last else pair
        for tile in range(tiles * (block + 1) // blocks - first_tile):
            row = (first_tile + tile) * TILE_ROWS
            sums = floats(address_of(scratch)) + (tile * TILE_ROWS * TILE_COLUMNS if slices > 1 else 0)
            upcoming = _piece_of_slice(op, next_pair, start=stop % words, words=stop - start, piece=tile % _PIECES)
            if is_last:
                _prefetch_target(op, pair, row)
            _multiply_tile(op, pair, row, start, stop, upcoming, sums)
            for side in range(min(2, op.panels - 2 * pair) if is_last else 0):
                count = min(TILE_ROWS, rows - row)
                linear.epilogue(op, sums + side * COLUMNS, TILE_COLUMNS, row, count, 2 * pair + side, scratch)

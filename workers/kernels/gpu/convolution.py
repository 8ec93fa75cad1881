"""Gated DeltaNet's causal convolution, with the SiLU and the L2 norms after it, and the update of its history.

A request's history may be updated in place. That is no race, because only the program that has the request's first
rows reads it, and the same program writes the history of each of the request's segments.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_size, cdiv
from workers.kernels.gpu.device_batch import TILE_ROWS, DeviceBatch
from workers.kernels.gpu.needs import MAX_TAPS
from workers.kernels.gpu.pages import load_state, store_state
from workers.kernels.interface import L2_NORM_EPSILON, DeltaRuleLayer

_PREFILL_ROWS = MAX_TAPS
"""The rows of one program. With fewer, a request's second program would reach back into the history too."""

_PREFILL_CHANNELS = 128
_DECODE_CHANNELS = 512


@triton.jit
def _load_inputs(
    projected: tl.tensor,
    slots: tl.tensor,
    region: tl.tensor,
    first_row: tl.tensor,
    offsets: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Load the inputs that lie `offsets` rows after `first_row`. Those before it are in the history of its source."""
    earlier = load_state(slots, first_row, region, (TAPS - 1 + offsets) * CHANNELS + channels, inside & (offsets < 0))
    later = tl.load(projected + (first_row + offsets).to(tl.int64) * STRIDE + channels, inside & (offsets >= 0), 0.0)
    return earlier + later.to(tl.float32)


@triton.jit
def _convolution_kernel(
    convolved: tl.tensor,
    projected: tl.tensor,
    weights: tl.tensor,
    tiles: tl.tensor,
    requests: tl.tensor,
    starts: tl.tensor,
    segment_stops: tl.tensor,
    slots: tl.tensor,
    region: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    EPSILON: tl.constexpr,
    TAPS: tl.constexpr,
    TAPS_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,  # The heads of the queries, the keys and the values are counted as one series.
    BLOCK: tl.constexpr,
) -> None:
    """Convolve HEADS heads of ROWS rows of one tile. The grid is (tiles, blocks of heads, parts of a tile)."""
    tile_row = tl.load(tiles + 2 * tl.program_id(0))
    tile_stop = tile_row + tl.load(tiles + 2 * tl.program_id(0) + 1)
    first_row = tile_row + tl.program_id(2) * ROWS
    if first_row >= tile_stop:
        return
    request = tl.load(requests + first_row)
    start = tl.load(starts + request)
    rows = first_row + tl.arange(0, ROWS)[:, None, None]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[None, :, None]
    columns = tl.arange(0, BLOCK)[None, None, :]
    is_value = head >= 2 * KEY_HEADS
    channels = head * KEY_DIM + tl.maximum(head - 2 * KEY_HEADS, 0) * (VALUE_DIM - KEY_DIM) + columns
    in_head = (channels < CHANNELS) & (columns < tl.where(is_value, VALUE_DIM, KEY_DIM))
    inside = (rows < tile_stop) & in_head

    total = tl.full([ROWS, HEADS, BLOCK], 0, tl.float32)
    for tap in tl.static_range(TAPS):
        offsets = rows - start - (TAPS - 1 - tap)
        inputs = _load_inputs(projected, slots, region, start, offsets, channels, inside, STRIDE, CHANNELS, TAPS)
        # With a shape of their own, the weights would draw the inputs through shared memory into another layout.
        total += inputs * tl.load(weights + tap * CHANNELS + tl.broadcast_to(channels, inside.shape), inside, 0.0)
    total /= 1 + tl.exp(-total)
    unit = tl.rsqrt(tl.sum(total * total, 2)[:, :, None] + EPSILON)
    total *= tl.where(is_value, 1.0, tl.where(head < KEY_HEADS, unit * QUERY_SCALE, unit))
    tl.store(convolved + rows.to(tl.int64) * CHANNELS + channels, total, inside)

    if first_row == start:
        places = tl.arange(0, TAPS_BLOCK)[:, None, None]
        in_history = (places < TAPS - 1) & in_head
        request_stop = tl.load(starts + request + 1)
        while start < request_stop:
            stop = tl.load(segment_stops + start)
            ends = stop - start - (TAPS - 1) + places
            last = _load_inputs(projected, slots, region, start, ends, channels, in_history, STRIDE, CHANNELS, TAPS)
            tl.debug_barrier()  # Other threads may still be reading this slot...
            store_state(slots, start, region, places * CHANNELS + channels, in_history, last)
            tl.debug_barrier()  # ...and a short segment reads it next.
            start = stop


def convolve(
    projected: torch.Tensor, layer: DeltaRuleLayer, device_batch: DeviceBatch, slots: torch.Tensor
) -> torch.Tensor:
    """Return the scaled queries, the keys and the values, side by side, and leave each segment's history in its target.

    `slots` is [rows, 2]: the addresses of each row's source and target.
    """
    convolved = projected.new_empty(len(projected), layer.channels)
    key_heads = len(layer.heads.key_heads)
    all_heads = 2 * key_heads + len(layer.heads.value_heads)
    taps = len(layer.convolution)

    def launch(tiles: torch.Tensor, *, tile_rows: int, rows: int, heads: int) -> None:
        _convolution_kernel[len(tiles), cdiv(all_heads, heads), cdiv(tile_rows, rows)](
            convolved=convolved,
            projected=projected,
            weights=layer.convolution,
            tiles=tiles,
            requests=device_batch.requests,
            starts=device_batch.starts,
            segment_stops=device_batch.segment_stops,
            slots=slots,
            region=layer.history.start,
            STRIDE=projected.stride(0),
            CHANNELS=layer.channels,
            KEY_HEADS=key_heads,
            KEY_DIM=layer.key_dim,
            VALUE_DIM=layer.value_dim,
            QUERY_SCALE=layer.key_dim**-0.5,
            EPSILON=L2_NORM_EPSILON,
            TAPS=taps,
            TAPS_BLOCK=triton.next_power_of_2(taps),
            ROWS=rows,
            HEADS=heads,
            BLOCK=block,
        )

    block = block_size(max(layer.key_dim, layer.value_dim))
    several_rows = {"rows": _PREFILL_ROWS, "heads": cdiv(_PREFILL_CHANNELS, block)}
    if device_batch.decode_span > 1:
        launch(device_batch.decode_tiles, tile_rows=device_batch.decode_span, **several_rows)
    elif len(device_batch.decode_tiles):
        launch(device_batch.decode_tiles, tile_rows=1, rows=1, heads=cdiv(_DECODE_CHANNELS, block))
    if len(device_batch.prefill_tiles):
        launch(device_batch.prefill_tiles, tile_rows=min(TILE_ROWS, len(projected)), **several_rows)
    return convolved

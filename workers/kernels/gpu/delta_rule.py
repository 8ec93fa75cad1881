"""A Gated DeltaNet layer between its projections, and the recurrent kernel for the requests that decode.

The columns of a state do not depend on each other. A program therefore owns some columns of one head's state for a
whole step, and no other touches them, which makes the update in place safe.
"""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import Chip, block_size, cdiv
from workers.kernels.gpu.convolution import convolve
from workers.kernels.gpu.delta_chunks import run_chunks
from workers.kernels.gpu.delta_heads import head_arguments, load_rates
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.gates import gated_norm
from workers.kernels.gpu.pages import load_state, store_state
from workers.kernels.interface import DeltaRuleLayer

_COLUMNS = 32
"""The columns of a state that one program takes: 128 bytes, which is a whole cache line."""


@triton.jit
def _delta_decode_kernel(
    outputs: tl.tensor,
    convolved: tl.tensor,
    rates: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    tiles: tl.tensor,
    live_tiles: tl.tensor,
    segment_stops: tl.tensor,  # None if every tile has one row
    slots: tl.tensor,
    region: tl.tensor,
    key_head_of: tl.tensor,
    RATES_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Take each request's tokens one by one, reading its state once and writing it once for each segment.

    The grid is (blocks of columns, value heads, shares of the requests). A graph has room for many more requests than
    most of its steps have, and a program for each would cost even where it found no work.
    """
    head = tl.program_id(1)
    # The vectors are loaded in one dimension. With two, Triton would move the whole state into their layout and back.
    dims = tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    elements = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    inside = (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :]
    queries = convolved + tl.load(key_head_of + head) * KEY_DIM + dims
    values = convolved + 2 * KEYS + head * VALUE_DIM + columns
    for tile in range(tl.program_id(2), tl.load(live_tiles), tl.num_programs(2)):
        first_row = tl.load(tiles + 2 * tile).to(tl.int64)
        state = load_state(slots, first_row, region, elements, inside)
        for offset in range(1 if segment_stops is None else tl.load(tiles + 2 * tile + 1)):
            row = first_row + offset
            query = tl.load(queries + row * CHANNELS, dims < KEY_DIM, 0.0).to(tl.float32)
            key = tl.load(queries + row * CHANNELS + KEYS, dims < KEY_DIM, 0.0).to(tl.float32)
            value = tl.load(values + row * CHANNELS, columns < VALUE_DIM, 0.0).to(tl.float32)
            beta, log_decay = load_rates(rates + row * RATES_STRIDE, head, decay_rates, dt_bias, HEADS)

            state *= tl.exp(log_decay)
            state += key[:, None] * (beta * (value - tl.sum(key[:, None] * state, 0)))[None, :]
            ends_segment = True if segment_stops is None else tl.load(segment_stops + row) == row + 1
            if ends_segment:
                store_state(slots, row, region, elements, inside, state)
            output = tl.sum(query[:, None] * state, 0)
            tl.store(outputs + (row * HEADS + head) * VALUE_DIM + columns, output, columns < VALUE_DIM)


def gated_delta_rule(
    projected: torch.Tensor, layer: DeltaRuleLayer, device_batch: DeviceBatch, slots: torch.Tensor, chip: Chip
) -> torch.Tensor:
    """Do what `Kernels.gated_delta_rule` describes. `slots` holds the addresses of each row's source and target."""
    heads = len(layer.heads.value_heads)
    _, gates, rates = projected.split([layer.channels, heads * layer.value_dim, 2 * heads], dim=1)
    convolved = convolve(projected, layer, device_batch, slots)
    outputs = projected.new_empty(len(projected), heads, layer.value_dim)
    if tiles := len(device_batch.decode_tiles):
        _delta_decode_kernel[cdiv(layer.value_dim, _COLUMNS), heads, chip.splits(heads, limit=tiles)](
            outputs=outputs,
            convolved=convolved,
            rates=rates,
            decay_rates=layer.decay_rates,
            dt_bias=layer.dt_bias,
            tiles=device_batch.decode_tiles,
            live_tiles=device_batch.live_decode_tiles,
            segment_stops=device_batch.segment_stops if device_batch.decode_span > 1 else None,
            slots=slots,
            region=layer.state.start,
            **head_arguments(layer, projected.device),
            RATES_STRIDE=rates.stride(0),
            KEY_BLOCK=block_size(layer.key_dim),
            COLUMNS=_COLUMNS,
        )
    if len(device_batch.state_chunks):
        run_chunks(outputs, convolved, rates, layer, device_batch=device_batch, slots=slots, chip=chip)
    return gated_norm(outputs, gates, layer.norm).flatten(1)

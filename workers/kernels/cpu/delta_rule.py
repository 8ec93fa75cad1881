"""The gated delta rule and its gated norm, for decode and prefill alike. `GatedDeltaNet` gives the formula.

The columns of a head's state do not depend on each other, so the state lies in strips, as [strip, key_dim, 32]. A strip
stays in the first-level cache while a chunk of tokens passes over it. So a step reads and writes a state once.

The tokens are scanned one by one. The chunked WY form, which suits a GPU's tensor cores, needs about as many
multiply-adds here and is barely faster. A scan gives the same bits however a prompt is cut, and never looks ahead.
"""

import math
from typing import NamedTuple

from workers.kernels.cpu import denormals, state_slots
from workers.kernels.cpu.jit import kernel
from workers.kernels.cpu.rowwise import normalise
from workers.kernels.cpu.simd import (
    LANES,
    Pointer,
    address_of,
    addresses,
    exp,
    floats,
    load,
    operands,
    prefetch,
    splat,
    store,
)
from workers.kernels.cpu.tape import Instruction, StepRecord

STRIP = 2 * LANES
CHUNK_TOKENS = 64
SCRATCH_BYTES = 4 * 2 * CHUNK_TOKENS
TOKENS_AHEAD = 3


class _Chunk(NamedTuple):
    """One value head's inputs for consecutive tokens. The first four are in the rows of the source."""

    queries: Pointer
    keys: Pointer
    values: Pointer  # which the outputs replace
    gates: Pointer
    decays: Pointer  # [tokens]: the share of the state that each token keeps
    betas: Pointer  # [tokens]
    tokens: int


@kernel
def _start_chunk(op: Instruction, head: int, first_row: int, tokens: int, scratch: Pointer) -> _Chunk:
    """Find a head's inputs, and work out each token's decay and beta."""
    row = floats(op.source) + first_row * op.source_stride
    queries = row + addresses(op.table)[head] * op.key_dim
    values = row + (2 * op.key_heads * op.key_dim + head * op.value_dim)
    decays = floats(address_of(scratch))
    betas = decays + CHUNK_TOKENS
    for token in range(tokens):
        b = row + (token * op.source_stride + 2 * (op.key_heads * op.key_dim + op.width) + head)
        a = b[op.count] + floats(op.dt_bias)[head]
        softplus = math.log1p(math.exp(a)) if a < 20 else a
        store(decays + token, math.exp(-floats(op.decay_rates)[head] * softplus))
        store(betas + token, 1 / (1 + math.exp(-b[0])))
    return _Chunk(
        queries=queries,
        keys=queries + op.key_heads * op.key_dim,
        values=values,
        gates=values + op.width,
        decays=decays,
        betas=betas,
        tokens=tokens,
    )


@kernel
def _prefetch_token(op: Instruction, chunk: _Chunk, token: int, column: int) -> None:
    """Fetch what one strip needs of a token. Rows lie too far apart for the processor to foresee."""
    row = token * op.source_stride
    for i in range(row, row + (0 if column else op.key_dim), LANES):
        prefetch(address_of(chunk.queries + i))
        prefetch(address_of(chunk.keys + i))
    for i in range(row + column, row + column + STRIP, LANES):
        prefetch(address_of(chunk.values + i))
        prefetch(address_of(chunk.gates + i))


@kernel
def _scan(op: Instruction, chunk: _Chunk, strip: Pointer, column: int) -> None:
    """Pass a chunk over one strip. The pass that updates it for a token also multiplies it by the next token's key."""
    stride = op.source_stride
    next_strip = strip + op.key_dim * STRIP
    left_recalled = right_recalled = splat(0.0)  # key @ state, for the two halves of the strip
    for i in range(op.key_dim):
        left_recalled = left_recalled + load(strip + i * STRIP) * chunk.keys[i]
        right_recalled = right_recalled + load(strip + (i * STRIP + LANES)) * chunk.keys[i]
    for token in range(chunk.tokens):
        query = chunk.queries + token * stride
        key = chunk.keys + token * stride
        next_key = key + stride  # After the last token it is whatever lies there, and its product is dropped.
        value = chunk.values + (token * stride + column)
        _prefetch_token(op, chunk, token + TOKENS_AHEAD, column)
        decay = chunk.decays[token]
        left_correction = (load(value) - left_recalled * decay) * chunk.betas[token]
        right_correction = (load(value + LANES) - right_recalled * decay) * chunk.betas[token]
        left_recalled = right_recalled = left_output = right_output = splat(0.0)
        for i in range(op.key_dim):
            left = load(strip + i * STRIP) * decay + left_correction * key[i]
            right = load(strip + (i * STRIP + LANES)) * decay + right_correction * key[i]
            left_output = left_output + left * query[i]
            right_output = right_output + right * query[i]
            left_recalled = left_recalled + left * next_key[i]
            right_recalled = right_recalled + right * next_key[i]
            store(strip + i * STRIP, left)
            store(strip + (i * STRIP + LANES), right)
            prefetch(address_of(next_strip + i * STRIP))
            prefetch(address_of(next_strip + (i * STRIP + LANES)))
        store(value, left_output)
        store(value + LANES, right_output)


@kernel
def _store_outputs(op: Instruction, chunk: _Chunk, target: Pointer) -> None:
    """Norm each token's output, and multiply it by the SiLU of its gate."""
    for token in range(chunk.tokens):
        output = chunk.values + token * op.source_stride
        normalise(op.weights, op.bias, op.epsilon, source=output, target=output, width=op.value_dim)
        for i in range(0, op.value_dim, LANES):
            gate = load(chunk.gates + (token * op.source_stride + i))
            store(target + (token * op.target_stride + i), load(output + i) * gate / (exp(0.0 - gate) + 1.0))


@kernel
def run(op: Instruction, step: StepRecord, head: int, start: int, stop: int, scratch: Pointer) -> None:
    """Run one request's rows of one value head."""
    mode = denormals.start_flushing()  # What no key renews of a state decays towards zero.
    while start < stop:
        tokens = state_slots.segment_stop(step, start, limit=min(stop, start + CHUNK_TOKENS)) - start
        chunk = _start_chunk(op, head, first_row=start, tokens=tokens, scratch=scratch)
        for column in range(0, op.value_dim, STRIP):
            offset = (head * op.value_dim + column) * op.key_dim
            strip = state_slots.take_over(op, step, start, offset=offset, count=op.key_dim * STRIP)
            _scan(op, chunk, strip, column)
        _store_outputs(op, chunk, operands(op.target, scratch) + (start * op.target_stride + head * op.value_dim))
        start += tokens
    denormals.restore(mode)

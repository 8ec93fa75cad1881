"""The gated delta rule for prompts, a chunk of tokens at a time (the WY form), so that it runs on tensor cores.

A chunk starts from the state S, and has a row of Q, K and V for each token. Let g be the running sum of its log decays,
and D[i, j] = exp(g[i] - g[j]) for j <= i. Then, with products by g and beta taken row by row:

    solver = inverse(I + beta * (K @ K.T * D below the diagonal)) @ diag(beta)
    scores = Q @ K.T * D
    U = solver @ (V - exp(g) * K @ S)
    outputs = exp(g) * Q @ S + scores @ U
    S = exp(g[-1]) * S + K.T @ (exp(g[-1] - g) * U)

The first two lines do not depend on S, so one launch computes them for all chunks at once. A second takes each prompt's
chunks in order, with S in float32 registers. No chunk crosses the end of a segment, where S is stored.

A zero in a triangular matrix does not hide a later row's NaN from a product. So the first token that is not finite
makes g NaN from there on, and the rows from there on are kept out of the products that mix rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import MIN_DOT_SIZE, Chip, block_size, cdiv
from workers.kernels.gpu.delta_heads import head_arguments, load_rates
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.needs import STATE_CHUNK_ROWS
from workers.kernels.gpu.pages import load_state, store_state
from workers.kernels.interface import DeltaRuleLayer


class _ChunkTiling(NamedTuple):
    rows: int  # of a chunk; it divides `STATE_CHUNK_ROWS`
    columns: int  # of a state, in one program
    warps: int
    stages: int

    @classmethod
    def of(cls, chip: Chip, dtype: torch.dtype) -> "_ChunkTiling":
        if not chip.uses_tensor_cores(dtype):
            return cls(rows=MIN_DOT_SIZE, columns=MIN_DOT_SIZE, warps=8, stages=1)
        # On Hopper, four warps multiply a whole chunk, and more would repeat their work. Elsewhere four would spill.
        return cls(rows=STATE_CHUNK_ROWS, columns=32, warps=4 if chip.capability == (9, 0) else 8, stages=2)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Return the inverse of I + `lower`, by doubling the size of the diagonal blocks whose inverses are known.

    The inverse of [[A, 0], [B, C]] has -inverse(C) @ B @ inverse(A) in its corner. Every factor is then a part of
    `lower` or of the result, whose elements are at most 1. A power series in `lower` would overflow on equal keys.
    """
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    apart = rows ^ columns  # An element lies in the diagonal blocks of every size above this.
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(DTYPE)
    lower = lower.to(DTYPE)
    size = 2
    while size < CHUNK:
        corners = tl.where((size <= apart) & (apart < 2 * size), lower, 0.0).to(DTYPE)
        product = tl.dot(corners, inverse, input_precision="ieee").to(DTYPE)
        inverse = (inverse - tl.dot(inverse, product, input_precision="ieee")).to(DTYPE)
        size *= 2
    return inverse.to(tl.float32)


@triton.jit
def _delta_solve_kernel(
    solvers: tl.tensor,  # [rows, heads, CHUNK]
    scores: tl.tensor,  # likewise
    decay_sums: tl.tensor,  # [rows, heads]: g
    convolved: tl.tensor,
    rates: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    chunks: tl.tensor,
    key_head_of: tl.tensor,
    RATES_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Compute what does not depend on the state, for one head and chunk. The grid is (chunks, heads, parts of one)."""
    count = tl.load(chunks + 2 * tl.program_id(0) + 1) - tl.program_id(2) * CHUNK
    if count <= 0:
        return
    head = tl.program_id(1)
    token = tl.arange(0, CHUNK)
    present = token < count
    first_row = tl.load(chunks + 2 * tl.program_id(0)) + tl.program_id(2) * CHUNK
    rows = (first_row + tl.minimum(token, count - 1)).to(tl.int64)  # Those that are not present get keys of 0.
    dims = tl.arange(0, BLOCK)[None, :]
    convolved += rows[:, None] * CHANNELS + dims
    in_queries = convolved + tl.load(key_head_of + head) * KEY_DIM
    queries = tl.load(in_queries, present[:, None] & (dims < KEY_DIM), 0.0)
    keys = tl.load(in_queries + KEYS, present[:, None] & (dims < KEY_DIM), 0.0)
    values = tl.load(convolved + 2 * KEYS + head * VALUE_DIM, present[:, None] & (dims < VALUE_DIM), 0.0)
    beta, log_decay = load_rates(rates + rows * RATES_STRIDE, head, decay_rates, dt_bias, HEADS)

    poison = tl.sum(keys.to(tl.float32) * 0 + values.to(tl.float32) * 0, 1) + beta * 0  # NaN or 0
    sums = tl.cumsum(log_decay + poison, 0)
    is_finite = sums == sums
    tl.store(decay_sums + rows * HEADS + head, sums, present)
    decays = tl.exp(sums[:, None] - sums[None, :])
    places = (rows[:, None] * HEADS + head) * CHUNK + token[None, :]
    products = tl.dot(queries, tl.trans(keys), input_precision="ieee") * decays
    tl.store(scores + places, tl.where(token[:, None] >= token[None, :], products, 0.0), present[:, None])

    products = tl.dot(keys, tl.trans(keys), input_precision="ieee") * decays * beta[:, None]
    lower = tl.where((token[:, None] > token[None, :]) & is_finite[:, None], products, 0.0)
    inverse = _invert(lower, solvers.dtype.element_ty, CHUNK)
    tl.store(solvers + places, inverse * tl.where(is_finite, beta, 0.0)[None, :], present[:, None])


@triton.jit
def _delta_scan_kernel(
    outputs: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decay_sums: tl.tensor,
    convolved: tl.tensor,
    prompts: tl.tensor,
    segment_stops: tl.tensor,
    slots: tl.tensor,
    region: tl.tensor,
    key_head_of: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    SOLVER_PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Carry some columns of one head's state through a prompt. The grid is (blocks of columns, heads, prompts)."""
    start = tl.load(prompts + 2 * tl.program_id(2))
    prompt_stop = start + tl.load(prompts + 2 * tl.program_id(2) + 1)
    if start == prompt_stop:
        return
    head = tl.program_id(1)
    token = tl.arange(0, CHUNK)
    dims = tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    query_channels = tl.load(key_head_of + head) * KEY_DIM + dims[None, :]
    elements = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns
    in_state = (dims[:, None] < KEY_DIM) & (columns < VALUE_DIM)
    state = load_state(slots, start, region, elements, in_state)
    dtype = convolved.dtype.element_ty
    while start < prompt_stop:
        stop = tl.load(segment_stops + start)
        for first_row in range(start, stop, CHUNK):
            rows = (first_row + token).to(tl.int64)[:, None]
            present = rows < stop
            in_keys = present & (dims[None, :] < KEY_DIM)
            in_values = present & (columns < VALUE_DIM)
            queries = tl.load(convolved + rows * CHANNELS + query_channels, in_keys, 0.0)
            keys = tl.load(convolved + rows * CHANNELS + KEYS + query_channels, in_keys, 0.0)
            values = tl.load(convolved + rows * CHANNELS + 2 * KEYS + head * VALUE_DIM + columns, in_values, 0.0)
            items = rows * HEADS + head
            solver = tl.load(solvers + items * CHUNK + token[None, :], present, 0.0)
            chunk_scores = tl.load(scores + items * CHUNK + token[None, :], present, 0.0)
            sums = tl.load(decay_sums + items, present, 0.0)
            total = tl.load(decay_sums + (tl.minimum(first_row + CHUNK, stop) - 1).to(tl.int64) * HEADS + head)

            rounded = state.to(dtype)
            errors = values.to(tl.float32) - tl.exp(sums) * tl.dot(keys, rounded, input_precision="ieee")
            updates = tl.dot(
                solver.to(tl.float32), tl.where(sums == sums, errors, 0.0), input_precision=SOLVER_PRECISION
            )
            result = tl.exp(sums) * tl.dot(queries, rounded, input_precision="ieee")
            result = tl.dot(chunk_scores, updates.to(dtype), result, input_precision="ieee")
            tl.store(outputs + items * VALUE_DIM + columns, result, in_values)
            updates *= tl.exp(total - sums)
            state = tl.dot(tl.trans(keys), updates.to(dtype), state * tl.exp(total), input_precision="ieee")
        store_state(slots, start, region, elements, in_state, state)
        start = stop


def run_chunks(
    outputs: torch.Tensor,
    convolved: torch.Tensor,
    rates: torch.Tensor,
    layer: DeltaRuleLayer,
    *,
    device_batch: DeviceBatch,
    slots: torch.Tensor,
    chip: Chip,
) -> None:
    """Fill the prompts' rows of `outputs`, which is [rows, heads, value_dim], and store each segment's state."""
    rows, heads, value_dim = outputs.shape
    on_tensor_cores = chip.uses_tensor_cores(outputs.dtype)
    tiling = _ChunkTiling.of(chip, outputs.dtype)
    # Where keys are alike, a solver's rounding errors add up along the chunk. Its elements need none of bfloat16's
    # range, so it has the three further bits of float16 and TF32.
    solver_dtype = torch.float16 if on_tensor_cores else torch.float32
    shared = {
        "solvers": outputs.new_empty(rows, heads, tiling.rows, dtype=solver_dtype),
        "scores": outputs.new_empty(rows, heads, tiling.rows),
        "decay_sums": outputs.new_empty(rows, heads, dtype=torch.float32),
        "convolved": convolved,
        **head_arguments(layer, outputs.device),
        "CHUNK": tiling.rows,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
    _delta_solve_kernel[len(device_batch.state_chunks), heads, STATE_CHUNK_ROWS // tiling.rows](
        rates=rates,
        decay_rates=layer.decay_rates,
        dt_bias=layer.dt_bias,
        chunks=device_batch.state_chunks,
        RATES_STRIDE=rates.stride(0),
        BLOCK=block_size(max(layer.key_dim, value_dim)),
        **shared,
    )
    _delta_scan_kernel[cdiv(value_dim, tiling.columns), heads, len(device_batch.prompts)](
        outputs=outputs,
        prompts=device_batch.prompts,
        segment_stops=device_batch.segment_stops,
        slots=slots,
        region=layer.state.start,
        KEY_BLOCK=block_size(layer.key_dim),
        COLUMNS=tiling.columns,
        SOLVER_PRECISION="tf32" if on_tensor_cores else "ieee",
        **shared,
    )

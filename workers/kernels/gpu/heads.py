"""The work before attention, fused into one launch: QK norm, RoPE and the KV cache write."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import cdiv, row_tiling
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.kv_entries import cache_arguments, cache_pointer, scale_pointers, scaled, store_elements
from workers.kernels.gpu.pages import entry_pointers
from workers.kernels.gpu.rowwise import norm_arguments, normed
from workers.kernels.interface import AttentionHeads, AttentionLayer

_ELEMENTS_PER_PROGRAM = 1024


@triton.jit
def _load_heads(
    source: tl.tensor,
    present: tl.tensor,
    position: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Load the heads that `source` points to, normalise them and apply RoPE. Return [heads, BLOCK] in float32.

    This is NeoX-style RoPE on a head's first ROTARY_DIM elements: each of their first half has a partner in the second.
    """
    columns = tl.arange(0, BLOCK)[None, :]
    inside = present[:, None] & (columns < HEAD_DIM)
    heads = tl.load(source[:, None] + columns, inside, 0.0).to(tl.float32)
    heads = normed(heads, columns, weight, bias, epsilon, HEAD_DIM)
    if cos_sin is not None:
        first_half = columns < ROTARY_DIM // 2
        rotates = columns < ROTARY_DIM
        partner_columns = tl.where(rotates, (columns + ROTARY_DIM // 2) % ROTARY_DIM, columns)
        partners = tl.load(source[:, None] + partner_columns, inside, 0.0).to(tl.float32)
        partners = normed(partners, partner_columns, weight, bias, epsilon, HEAD_DIM)
        cosines = cos_sin + position[:, None].to(tl.int64) * ROTARY_DIM + columns % (ROTARY_DIM // 2)
        sines = tl.load(cosines + ROTARY_DIM // 2, inside & rotates, 0.0)
        heads = heads * tl.load(cosines, inside & rotates, 1.0) + partners * tl.where(first_half, -sines, sines)
    return heads


@triton.jit(do_not_specialize=["query_programs"])
def _norm_rope_cache_kernel(
    queries: tl.tensor,
    qkv: tl.tensor,
    stride: tl.tensor,
    query_programs: tl.tensor,
    live_rows: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    pages: tl.tensor,  # None without a KV cache: a row of `queries` then goes on with its keys and values
    region: tl.tensor,
    query_cos_sin: tl.tensor,
    query_weight: tl.tensor,
    query_bias: tl.tensor,
    query_epsilon: tl.tensor,
    key_cos_sin: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    key_epsilon: tl.tensor,
    value_weight: tl.tensor,
    value_bias: tl.tensor,
    value_epsilon: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FP8: tl.constexpr,  # whether the KV cache is in FP8
    ROTARY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Prepare ROWS heads: query heads in the first `query_programs` programs, and KV heads in the others."""
    columns = tl.arange(0, BLOCK)[None, :]
    if tl.program_id(0) < query_programs:
        item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        present = item // HEADS < tl.load(live_rows)
        position = tl.load(positions + item // HEADS, present, 0)
        source = qkv + item // HEADS * stride + item % HEADS * HEAD_DIM
        query = _load_heads(
            source,
            present,
            position,
            query_cos_sin,
            query_weight,
            query_bias,
            query_epsilon,
            ROTARY_DIM,
            HEAD_DIM,
            BLOCK,
        )
        query_heads = queries + item // HEADS * QUERY_STRIDE + item % HEADS * HEAD_DIM
        tl.store(query_heads[:, None] + columns, query, present[:, None] & (columns < HEAD_DIM))
    else:
        item = (tl.program_id(0) - query_programs).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        row = item // KV_HEADS
        head = item % KV_HEADS
        present = row < tl.load(live_rows)
        position = tl.load(positions + row, present, 0)
        source = qkv + row * stride + (HEADS + head) * HEAD_DIM
        key = _load_heads(
            source, present, position, key_cos_sin, key_weight, key_bias, key_epsilon, ROTARY_DIM, HEAD_DIM, BLOCK
        )
        source += KV_HEADS * HEAD_DIM
        value = _load_heads(
            source, present, position, None, value_weight, value_bias, value_epsilon, 0, HEAD_DIM, BLOCK
        )
        if not FP8:
            key = key.to(queries.dtype.element_ty).to(tl.float32)
            value = value.to(queries.dtype.element_ty).to(tl.float32)

        # An attention weight of 0 does not hide a value that is not finite: it would reach earlier rows, and so pages
        # that other requests share. The causal mask does hide a key. So an entry that overflowed gets a key of NaN and
        # a value of 0. `poison` is NaN for such an entry, and 0 for any other.
        poison = tl.sum(key * 0 + value * 0, 1)[:, None]
        if pages is None:
            entry = queries + row * QUERY_STRIDE + HEADS * HEAD_DIM
        else:
            request_pages = pages + tl.load(table_starts + row, present, 0)
            cache = cache_pointer(queries, FP8)
            entry = entry_pointers(request_pages, position, present, cache, PAGE_SIZE, 2 * KV_HEADS * HEAD_DIM)
            entry += region
        inside = present[:, None] & (columns < HEAD_DIM)
        value = tl.where(poison == 0, value, 0.0)
        if FP8:
            scales = scale_pointers(entry, position, head, KV_HEADS, HEAD_DIM, PAGE_SIZE)
            key = scaled(key, scales, present, inside)
            value = scaled(value, scales + 1, present, inside)
        entry += head * HEAD_DIM
        store_elements(entry[:, None] + columns, key + poison, inside, FP8)
        store_elements(entry[:, None] + KV_HEADS * HEAD_DIM + columns, value, inside, FP8)


def prepare_heads(qkv: torch.Tensor, layer: AttentionHeads, device_batch: DeviceBatch, page_size: int) -> torch.Tensor:
    """Normalise the heads, apply RoPE, write keys and values to the KV cache, and return the queries.

    The queries are [rows, heads, head_dim]. A layer's region of a page is [token, key or value, KV head, head_dim].
    Only an `AttentionLayer` has a cache. For any other, the keys and values are returned too, as further heads.
    """
    heads = len(layer.heads.heads)
    kv_heads = len(layer.heads.kv_heads)
    if isinstance(layer, AttentionLayer):
        queries = qkv.new_empty(len(qkv), heads, layer.head_dim)
        writes = layer.writes
    elif layer.query_cos_sin is None and not (layer.query_norm or layer.key_norm or layer.value_norm):
        return qkv.contiguous().unflatten(1, (-1, layer.head_dim))  # as in BERT
    else:
        queries = qkv.new_empty(len(qkv), heads + 2 * kv_heads, layer.head_dim)
        writes = True
    query_norm = norm_arguments(layer.query_norm)
    key_norm = norm_arguments(layer.key_norm)
    value_norm = norm_arguments(layer.value_norm)
    tiling = row_tiling(layer.head_dim, _ELEMENTS_PER_PROGRAM)
    query_programs = cdiv(len(qkv) * heads, tiling.rows)
    kv_programs = cdiv(len(qkv) * kv_heads, tiling.rows) if writes else 0
    _norm_rope_cache_kernel[(query_programs + kv_programs,)](
        queries=queries,
        qkv=qkv,
        stride=qkv.stride(0),
        query_programs=query_programs,
        live_rows=device_batch.live_rows,
        positions=device_batch.positions,
        **cache_arguments(layer, device_batch, page_size),
        query_cos_sin=layer.query_cos_sin,
        query_weight=query_norm.weight,
        query_bias=query_norm.bias,
        query_epsilon=query_norm.epsilon,
        key_cos_sin=layer.key_cos_sin,
        key_weight=key_norm.weight,
        key_bias=key_norm.bias,
        key_epsilon=key_norm.epsilon,
        value_weight=value_norm.weight,
        value_bias=value_norm.bias,
        value_epsilon=value_norm.epsilon,
        QUERY_STRIDE=queries.shape[1] * layer.head_dim,
        HEADS=heads,
        KV_HEADS=kv_heads,
        ROTARY_DIM=0 if layer.query_cos_sin is None else layer.query_cos_sin.shape[1],
        HEAD_DIM=layer.head_dim,
        BLOCK=tiling.block,
        ROWS=tiling.rows,
        num_warps=tiling.warps,
    )
    return queries

"""Before attention, in one launch: norm and rotate the heads, and write keys and values to their pages."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import cdiv, row_blocks
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.pages import entry_at
from workers.kernels.gpu.rowwise import norm_arguments, normed
from workers.kernels.interface import AttentionLayer

_ELEMENTS = 1024


@triton.jit
def _heads(
    source: tl.tensor,
    present: tl.tensor,
    position: tl.tensor,
    cos_sin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[heads, BLOCK], from a pointer to each head."""
    columns = tl.arange(0, BLOCK)[None, :]
    inside = present[:, None] & (columns < WIDTH)
    heads = tl.load(source[:, None] + columns, inside, 0.0).to(tl.float32)
    heads = normed(heads, columns, weight, bias, epsilon, WIDTH)
    if cos_sin is not None:
        first_half = columns < WIDTH // 2
        across = tl.where(columns < WIDTH, (columns + WIDTH // 2) % WIDTH, columns)
        partners = tl.load(source[:, None] + across, inside, 0.0).to(tl.float32)
        partners = normed(partners, across, weight, bias, epsilon, WIDTH)
        cosines = cos_sin + position[:, None].to(tl.int64) * WIDTH + columns % (WIDTH // 2)
        sines = tl.load(cosines + WIDTH // 2, inside, 0.0)
        heads = heads * tl.load(cosines, inside, 0.0) + partners * tl.where(first_half, -sines, sines)
    return heads


@triton.jit(do_not_specialize=["query_programs"])
def _prepare(
    queries: tl.tensor,
    qkv: tl.tensor,
    stride: tl.tensor,
    query_programs: tl.tensor,
    live: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    if tl.program_id(0) < query_programs:
        item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        present = item // HEADS < tl.load(live)
        position = tl.load(positions + item // HEADS, present, 0)
        source = qkv + item // HEADS * stride + item % HEADS * WIDTH
        query = _heads(source, present, position, query_cos_sin, query_weight, query_bias, query_epsilon, WIDTH, BLOCK)
        tl.store(queries + item[:, None] * WIDTH + columns, query, present[:, None] & (columns < WIDTH))
    else:
        item = (tl.program_id(0) - query_programs).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        row, head = item // KV_HEADS, item % KV_HEADS
        present = row < tl.load(live)
        position = tl.load(positions + row, present, 0)
        source = qkv + row * stride + (HEADS + head) * WIDTH
        key = _heads(source, present, position, key_cos_sin, key_weight, key_bias, key_epsilon, WIDTH, BLOCK)
        source += KV_HEADS * WIDTH
        value = _heads(source, present, position, None, value_weight, value_bias, value_epsilon, WIDTH, BLOCK)
        key, value = key.to(queries.dtype.element_ty), value.to(queries.dtype.element_ty)

        # A weight of 0 does not hide a value that is not finite: it would reach earlier rows, and so pages that other
        # requests share. A mask does hide a key. So an entry that overflowed gets a key of NaN and a value of 0.
        poison = tl.sum(key.to(tl.float32) * 0 + value.to(tl.float32) * 0, 1)[:, None]
        own_pages = pages + tl.load(tables + row, present, 0)
        entry = entry_at(own_pages, position, present, queries, PAGE_SIZE, 2 * KV_HEADS * WIDTH) + region + head * WIDTH
        inside = present[:, None] & (columns < WIDTH)
        tl.store(entry[:, None] + columns, key + poison, inside)
        tl.store(entry[:, None] + KV_HEADS * WIDTH + columns, tl.where(poison == 0, value, 0.0), inside)


def prepare(qkv: torch.Tensor, layer: AttentionLayer, step: DeviceBatch, page_size: int) -> torch.Tensor:
    """Returns the queries: [rows, heads, width]. A page's region is [token, key or value, KV head, width]."""
    heads, kv_heads = len(layer.heads.heads), len(layer.heads.kv_heads)
    queries, blocks = qkv.new_empty(len(qkv), heads, layer.head_dim), row_blocks(layer.head_dim, _ELEMENTS)
    query_programs = cdiv(len(qkv) * heads, blocks["ROWS"])
    entry_programs = cdiv(len(qkv) * kv_heads, blocks["ROWS"]) if layer.writes else 0
    _prepare[(query_programs + entry_programs,)](
        *(queries, qkv, qkv.stride(0), query_programs),
        *(step.live, step.positions, step.tables, step.pages[layer.region.pool], layer.region.start),
        *(layer.query_cos_sin, *norm_arguments(layer.query_norm)),
        *(layer.key_cos_sin, *norm_arguments(layer.key_norm)),
        *norm_arguments(layer.value_norm),
        *(heads, kv_heads, page_size),
        **blocks,
    )
    return queries

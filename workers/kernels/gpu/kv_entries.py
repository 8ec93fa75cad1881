"""Reads and writes the KV cache's elements, which have the model's dtype or are FP8 (E4M3).

FP8 is converted with integer instructions, so it runs on GPUs that have none for FP8. Attention itself keeps the
model's dtype. In FP8, a layer's keys and values in a page are followed by their scales, as [token, KV head, 2].
"""

from typing import Any

import triton
import triton.language as tl

from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.interface import AttentionHeads, AttentionLayer
from workers.model.sharding import FP8_TOP_LEVELS

_TOP_LEVELS = tl.constexpr(FP8_TOP_LEVELS)
_LEVEL_COUNT = tl.constexpr(len(FP8_TOP_LEVELS))


def cache_arguments(layer: AttentionHeads, device_batch: DeviceBatch, page_size: int) -> dict[str, Any]:
    """Return the arguments by which a kernel finds a layer's part of the KV cache, or learns that it has none."""
    if not isinstance(layer, AttentionLayer):
        return {"table_starts": None, "pages": None, "region": None, "PAGE_SIZE": None, "FP8": False}
    return {
        "table_starts": device_batch.table_starts,
        "pages": device_batch.pages_of(layer.region),
        "region": layer.region.start,
        "PAGE_SIZE": page_size,
        "FP8": layer.is_cached_in_fp8,
    }


@triton.jit
def cache_pointer(queries: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    """Return a pointer of the cache's type, for `entry_pointers`."""
    if FP8:
        queries = queries.to(tl.pointer_type(tl.uint8))
    return queries


@triton.jit
def scale_pointers(
    entries: tl.tensor,
    positions: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return pointers to the scales of some tokens' keys, each of which is followed by that of its value.

    `entries` points to the tokens' first heads in a layer.
    """
    slot = positions % PAGE_SIZE
    after_entries = entries + (PAGE_SIZE - slot) * (2 * KV_HEADS * HEAD_DIM)
    return after_entries.to(tl.pointer_type(tl.float32)) + 2 * (slot * KV_HEADS + kv_head)


@triton.jit
def scaled(heads: tl.tensor, scales: tl.tensor, present: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Store each head's scale, chosen as `FP8_TOP_LEVELS` says, and return the heads divided by it."""
    sizes = tl.where(inside, tl.abs(heads), 0.0)
    largest = tl.maximum(tl.max(sizes, 1), 2.0**-100)
    scale = largest / 448
    least = tl.full(largest.shape, float("inf"), tl.float32)
    for index in tl.static_range(_LEVEL_COUNT):
        candidate = largest / _TOP_LEVELS[index]
        bits = (sizes / candidate[:, None]).to(tl.int32, bitcast=True)
        errors = ((bits + 0x80000) >> 20 << 20).to(tl.float32, bitcast=True) * candidate[:, None] - sizes
        error = tl.sum(errors * errors, 1)
        scale = tl.where(error < least, candidate, scale)
        least = tl.where(error < least, error, least)
    tl.store(scales, scale, present)
    return heads / scale[:, None]


@triton.jit
def load_elements(pointers: tl.tensor, inside: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    elements = tl.load(pointers, inside, 0)
    if FP8:  # In a float16's places, a code's bits give a 256th of its value. Only NaN carries into bit 14.
        codes = elements.to(tl.uint16)
        size = (codes & 0x7F) << 7
        bits = size | (size + 0x80) & 0x4000 | (codes & 0x80) << 8
        elements = (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(dtype)
    return elements


@triton.jit
def store_elements(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, FP8: tl.constexpr) -> None:
    """Store float32 values. FP8 rounds to the nearest, with ties to even."""
    if FP8:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        # The last bit of a float32 near 2 ** 14 is worth as much as a subnormal code's, so the addition rounds.
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
        codes = tl.where(values == values, tl.where(size < 2.0**-6, subnormal, normal), 0x7F)
        values = (codes | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
    tl.store(pointers, values, inside)

"""Estimates what a rank needs of its device beyond its weights and its KV cache. It imports no torch."""

from kvcache.dtype import DType
from kvcache.geometry import PageCost, pages_for
from workers.kernels.gpu import needs as gpu_needs
from workers.model.description import MAX_TILE_FLOATS, CompressedAttention, DenseMLP, ModelDescription, MoE, RoPE, find
from workers.spec import DeviceKind

_FLOAT_BYTES = 4
_ADDRESS_BYTES = 8


def working_bytes(
    model: ModelDescription,
    *,
    kind: DeviceKind,
    memory: int,
    dtype: DType,
    cost: PageCost,
    tp_size: int,
    running: int,
    prefill: int,
) -> int:
    """Estimate one step's activations and logits, the RoPE tables and, on a GPU, all else that the back end takes."""
    # Where queries are scaled by their position, they have a table of their own.
    rope_columns = sum(rope.rotary_dim * (2 if rope.query_growth else 1) for rope in set(find(model, RoPE)))
    rope_bytes = _FLOAT_BYTES * model.max_length * rope_columns
    if kind is DeviceKind.GPU:
        row_bytes = _row_bytes(model, tp_size, block_element_bytes=dtype.bytes)
        page_tables = _ADDRESS_BYTES * len(cost.pools) * running * pages_for(model.max_length, cost.page_size)
        steps = gpu_needs.step_bytes(model, dtype=dtype, running=running, prefill=prefill, row_bytes=row_bytes)
        return rope_bytes + page_tables + steps + gpu_needs.runtime_bytes(tp_size=tp_size, cost=cost, card=memory)
    activations = (running + prefill) * _row_bytes(model, tp_size, block_element_bytes=_FLOAT_BYTES)
    logits = _FLOAT_BYTES * 2 * running * model.vocabulary
    tiles = _FLOAT_BYTES * 8 * MAX_TILE_FLOATS if any(find(model, CompressedAttention)) else 0
    return rope_bytes + activations + logits + tiles


def _row_bytes(model: ModelDescription, tp_size: int, block_element_bytes: int) -> int:
    """Count one token's activations. The residual and its copies are always float32, unlike the inside of a block."""
    streams = model.merge.streams if model.merge else 1
    embeddings = model.layer_embeddings.table.inputs if model.layer_embeddings else 0
    widest_block = max(
        *(4 * layer.attention.heads * layer.attention.head_dim // tp_size for layer in model.layers),
        *(4 * block.up.outputs // tp_size for block in find(model, DenseMLP)),
        *(2 * block.router.top_k * (model.hidden + block.downs.inputs) for block in find(model, MoE)),
    )
    residual = 4 * streams * model.hidden + 4 * embeddings
    return _FLOAT_BYTES * residual + block_element_bytes * (4 * model.hidden + widest_block)

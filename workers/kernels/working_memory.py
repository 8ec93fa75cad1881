"""Estimates what a rank needs of its device beyond its weights and its KV cache. It imports no torch."""

from kvcache.geometry import PageCost
from workers.kernels.gpu import needs as gpu_needs
from workers.model.description import MAX_TILE_FLOATS, CompressedAttention, DenseMLP, ModelDescription, MoE, RoPE, find
from workers.spec import DeviceKind

_FLOAT_BYTES = 4


def working_bytes(
    model: ModelDescription, *, kind: DeviceKind, memory: int, cost: PageCost, tp_size: int, running: int, prefill: int
) -> int:
    """Estimate one step's activations and logits, and the RoPE tables, all in float32."""
    rows = running + prefill
    row_bytes = _FLOAT_BYTES * _floats_per_row(model, tp_size)
    logit_bytes = _FLOAT_BYTES * 2 * running * model.vocabulary
    # Where queries are scaled by their position, they have a table of their own.
    rope_columns = sum(rope.rotary_dim * (2 if rope.query_growth else 1) for rope in set(find(model, RoPE)))
    common = rows * row_bytes + logit_bytes + _FLOAT_BYTES * model.max_length * rope_columns
    if kind is DeviceKind.GPU:
        return common + gpu_needs.extra_bytes(model, tp_size, running, row_bytes, cost, memory)
    if any(find(model, CompressedAttention)):
        return common + _FLOAT_BYTES * 8 * MAX_TILE_FLOATS
    return common


def _floats_per_row(model: ModelDescription, tp_size: int) -> int:
    """Count one token's activations: the hidden states with their copies, and the widest block."""
    streams = model.merge.streams if model.merge else 1
    embeddings = model.layer_embeddings.table.inputs if model.layer_embeddings else 0
    widest = max(
        *(4 * layer.attention.heads * layer.attention.head_dim // tp_size for layer in model.layers),
        *(4 * block.up.outputs // tp_size for block in find(model, DenseMLP)),
        *(2 * block.router.top_k * (model.hidden + block.downs.inputs) for block in find(model, MoE)),
    )
    return (4 + 4 * streams) * model.hidden + 4 * embeddings + widest

"""Records attention layers on the tape: over the paged KV cache, a step's own inputs or a recurrent state."""

import torch

from kvcache.slabs import KVStorage
from workers.kernels.cpu import recurrent
from workers.kernels.cpu.memory import RowBuffer, RowBufferPool
from workers.kernels.cpu.program import Fields, TapeProgram, norm_fields, region_fields
from workers.kernels.cpu.tape import Opcode
from workers.kernels.interface import L2_NORM_EPSILON, AttentionHeads, AttentionLayer, DeltaRuleLayer

NO_WINDOW = 1 << 30


class AttentionRecorder:
    """Appends the instructions of an attention layer, given the output of its QKV projection."""

    def __init__(
        self, program: TapeProgram, buffers: RowBufferPool, storage: KVStorage, operand_dtype: torch.dtype
    ) -> None:
        self._program = program
        self._record = program.record
        self._buffers = buffers
        self._storage = storage
        self._operand_dtype = operand_dtype

    def record_paged(self, qkv: RowBuffer, layer: AttentionLayer) -> RowBuffer:
        """Record the KV cache write, if the layer has its own keys and values, and then paged attention."""
        fields = _head_fields(layer) | region_fields(self._storage, layer.region)
        target = self._take_target(layer)
        if layer.writes:
            kv_fields = _rope_fields(layer.key_cos_sin) | norm_fields(layer.key_norm)
            if layer.value_norm:
                kv_fields |= {"value_weights": layer.value_norm.weight, "value_epsilon": layer.value_norm.epsilon}
            self._record(Opcode.WRITE_KV_CACHE, source=qkv, target=target, **fields, **kv_fields)
            self._program.note_cache_write()
        query_fields = _rope_fields(layer.query_cos_sin) | norm_fields(layer.query_norm)
        return self._record(Opcode.ATTEND, source=qkv, target=target, **fields, **query_fields)

    def record_uncached(self, qkv: RowBuffer, layer: AttentionHeads) -> RowBuffer:
        """Record the norms and RoPE of the heads, in place, and then attention within each input."""
        kv_heads = len(layer.heads.kv_heads)
        first = 0
        for count, norm, cos_sin in (
            (len(layer.heads.heads), layer.query_norm, layer.query_cos_sin),
            (kv_heads, layer.key_norm, layer.key_cos_sin),
            (kv_heads, layer.value_norm, None),
        ):
            if norm or cos_sin is not None:
                heads: Fields = {"first": first, "count": count, "head_dim": layer.head_dim, **_rope_fields(cos_sin)}
                self._record(Opcode.PREPARE_HEADS, source=qkv, target=qkv, **heads, **norm_fields(norm))
            first += count
        fields = _head_fields(layer) | {"bidirectional": not layer.is_causal}
        return self._record(Opcode.ATTEND_UNCACHED, source=qkv, target=self._take_target(layer), **fields)

    def record_delta_rule(self, projected: RowBuffer, layer: DeltaRuleLayer) -> RowBuffer:
        """Record a Gated DeltaNet layer's convolution, in place, and then its delta rule."""
        value_heads = len(layer.heads.value_heads)
        fields: Fields = {
            "kernel": recurrent.kernel_address(has_bfloat16_outputs=self._operand_dtype is torch.bfloat16),
            "key_heads": len(layer.heads.key_heads),
            "count": value_heads,
            "key_dim": layer.key_dim,
            "value_dim": layer.value_dim,
        }
        channels = RowBuffer(projected.memory, width=layer.channels, sampled=False)
        self._record(
            Opcode.CONVOLVE,
            source=channels,
            target=channels,
            weights=layer.convolution,
            scale=layer.key_dim**-0.5,
            epsilon=L2_NORM_EPSILON,
            **fields,
            **region_fields(self._storage, layer.history),
        )
        target = self._record(
            Opcode.DELTA_RULE,
            source=projected,
            target=self._buffers.take(value_heads * layer.value_dim, self._operand_dtype, sampled=False),
            table=torch.tensor(layer.heads.key_head_of, dtype=torch.int64),
            decay_rates=layer.decay_rates,
            dt_bias=layer.dt_bias,
            **fields,
            **norm_fields(layer.norm),
            **region_fields(self._storage, layer.state),
        )
        self._program.note_cache_write()
        return target

    def _take_target(self, layer: AttentionHeads) -> RowBuffer:
        return self._buffers.take(len(layer.heads.heads) * layer.head_dim, self._operand_dtype, sampled=False)


def _rope_fields(cos_sin: torch.Tensor | None) -> Fields:
    return {} if cos_sin is None else {"table": cos_sin, "rotary_dim": cos_sin.shape[1]}


def _head_fields(layer: AttentionHeads) -> Fields:
    return {
        "first": layer.heads.heads.start,
        "count": len(layer.heads.heads),
        "kv_heads": len(layer.heads.kv_heads),
        "heads_per_kv_head": layer.heads.heads_per_kv_head,
        "head_dim": layer.head_dim,
        "window": layer.window or NO_WINDOW,
        "scale": layer.scale,
        "soft_cap": layer.soft_cap,
        "sinks": layer.sinks,
    }

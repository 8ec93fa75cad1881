"""The reference back end: plain PyTorch on any device.

It is the oracle for the tuned back ends, and the fallback where none of them applies.
"""

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from kvcache.expert_slots import ExpertSlots
from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels import compressed, delta_rule
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.formulas import from_fp8_entries, normed, penalise, softmax_with_sinks, to_fp8_entries
from workers.kernels.host_batch import HostBatch, HostPageTables
from workers.kernels.hot_buffers import HostHotBuffers
from workers.kernels.interface import (
    AttentionHeads,
    AttentionLayer,
    CompressedLayer,
    DeltaRuleLayer,
    Expert,
    ExpertLayers,
    HotBufferShape,
    LoRAWeights,
    NormWeights,
    PenalisedRow,
)
from workers.kernels.mapped_experts import MappedExpertCache
from workers.kernels.noise import NOT_FINITE, WORD, sample_key, token_bits
from workers.kernels.packing import AnyWeights, PackedWeights, Weights, dequantise
from workers.kernels.row_store import RowStore
from workers.kernels.timeline import Timeline
from workers.messages import Sampling
from workers.model.description import Activation, ActivationKind

QUERY_TILE = 256
"""Queries attended at once, which bounds the memory for scores."""


@dataclass(frozen=True)
class _ReferenceMatrix:
    parts: tuple[AnyWeights, ...]
    gate: AnyWeights | None


@dataclass(frozen=True)
class _ReferenceExpert:
    gate_up: _ReferenceMatrix
    down: _ReferenceMatrix


_ReferenceLoRA = dict[int, list[LoRAWeights]]
"""One matrix's updates, by their adapter's slot."""


class ReferenceKernels:
    """Runs each operation of `Kernels` eagerly.

    Rows are float32 tensors. They are rounded to the model's dtype on their way into a matrix or the KV cache.
    """

    is_asynchronous = False
    _batch: HostBatch
    _row_adapters: NDArray[np.int32] | None  # of the rows that are being computed: all, and later the sampled ones

    def __init__(self, storage: KVStorage, ranks: ProcessGroup, dtype: torch.dtype, device: torch.device) -> None:
        self._timeline = Timeline(device)
        self._storage = storage
        self._page_tables = HostPageTables(len(storage.layout.pools))
        self._ranks = ranks
        self._dtype = dtype
        self._device = device
        self._lora_tables: list[_ReferenceLoRA] = []
        self._expert_cache: MappedExpertCache | None = None
        self._hot_buffers: HostHotBuffers | None = None

    @property
    def progress(self) -> int:
        return self._timeline.finished

    def matrix(self, parts: Sequence[AnyWeights], gate: AnyWeights | None = None) -> _ReferenceMatrix:
        return _ReferenceMatrix(parts=tuple(map(self._copy, parts)), gate=self._copy(gate) if gate else None)

    def experts(self, experts: Iterable[Expert], count: int) -> ExpertRecords:
        copies = (
            _ReferenceExpert(gate_up=self.matrix([expert.up], gate=expert.gate), down=self.matrix([expert.down]))
            for expert in experts
        )
        return ExpertRecords.of(copies, count, self._device, alignment=mmap.PAGESIZE)

    def cache_experts(self, experts: ExpertLayers, slots: ExpertSlots) -> MappedExpertCache:
        self._expert_cache = MappedExpertCache(experts, slots)
        return self._expert_cache

    def keep_hot_buffers(self, shape: HotBufferShape) -> HostHotBuffers:
        self._hot_buffers = HostHotBuffers(shape, self._dtype)
        return self._hot_buffers

    def _copy(self, weights: AnyWeights) -> AnyWeights:
        def copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
            return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

        bias = None if weights.bias is None else self.table(weights.bias)
        if isinstance(weights, Weights):
            return Weights(copy(weights.matrix, self._dtype), bias)
        order = None if weights.input_order is None else copy(weights.input_order)
        return replace(weights.with_terms(copy), bias=bias, input_order=order)

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def lora_table(self, matrix: _ReferenceMatrix) -> _ReferenceLoRA:
        self._lora_tables.append({})
        return self._lora_tables[-1]

    def set_adapter(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        for table in self._lora_tables:
            table.pop(slot, None)
        for update in updates:
            a, b = (factor.to(self._device, self._dtype, copy=True) for factor in (update.a, update.b))
            update.table.setdefault(slot, []).append(replace(update, a=a, b=b))

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        def run(batch: Batch) -> torch.Tensor:
            self._batch = self._page_tables.apply(batch)
            self._row_adapters = batch.adapters
            return forward()

        return run

    compile_drafter = compile

    def read_rows(self, store: RowStore) -> torch.Tensor:
        return store.rows(len(self._batch))

    def write_rows(self, rows: torch.Tensor, store: RowStore) -> None:
        store.rows(len(rows)).copy_(rows)

    def embed(
        self,
        embedding: _ReferenceMatrix,
        tokens: range,
        scale: float,
        positions: torch.Tensor | None,
        token_types: torch.Tensor | None = None,
    ) -> torch.Tensor:
        index = torch.tensor(self._batch.tokens, device=self._device) - tokens.start
        clamped = index.clamp(0, len(tokens) - 1)
        on_this_rank = clamped == index
        (table,) = embedding.parts
        if isinstance(table, PackedWeights):
            rows = dequantise(table.with_terms(lambda term: term[clamped]))
        else:
            rows = table.matrix[clamped].float()
        rows = rows * scale * on_this_rank[:, None]
        if token_types is not None:
            rows = rows + token_types[self._batch.token_types]
        return rows if positions is None else rows + positions[self._batch.positions]

    def look_up(self, table: torch.Tensor) -> torch.Tensor:
        return table[self._batch.tokens]

    def norm(self, hidden_states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
        return normed(hidden_states, norm)

    norm_residual = norm

    def add(
        self,
        hidden_states: torch.Tensor,
        update: torch.Tensor,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> torch.Tensor:
        return scales[0] * hidden_states + scales[1] * normed(update, update_norm)

    def linear(
        self,
        rows: torch.Tensor,
        matrix: _ReferenceMatrix,
        activation: Activation | None = None,
        lora: _ReferenceLoRA | None = None,
    ) -> torch.Tensor:
        def product(weights: AnyWeights) -> torch.Tensor:
            plain = dequantise(weights).to(self._dtype) if isinstance(weights, PackedWeights) else weights.matrix
            result = functional.linear(rows.to(self._dtype), plain).float()
            return result if weights.bias is None else result + weights.bias

        self._timeline.note_work()
        result = torch.cat([product(part) for part in (matrix.gate, *matrix.parts) if part], dim=1)
        if lora:
            self._add_lora(rows, lora, result)
        if activation is None:
            return result
        if matrix.gate is None:
            return _activate(result, activation)
        limit = activation.limit
        gate, up = result.chunk(2, dim=1)
        return _activate(gate.clamp(max=limit), activation) * (up.clamp(-limit, limit) + activation.offset)

    def _add_lora(self, rows: torch.Tensor, lora: _ReferenceLoRA, result: torch.Tensor) -> None:
        for slot, updates in lora.items():
            if len(chosen := np.flatnonzero(self._row_adapters == slot)):
                for update in updates:
                    outputs = slice(update.first_output, update.first_output + len(update.b))
                    result[chosen, outputs] += (rows[chosen].to(self._dtype) @ update.a.T @ update.b.T).float()

    def moe(
        self,
        rows: torch.Tensor,
        routes: torch.Tensor,
        experts: ExpertRecords,
        activation: Activation,
    ) -> torch.Tensor:
        """Run a MoE layer, one expert at a time."""
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros_like(rows)
        indices = chosen.long().cpu().numpy()
        counts = np.bincount(indices[(indices >= 0) & (indices < len(experts))], minlength=len(experts))
        cache = self._expert_cache
        if cache and not cache.fetch(cache.index_of(experts), counts, len(rows)):
            return total
        for index in np.flatnonzero(counts).tolist():
            expert = experts.expert(index)
            row, choice = torch.where(chosen == index)
            result = self.linear(self.linear(rows[row], expert.gate_up, activation), expert.down)
            total.index_add_(0, row, result * weights[row, choice, None])
        return total

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
        heads = qkv.unflatten(1, (-1, layer.head_dim))
        query_heads = len(layer.heads.heads)
        queries = self._apply_rope(normed(heads[:, :query_heads], layer.query_norm), layer.query_cos_sin)
        if layer.writes:
            keys, values = heads[:, query_heads:].chunk(2, dim=1)
            self._write_kv_cache(keys, values, layer)
        attended = []
        for rows in self._batch.requests():
            for start in range(rows.start, rows.stop, QUERY_TILE):
                stop = min(start + QUERY_TILE, rows.stop)
                attended.append(self._attend_tile(queries[start:stop], first_row=start, layer=layer))
        return torch.cat(attended).flatten(1)

    def _write_kv_cache(self, keys: torch.Tensor, values: torch.Tensor, layer: AttentionLayer) -> None:
        """Norm keys and values, apply RoPE to the keys, and store both in their pages."""
        batch = self._batch
        page_size = self._storage.layout.page_size
        keys = self._apply_rope(normed(keys, layer.key_norm), layer.key_cos_sin)
        values = normed(values, layer.value_norm)
        entries = to_fp8_entries(keys, values) if layer.is_cached_in_fp8 else torch.cat([keys, values], dim=2)
        pages = batch.pages[layer.region.pool, batch.table_starts + batch.positions // page_size]
        slabs = self._storage.pools[layer.region.pool]
        slabs.write(pages, layer.region, batch.positions % page_size, entries.to(slabs.dtype))

    def _apply_rope(self, heads: torch.Tensor, cos_sin: torch.Tensor | None) -> torch.Tensor:
        """Apply RoPE, pairing each element in the first half of a head's rotary part with one in its second half."""
        if cos_sin is None:
            return heads
        cos, sin = cos_sin[self._batch.positions][:, None].chunk(2, dim=-1)
        pairs = cos.shape[-1]
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

    def _attend_tile(self, queries: torch.Tensor, first_row: int, layer: AttentionLayer) -> torch.Tensor:
        """Compute causal attention over the KV cache for consecutive queries of one request."""
        self._timeline.note_work()
        batch = self._batch
        page_size = self._storage.layout.page_size
        table = int(batch.table_starts[first_row])
        # The queries have the positions from `start` up to `stop`, and see those from `first` on.
        start = int(batch.positions[first_row])
        stop = start + len(queries)
        window = layer.window or stop
        first = max(0, start - window + 1)
        pages = batch.pages[layer.region.pool, table + first // page_size : table + (stop - 1) // page_size + 1]
        stored = self._storage.pools[layer.region.pool].read(pages, layer.region)
        stored = stored.view(len(pages) * page_size, len(layer.heads.kv_heads), -1)[first % page_size :][: stop - first]
        entries = from_fp8_entries(stored) if layer.is_cached_in_fp8 else stored.float()
        return _attend(queries, entries, layer, first_query=start - first)

    def attend_uncached(self, qkv: torch.Tensor, layer: AttentionHeads) -> torch.Tensor:
        kv_heads = len(layer.heads.kv_heads)
        queries, keys, values = qkv.unflatten(1, (-1, layer.head_dim)).split(
            [len(layer.heads.heads), kv_heads, kv_heads], dim=1
        )
        queries = self._apply_rope(normed(queries, layer.query_norm), layer.query_cos_sin)
        keys = self._apply_rope(normed(keys, layer.key_norm), layer.key_cos_sin)
        entries = torch.cat([keys, normed(values, layer.value_norm)], dim=2)
        attended = []
        for rows in self._batch.requests():
            for index, tile in enumerate(queries[rows].split(QUERY_TILE)):
                self._timeline.note_work()
                attended.append(_attend(tile, entries[rows], layer, first_query=index * QUERY_TILE))
        return torch.cat(attended).flatten(1)

    def attend_compressed(self, queries: torch.Tensor, sources: torch.Tensor, layer: CompressedLayer) -> torch.Tensor:
        return compressed.attend(
            queries,
            sources,
            layer,
            batch=self._batch,
            storage=self._storage,
            progressed=self._timeline.note_work,
            hot_buffers=self._hot_buffers,
        )

    def gated_delta_rule(self, projected: torch.Tensor, layer: DeltaRuleLayer) -> torch.Tensor:
        slabs = self._storage.pools[layer.state.pool]
        return delta_rule.gated_delta_rule(
            projected, layer, batch=self._batch, slabs=slabs, progressed=self._timeline.note_work
        )

    def sigmoid_gate(self, rows: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        return rows * gates.sigmoid()

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        return function(*inputs)

    def columns(self, rows: torch.Tensor, columns: range) -> torch.Tensor:
        return rows[:, columns.start : columns.stop]

    def select_sampled(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self._row_adapters is not None:
            self._row_adapters = self._row_adapters[self._batch.sampled]
        return hidden_states[self._batch.sampled]

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return self._ranks.all_reduce(rows)

    def gather(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return self._ranks.gather(rows, width)

    def penalise(self, logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
        penalise(logits, counts, rows)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
        best, tokens = logits.max(dim=-1)
        for row, (sampling, position) in enumerate(zip(samplings, positions, strict=True)):
            if sampling.temperature:
                tokens[row] = _sample_row(logits[row] - best[row], sampling, position)
        return torch.where(best.isfinite(), tokens, NOT_FINITE)

    def close(self) -> None:
        self._ranks.close()


def _attend(queries: torch.Tensor, entries: torch.Tensor, layer: AttentionHeads, first_query: int) -> torch.Tensor:
    """Attend over [entries, kv heads, key and value] of consecutive tokens. The queries begin at `first_query`."""
    key_positions = torch.arange(len(entries), device=entries.device)
    query_positions = key_positions[first_query : first_query + len(queries), None]
    visible = key_positions > query_positions - (layer.window or len(entries))
    if layer.is_causal:
        visible &= key_positions <= query_positions
    # A weight of 0 does not hide a NaN, which would reach the earlier rows, and so pages that others share.
    overflowed = ~entries.isfinite().flatten(1).all(dim=1)
    entries = entries.nan_to_num(0, 0, 0)
    attended = torch.empty_like(queries)
    kv_head_of = layer.heads.kv_head_of()
    for kv_head in range(entries.shape[1]):
        # With GQA, several query heads share this KV head.
        heads = slice(bisect_left(kv_head_of, kv_head), bisect_right(kv_head_of, kv_head))
        keys, values = entries[:, kv_head].chunk(2, dim=1)
        scores = queries[:, heads] @ keys.T * layer.scale  # [queries, heads, entries]
        if layer.soft_cap:
            scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
        sinks = None if layer.sinks is None else layer.sinks[heads]
        attended[:, heads] = softmax_with_sinks(scores, visible, sinks) @ values
    sees_overflow = (visible & overflowed).any(dim=1)
    return attended.masked_fill(sees_overflow[:, None, None], torch.nan)


def _activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.kind is ActivationKind.GELU:
        return functional.gelu(x)
    if activation.kind is ActivationKind.GELU_TANH:
        return functional.gelu(x, approximate="tanh")
    return x * torch.sigmoid(activation.sharpness * x)


def _sample_row(logits: torch.Tensor, sampling: Sampling, position: int) -> torch.Tensor:
    """Apply temperature, top-k, top-p and min-p, and sample a token. `logits` must have its maximum at 0."""
    weights = (logits / sampling.temperature).exp().double()
    if sampling.top_k and sampling.top_k < len(weights):
        weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        ranked = weights.sort(descending=True).values
        last = (ranked.cumsum(0) < sampling.top_p * ranked.sum()).sum().clamp(max=len(ranked) - 1)
        weights[weights < ranked[last]] = 0
    weights[weights < sampling.min_p] = 0
    bits = token_bits(sample_key(sampling.seed, position), torch.arange(len(weights), device=weights.device))
    waiting_times = -torch.log1p(-(bits.double() + 0.5) / (WORD + 1))
    return (weights / waiting_times).argmax()

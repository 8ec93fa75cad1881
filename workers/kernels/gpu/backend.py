"""The `Kernels` interface, implemented with Triton. Unquantised dense layers go through PyTorch to cuBLAS."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional

from kvcache.expert_slots import ExpertSlots
from workers.batch import Batch
from workers.distributed.collectives import ProcessGroup
from workers.kernels import timeline
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.gpu import (
    attention,
    compressed,
    delta_rule,
    heads,
    hyper_connections,
    penalties,
    router,
    rowwise,
    sampling,
)
from workers.kernels.gpu.adapters import DeviceAdapters, TritonLoRATable
from workers.kernels.gpu.assembler import prefer_newer_ptxas
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.device_batch import AdapterTiles, BatchArrays, DeviceBatch
from workers.kernels.gpu.embedding import embedding_rows
from workers.kernels.gpu.expert_cache import DeviceExpertCache
from workers.kernels.gpu.gates import sigmoid_gate
from workers.kernels.gpu.graphs import StepGraphs
from workers.kernels.gpu.hot_buffers import DeviceHotBuffers
from workers.kernels.gpu.lora import add_updates
from workers.kernels.gpu.matmul import multiply
from workers.kernels.gpu.moe import LocatedExperts, fused_moe, pack_experts, record_addresses
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.gpu.slot_counters import SlotCounters
from workers.kernels.gpu.weights import Segment, segments_of
from workers.kernels.hyper_connections import ReadStreams, WeighStreams, WriteStreams
from workers.kernels.interface import (
    AttentionHeads,
    CompressedLayer,
    DeltaRuleLayer,
    Expert,
    ExpertLayers,
    HotBufferShape,
    LoRAWeights,
    NormWeights,
    PenalisedRow,
)
from workers.kernels.packing import AnyWeights
from workers.kernels.router import ChooseExperts
from workers.kernels.row_store import RowStore
from workers.messages import Sampling
from workers.model.description import Activation
from workers.speculation import max_verified_rows


@dataclass(frozen=True)
class _TritonMatrix:
    """A linear layer's weights on the device. A gated layer's gate and up projections are fused into one matrix."""

    segments: tuple[Segment, ...]  # the gate's outputs come first
    gated: bool

    @property
    def unquantised(self) -> Segment | None:
        """The only segment, if cuBLAS can multiply by it."""
        return self.segments[0] if len(self.segments) == 1 and not self.segments[0].packing else None


class TritonKernels:
    """Queues a forward pass on the GPU, as a CUDA graph or kernel by kernel. `Kernels` documents each operation.

    Rows are tensors whose columns are contiguous. The hidden states are float32, and the rest has the model's dtype.
    """

    is_asynchronous = True
    _device_batch: DeviceBatch
    _state_addresses: torch.Tensor  # [rows, 2]: of each row's source and target
    _adapter_tiles: AdapterTiles | None = None  # of the rows that are being computed: all, and later the sampled ones

    def __init__(self, page_tables: DevicePageTables, group: ProcessGroup, dtype: torch.dtype, chip: Chip) -> None:
        prefer_newer_ptxas(chip)
        self.page_tables = page_tables
        self.graphs: StepGraphs | None = None
        self.drafter_graphs: StepGraphs | None = None
        self._group = group
        self._dtype = dtype
        self._chip = chip
        self._device = page_tables.device
        self._page_size = page_tables.page_size
        self._timeline = timeline.Timeline(self._device)
        self._adapters = DeviceAdapters(dtype, self._device, chip, progressed=self._timeline.note_work)
        self._last_sampled = torch.zeros(max_verified_rows(page_tables.slots), dtype=torch.int32, device=self._device)
        self._experts_device = self._device  # where experts are loaded
        self._located_experts: WeakKeyDictionary[ExpertRecords, LocatedExperts] = WeakKeyDictionary()
        self._expert_cache: DeviceExpertCache | None = None
        self._hot_buffers: DeviceHotBuffers | None = None
        self._counters: list[SlotCounters] = []

    @property
    def progress(self) -> int:
        return self._timeline.finished

    def matrix(self, parts: Sequence[AnyWeights], gate: AnyWeights | None = None) -> _TritonMatrix:
        in_order = [gate, *parts] if gate else parts
        matrix = _TritonMatrix(segments_of(in_order, self._dtype, self._device), gated=bool(gate))
        if (plain := matrix.unquantised) and plain.bias is not None:  # cuBLAS takes it in the matrix's type.
            return replace(matrix, segments=(replace(plain, bias=plain.bias.to(self._dtype)),))
        return matrix

    def experts(self, experts: Iterable[Expert], count: int) -> ExpertRecords:
        return pack_experts(experts, count, self._dtype, self._experts_device)

    def cache_experts(self, experts: ExpertLayers, slots: ExpertSlots) -> DeviceExpertCache:
        cache = self._expert_cache = DeviceExpertCache(experts, slots, self._device, self._chip)
        self._located_experts.update(
            {each: LocatedExperts.of(each, cache.addresses_of(each)) for each in experts.layers}
        )
        self._counters.append(cache.counters)
        return cache

    def keep_hot_buffers(self, shape: HotBufferShape) -> DeviceHotBuffers:
        self._hot_buffers = DeviceHotBuffers(shape, self.page_tables, self._dtype, self._chip)
        self._counters.append(self._hot_buffers.counters)
        return self._hot_buffers

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def lora_table(self, matrix: _TritonMatrix) -> TritonLoRATable:
        outputs = sum(segment.outputs for segment in matrix.segments)
        return self._adapters.new_table(inputs=matrix.segments[0].inputs, outputs=outputs)

    def set_adapter(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        timeline.mark(self._device).synchronize()  # The step that was launched last may still be reading the adapters.
        if self.graphs:
            self.graphs.forget_adapters()
        self._adapters.free(slot)
        if updates:
            self._adapters.load(slot, updates)
        else:
            torch.cuda.empty_cache()  # The ledger may now give this memory to another process.

    def compile(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        return lambda batch: self._launch(forward, self.graphs, batch)

    def compile_drafter(self, forward: Callable[[], torch.Tensor]) -> Callable[[Batch], torch.Tensor]:
        return lambda batch: self._launch(forward, self.drafter_graphs, batch)

    def _launch(self, forward: Callable[[], torch.Tensor], graphs: StepGraphs | None, batch: Batch) -> torch.Tensor:
        """Queue a forward pass: as one of its `graphs` if any fits the batch, and otherwise kernel by kernel."""
        if self._expert_cache and not self._expert_cache.allows_a_graph(len(batch)):
            self._expert_cache.begin_pass(len(batch))
            graphs = None
        self.page_tables.update(batch.page_changes)
        arrays = BatchArrays.of(batch, self.page_tables, graphs.max_span(len(batch)) if graphs else 1)
        result = graphs.replay(arrays) if graphs else None
        if result is None:
            device_batch = DeviceBatch(arrays.shape, self.page_tables, max_length=int(batch.positions.max()) + 1)
            device_batch.fill(arrays)
            result = self.run(forward, device_batch).float()
        for counters in self._counters:
            counters.publish()
        self._timeline.note_work()
        return result

    def run(self, forward: Callable[[], torch.Tensor], device_batch: DeviceBatch) -> torch.Tensor:
        """Run the forward pass on a batch that is on the device already. This is what a CUDA graph captures."""
        self._device_batch = device_batch
        self._adapter_tiles = device_batch.adapter_tiles
        if self.page_tables.pool_count:  # A pooling model samples nothing.
            self._group.broadcast(self._last_sampled)  # Only rank 0 samples.
            sampling.fill_placeholders(device_batch.tokens, self._last_sampled)
        if self.page_tables.has_states:
            self._state_addresses = self.page_tables.state_addresses(device_batch.state_slots)
        result = forward()
        if self._expert_cache:
            self._expert_cache.end_pass()
        return result

    def read_rows(self, store: RowStore) -> torch.Tensor:
        return store.rows(len(self._device_batch.tokens))

    def write_rows(self, rows: torch.Tensor, store: RowStore) -> None:
        store.rows(len(rows)).copy_(rows)

    def embed(
        self,
        embedding: _TritonMatrix,
        tokens: range,
        scale: float,
        positions: torch.Tensor | None,
        token_types: torch.Tensor | None = None,
    ) -> torch.Tensor:
        index = self._device_batch.tokens - tokens.start
        clamped = index.clamp(0, len(tokens) - 1)
        row_scales = (clamped == index) * scale  # 0 for a token in another rank's part of the vocabulary
        (table,) = embedding.segments
        rows = embedding_rows(table, clamped) if table.packing else table.codes.index_select(0, clamped).float()
        rows = rows * row_scales[:, None]
        if token_types is not None:
            rows += token_types.index_select(0, self._device_batch.token_types)
        return rows if positions is None else rows + positions.index_select(0, self._device_batch.positions)

    def look_up(self, table: torch.Tensor) -> torch.Tensor:
        return table.index_select(0, self._device_batch.tokens)

    def norm(self, hidden_states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
        return rowwise.add_normed(hidden_states=None, update=hidden_states, norm=norm, scales=(0, 1), dtype=self._dtype)

    def norm_residual(self, hidden_states: torch.Tensor, norm: NormWeights) -> torch.Tensor:
        return rowwise.add_normed(
            hidden_states=None, update=hidden_states, norm=norm, scales=(0, 1), dtype=torch.float32
        )

    def add(
        self,
        hidden_states: torch.Tensor,
        update: torch.Tensor,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> torch.Tensor:
        return rowwise.add_normed(hidden_states, update, norm=update_norm, scales=scales, dtype=torch.float32)

    def linear(
        self,
        rows: torch.Tensor,
        matrix: _TritonMatrix,
        activation: Activation | None = None,
        lora: TritonLoRATable | None = None,
    ) -> torch.Tensor:
        self._timeline.note_work()
        rows = rows.to(self._dtype)
        if plain := matrix.unquantised:
            result = functional.linear(rows, plain.codes, plain.bias)
        else:
            result = multiply(rows, matrix.segments, self._chip)
        if self._adapter_tiles and lora and lora.on_device and len(rows):
            add_updates(result, rows, lora.on_device, self._adapter_tiles, self._chip)
        return rowwise.activate(result, activation, matrix.gated) if activation else result

    def moe(
        self, rows: torch.Tensor, routes: torch.Tensor, experts: ExpertRecords, activation: Activation
    ) -> torch.Tensor:
        fetch = None
        if self._expert_cache:
            fetch = partial(self._expert_cache.fetch, experts, self._device_batch.live_rows)
        elif experts not in self._located_experts:
            self._located_experts[experts] = LocatedExperts.of(experts, record_addresses(experts))
        return fused_moe(rows.to(self._dtype), routes, self._located_experts[experts], activation, self._chip, fetch)

    def attend(self, qkv: torch.Tensor, layer: AttentionHeads) -> torch.Tensor:
        queries = heads.prepare_heads(qkv.to(self._dtype), layer, self._device_batch, self._page_size)
        return attention.attend(queries, layer, self._device_batch, self._page_size, self._chip).flatten(1)

    attend_uncached = attend  # The layer's class says whether it has a KV cache.

    def attend_compressed(self, queries: torch.Tensor, sources: torch.Tensor, layer: CompressedLayer) -> torch.Tensor:
        queries = queries.to(self._dtype)
        sources = sources.to(self._dtype)
        return compressed.attend(
            queries, sources, layer, self._device_batch, self._page_size, self._chip, self._hot_buffers
        )

    def gated_delta_rule(self, projected: torch.Tensor, layer: DeltaRuleLayer) -> torch.Tensor:
        projected = projected.to(self._dtype)
        return delta_rule.gated_delta_rule(projected, layer, self._device_batch, self._state_addresses, self._chip)

    def sigmoid_gate(self, rows: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        return sigmoid_gate(rows, gates)

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], width: int) -> torch.Tensor:
        match function:
            case ChooseExperts():
                return router.choose_experts(function, self._device_batch, *inputs)
            case WeighStreams():
                return hyper_connections.weigh_streams(function, *inputs)
            case ReadStreams() | WriteStreams():
                return hyper_connections.combine_streams(function.streams, *inputs)
        return function(*(rows.float() for rows in inputs)).contiguous()

    def columns(self, rows: torch.Tensor, columns: range) -> torch.Tensor:
        return rows[:, columns.start : columns.stop]

    def select_sampled(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self._adapter_tiles = self._device_batch.sampled_adapter_tiles
        return hidden_states.index_select(0, self._device_batch.sampled)

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return self._group.all_reduce(rows)

    def gather(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        return self._group.gather(rows, width)

    def penalise(self, logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
        penalties.penalise(logits, counts, rows)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
        if len(logits):
            sampling.sample(logits, samplings, positions, target=self._last_sampled)
        return self._last_sampled[: len(logits)]

    def close(self) -> None:
        for graphs in filter(None, (self.graphs, self.drafter_graphs)):
            graphs.close()
        self._group.close()

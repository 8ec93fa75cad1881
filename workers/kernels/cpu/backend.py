"""The CPU's `Kernels`. Each operation computes nothing itself, but appends instructions to the tape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import cycle

import numpy as np
import torch

from kvcache.dtype import DType
from kvcache.expert_slots import ExpertSlots
from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.distributed.channel import PlanChannel
from workers.kernels import compressed
from workers.kernels.cpu.adapters import CpuAdapters, CpuLoRATable
from workers.kernels.cpu.attention_layers import AttentionRecorder
from workers.kernels.cpu.memory import RowBuffer, RowBufferPool, shared_memory
from workers.kernels.cpu.moe_layers import MoERecorder, has_kernel, pack_experts
from workers.kernels.cpu.packer import WeightPacker
from workers.kernels.cpu.products import PackedMatrix, Products, pack_gated, pack_side_by_side
from workers.kernels.cpu.program import Fields, TapeProgram, norm_fields
from workers.kernels.cpu.sampling import sample_token
from workers.kernels.cpu.simd import HAS_BFLOAT
from workers.kernels.cpu.sync import COUNTER_STRIDE
from workers.kernels.cpu.tape import INSTRUCTION, MAX_ROWS, Opcode
from workers.kernels.cpu.team import ThreadTeam, torch_threads
from workers.kernels.cpu.tile import COLUMNS
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.formulas import penalise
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
from workers.kernels.noise import sample_key
from workers.kernels.packing import AnyWeights
from workers.kernels.router import ChooseExperts
from workers.kernels.row_store import RowStore
from workers.messages import Sampling
from workers.model.description import Activation

MIN_ROWS_FOR_TORCH_THREADS = 64


class CpuKernels:
    """Records the forward pass as a tape. `Kernels` says what each operation means.

    A `RowBuffer`'s memory is handed out again once nothing refers to it, so an operation must hold on to its inputs
    until it has taken its target.
    """

    is_asynchronous = False

    def __init__(
        self, storage: KVStorage, channel: PlanChannel, dtype: DType, threads: int, max_rows: int = MAX_ROWS
    ) -> None:
        self._storage = storage
        self._page_tables = HostPageTables(len(storage.layout.pools))
        self._channel = channel
        self._shard = channel.shard
        self._dtype = dtype
        self._threads = threads
        self._operand_dtype = getattr(torch, dtype) if HAS_BFLOAT else torch.float32  # that of `simd.operands`
        self._packer = WeightPacker(getattr(torch, dtype), threads)
        self._max_rows = max_rows
        self._buffers = RowBufferPool(max_rows)
        self._program = TapeProgram()
        self._record = self._program.record
        self._products = Products(self._program, self._buffers, dtype, self._operand_dtype)
        self._attention = AttentionRecorder(self._program, self._buffers, storage, self._operand_dtype)
        self._moe = MoERecorder(self._program, self._buffers, self._products)
        self._hot_buffers: HostHotBuffers | None = None
        self._adapters = CpuAdapters(self._program, max_rows, getattr(torch, dtype), self._operand_dtype)
        self._all_reduce_buffers = cache(self._make_all_reduce_buffers)
        self._sample_scratch = cache(lambda vocab_size: np.zeros(vocab_size + 2 * COLUMNS, np.float32))
        if self._shard.tp_size > 1:
            self._barrier_arrivals = shared_memory(
                channel, rows=self._shard.tp_size, columns=COUNTER_STRIDE, dtype=torch.int64
            )

    @property
    def progress(self) -> int:
        return self._program.progress

    @property
    def team(self) -> ThreadTeam:
        """The threads that replay the tape, once it is compiled."""
        assert self._program.team
        return self._program.team

    def matrix(self, parts: Sequence[AnyWeights], gate: AnyWeights | None = None) -> PackedMatrix:
        return pack_gated(self._packer, gate, *parts) if gate else pack_side_by_side(self._packer, parts)

    def experts(self, experts: Iterable[Expert], count: int) -> ExpertRecords:
        return pack_experts(experts, count, getattr(torch, self._dtype), self._threads)

    def cache_experts(self, experts: ExpertLayers, slots: ExpertSlots) -> MappedExpertCache:
        return self._moe.cache_experts(experts, slots)

    def keep_hot_buffers(self, shape: HotBufferShape) -> HostHotBuffers:
        self._hot_buffers = HostHotBuffers(shape, getattr(torch, self._dtype))
        return self._hot_buffers

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def lora_table(self, matrix: PackedMatrix) -> CpuLoRATable:
        return CpuLoRATable(matrix)

    def set_adapter(self, slot: int, updates: Sequence[LoRAWeights]) -> None:
        self._adapters.set(slot, updates)

    def compile(self, forward: Callable[[], RowBuffer]) -> Callable[[Batch], torch.Tensor]:
        """Record `forward` on the tape, and return the function that replays it."""
        result = forward()
        first_rows = lru_cache(MAX_ROWS)(
            lambda count: result.rows[:count]
        )  # Slicing a tensor takes several microseconds.
        warm_up(self._dtype)
        recorded = self._program.start(self._dtype, self._threads, self._max_rows)

        def run(batch: HostBatch) -> torch.Tensor:
            if len(batch) <= self._max_rows:
                self._adapters.plan(batch)
                self._program.run(recorded, batch)
                self._moe.note_pass(len(batch))
                return first_rows(len(batch.sampled))
            whole = torch.cat([run(part).clone() for part in batch.split(self._max_rows)])
            return torch.nn.functional.pad(whole, (0, COLUMNS))[:, : result.width]  # `sample` reads past a row's end

        return lambda batch: run(self._page_tables.apply(batch))

    compile_drafter = compile

    def read_rows(self, store: RowStore) -> RowBuffer:
        target = self._buffers.take(store.width, torch.float32, sampled=False)
        return self._program.record_call(lambda batch: batch.share_of(store, sampled=False), inputs=[], target=target)

    def write_rows(self, rows: RowBuffer, store: RowStore) -> None:
        self._program.record_write(rows, target=partial(HostBatch.share_of, store=store, sampled=rows.sampled))

    def embed(
        self,
        embedding: PackedMatrix,
        tokens: range,
        scale: float,
        positions: torch.Tensor | None,
        token_types: torch.Tensor | None = None,
    ) -> RowBuffer:
        (panels,) = embedding.parts
        target = self._buffers.take(panels.depth, torch.float32, sampled=False)
        return self._record(
            Opcode.EMBED,
            source=None,
            target=target,
            first=tokens.start,
            count=len(tokens),
            table=positions,
            bias=token_types,
            scale=scale,
            **self._products.embedding_fields(panels),
        )

    def look_up(self, table: torch.Tensor) -> RowBuffer:
        target = self._buffers.take(table.shape[1], torch.float32, sampled=False)
        return self._program.record_call(lambda batch: table[batch.tokens], inputs=[], target=target)

    def norm(self, hidden_states: RowBuffer, norm: NormWeights) -> RowBuffer:
        """Record a norm, fused with the residual addition before it if there is one.

        The fused kernel goes row by row, so the target may be the update's memory.
        """
        hidden_states = self._as_float32(hidden_states)
        update = self._program.pop_residual_add(hidden_states)
        target = self._buffers.take(hidden_states.width, self._operand_dtype, hidden_states.sampled)
        return self._record(Opcode.NORM, source=hidden_states, target=target, update=update, **norm_fields(norm))

    def norm_residual(self, hidden_states: RowBuffer, norm: NormWeights) -> RowBuffer:
        hidden_states = self._as_float32(hidden_states)
        fields: Fields = {"update": self._program.pop_residual_add(hidden_states), **norm_fields(norm)}
        return self._record(Opcode.NORM_RESIDUAL, source=hidden_states, target=hidden_states, **fields)

    def add(
        self,
        hidden_states: RowBuffer,
        update: RowBuffer,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> RowBuffer:
        return self._record(
            Opcode.ADD,
            source=self._as_float32(update),
            target=self._as_float32(hidden_states),
            scale=scales[0],
            update_scale=scales[1],
            **norm_fields(update_norm),
        )

    def linear(
        self,
        rows: RowBuffer,
        matrix: PackedMatrix,
        activation: Activation | None = None,
        lora: CpuLoRATable | None = None,
    ) -> RowBuffer:
        rows = self._as_operands(rows)
        lora_fields = self._adapters.record_shrink(rows, lora) if lora else None
        return self._products.record(rows, matrix, activation, lora=lora_fields)

    def moe(self, rows: RowBuffer, routes: RowBuffer, experts: ExpertRecords, activation: Activation) -> RowBuffer:
        return self._moe.record_experts(self._as_operands(rows), routes, experts, activation)

    def attend(self, qkv: RowBuffer, layer: AttentionLayer) -> RowBuffer:
        return self._attention.record_paged(qkv, layer)

    def attend_uncached(self, qkv: RowBuffer, layer: AttentionHeads) -> RowBuffer:
        return self._attention.record_uncached(qkv, layer)

    def attend_compressed(self, queries: RowBuffer, sources: RowBuffer, layer: CompressedLayer) -> RowBuffer:
        """Record a call to the PyTorch version, since compressed attention has no CPU kernel."""

        def attend(batch: HostBatch, queries: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
            with torch_threads(self._threads if len(batch) >= MIN_ROWS_FOR_TORCH_THREADS else 1):
                return compressed.attend(
                    queries,
                    sources,
                    layer,
                    batch=batch,
                    storage=self._storage,
                    progressed=self._program.count_work,
                    hot_buffers=self._hot_buffers,
                )

        target = self._buffers.take(len(layer.sinks) * layer.head_dim, self._operand_dtype, sampled=False)
        self._program.record_call(attend, inputs=[queries, sources], target=target)
        self._program.note_cache_write()
        return target

    def gated_delta_rule(self, projected: RowBuffer, layer: DeltaRuleLayer) -> RowBuffer:
        return self._attention.record_delta_rule(projected, layer)

    def sigmoid_gate(self, rows: RowBuffer, gates: RowBuffer) -> RowBuffer:
        fields: Fields = {"count": gates.width, "element_bytes": rows.memory.element_size()}
        return self._record(Opcode.SIGMOID_GATE, source=self._as_float32(gates), target=rows, **fields)

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[RowBuffer], width: int) -> RowBuffer:
        if isinstance(function, ChooseExperts) and has_kernel(function) and len(inputs) == 1:
            return self._moe.record_choice(self._as_float32(inputs[0]), function)
        target = self._buffers.take(width, torch.float32, inputs[0].sampled)
        return self._program.record_call(lambda _batch, *rows: function(*rows), inputs=list(inputs), target=target)

    def columns(self, rows: RowBuffer, columns: range) -> RowBuffer:
        return RowBuffer(rows.memory[:, columns.start :], width=len(columns), sampled=rows.sampled, base=rows)

    def select_sampled(self, hidden_states: RowBuffer) -> RowBuffer:
        target = self._buffers.take(hidden_states.width, torch.float32, sampled=True)
        return self._record(Opcode.SELECT_SAMPLED, source=hidden_states, target=target)

    def all_reduce(self, rows: RowBuffer) -> RowBuffer:
        """Record a shared-memory all-reduce, in place. `workers.kernels.cpu.all_reduce` describes its three steps."""
        if self._shard.tp_size == 1:
            return rows
        shared = next(self._all_reduce_buffers(rows.width))
        self._share_and_wait(rows, shared, column=self._shard.rank * rows.width)
        parts = RowBuffer(shared, width=rows.width, sampled=rows.sampled)
        return self._record(Opcode.ALL_REDUCE, source=parts, target=rows, count=self._shard.tp_size)

    def gather(self, rows: RowBuffer, width: int) -> RowBuffer:
        if self._shard.tp_size == 1:
            return rows
        shared = shared_memory(self._channel, rows=self._max_rows, columns=width + COLUMNS, dtype=torch.float32)
        self._share_and_wait(rows, shared, column=self._shard.of(width).start)
        return RowBuffer(shared, width=width, sampled=rows.sampled)

    def penalise(self, logits: torch.Tensor, counts: torch.Tensor, rows: Sequence[PenalisedRow]) -> None:
        penalise(logits, counts, rows)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> torch.Tensor:
        vocab_size = logits.shape[1]
        address = logits.data_ptr()
        row_bytes = 4 * logits.stride(0)
        scratch = self._sample_scratch(vocab_size)
        tokens = np.empty(len(samplings), np.int32)
        for row, (sampling, position) in enumerate(zip(samplings, positions, strict=True)):
            tokens[row] = _sample_row(address + row * row_bytes, vocab_size, sampling, position, scratch=scratch)
        return torch.from_numpy(tokens)

    def close(self) -> None:
        self._program.close()

    def _make_all_reduce_buffers(self, width: int) -> Iterator[torch.Tensor]:
        """Return two shared buffers to use in turn. A rank may be one barrier ahead of the others, but never two."""
        columns = self._shard.tp_size * width
        buffers = [
            shared_memory(self._channel, rows=self._max_rows, columns=columns, dtype=torch.float32) for _ in range(2)
        ]
        return cycle(buffers)

    def _share_and_wait(self, rows: RowBuffer, shared: torch.Tensor, column: int) -> None:
        """Record a copy of `rows` into shared memory from `column` on, and then a barrier between the ranks."""
        own_part = RowBuffer(shared[:, column:], width=rows.width, sampled=rows.sampled)
        self._record(Opcode.COPY, source=rows, target=own_part)
        barrier: Fields = {
            "opcode": Opcode.BARRIER,
            "source": self._barrier_arrivals,
            "first": self._shard.rank,
            "count": self._shard.tp_size,
        }
        self._program.append(barrier)

    def _as_operands(self, rows: RowBuffer) -> RowBuffer:
        """Return `rows` in the type that matrix products take."""
        if rows.memory.dtype == self._operand_dtype:
            return rows
        target = self._buffers.take(rows.width, self._operand_dtype, rows.sampled)
        return self._record(Opcode.CAST, source=rows, target=target)

    def _as_float32(self, rows: RowBuffer) -> RowBuffer:
        if rows.memory.dtype == torch.float32:
            return rows
        return self.apply(lambda same: same, [rows], rows.width)  # `apply` converts its inputs.


@cache
def warm_up(dtype: DType) -> None:
    """Compile the entry points for `dtype`, or read them from disk, by running them on nothing."""
    team = ThreadTeam(np.zeros(1, INSTRUCTION), dtype, threads=1, max_rows=1)
    empty = np.zeros(0, np.int32)
    team.run(
        HostBatch(tokens=empty, positions=empty, table_starts=empty, pages=empty.reshape(2, 0), sampled=empty), range(1)
    )
    team.close()
    scratch = np.zeros(4 * COLUMNS, np.float32)
    _sample_row(scratch.ctypes.data, vocab_size=1, sampling=Sampling(), position=0, scratch=scratch)


def _sample_row(logits_address: int, vocab_size: int, sampling: Sampling, position: int, scratch: np.ndarray) -> int:
    """Sample a token from one row of logits, or return `NOT_FINITE`."""
    # Fixed types, so that numba compiles one version.
    temperature = float(sampling.temperature)
    top_k = min(sampling.top_k or 0, vocab_size)
    top_p = float(sampling.top_p)
    min_p = float(sampling.min_p)
    key = sample_key(sampling.seed, position) if sampling.temperature else 0
    token: int = sample_token(logits_address, vocab_size, temperature, top_k, top_p, min_p, key, scratch)
    return token

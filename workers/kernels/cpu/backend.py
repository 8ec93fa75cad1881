"""The `Kernels` of the CPU: each operation appends instructions to the tape."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import cycle

import numpy as np
import torch

from kvcache.dtype import DType
from kvcache.slabs import KVStorage
from workers.batch import Batch
from workers.distributed.channel import PlanChannel
from workers.kernels import compressed
from workers.kernels.cpu import interpreter, memory
from workers.kernels.cpu.memory import Buffer, PackedMatrix
from workers.kernels.cpu.program import Fields, Program
from workers.kernels.cpu.sampling import NOT_FINITE, sample_token
from workers.kernels.cpu.simd import HAS_BFLOAT
from workers.kernels.cpu.tape import INSTRUCTION, MOST_ROWS, ActivationCode, Code
from workers.kernels.cpu.team import Team, torch_threads
from workers.kernels.cpu.tile import COLUMNS, ROWS
from workers.kernels.interface import AttentionLayer, CompressedLayer, Expert, NormWeights, Weights
from workers.kernels.noise import sample_key
from workers.messages import Sampling
from workers.model.description import Activation

NO_WINDOW = 1 << 30
ROWS_WORTH_THREADS = 64


class CpuKernels:
    def __init__(self, storage: KVStorage, channel: PlanChannel, dtype: DType, threads: int) -> None:
        self._storage, self._channel, self._shard = storage, channel, channel.shard
        self._dtype, self._threads = dtype, threads
        self._element = getattr(torch, dtype) if HAS_BFLOAT else torch.float32  # of `simd.operands`
        self._packer, self._buffers = memory.Packer(getattr(torch, dtype), threads), memory.Buffers()
        self._program = Program()
        self._record = self._program.record
        self._exchanges = cache(self._make_exchanges)
        self._sample_scratch = cache(lambda size: np.zeros(size + 2 * COLUMNS, np.float32))
        if self._shard.tp_size > 1:
            self._arrivals = memory.shared(channel, self._shard.tp_size, interpreter.LINE, torch.int64)

    @property
    def progress(self) -> int:
        return self._program.progress

    def matrix(self, weights: Weights, gate: Weights | None = None) -> PackedMatrix:
        return self._packer.pack([[gate, weights] if gate else [weights]])

    def experts(self, experts: Sequence[Expert]) -> tuple[PackedMatrix, PackedMatrix]:
        return self._packer.pack([[e.gate, e.up] for e in experts]), self._packer.pack([[e.down] for e in experts])

    def table(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def compile(self, forward: Callable[[], Buffer]) -> Callable[[Batch], torch.Tensor]:
        result = forward()
        logits = result.rows
        warm_up(self._dtype)
        self._program.start(self._dtype, self._threads)

        def run(batch: Batch) -> torch.Tensor:
            if len(batch) <= MOST_ROWS:
                self._program.run(batch)
                return logits[: len(batch.sampled)]
            whole = torch.cat([run(part).clone() for part in batch.split(MOST_ROWS)])
            return torch.nn.functional.pad(whole, (0, COLUMNS))[:, : result.width]  # `sample` reads past a row's end

        return run

    def embed(self, embedding: PackedMatrix, tokens: range, scale: float, positions: torch.Tensor | None) -> Buffer:
        target = self._buffers.take(embedding.depth, torch.float32, sampled=False)
        fields: Fields = {"weights": embedding.panels, "depth": embedding.depth, "table": positions, "scale": scale}
        return self._record(Code.EMBED, None, target, first=tokens.start, count=len(tokens), **fields)

    def look_up(self, table: torch.Tensor) -> Buffer:
        target = self._buffers.take(table.shape[1], torch.float32, sampled=False)
        return self._program.call(lambda batch: table[batch.tokens], [], target)

    def norm(self, hidden_states: Buffer, norm: NormWeights) -> Buffer:
        # One pass adds and norms. It goes row by row, so the target may be the update.
        hidden_states = self._widened(hidden_states)
        update = self._program.take_back_sum(hidden_states)
        target = self._buffers.take(hidden_states.width, self._element, hidden_states.sampled)
        return self._record(Code.NORM, hidden_states, target, update=update, **_norm_fields(norm))

    def add(
        self,
        hidden_states: Buffer,
        update: Buffer,
        update_norm: NormWeights | None = None,
        scales: tuple[float, float] = (1, 1),
    ) -> Buffer:
        fields: Fields = {"scale": scales[0], "update_scale": scales[1], **_norm_fields(update_norm)}
        return self._record(Code.ADD, self._widened(update), self._widened(hidden_states), **fields)

    def linear(self, rows: Buffer, matrix: PackedMatrix, activation: Activation | None = None) -> Buffer:
        rows = self._narrowed(rows)
        target = self._buffers.take(matrix.outputs, self._element if activation else torch.float32, rows.sampled)
        return self._record(Code.LINEAR, rows, target, **_matrix_fields(matrix, activation))

    def moe(
        self, rows: Buffer, routes: Buffer, experts: tuple[PackedMatrix, PackedMatrix], activation: Activation
    ) -> Buffer:
        (up, down), chosen, rows = experts, routes.width // 2, self._narrowed(rows)
        sorting = self._buffers.take(len(up.panels) + 1 + MOST_ROWS * chosen, torch.int64, rows.sampled, rows=1)
        spread, inner, results = (
            self._buffers.take(width, dtype, rows.sampled, rows=MOST_ROWS * chosen + ROWS)
            for width, dtype in ((rows.width, self._element), (up.outputs, self._element), (rows.width, torch.float32))
        )
        fields: Fields = {"table": sorting.memory, "experts": len(up.panels), "count": chosen}
        self._record(Code.SORT, routes, sorting, **fields)
        self._record(Code.SPREAD, rows, spread, **fields)
        self._record(Code.EXPERTS, spread, inner, **fields, **_matrix_fields(up, activation))
        self._record(Code.EXPERTS, inner, results, **fields, **_matrix_fields(down, None))
        fields |= {"update": routes.memory, "update_stride": routes.memory.stride(0)}
        return self._record(
            Code.COMBINE, results, self._buffers.take(rows.width, torch.float32, rows.sampled), **fields
        )

    def attend(self, qkv: Buffer, layer: AttentionLayer) -> Buffer:
        slabs, heads = self._storage.pools[layer.region.pool], layer.heads
        fields: Fields = {
            "first": heads.heads.start,
            "count": len(heads.heads),
            "kv_heads": len(heads.kv_heads),
            "group": heads.heads_per_kv_head,
            "head_dim": layer.head_dim,
            "window": layer.window or NO_WINDOW,
            "scale": layer.scale,
            "cap": layer.soft_cap,
            "sinks": layer.sinks,
            "pool": layer.region.pool,
            "slabs": slabs.addresses,
            "slab_pages": slabs.slab_pages,
            "page_bytes": slabs.page_elements * self._dtype.bytes,
            "page_size": self._storage.layout.page_size,
            "region": layer.region.start * self._dtype.bytes,
        }
        target = self._buffers.take(len(heads.heads) * layer.head_dim, self._element, sampled=False)
        if layer.writes:
            norm = layer.value_norm
            values: Fields = {"value_weights": norm.weight, "value_epsilon": norm.epsilon} if norm else {}
            keys: Fields = {"table": layer.key_cos_sin, **_norm_fields(layer.key_norm)}
            self._record(Code.WRITE_PAGES, qkv, target, **fields, **keys, **values)
            self._program.note_cache_write()
        return self._record(
            Code.ATTEND, qkv, target, table=layer.query_cos_sin, **fields, **_norm_fields(layer.query_norm)
        )

    def attend_compressed(self, queries: Buffer, sources: Buffer, layer: CompressedLayer) -> Buffer:
        def attend(batch: Batch, queries: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
            with torch_threads(self._threads if len(batch) >= ROWS_WORTH_THREADS else 1):
                return compressed.attend(queries, sources, layer, batch, self._storage, self._program.count_work)

        target = self._buffers.take(len(layer.sinks) * layer.head_dim, self._element, sampled=False)
        self._program.call(attend, [queries, sources], target)
        self._program.note_cache_write()
        return target

    def apply(self, function: Callable[..., torch.Tensor], inputs: Sequence[Buffer], width: int) -> Buffer:
        target = self._buffers.take(width, torch.float32, inputs[0].sampled)
        return self._program.call(lambda _, *rows: function(*rows), list(inputs), target)

    def columns(self, rows: Buffer, columns: range) -> Buffer:
        return Buffer(rows.memory[:, columns.start :], len(columns), rows.sampled, whole=rows)

    def sampled(self, hidden_states: Buffer) -> Buffer:
        return self._record(
            Code.SELECT, hidden_states, self._buffers.take(hidden_states.width, torch.float32, sampled=True)
        )

    def all_reduce(self, rows: Buffer) -> Buffer:
        if self._shard.tp_size == 1:
            return rows
        exchange = next(self._exchanges(rows.width))
        self._share(rows, exchange, self._shard.rank * rows.width)
        return self._record(Code.SUM, Buffer(exchange, rows.width, rows.sampled), rows, count=self._shard.tp_size)

    def gather(self, rows: Buffer, width: int) -> Buffer:
        if self._shard.tp_size == 1:
            return rows
        whole = memory.shared(self._channel, MOST_ROWS, width + COLUMNS, torch.float32)
        self._share(rows, whole, self._shard.of(width).start)
        return Buffer(whole, width, rows.sampled)

    def sample(self, logits: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> list[int | None]:
        size, address, stride = logits.shape[1], logits.data_ptr(), 4 * logits.stride(0)
        tokens = (
            _sample(address + row * stride, size, sampling, position, self._sample_scratch(size))
            for row, (sampling, position) in enumerate(zip(samplings, positions, strict=True))
        )
        return [None if token == NOT_FINITE else token for token in tokens]

    def close(self) -> None:
        self._program.close()

    def _make_exchanges(self, width: int) -> Iterator[torch.Tensor]:
        """Two, used in turn: a rank may be one barrier ahead of the others, but never two."""
        return cycle(
            [memory.shared(self._channel, MOST_ROWS, self._shard.tp_size * width, torch.float32) for _ in "ab"]
        )

    def _share(self, rows: Buffer, whole: torch.Tensor, column: int) -> None:
        self._record(Code.COPY, rows, Buffer(whole[:, column:], rows.width, rows.sampled))
        meeting: Fields = {"source": self._arrivals, "first": self._shard.rank, "count": self._shard.tp_size}
        self._program.append({"code": Code.MEET, **meeting})

    def _narrowed(self, rows: Buffer) -> Buffer:
        """In the type that products take."""
        if rows.memory.dtype == self._element:
            return rows
        return self._record(Code.NARROW, rows, self._buffers.take(rows.width, self._element, rows.sampled))

    def _widened(self, rows: Buffer) -> Buffer:
        return rows if rows.memory.dtype == torch.float32 else self.apply(lambda same: same, [rows], rows.width)


@cache
def warm_up(dtype: DType) -> None:
    """Compile the entry points for `dtype`, or read them from disk, by running them on nothing."""
    team, nothing = Team(np.zeros(1, INSTRUCTION), dtype, 1, 64), np.zeros(0, np.int32)
    team.run(Batch(nothing, nothing, nothing, nothing.reshape(2, 0), nothing), range(1))
    team.close()
    scratch = np.zeros(4 * COLUMNS, np.float32)
    _sample(scratch.ctypes.data, 1, Sampling(), 0, scratch)


def _sample(row: int, size: int, sampling: Sampling, position: int, scratch: np.ndarray) -> int:
    key = sample_key(sampling.seed, position) if sampling.temperature else 0
    cuts = min(sampling.top_k or 0, size), float(sampling.top_p), float(sampling.min_p)
    token: int = sample_token(row, size, float(sampling.temperature), *cuts, key, scratch)
    return token


def _norm_fields(norm: NormWeights | None) -> Fields:
    return {"weights": norm.weight, "bias": norm.bias, "epsilon": norm.epsilon} if norm else {}


def _matrix_fields(matrix: PackedMatrix, activation: Activation | None) -> Fields:
    fields: Fields = {"weights": matrix.panels, "bias": matrix.bias, "gated": matrix.gated}
    fields |= {"depth": matrix.depth, "panels": matrix.panels.shape[1]}
    if matrix.packing:
        fields |= {"bits": matrix.packing.bits, "block": matrix.packing.block[1], "scales": matrix.scales}
    if activation:
        fields |= {"curve": ActivationCode[activation.curve.name], "sharpness": activation.sharpness}
        fields |= {"limit": activation.limit, "offset": activation.offset}
    return fields

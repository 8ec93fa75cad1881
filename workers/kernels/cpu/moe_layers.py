"""Records mixture-of-experts (MoE) layers on the tape: the router's choice, and the experts' MLPs."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from kvcache.expert_slots import ExpertSlots
from workers.kernels.cpu import moe
from workers.kernels.cpu.memory import RowBuffer, RowBufferPool
from workers.kernels.cpu.packer import WeightPacker
from workers.kernels.cpu.products import PackedMatrix, Products, pack_gated
from workers.kernels.cpu.program import Fields, TapeProgram
from workers.kernels.cpu.tape import Opcode
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.host_batch import HostBatch
from workers.kernels.interface import Expert, ExpertLayers
from workers.kernels.mapped_experts import MappedExpertCache
from workers.kernels.router import ChooseExperts
from workers.kernels.slot_table import Indices
from workers.model.description import Activation, ScoringFunction


@dataclass(frozen=True)
class _PackedExpert:
    gate_up: PackedMatrix
    down: PackedMatrix


def pack_experts(experts: Iterable[Expert], count: int, dtype: torch.dtype, threads: int) -> ExpertRecords:
    """Pack one layer's experts. Each fills whole pages of memory, so that it can be mapped by itself."""
    packer = WeightPacker(dtype, threads)  # What this one allocates is dropped once it has been copied.
    packed = (
        _PackedExpert(gate_up=pack_gated(packer, each.gate, each.up), down=PackedMatrix((packer.pack(each.down),)))
        for each in experts
    )
    return ExpertRecords.of(packed, count, torch.device("cpu"), alignment=mmap.PAGESIZE)


def has_kernel(router: ChooseExperts) -> bool:
    """Say whether a router takes the best of a plain softmax, as `moe.choose` does."""
    return router.scoring_function is ScoringFunction.SOFTMAX and router.correction_bias is None


class MoERecorder:
    """Appends the instructions of an MoE layer."""

    def __init__(self, program: TapeProgram, buffers: RowBufferPool, products: Products) -> None:
        self._program = program
        self._record = program.record
        self._buffers = buffers
        self._products = products
        self._cache: MappedExpertCache | None = None
        self._counts = np.zeros((0, 0), np.int64)  # [layer, expert]: the rows that chose it, as MOE_SORT leaves them

    def cache_experts(self, experts: ExpertLayers, slots: ExpertSlots) -> MappedExpertCache:
        self._cache = MappedExpertCache(experts, slots)
        self._counts = np.zeros((len(experts.layers), len(experts.layers[0])), np.int64)
        return self._cache

    def note_pass(self, rows: int) -> None:
        """Tell the expert cache of a pass that did not pause for it, since every expert has a slot."""
        if self._cache and not self._cache.is_partial:
            self._cache.note_pass(self._counts, rows)
        self._counts.fill(0)

    def record_choice(self, logits: RowBuffer, router: ChooseExperts) -> RowBuffer:
        return self._record(
            Opcode.MOE_CHOOSE,
            source=logits,
            target=self._buffers.take(2 * router.top_k, torch.float32, logits.sampled),
            experts=logits.width,
            first=router.first_expert,
            count=router.top_k,
            renormalises=router.renormalises,
            scale=router.routed_scaling_factor,
            weights=router.expert_scales,
        )

    def record_experts(
        self, rows: RowBuffer, routes: RowBuffer, experts: ExpertRecords, activation: Activation
    ) -> RowBuffer:
        """Group the rows, which are operands, by expert. Then run each expert's MLP, and combine the outputs."""
        top_k = routes.width // 2
        expert_count = len(experts)
        first: _PackedExpert = experts.expert(0)
        routed_rows = self._buffers.max_rows * top_k
        order = self._buffers.take(moe.order_size(expert_count, routed_rows), torch.int64, rows.sampled, rows=1)
        dispatched = self._buffers.take(rows.width, rows.memory.dtype, rows.sampled, rows=routed_rows)

        routing: Fields = {
            "table": order.memory,
            "experts": expert_count,
            "count": top_k,
            "expert_bytes": experts.record_bytes,
        }
        if cache := self._cache:
            layer = cache.index_of(experts)
            counts = torch.from_numpy(self._counts[layer])
            self._record(Opcode.MOE_SORT, source=routes, target=order, update=counts, **routing)
            fetch = partial(self._fetch, cache, layer, order.memory[0].numpy())
            self._program.record_pause(fetch, is_due=lambda: cache.is_partial)
        else:
            self._record(Opcode.MOE_SORT, source=routes, target=order, **routing)
        self._record(Opcode.MOE_DISPATCH, source=rows, target=dispatched, **routing)
        activated = self._products.record(dispatched, first.gate_up, activation, routing)
        outputs = self._products.record(activated, first.down, activation=None, routing=routing)
        target = self._buffers.take(rows.width, torch.float32, rows.sampled)
        return self._record(
            Opcode.MOE_COMBINE,
            source=outputs,
            target=target,
            update=routes.memory,
            update_stride=routes.memory.stride(0),
            **routing,
        )

    def _fetch(self, cache: MappedExpertCache, layer: int, order: Indices, batch: HostBatch) -> None:
        if not cache.fetch(layer, self._counts[layer], len(batch)):
            moe.route_to_nobody(order, experts=self._counts.shape[1])

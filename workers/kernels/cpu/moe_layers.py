"""Records mixture-of-experts (MoE) layers on the tape: the router's choice, and the experts' MLPs."""

from typing import NamedTuple

import torch

from workers.kernels.cpu import moe
from workers.kernels.cpu.memory import RowBuffer, RowBufferPool
from workers.kernels.cpu.products import PackedMatrix, Products
from workers.kernels.cpu.program import Fields, TapeProgram
from workers.kernels.cpu.tape import Opcode
from workers.kernels.router import ChooseExperts
from workers.model.description import Activation, ScoringFunction


class PackedExpertPanels(NamedTuple):
    """The matrices of all this rank's experts in one MoE layer."""

    gate_up: PackedMatrix
    down: PackedMatrix


def has_kernel(router: ChooseExperts) -> bool:
    """Say whether a router takes the best of a plain softmax, as `moe.choose` does."""
    return router.scoring_function is ScoringFunction.SOFTMAX and router.correction_bias is None


class MoERecorder:
    """Appends the instructions of an MoE layer."""

    def __init__(self, program: TapeProgram, buffers: RowBufferPool, products: Products) -> None:
        self._record = program.record
        self._buffers = buffers
        self._products = products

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
        self, rows: RowBuffer, routes: RowBuffer, experts: PackedExpertPanels, activation: Activation
    ) -> RowBuffer:
        """Group the rows, which are operands, by expert. Then run each expert's MLP, and combine the outputs."""
        top_k = routes.width // 2
        expert_count = len(experts.down.parts[0].words)
        routed_rows = self._buffers.max_rows * top_k
        order = self._buffers.take(moe.order_size(expert_count, routed_rows), torch.int64, rows.sampled, rows=1)
        dispatched = self._buffers.take(rows.width, rows.memory.dtype, rows.sampled, rows=routed_rows)

        routing: Fields = {"table": order.memory, "experts": expert_count, "count": top_k}
        self._record(Opcode.MOE_SORT, source=routes, target=order, **routing)
        self._record(Opcode.MOE_DISPATCH, source=rows, target=dispatched, **routing)
        activated = self._products.record(dispatched, experts.gate_up, activation, routing)
        outputs = self._products.record(activated, experts.down, activation=None, routing=routing)
        target = self._buffers.take(rows.width, torch.float32, rows.sampled)
        return self._record(
            Opcode.MOE_COMBINE,
            source=outputs,
            target=target,
            update=routes.memory,
            update_stride=routes.memory.stride(0),
            **routing,
        )

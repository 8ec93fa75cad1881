"""The mixture-of-experts (MoE) block and its top-k router.

It uses expert parallelism: every rank routes every token and runs the experts that it holds, and an all-reduce sums
their outputs. The shared expert is sharded like a dense MLP.
"""

from typing import NamedTuple

from workers.kernels.interface import NormWeights, Rows
from workers.kernels.router import ChooseExperts
from workers.layers.loader import WeightLoader
from workers.layers.mlp import MLP
from workers.model.description import ModelError, MoE, MoENorms, MoERouter
from workers.model.tensors import Norm


class _MoENormWeights(NamedTuple):
    """The loaded weights of `MoENorms`."""

    router: NormWeights
    experts: NormWeights
    experts_output: NormWeights
    shared_output: NormWeights


class MoEBlock:
    """An MoE layer's feed-forward block: pre-norm, the routed experts, the shared expert if any, and all-reduce."""

    def __init__(self, moe: MoE, norm: Norm, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._norm = loader.norm(norm)
        self._activation = moe.activation
        self._router = TopKRouter(moe.router, first_expert=moe.ups.experts.start, loader=loader)
        self._shared_expert = MLP(moe.shared, loader) if moe.shared else None
        self._shared_gate_proj = loader.linear(moe.shared_gate) if moe.shared_gate else None
        self._experts = loader.experts(moe)
        self._extra_norms = _load_norms(moe.norms, loader) if moe.norms else None

    def __call__(self, hidden_states: Rows) -> Rows:
        kernels = self._kernels
        normed = kernels.norm(hidden_states, self._norm)  # [tokens, hidden]
        norms = self._extra_norms
        if norms and self._shared_expert:
            # Gemma 4 norms each branch's output. A norm needs the whole sum, so each has its own all-reduce.
            routed = self._run_experts(
                expert_input=kernels.norm(hidden_states, norms.experts),
                router_input=kernels.norm(hidden_states, norms.router),
            )
            routed = kernels.all_reduce(routed)
            routed = kernels.norm(routed, norms.experts_output)
            shared = kernels.all_reduce(self._shared_expert(normed))
            return kernels.add(routed, shared, norms.shared_output)

        output = self._run_experts(expert_input=normed, router_input=normed)
        if self._shared_expert:
            shared = self._shared_expert(normed)
            if self._shared_gate_proj:  # Every rank has the whole gate, so it may scale its partial sum.
                shared = kernels.sigmoid_gate(shared, self._shared_gate_proj(normed))
            output = kernels.add(output, shared)
        return kernels.all_reduce(output)

    def _run_experts(self, expert_input: Rows, router_input: Rows) -> Rows:
        routes = self._router(router_input)  # [tokens, 2 * top_k]
        return self._kernels.moe(expert_input, routes, self._experts, self._activation)  # [tokens, hidden]


class TopKRouter:
    """Maps normed hidden states to the routes that `Kernels.moe` takes: top_k expert indices, then their weights."""

    def __init__(self, router: MoERouter, first_expert: int, loader: WeightLoader) -> None:
        self._kernels = loader.kernels
        self._router_proj = loader.linear(router.linear)
        self._choose = ChooseExperts(
            top_k=router.top_k,
            scoring_function=router.scoring_function,
            routed_scaling_factor=router.routed_scaling_factor,
            correction_bias=loader.optional_table(router.correction_bias),
            expert_scales=loader.optional_table(router.expert_scales),
            first_expert=first_expert,
            renormalises=router.renormalises,
        )
        self._experts_by_token = loader.optional_table(router.experts_by_token)
        if router.experts_by_token and self._experts_by_token is not None:
            if not 0 <= self._experts_by_token.min() <= self._experts_by_token.max() < router.linear.outputs:
                name = router.experts_by_token.name
                raise ModelError(f"the tensor {name} names experts that the model does not have")

    def __call__(self, normed: Rows) -> Rows:
        kernels = self._kernels
        hashed_ids = [] if self._experts_by_token is None else [kernels.look_up(self._experts_by_token)]
        logits = self._router_proj(normed)  # [tokens, all the model's experts]
        return kernels.apply(self._choose, [logits, *hashed_ids], 2 * self._choose.top_k)


def _load_norms(norms: MoENorms, loader: WeightLoader) -> _MoENormWeights:
    return _MoENormWeights(
        router=loader.norm(norms.router),
        experts=loader.norm(norms.experts),
        experts_output=loader.norm(norms.experts_output),
        shared_output=loader.norm(norms.shared_output),
    )

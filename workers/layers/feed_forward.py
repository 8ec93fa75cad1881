"""Feed-forward blocks, dense and of experts."""

from collections.abc import Callable

import torch
from torch.nn import functional

from workers.kernels.interface import Expert, Rows
from workers.layers.loader import Loader
from workers.model.description import FeedForward, ModelError, MoE, MoERouter, ScoringFunction
from workers.model.tensors import Norm

_SCORES: dict[ScoringFunction, Callable[[torch.Tensor], torch.Tensor]] = {
    ScoringFunction.SOFTMAX: lambda logits: logits.softmax(-1),
    ScoringFunction.SIGMOID: torch.sigmoid,
    ScoringFunction.SQRT_SOFTPLUS: lambda logits: functional.softplus(logits).sqrt(),
}


class FeedForwardBlock:
    def __init__(self, block: FeedForward, norm: Norm, load: Loader) -> None:
        self._kernels, self._norm, self._dense = load.kernels, load.norm(norm), _Dense(block, load)

    def __call__(self, hidden_states: Rows) -> Rows:
        return self._kernels.all_reduce(self._dense(self._kernels.norm(hidden_states, self._norm)))


class MoEBlock:
    def __init__(self, block: MoE, norm: Norm, load: Loader) -> None:
        self._kernels, self._norm, self._activation = load.kernels, load.norm(norm), block.activation
        self._route = _Routing(block.router, block.ups.experts.start, load)
        self._shared = _Dense(block.shared, load) if block.shared else None
        self._experts = load.kernels.experts(
            [
                Expert(*(load.reader.expert(matrices, expert) for matrices in (block.gates, block.ups, block.downs)))
                for expert in block.ups.experts
            ]
        )
        own = block.norms
        self._norms = own and [load.norm(n) for n in (own.router, own.experts, own.experts_output, own.shared_output)]

    def __call__(self, hidden_states: Rows) -> Rows:
        k = self._kernels
        normed = k.norm(hidden_states, self._norm)
        if self._norms and self._shared:
            for_router, for_experts, after_experts, after_shared = self._norms
            routed = k.all_reduce(
                self._run_experts(k.norm(hidden_states, for_experts), k.norm(hidden_states, for_router))
            )
            return k.add(k.norm(routed, after_experts), k.all_reduce(self._shared(normed)), after_shared)
        routed = self._run_experts(normed, normed)
        return k.all_reduce(k.add(routed, self._shared(normed)) if self._shared else routed)

    def _run_experts(self, rows: Rows, routed_by: Rows) -> Rows:
        return self._kernels.moe(rows, self._route(routed_by), self._experts, self._activation)


class _Dense:
    """From normed rows to this rank's part of the sum."""

    def __init__(self, block: FeedForward, load: Loader) -> None:
        self._kernels, self._activation = load.kernels, block.activation
        self._up, self._down = load.matrix(block.up, gate=block.gate), load.matrix(block.down)

    def __call__(self, rows: Rows) -> Rows:
        return self._kernels.linear(self._kernels.linear(rows, self._up, self._activation), self._down)


class _Routing:
    """From normed rows to the routes that `Kernels.moe` takes."""

    def __init__(self, router: MoERouter, first_expert: int, load: Loader) -> None:
        self._kernels, self._router, self._first = load.kernels, router, first_expert
        self._matrix = load.matrix(router.linear)
        self._bias, self._by_token, self._scales = (
            load.optional_table(table) for table in (router.choice_bias, router.by_token, router.expert_scales)
        )
        if router.by_token and self._by_token is not None:
            if not 0 <= self._by_token.min() <= self._by_token.max() < router.linear.outputs:
                raise ModelError(f"the tensor {router.by_token.name} names experts that the model does not have")

    def __call__(self, rows: Rows) -> Rows:
        k = self._kernels
        fixed = [] if self._by_token is None else [k.look_up(self._by_token)]
        return k.apply(self._routes, [k.linear(rows, self._matrix), *fixed], 2 * self._router.chosen)

    def _routes(self, logits: torch.Tensor, fixed: torch.Tensor | None = None) -> torch.Tensor:
        scores = _SCORES[self._router.score](logits)
        if fixed is None:
            chosen = (scores if self._bias is None else scores + self._bias).topk(self._router.chosen).indices
        else:
            chosen = fixed.long()
        weights = scores.gather(1, chosen)
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) * self._router.scale
        if self._scales is not None:
            weights = weights * self._scales[chosen]
        return torch.cat([(chosen - self._first).float(), weights], dim=1)

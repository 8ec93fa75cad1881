"""The top-k choice of an MoE router in plain PyTorch, as a function for `Kernels.apply`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from workers.model.description import ScoringFunction

_SCORING_FUNCTIONS: dict[ScoringFunction, Callable[[torch.Tensor], torch.Tensor]] = {
    ScoringFunction.SOFTMAX: lambda logits: logits.softmax(-1),
    ScoringFunction.SIGMOID: torch.sigmoid,
    ScoringFunction.SQRT_SOFTPLUS: lambda logits: functional.softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class ChooseExperts:
    """Maps a router's logits to the routes that `Kernels.moe` takes. See `workers.model.description.MoERouter`."""

    top_k: int
    scoring_function: ScoringFunction
    routed_scaling_factor: float
    correction_bias: torch.Tensor | None
    expert_scales: torch.Tensor | None
    first_expert: int  # of this rank
    renormalises: bool = True

    def __call__(self, logits: torch.Tensor, hashed_ids: torch.Tensor | None = None) -> torch.Tensor:
        scores = _SCORING_FUNCTIONS[self.scoring_function](logits)
        if hashed_ids is None:
            biased_scores = scores if self.correction_bias is None else scores + self.correction_bias
            expert_ids = biased_scores.topk(self.top_k).indices  # [tokens, top_k]
        else:
            expert_ids = hashed_ids.long()
        weights = scores.gather(1, expert_ids)  # [tokens, top_k]
        if self.renormalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        weights = weights * self.routed_scaling_factor
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[expert_ids]
        local_ids = expert_ids - self.first_expert  # Another rank's experts fall out of range.
        return torch.cat([local_ids.float(), weights], dim=1)

"""Work for the MoE router's kernel, in the form of `tests.gpu.cases`."""

from functools import partial

import torch

from workers.kernels.router import ChooseExperts
from workers.model.description import ScoringFunction


def router(rig, scoring_function, experts, top_k, extras=False, hashed=False, renormalises=True):
    """With `extras`: a correction bias, expert scales, and a rank whose experts are not the first."""
    kernels = rig.start()
    choose = ChooseExperts(
        top_k=top_k,
        scoring_function=scoring_function,
        routed_scaling_factor=1.5,
        correction_bias=rig.random(experts, scale=0.1) if extras else None,
        expert_scales=1 + rig.random(experts, scale=0.2) if extras else None,
        first_expert=3 * extras,
        renormalises=renormalises,
    )
    logits = rig.inputs(experts)
    logits += torch.arange(experts, device=rig.device) / 2**16  # Back ends need not break ties alike.
    logits[1::2] -= 12  # where a softplus is tiny
    tables = [logits, rig.inputs(experts).topk(top_k).indices.float()] if hashed else [logits]

    def forward():
        routes = kernels.apply(choose, [kernels.look_up(table) for table in tables], 2 * top_k)
        return torch.cat([routes[:, :top_k] / experts, routes[:, top_k:]], dim=1)  # Large ids would hide the weights.

    return rig.run(forward, 2 * top_k, [(37, 3, 0), (13, 1, 1), (1, 1, 1), (1, 0, 0)])


ROUTER_CASES = {
    "router-softmax": partial(router, scoring_function=ScoringFunction.SOFTMAX, experts=128, top_k=8),
    "router-256-top-8": partial(router, scoring_function=ScoringFunction.SOFTMAX, experts=256, top_k=8),
    "router-512-top-10": partial(router, scoring_function=ScoringFunction.SOFTMAX, experts=512, top_k=10),
    "router-512-top-10-as-scored": partial(
        router, scoring_function=ScoringFunction.SOFTMAX, experts=512, top_k=10, renormalises=False
    ),
    "router-sigmoid": partial(router, scoring_function=ScoringFunction.SIGMOID, experts=5, top_k=1, extras=True),
    "router-softplus": partial(
        router, scoring_function=ScoringFunction.SQRT_SOFTPLUS, experts=384, top_k=6, extras=True
    ),
    "router-hashed": partial(router, scoring_function=ScoringFunction.SQRT_SOFTPLUS, experts=24, top_k=6, hashed=True),
}

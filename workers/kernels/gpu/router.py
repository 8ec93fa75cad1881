"""An MoE router's scoring, top-k choice and weights in one launch. `workers.kernels.router` is the plain form."""

import torch
import triton
import triton.language as tl

from workers.kernels.gpu.chip import block_size
from workers.kernels.gpu.device_batch import DeviceBatch
from workers.kernels.gpu.ranking import LOWEST, ordinals
from workers.kernels.gpu.rowwise import softplus
from workers.kernels.router import ChooseExperts


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "SOFTMAX":
        weights = tl.exp(logits - tl.max(logits, 0))
        scores = weights / tl.sum(weights, 0)
    elif SCORING == "SIGMOID":
        scores = 1 / (1 + tl.exp(-logits))
    else:
        tl.static_assert(SCORING == "SQRT_SOFTPLUS")
        scores = tl.sqrt(softplus(logits))
    return scores


@triton.jit
def _router_kernel(
    routes: tl.tensor,
    logits: tl.tensor,
    live_rows: tl.tensor,
    hashed_ids: tl.tensor,
    correction_bias: tl.tensor,
    expert_scales: tl.tensor,
    scaling_factor: tl.tensor,
    FIRST_EXPERT: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALISES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
) -> None:
    """Route one row. A row of padding goes to no expert, so that no weights are read for it."""
    row = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, EXPERTS_BLOCK)
    choice = tl.arange(0, TOP_K_BLOCK)
    scores = _scores(tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, float("-inf")).to(tl.float32), SCORING)
    if hashed_ids is not None:
        chosen = tl.load(hashed_ids + row * TOP_K + choice, choice < TOP_K, -1).to(tl.int32)
    else:
        biased_scores = scores
        if correction_bias is not None:
            biased_scores += tl.load(correction_bias + expert, expert < EXPERTS, 0.0)
        ranks = tl.where(expert < EXPERTS, ordinals(biased_scores), LOWEST - 1)  # Integers have an order even for NaN.
        chosen = tl.full([TOP_K_BLOCK], -1, tl.int32)
        for place in range(TOP_K):
            best = tl.min(tl.where(ranks == tl.max(ranks, 0), expert, EXPERTS), 0)
            chosen = tl.where(choice == place, best, chosen)
            ranks = tl.where(expert == best, LOWEST - 1, ranks)
    weights = tl.sum(tl.where(chosen[:, None] == expert[None, :], scores[None, :], 0.0), 1)
    if RENORMALISES:
        weights /= tl.sum(weights, 0) + 1e-20
    weights *= scaling_factor
    if expert_scales is not None:
        weights *= tl.load(expert_scales + chosen, choice < TOP_K, 0.0)
    routes += row * 2 * TOP_K + choice
    tl.store(routes, tl.where(row < tl.load(live_rows), chosen - FIRST_EXPERT, -1).to(tl.float32), choice < TOP_K)
    tl.store(routes + TOP_K, weights, choice < TOP_K)


def choose_experts(
    router: ChooseExperts, device_batch: DeviceBatch, logits: torch.Tensor, hashed_ids: torch.Tensor | None = None
) -> torch.Tensor:
    rows, experts = logits.shape
    routes = logits.new_empty(rows, 2 * router.top_k, dtype=torch.float32)
    _router_kernel[(rows,)](
        routes=routes,
        logits=logits,
        live_rows=device_batch.live_rows,
        hashed_ids=hashed_ids,
        correction_bias=router.correction_bias,
        expert_scales=router.expert_scales,
        scaling_factor=float(router.routed_scaling_factor),
        FIRST_EXPERT=router.first_expert,
        SCORING=router.scoring_function.name,
        RENORMALISES=router.renormalises,
        EXPERTS=experts,
        EXPERTS_BLOCK=block_size(experts),
        TOP_K=router.top_k,
        TOP_K_BLOCK=triton.next_power_of_2(router.top_k),
        num_warps=1,
    )
    return routes

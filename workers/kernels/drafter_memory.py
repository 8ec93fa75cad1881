"""Estimates the working memory that `method: mtp` adds to every rank's. It imports no torch."""

from workers.kernels.gpu import needs as gpu_needs
from workers.kernels.working_memory import GRAPH_BYTES_PER_LAYER
from workers.model.description import ModelDescription, RoPE, find
from workers.speculation import max_verified_rows

_FLOAT_BYTES = 4

_LOGIT_COPIES = 5
"""From the LM head to the proposer's softmax, by way of the mask of the assistant's clusters or a gather."""


def passed_width(target: ModelDescription) -> int:
    """Return the elements of the hidden state that one token passes from the target to its MTP drafter."""
    return target.hidden * (target.mtp.merge.streams if target.mtp else 1)


def passed_rows(target: ModelDescription, running: int, prefill: int) -> int:
    """Return the most hidden states that one step passes on. An MTP layer takes those of prompts too."""
    return max_verified_rows(running) + (prefill if target.mtp else 0)


def mtp_working_bytes(
    target: ModelDescription, assistant: ModelDescription | None, *, running: int, prefill: int, has_graphs: bool
) -> int:
    """Count the hidden states on their way to the drafter, its logits, its own RoPE tables and its CUDA graphs.

    `assistant` is None for a target with an MTP layer. The drafter's other activations take the place of the target's.
    """
    rows = passed_rows(target, running, prefill)
    total = _FLOAT_BYTES * (2 * rows * passed_width(target) + _LOGIT_COPIES * running * target.vocabulary)
    own_ropes = set(find(assistant or (), RoPE)) - set(find(target, RoPE))
    total += _FLOAT_BYTES * target.max_length * sum(rope.rotary_dim for rope in own_ropes)
    if has_graphs:
        graphs = len(gpu_needs.decode_graph_rows(running))
        if target.mtp:
            graphs += len(gpu_needs.mixed_graph_rows(running, prefill) + gpu_needs.verification_graph_rows(running))
            total += _FLOAT_BYTES * (max_verified_rows(running) - running) * target.vocabulary
        total += graphs * (1 + (len(assistant.layers) if assistant else 1)) * GRAPH_BYTES_PER_LAYER
    return total

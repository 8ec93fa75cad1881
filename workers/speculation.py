"""How an engine speculates: the method, its drafter, and the limits that the memory plan and the engine share."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from kvcache.drafter import size_drafter_for
from kvcache.dtype import DType
from kvcache.geometry import Geometry, PageCost
from workers.model.description import ModelDescription
from workers.model.sharding import page_cost

MAX_DRAFT_TOKENS = 31
"""The highest `num_speculative_tokens`."""

_MIN_VERIFIED_ROWS = 64


class SpeculationMethod(StrEnum):
    """Where drafts come from."""

    OFF = "off"
    NGRAM = "ngram"  # the request's own text, and its prediction
    DRAFT_MODEL = "draft_model"
    MTP = "mtp"  # multi-token prediction, from the target's hidden states


@dataclass(frozen=True)
class Drafter:
    """A second checkpoint that drafts for the target: a draft model, or Gemma 4's assistant."""

    folder: Path
    model: ModelDescription


@dataclass(frozen=True)
class Speculation:
    """An engine's `speculative_config`, with its defaults filled in."""

    method: SpeculationMethod = SpeculationMethod.OFF
    max_tokens: int = 0  # of one request's draft
    drafter: Drafter | None = None


NO_SPECULATION = Speculation()


def default_draft_tokens(model: ModelDescription) -> int:
    """Return the default `num_speculative_tokens`. A compressor keeps a state for each, so such a model gets few."""
    return 3 if model.compressed_tokens > 1 else 15


def max_verified_rows(running: int) -> int:
    """Return the most rows of a step that verifies drafts, given `max_running_requests`. Each may need logits."""
    return max(running, _MIN_VERIFIED_ROWS)


def drafter_page_cost(drafter: ModelDescription, dtype: DType) -> PageCost:
    """Return what a draft model's pages take. It runs whole on rank 0, whatever the target's tensor-parallel size."""
    return page_cost(drafter, tp_size=1, page_size=drafter.page_size, dtype=dtype)


def drafter_geometry(drafter: ModelDescription, target: Geometry, dtype: DType) -> Geometry:
    """Size a draft model's KV cache, which follows the target's."""
    return size_drafter_for(drafter_page_cost(drafter, dtype), target)

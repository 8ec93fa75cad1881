"""How an engine speculates: the method, its drafter, and the limits that the memory plan and the engine share."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from kvcache.dtype import DType
from kvcache.geometry import CapacitySource, Geometry, pages_for
from workers.model.description import ModelDescription
from workers.model.sharding import page_cost

MAX_DRAFT_TOKENS = 31
"""The highest `num_speculative_tokens`."""

_MIN_VERIFIED_ROWS = 64
_MAX_DRAFTER_REQUESTS = 64
_MIN_DRAFTER_PREFILL = 512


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


def drafter_geometry(drafter: ModelDescription, target: Geometry, dtype: DType) -> Geometry:
    """Size a draft model's KV cache. Its full pool has as many tokens as the target's, and its other pools the least.

    The draft model runs whole on rank 0, whatever the target's tensor-parallel size.
    """
    cost = page_cost(drafter, tp_size=1, page_size=drafter.page_size, dtype=dtype)
    running = min(target.max_running_requests, _MAX_DRAFTER_REQUESTS)
    prefill = max(target.requested_prefill, _MIN_DRAFTER_PREFILL)
    full_pages = pages_for(target.full_pages * target.page_size, cost.page_size)
    pages = cost.pages_by_pool(
        full_pages=full_pages,
        window_pages=min(full_pages, cost.minimum(running, prefill)),
        state_slots=2 * running + 2,  # Each request has a second slot while it drafts.
    )
    return Geometry(
        cost=cost,
        pages=pages,
        source=CapacitySource.DERIVED if cost.window else CapacitySource.NONE,
        max_running_requests=running,
        requested_prefill=prefill,
    )

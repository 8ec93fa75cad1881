"""What the gateway asks of the controller for a live rebuild, and how that request can end."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal


@dataclass(frozen=True)
class RebuildRequest:
    """The fields of a rebuild, as `docs/rebuild.md` describes them."""

    model: str
    token: str  # an idempotency key, since Ray repeats the call after a restart of the controller
    num_tokens: int | None = None
    num_pages: int | None = None
    swa_num_tokens: int | None = None
    num_swa_pages: int | None = None
    swa_full_tokens_ratio: float | None = None
    num_state_slots: int | None = None
    moe_cache_size: int | None = None
    max_prefill_length: int | None = None
    mode: Literal["wait", "preempt", "if_idle"] = "wait"
    timeout: float = 300.0
    dry_run: bool = False
    if_revision: int | None = None
    elastic: bool | None = None


class RebuildStatus(StrEnum):
    OK = "ok"
    DRY_RUN = "dry_run"
    BUSY = "busy"
    STALE = "stale"
    REJECTED = "rejected"
    ROLLED_BACK = "rolled_back"
    TIMEOUT = "timeout"

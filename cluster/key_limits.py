"""The refusal of an API key, and the count behind `max_requests`. Gateways and model deployments both keep one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from cluster.errors import ApiError


@dataclass
class KeyRefused(ApiError):
    """A call was refused because of its key. The gateway counts these."""

    reason: Literal["missing", "unknown", "model", "max_requests", "admin"] = "unknown"
    key_name: str = ""  # empty unless the key is a known one


class OpenRequests:
    """Counts the open requests of each key. Those without a limit count too, since they may be given one."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    @contextmanager
    def hold(self, key_name: str, limit: int | None) -> Iterator[None]:
        """Count one more request until the block ends, or raise a 429 if the key has `limit` already."""
        if limit is not None and self._counts[key_name] >= limit:
            message = f"The key {key_name!r} has as many requests open as its max_requests allows, which is {limit}."
            raise KeyRefused(429, "max_requests", message, retry_after=1, reason="max_requests", key_name=key_name)
        self._counts[key_name] += 1
        try:
            yield
        finally:
            self._counts[key_name] -= 1
            if not self._counts[key_name]:
                del self._counts[key_name]

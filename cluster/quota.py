"""A limited amount of something, such as places in a queue, of which no one holder may take all."""

from collections import Counter
from collections.abc import Hashable


class Quota:
    """Counts what each holder has taken of `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self._held = Counter[Hashable]()

    def has_room(self, amount: int) -> bool:
        return self.taken + amount <= self.limit

    def is_fair(self, holder: Hashable, amount: int) -> bool:
        """Say whether `holder` may take `amount` more: it must leave at least as much free as it then holds.

        So a lone holder gets half, two get a third each, and a share is left for a newcomer. A newcomer need only leave
        an eighth of the limit, or one large request would starve under any steady traffic.
        """
        held = self._held[holder]
        left = self.limit - self.taken - amount
        return left >= held + amount or (not held and left >= self.limit / 8)

    def take(self, holder: Hashable, amount: int) -> None:
        self.taken += amount
        self._held[holder] += amount

    def give_back(self, holder: Hashable, amount: int) -> None:
        self.take(holder, -amount)

"""Chooses who gives up bytes. Each donor offers those that it values below a price, and the lowest price wins."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cluster.control.elastic.moves import ElasticCache, Resize
from cluster.state import NodeDevice

_PRICES = np.concatenate([[0], np.geomspace(1e-9, 1e3, 100)])
"""In tokens for a byte."""

_FOR_NOTHING = 1
_EVERYTHING = -1
"""Two entries of a donor's offers."""


class Market:
    """Finds bytes on all of one model's devices: first the free ones, and then those that donors would miss least."""

    def __init__(
        self, donors: Sequence[ElasticCache], free: Mapping[NodeDevice, int], seconds: float, now: float
    ) -> None:
        """The donors' traffic of the last `seconds` values their bytes."""
        self._curves = {donor: donor.curve(now - seconds) for donor in donors}
        self._seconds = seconds
        self._free = free

    @property
    def most(self) -> int:
        """The bytes that can be had at any loss."""
        return self._offered(_EVERYTHING)

    @property
    def costless(self) -> int:
        """The bytes that can be had without losing a token."""
        return self._offered(_FOR_NOTHING)

    def loss(self, growth: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the tokens that the donors would have lost, for each of many sizes of growth."""
        return sum((self._curves[donor].loss(cut) for donor, cut in self._cuts(growth).items()), np.zeros(len(growth)))

    def variance(self, growth: int) -> float:
        """Return the variance of that loss, if requests come at random."""
        curves = ((self._curves[donor], cut) for donor, cut in self._cuts(np.array([growth])).items())
        return sum(float(curve.loss(cut)[0]) * curve.request_tokens for curve, cut in curves)

    def shrinks(self, growth: int, why: str) -> list[Resize]:
        """Return the resizes that make room for that growth."""
        resizes = []
        for donor, (cut,) in self._cuts(np.array([growth])).items():
            if cut > 0:
                curve = self._curves[donor]
                cost = "it had no request"
                if tokens := curve.prompt_tokens:
                    loss = min(tokens, float(curve.loss(cut)))  # Reuse is counted as requests end, so it can run ahead.
                    cost = f"that would have cost it about {loss:,.0f} of its {tokens:,} prompt tokens"
                reason = f"to make room {why}; in the last {self._seconds:g} s {cost}"
                resizes.append(Resize(donor, curve.plan(-cut), reason))
        return resizes

    @cached_property
    def _offers(self) -> dict[ElasticCache, NDArray[np.int64]]:
        """The bytes that each donor gives up: none, then those that are worth less than each price, and then all."""
        offers = {}
        for donor, curve in self._curves.items():
            cuts = (-curve.growth).clip(min=0)  # The largest comes first, and so wins a tie.
            chosen = (_PRICES[:, None] * cuts - curve.loss(cuts)).argmax(axis=1)
            offers[donor] = np.concatenate([[0], cuts[chosen], cuts[:1]])
        return offers

    def _offered(self, price: int) -> int:
        """Return the bytes that the tightest device offers at one entry of `_offers`."""
        return min(
            free + sum(int(offer[price]) for donor, offer in self._offers.items() if device in donor.devices)
            for device, free in self._free.items()
        )

    def _cuts(self, growth: NDArray[np.int64]) -> dict[ElasticCache, NDArray[np.float64]]:
        """Divide each device's shortage at the lowest price that covers it. A donor on several gives the most asked."""
        cuts = {donor: np.zeros(len(growth)) for donor in self._curves}
        for device, free in self._free.items():
            here = {donor: offer for donor, offer in self._offers.items() if device in donor.devices}
            for donor, offer in here.items():
                cut = np.ceil(np.interp(growth - free, np.sum(list(here.values()), axis=0), offer))
                cuts[donor] = np.maximum(cuts[donor], cut)
        return cuts

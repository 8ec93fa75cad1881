"""Choosing a block for a group. `docs/placement.md` states the rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from typing import NamedTuple

from cluster.state import Device


@dataclass(frozen=True, eq=False)
class Resident:
    group: str
    model: str
    tp_size: int
    bytes: int  # on each of its devices
    pinned: bool = False
    evictable: bool = True
    last_used: float = 0.0  # infinity while a request is in flight
    loaded_at: float = 0.0


class Slot(NamedTuple):
    device: Device
    residents: tuple[Resident, ...] = ()
    set_aside: int = 0  # for host tiers


class Row(NamedTuple):
    """Consecutive, identical devices of one node, of the kind that is wanted."""

    node: str
    slots: Sequence[Slot]


@dataclass(frozen=True)
class Demand:
    model: str
    tp_size: int
    bytes_on: Callable[[Device, int], int | None]
    """What it would take of such a device, given the bytes pinned there; None if the device is too small."""


@dataclass(frozen=True)
class Placement:
    node: str
    slots: Sequence[Slot]
    victims: tuple[Resident, ...]

    @property
    def is_free(self) -> bool:
        return not any(slot.residents for slot in self.slots)


def pinned_bytes(slot: Slot) -> int:
    return slot.set_aside + sum(resident.bytes for resident in slot.residents if resident.pinned)


def choose_block(rows: Sequence[Row], demand: Demand, replicas_on: Callable[[str], int]) -> Placement | None:
    """`replicas_on` counts the model's groups on a node."""
    rows = [row for row in rows if len(row.slots) >= demand.tp_size]
    rows = [row for row in rows if demand.bytes_on(row.slots[0].device, row.slots[0].set_aside)]
    # Taking the shortest free run that fits leaves the widest ones whole.
    runs = [
        (replicas_on(row.node), length, i, start) for i, row in enumerate(rows) for start, length in _free_runs(row)
    ]
    if best_run := min((run for run in runs if run[1] >= demand.tp_size), default=None):
        _, _, index, start = best_run
        return Placement(rows[index].node, rows[index].slots[start : start + demand.tp_size], ())

    best, best_cost = None, (inf, 0, inf, inf)
    for row in rows:
        for start in range(len(row.slots) - demand.tp_size + 1):
            block = row.slots[start : start + demand.tp_size]
            victims = _make_room(block[0], demand) if demand.tp_size == 1 else _clear(block, demand.model)
            if victims is None or len(victims) > best_cost[0]:
                continue
            cost = len(victims), 0 if victims else replicas_on(row.node), *_recency(victims or block[0].residents)
            if cost < best_cost:
                best, best_cost = (row.node, block, victims), cost
    return Placement(best[0], best[1], tuple(best[2])) if best else None


def _free_runs(row: Row) -> Iterator[tuple[int, int]]:
    start = 0
    for index, slot in enumerate(row.slots):
        if slot.residents:
            if index > start:
                yield start, index - start
            start = index + 1
    if len(row.slots) > start:
        yield start, len(row.slots) - start


def _recency(residents: Sequence[Resident]) -> tuple[float, float]:
    """That of the most recently used; among those in use now, of the most recently loaded."""
    latest = -inf, 0.0
    for resident in residents:
        recency = resident.last_used, resident.loaded_at if resident.last_used == inf else 0.0
        if recency > latest:
            latest = recency
    return latest


def _clear(block: Sequence[Slot], model: str) -> list[Resident] | None:
    victims = []
    for slot in block:
        for resident in slot.residents:
            if not resident.evictable or resident.model == model:
                return None
            if resident not in victims:
                victims.append(resident)
    return victims


def _make_room(slot: Slot, demand: Demand) -> list[Resident] | None:
    """The fewest residents of one device whose going makes room; of several such sets, the least recently used."""
    excess = slot.set_aside - slot.device.memory
    pinned = slot.set_aside
    for resident in slot.residents:
        if resident.tp_size > 1 or resident.model == demand.model:
            return _clear([slot], demand.model)
        excess += resident.bytes
        pinned += resident.bytes if resident.pinned else 0
    needed = demand.bytes_on(slot.device, pinned)
    if needed is None:
        return None
    if (excess := excess + needed) <= 0:
        return []
    candidates = [resident for resident in slot.residents if resident.evictable]
    if len(candidates) == 1:
        return candidates if candidates[0].bytes >= excess else None
    candidates.sort(key=lambda resident: _recency([resident]))
    return min(
        filter(None, (_largest(candidates[:count], excess) for count in range(1, len(candidates) + 1))),
        key=len,
        default=None,
    )


def _largest(residents: list[Resident], excess: int) -> list[Resident] | None:
    ranked = sorted(residents, key=lambda resident: -resident.bytes)
    freed = accumulate(resident.bytes for resident in ranked)
    return next((ranked[:count] for count, total in enumerate(freed, 1) if total >= excess), None)

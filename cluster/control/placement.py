"""Chooses a block of devices for a group, and the groups to evict from it. `docs/placement.md` states the rule."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from math import inf
from typing import NamedTuple

from cluster.state import Device


@dataclass(frozen=True, eq=False)
class Resident:
    """A group that is on a device already."""

    group: str
    model: str
    tp_size: int
    bytes: int  # on each of its devices
    pinned: bool = False
    evictable: bool = True
    last_used: float = 0.0  # infinity while a request is in flight
    loaded_at: float = 0.0


class Slot(NamedTuple):
    """One device with the groups that are on it."""

    device: Device
    residents: tuple[Resident, ...] = ()
    set_aside: int = 0  # for host tiers


class Row(NamedTuple):
    """Consecutive, identical devices of one node, of the kind that is wanted."""

    node: str
    slots: Sequence[Slot]


@dataclass(frozen=True)
class Demand:
    """The group that needs a block."""

    model: str
    tp_size: int
    bytes_on: Callable[[Device, int], int | None]
    """Gives what it would take of a device that has so many bytes pinned, or None if that device is too small."""
    cached_on: Collection[str] = ()  # the nodes where a host tier holds its pages


@dataclass(frozen=True)
class Placement:
    """The chosen block, with the groups that must be evicted from it."""

    node: str
    slots: Sequence[Slot]
    victims: tuple[Resident, ...]

    @property
    def is_free(self) -> bool:
        return not any(slot.residents for slot in self.slots)


def pinned_bytes(slot: Slot) -> int:
    return slot.set_aside + sum(resident.bytes for resident in slot.residents if resident.pinned)


_Cost = tuple[float, int, tuple[float, float]]
"""A block's victims, the model's own replicas on its node, and its recency. Less is better."""


class _FreeRun(NamedTuple):
    """Consecutive empty devices. The fields are in order of preference, and less is better."""

    replicas_on_node: int
    length: int  # Taking the shortest run that fits leaves the longest ones whole.
    is_cold: bool  # its node has no host tier with the model's pages
    row: int
    start: int


def choose_block(rows: Sequence[Row], demand: Demand, replicas_on: Callable[[str], int]) -> Placement | None:
    """Choose a free block if there is one, and otherwise the one that needs the fewest evictions.

    `replicas_on` counts the model's groups on a node, so that replicas spread over nodes.
    """
    rows = _suitable(rows, demand)
    if free := _free_block(rows, demand, replicas_on):
        return free
    best = _occupied_block(rows, demand, replicas_on)
    return best[1] if best else None


def rank_nodes(rows: Sequence[Row], demand: Demand, replicas_on: Callable[[str], int]) -> list[Placement]:
    """List each node's best block, with the best node first. It is for a group that has found no free block."""
    by_node = groupby(_suitable(rows, demand), lambda row: row.node)
    bests = filter(None, (_occupied_block(list(own), demand, replicas_on) for _, own in by_node))
    return [placement for _, placement in sorted(bests, key=lambda best: best[0])]


def _suitable(rows: Sequence[Row], demand: Demand) -> list[Row]:
    wide_enough = (row for row in rows if len(row.slots) >= demand.tp_size)
    return [row for row in wide_enough if demand.bytes_on(row.slots[0].device, row.slots[0].set_aside)]


def _free_block(rows: Sequence[Row], demand: Demand, replicas_on: Callable[[str], int]) -> Placement | None:
    runs = [
        _FreeRun(
            replicas_on_node=replicas_on(row.node),
            length=length,
            is_cold=row.node not in demand.cached_on,
            row=index,
            start=start,
        )
        for index, row in enumerate(rows)
        for start, length in _free_runs(row)
        if length >= demand.tp_size
    ]
    if not runs:
        return None
    best = min(runs)
    row = rows[best.row]
    return Placement(node=row.node, slots=row.slots[best.start : best.start + demand.tp_size], victims=())


def _occupied_block(
    rows: Sequence[Row], demand: Demand, replicas_on: Callable[[str], int]
) -> tuple[_Cost, Placement] | None:
    """Choose the block with the fewest victims, and give its cost. Ties go to the one that was used longest ago."""
    best = None
    fewest_victims = inf
    best_cost: _Cost = (inf, 0, (inf, inf))
    for row in rows:
        for start in range(len(row.slots) - demand.tp_size + 1):
            block = row.slots[start : start + demand.tp_size]
            victims = _make_room(block[0], demand) if demand.tp_size == 1 else _clear(block, demand.model)
            if victims is None or len(victims) > fewest_victims:
                continue
            own_replicas = 0 if victims else replicas_on(row.node)
            cost = (len(victims), own_replicas, _recency(victims or block[0].residents))
            if cost < best_cost:
                best = Placement(node=row.node, slots=block, victims=tuple(victims))
                best_cost = cost
                fewest_victims = len(victims)
    return (best_cost, best) if best else None


def _free_runs(row: Row) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each run of empty devices."""
    start = 0
    for index, slot in enumerate(row.slots):
        if slot.residents:
            if index > start:
                yield start, index - start
            start = index + 1
    if len(row.slots) > start:
        yield start, len(row.slots) - start


def _recency(residents: Sequence[Resident]) -> tuple[float, float]:
    """Return the LRU rank of the most recently used resident. Among those in use now, load time breaks the tie."""
    latest = -inf, 0.0
    for resident in residents:
        recency = resident.last_used, resident.loaded_at if resident.last_used == inf else 0.0
        if recency > latest:
            latest = recency
    return latest


def _clear(block: Sequence[Slot], model: str) -> list[Resident] | None:
    """List all residents of a block, or return None if one of them may not be evicted for `model`."""
    victims = []
    for slot in block:
        for resident in slot.residents:
            if not resident.evictable or resident.model == model:
                return None
            if resident not in victims:
                victims.append(resident)
    return victims


def _make_room(slot: Slot, demand: Demand) -> list[Resident] | None:
    """Choose the fewest residents of one device whose eviction makes room, preferring the least recently used."""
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
    # Each choice draws on one more recently used resident than the one before, and `min` keeps the first of a tie.
    choices = [_largest(candidates[:count], excess) for count in range(1, len(candidates) + 1)]
    return min(filter(None, choices), key=len, default=None)


def _largest(residents: list[Resident], excess: int) -> list[Resident] | None:
    """Choose the fewest of `residents` that free `excess` bytes, or return None if all of them would not."""
    ranked = sorted(residents, key=lambda resident: -resident.bytes)
    freed = accumulate(resident.bytes for resident in ranked)
    return next((ranked[:count] for count, total in enumerate(freed, 1) if total >= excess), None)

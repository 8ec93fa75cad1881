"""The state pool of a model with recurrent layers: a writable slot for each running request, and snapshots.

A snapshot is the state at the end of one cached page, and so makes a resume point there. No state is ever copied. A
step writes a snapshot on its way through a chunk, and a request that resumes reads one while it writes its own slot.

A draft's tokens go into a spare slot, which becomes the request's own if all are accepted. Otherwise the request
goes back to its last state among the accepted tokens. So a draft of any length takes one slot.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from kvcache.geometry import Geometry, PageCost, pages_for
from kvcache.pools import Moves, PageAllocator
from kvcache.resume_points import MIN_INTERVAL, Place, before_an_edit, places_in_prompt
from kvcache.retention import Retention
from kvcache.sequence import PagedSequence
from kvcache.tree import TreeNode

NO_STATE = -1
"""Stands in place of a slot, for the state before a sequence's first token. That state is all zeros."""

SLOTS_TO_RESUME = 2
"""A request that resumes locks its own slot and, for its first step, the snapshot that it reads."""

SPARE_WORTH = 1
"""Beyond the running requests' share of the pool, a spare slot counts as a new snapshot that saves this many pages."""


class StateSegment(NamedTuple):
    """Consecutive tokens of one step, which update the state from one slot and leave it in another or the same."""

    source: int
    target: int
    tokens: int


@dataclass(slots=True)
class _Holding:
    """What one running sequence has of the pool."""

    slot: int  # its own, which holds its state unless it has `resumed`
    resumed: TreeNode | None  # the node whose snapshot holds its state, and is locked until its next step is launched
    planned: dict[Place, int] = field(default_factory=dict)  # the slots of the snapshots that the present step writes
    trailing: TreeNode | None = None  # the snapshot that follows its reply, and is replaced at each new page
    spare: int | None = None  # the slot for the state after its draft
    draft_segments: list[StateSegment] = field(default_factory=list)  # all of the present step's, if it has a draft


class StatePool:
    """Gives out state slots and chooses snapshots. `retention` ranks those just as it ranks windows."""

    def __init__(self, cost: PageCost, pools: PageAllocator) -> None:
        self._pools = pools
        self._pool = pools.paired[-1]
        self._page_size = cost.page_size
        self._held: dict[PagedSequence, _Holding] = {}
        self.retention = Retention(cost.pools[-1], self._pool, cost.page_size)
        # Regular snapshots take at most four times the bytes of the pages between them. A power of two keeps them in
        # step with the resume points of a window pool.
        interval = max(pages_for(MIN_INTERVAL, cost.page_size), pages_for(cost.pages_per_state, 4))
        self._interval = 1 << (interval - 1).bit_length()
        self._saved_spacing = max(2 * self._interval, cost.pages_per_state)

    def slots_of(self, sequence: PagedSequence) -> list[int]:
        """List the slots that a running sequence locks between two steps."""
        held = self._held[sequence]
        return [held.slot, self._snapshot_of(held.resumed)] if held.resumed else [held.slot]

    def admit(self, sequence: PagedSequence) -> None:
        """Give a sequence its slot. The caller has locked the snapshot at the end of its nodes, if it has any."""
        self._held[sequence] = _Holding(slot=self._take(), resumed=sequence.nodes[-1] if sequence.nodes else None)

    def plan(self, sequence: PagedSequence, count: int, limit: int, drafts: int = 0) -> list[StateSegment]:
        """Take slots for the snapshots among a sequence's next `count` tokens, and return the segments between them.

        This cannot fail. A snapshot is left out if it is worth less than the one that it would evict, or if more than
        `limit` slots would be locked. Any `drafts` follow those tokens, and need a spare slot.
        """
        held = self._held[sequence]
        known = range(sequence.computed, sequence.computed + count)
        segments = self._segments(sequence, known, source=self._source(sequence), target=held.slot, limit=limit)
        if drafts:
            assert held.spare is not None
            drafted = range(known.stop, known.stop + drafts)
            segments += self._segments(sequence, drafted, source=segments[-1].target, target=held.spare, limit=limit)
            held.draft_segments = segments
        return segments

    def plan_guess(self, sequence: PagedSequence, is_first: bool) -> StateSegment:
        """Return the segment for one of the tokens that a draft model guesses in a row. None of them can be kept."""
        spare = self._held[sequence].spare
        assert spare is not None
        return StateSegment(source=self._source(sequence) if is_first else spare, target=spare, tokens=1)

    def has_spare(self, limits: Geometry) -> bool:
        """Say whether a draft may have a slot. It may take any that a further running request could."""
        is_within_share = self.retention.locked < min(limits.max_running_requests, limits.state_slots)
        return is_within_share or self._can_take(SPARE_WORTH, limits.state_slots)

    def reserve_spare(self, sequence: PagedSequence, limits: Geometry) -> bool:
        """Give a sequence a slot for a draft, if it has none. False means that the pool has a better use for each."""
        held = self._held[sequence]
        if held.spare is None and self.has_spare(limits):
            held.spare = self._take()
        return held.spare is not None

    def free_spare(self, sequence: PagedSequence) -> None:
        held = self._held[sequence]
        if held.spare is not None:
            self._pools.free_unpaired(self._pool, [held.spare])
            held.spare = None

    def settle_draft(self, sequence: PagedSequence, count: int) -> int:
        """Keep the last state that the step wrote within its first `count` tokens, and return how many that covers."""
        held = self._held[sequence]
        ends = accumulate(segment.tokens for segment in held.draft_segments)
        kept = {end: segment.target for end, segment in zip(ends, held.draft_segments, strict=True) if end <= count}
        count = max(kept, default=0)
        if held.spare is not None and kept.get(count) == held.spare:
            held.slot, held.spare = held.spare, held.slot
        for place in [place for place in held.planned if place.end * self._page_size > sequence.computed + count]:
            self._pools.free_unpaired(self._pool, [held.planned.pop(place)])
        self.free_spare(sequence)
        held.draft_segments = []
        return count

    def advance(self, sequence: PagedSequence) -> list[int]:
        """Share the snapshots of the step that a sequence has taken. Return the pages of those for a tier to save."""
        held = self._held[sequence]
        self._unlock_source(held)
        to_save = []
        for place, slot in sorted(held.planned.items()):
            node = sequence.nodes[place.end - 1]
            if not self.retention.lock_or_pair(node, slot):  # Another request has made the same snapshot.
                self._pools.free_unpaired(self._pool, [slot])
            if place.is_saved or place.end <= self._prompt_end(sequence):
                self.retention.keep([node], place.worth)
            else:
                self.retention.keep_provisionally(node, place.worth)
                self._drop_trailing(held)
                held.trailing = node
            if place.is_saved:
                to_save.append(place.end - 1)
            if place.end * self._page_size == sequence.computed:
                held.resumed = node
            else:
                self.retention.unlock([node])
        held.planned.clear()
        return to_save

    def release(self, sequence: PagedSequence) -> None:
        self.free_spare(sequence)
        held = self._held.pop(sequence)
        self._unlock_source(held)
        self._pools.free_unpaired(self._pool, [held.slot, *held.planned.values()])

    def renumber(self, moves: Moves) -> None:
        for held in self._held.values():
            held.slot = moves.get(held.slot, held.slot)

    def _source(self, sequence: PagedSequence) -> int:
        """Return the slot that holds the state after a sequence's computed tokens."""
        held = self._held[sequence]
        return self._snapshot_of(held.resumed) if held.resumed else held.slot if sequence.computed else NO_STATE

    def _segments(
        self, sequence: PagedSequence, positions: range, *, source: int, target: int, limit: int
    ) -> list[StateSegment]:
        """Plan the snapshots among some positions. The last segment ends in `target`, unless it ends in a snapshot."""
        position = positions.start
        segments = []
        if passed := range(position // self._page_size + 1, positions.stop // self._page_size + 1):
            places = sorted(self._places(sequence, passed), key=lambda place: -place.worth)
            planned = {place: self._take() for place in places if self._can_take(place.worth, limit)}
            self._held[sequence].planned |= planned
            for place, slot in sorted(planned.items()):
                segments.append(StateSegment(source, target=slot, tokens=place.end * self._page_size - position))
                source = slot
                position = place.end * self._page_size
        if position < positions.stop:
            segments.append(StateSegment(source, target=target, tokens=positions.stop - position))
        return segments

    def _can_take(self, worth: float, limit: int) -> bool:
        return self.retention.locked < limit and bool(self._pool.free or self.retention.would_give_way(worth))

    def _places(self, sequence: PagedSequence, passed: range) -> list[Place]:
        """List where the step could make snapshots, each place once.

        A window can reach back over the end of a prompt, but a snapshot cannot. So the one before that end carries the
        prompt's worth, and those at the prompt's end and in the reply are worth only what they save beyond it.
        """
        margin = before_an_edit(sequence, self._page_size)
        prompt_end = self._prompt_end(sequence)
        places = [Place(end=margin, worth=margin), Place(end=prompt_end, worth=prompt_end - margin)]
        if passed[-1] > prompt_end:
            places.append(Place(end=passed[-1], worth=passed[-1] - margin, is_saved=False))
        inside = places_in_prompt(
            sequence, passed, interval=self._interval, page_size=self._page_size, saved_spacing=self._saved_spacing
        )
        # A regular snapshot beyond the margin would add nothing to those two, and could outrank both.
        places += [place for place in inside if place.end <= margin or place.end in sequence.branches]
        best = {place.end: place for place in sorted(places, key=lambda place: place.worth) if place.end in passed}
        return list(best.values())

    def _prompt_end(self, sequence: PagedSequence) -> int:
        """Count the pages that could serve the same prompt again, whose last token is always computed afresh."""
        return (sequence.prompt_length - 1) // self._page_size

    def _drop_trailing(self, held: _Holding) -> None:
        """Free the snapshot that a reply has left behind, unless it has been evicted or has found another use."""
        if held.trailing and self.retention.withdraw(held.trailing):
            self._pools.free_partners(self._pool, [held.trailing.page])

    def _unlock_source(self, held: _Holding) -> None:
        if held.resumed:
            self.retention.unlock([held.resumed])
            held.resumed = None

    def _snapshot_of(self, node: TreeNode) -> int:
        slot: int = self._pool.partner_of.item(node.page)
        return slot

    def _take(self) -> int:
        if not self._pool.free:
            self._pools.free_partners(self._pool, [node.page for node in self.retention.reclaim(1)])
        return self._pool.take(1)[0]

"""Where along a sequence the cache makes resume points, what each is worth, and which is given up first.

Positions and worths are counted in pages.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvcache.sequence import PagedSequence
from kvcache.tree import TreeNode

EDIT_MARGIN = 64
"""A prompt stays resumable from this many tokens before its end, for resends and small edits."""

MIN_INTERVAL = 256
"""The fewest tokens between the regular resume points of a long prompt."""

TOKENS_PER_AGE = 256
"""Computing this many prompt tokens ages the other resume points as much as a short request does."""

_TIE_BREAK = 1e-3
"""The most by which an early resume point is worth less than a later one of the same spacing, as a share."""


class Place(NamedTuple):
    """A place for a resume point."""

    end: int
    worth: float
    is_saved: bool = True  # whether a host tier should get a copy


def places_in_prompt(
    sequence: PagedSequence, passed: range, *, interval: int, page_size: int, saved_spacing: int
) -> Iterator[Place]:
    """Yield the regular resume points and the branches among the page counts that a step has `passed`.

    A host tier cannot thin regular points later, so it gets only those that are at least `saved_spacing` apart.
    """
    prompt_pages = sequence.prompt_length // page_size
    for number in range(-(-passed.start // interval), min(passed[-1], prompt_pages) // interval + 1):
        # Spacing follows the largest power of two that divides the number. Memory pressure then takes every second
        # resume point, then every fourth, and so thins them evenly. Among equals, the earliest goes first.
        spacing = interval * (number & -number)
        worth = _worth_inside(sequence, spacing, page_size) * (1 - _TIE_BREAK / number)
        yield Place(end=number * interval, worth=worth, is_saved=spacing >= saved_spacing)
    for branch in sequence.branches:
        if branch in passed:
            yield Place(end=branch, worth=branch)


def _worth_inside(sequence: PagedSequence, spacing: int, page_size: int) -> float:
    """Return the worth of a resume point inside a prompt: the pages that it saves, times its share of all edits."""
    return spacing * spacing * page_size / sequence.prompt_length


def before_an_edit(sequence: PagedSequence, page_size: int) -> int:
    """Count the pages of a prompt that a small edit at its end leaves as they are."""
    return max(0, sequence.prompt_length - EDIT_MARGIN) // page_size


class ResumePoint(NamedTuple):
    window: Sequence[TreeNode]
    worth: float


class ResumePoints:
    """One pool's resume points, each known by its last node. Scores lie in arrays, so ranking them is one division."""

    def __init__(self) -> None:
        self._slots: dict[TreeNode, int] = {}
        self._windows: list[Sequence[TreeNode]] = []
        self._worth = np.zeros(64)
        self._last_use = np.zeros(64)
        self._clock = 0.0

    def __contains__(self, end: TreeNode) -> bool:
        return end in self._slots

    def count_request(self, new_tokens: int) -> None:
        """Age every resume point by an admitted request. One with many tokens to compute counts as several."""
        self._clock += max(1, new_tokens / TOKENS_PER_AGE)

    def add(self, window: Sequence[TreeNode], worth: float) -> None:
        slot = len(self._windows)
        if slot == len(self._worth):
            self._worth = np.tile(self._worth, 2)
            self._last_use = np.tile(self._last_use, 2)
        self._slots[window[-1]] = slot
        self._windows.append(window)
        self._worth[slot] = worth
        self._last_use[slot] = self._clock

    def touch(self, end: TreeNode) -> None:
        """Count the resume point that ends at `end`, if there is one, as just used."""
        if end in self._slots:
            self._last_use[self._slots[end]] = self._clock

    def demote_former_ends(self, sequence: PagedSequence, page_size: int) -> None:
        """Value the ends of a new request's earlier turns as what they now are: resume points inside a prompt.

        One keeps its worth if other prompts part there, as they do after a system prompt.
        """
        nodes = sequence.nodes
        previous = 0
        for end, node in enumerate(nodes[: max(0, before_an_edit(sequence, page_size) - 1)], start=1):
            if (slot := self._slots.get(node)) is not None:
                is_fork = node.branches or (node is nodes[-1] and node.child)
                if self._worth[slot] >= end and not is_fork:
                    self._worth[slot] = _worth_inside(sequence, spacing=end - previous, page_size=page_size)
                previous = end

    def remove(self, end: TreeNode) -> ResumePoint:
        slot = self._slots.pop(end)
        removed = ResumePoint(window=self._windows[slot], worth=float(self._worth[slot]))
        last_window = self._windows.pop()
        last_slot = len(self._windows)
        if slot < last_slot:  # The last one fills the gap.
            self._windows[slot] = last_window
            self._slots[last_window[-1]] = slot
            self._worth[slot] = self._worth[last_slot]
            self._last_use[slot] = self._last_use[last_slot]
        return removed

    def lowest_score(self, locked: Container[TreeNode]) -> float:
        """Return the worth for its age of the resume point that would be given up next."""
        slot = self._slots[self.least_valuable(locked)]
        return float(self._worth[slot] / (1 + self._clock - self._last_use[slot]))

    def least_valuable(self, locked: Container[TreeNode]) -> TreeNode:
        """Return the end of the resume point to give up next. One that is wholly locked would free nothing."""
        count = len(self._windows)
        scores = self._worth[:count] / (1 + self._clock - self._last_use[:count])
        for _ in range(count):
            slot = scores.argmin()
            if not all(node in locked for node in self._windows[slot]):
                return self._windows[slot][-1]
            scores[slot] = np.inf
        raise LookupError("no resume point holds an unlocked page")

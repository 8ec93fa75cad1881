"""Where along a sequence the cache makes resume points, and what each is worth. Positions and worths are in pages."""

from collections.abc import Iterator
from typing import NamedTuple

from kvcache.sequence import PagedSequence

EDIT_MARGIN = 64
"""A prompt stays resumable from this many tokens before its end, for resends and small edits."""

MIN_INTERVAL = 256
"""The fewest tokens between the regular resume points of a long prompt."""


class Place(NamedTuple):
    """A place for a resume point."""

    end: int
    worth: float
    is_saved: bool = True  # whether a host tier should get a copy


def places_in_prompt(sequence: PagedSequence, passed: range, interval: int, page_size: int) -> Iterator[Place]:
    """Yield the regular resume points and the branches among the page counts that a step has `passed`."""
    last = min(passed.stop - 1, sequence.prompt_length // page_size)
    for number in range(-(-passed.start // interval), last // interval + 1):
        # Worth follows the largest power of two that divides the number. Memory pressure then takes every second
        # resume point, then every fourth, and so thins them evenly. Among equals, the earliest goes first.
        spacing = number & -number
        yield Place(end=number * interval, worth=interval * spacing - 1 / number, is_saved=spacing > 1)
    for branch in sequence.branches:
        if branch in passed:
            yield Place(end=branch, worth=branch)


def before_an_edit(sequence: PagedSequence, page_size: int) -> int:
    """Count the pages of a prompt that a small edit at its end leaves as they are."""
    return max(0, sequence.prompt_length - EDIT_MARGIN) // page_size

"""Choosing a replica by what it has cached and how busy it is. The router remembers what it sent where."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

BLOCK = 32
REMEMBERED_BLOCKS = 1 << 16
TOKENS_PER_REQUEST = 256
"""Recomputing this many prompt tokens is taken to cost as much as sharing a replica with one more request."""


@dataclass(frozen=True)
class Candidate:
    group: str
    in_flight: int
    capacity: int


@dataclass
class _Memory:
    # For each prefix of whole blocks, the hashes of the ends of the prompts that stopped within the next block.
    prefixes: OrderedDict[int, dict[int, int]] = field(default_factory=OrderedDict)
    chosen_at: int = 0


class ReplicaRouter:
    def __init__(self) -> None:
        self._memories: dict[str, _Memory] = {}
        self._choices = 0

    def choose(self, candidates: Sequence[Candidate], prompt: Sequence[int], salt: str) -> str:
        """Among replicas with room, the one that served this conversation's last turn; else the cheapest."""
        if len(candidates) == 1:
            return candidates[0].group
        prefixes = list(_prefix_hashes(prompt, salt))
        self._memories = {each.group: self._memories.get(each.group) or _Memory() for each in candidates}

        def cost(candidate: Candidate) -> tuple[int, ...]:
            memory = self._memories[candidate.group]
            shared, continued = _overlap(memory, prompt, prefixes)
            queued = max(0, candidate.in_flight + 1 - candidate.capacity)
            work = candidate.in_flight - shared // TOKENS_PER_REQUEST
            return queued, -continued, work, memory.chosen_at

        chosen = min(candidates, key=cost).group
        self._remember(self._memories[chosen], prompt, prefixes)
        return chosen

    def _remember(self, memory: _Memory, prompt: Sequence[int], prefixes: list[int]) -> None:
        self._choices += 1
        memory.chosen_at = self._choices
        for prefix in reversed(prefixes):
            memory.prefixes.setdefault(prefix, {})
            memory.prefixes.move_to_end(prefix)
        # The last token is left out: the next turn may merge it with what follows.
        blocks, rest = divmod(len(prompt) - 1, BLOCK)
        ends = memory.prefixes[prefixes[blocks]]
        ends[hash(tuple(prompt[blocks * BLOCK : -1]))] = rest
        if len(ends) > 1024:
            del ends[next(iter(ends))]
        while len(memory.prefixes) > REMEMBERED_BLOCKS:
            memory.prefixes.popitem(last=False)


def _prefix_hashes(prompt: Sequence[int], salt: str) -> Iterator[int]:
    """Of no blocks, of one, of two, and so on."""
    yield (prefix := hash(salt))
    for start in range(0, len(prompt) - BLOCK + 1, BLOCK):
        yield (prefix := hash((prefix, *prompt[start : start + BLOCK])))


def _overlap(memory: _Memory, prompt: Sequence[int], prefixes: list[int]) -> tuple[int, int]:
    """Tokens in common with any earlier prompt, and the length of the longest earlier prompt that this one extends."""
    shared = continued = 0
    for blocks, prefix in enumerate(prefixes):
        if (ends := memory.prefixes.get(prefix)) is None:
            break
        shared = blocks * BLOCK
        for rest in set(ends.values()):
            if shared + rest + 1 < len(prompt) and hash(tuple(prompt[shared : shared + rest])) in ends:
                continued = max(continued, shared + rest)
    return shared, continued

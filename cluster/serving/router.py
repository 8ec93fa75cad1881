"""Prefix-aware routing: chooses a replica by what it probably has in its KV cache and by how busy it is.

The router does not ask the replicas what they have cached. It remembers which prompts it sent to each of them.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

BLOCK_TOKENS = 32
"""Prompts are hashed in blocks of this many tokens."""

MAX_REMEMBERED_BLOCKS = 1 << 16  # for each replica
MAX_REMEMBERED_ENDS = 1024  # for each prefix

TOKENS_PER_REQUEST = 256
"""Recomputing this many prompt tokens is taken to cost as much as sharing a replica with one more request."""


@dataclass(frozen=True)
class ReplicaCandidate:
    """A group that could take the request, with the number of requests that it has and that it runs at once."""

    group: str
    in_flight: int
    capacity: int


@dataclass
class _PromptHistory:
    """The prompts that have been sent to one replica."""

    # For each hashed prefix of whole blocks, the prompts that ended within the next block, as a mapping from the hash
    # of that end to its length. The least recently used prefix comes first.
    prefixes: OrderedDict[int, dict[int, int]] = field(default_factory=OrderedDict)
    chosen_at: int = 0  # the number of the last decision that chose this replica


class ReplicaRouter:
    """Chooses among the replicas of one model."""

    def __init__(self) -> None:
        self._histories: defaultdict[str, _PromptHistory] = defaultdict(_PromptHistory)
        self._decisions = 0

    def choose(self, candidates: Sequence[ReplicaCandidate], prompt: Sequence[int], salt: Hashable) -> str:
        """Return the group for a prompt. Prompts with different salts share no prefix.

        Among the replicas with room, that is the one that served this conversation's last turn, or else the cheapest.
        """
        if len(candidates) == 1:
            return candidates[0].group
        prefixes = list(_prefix_hashes(prompt, salt))

        def cost(candidate: ReplicaCandidate) -> tuple[int, ...]:
            """Rank by queueing, then by the conversation continued, then by work, then least recently chosen."""
            history = self._histories[candidate.group]
            shared, continued = _overlap(history, prompt, prefixes)
            queued = max(0, candidate.in_flight + 1 - candidate.capacity)
            work = candidate.in_flight - shared // TOKENS_PER_REQUEST
            return queued, -continued, work, history.chosen_at

        chosen = min(candidates, key=cost).group
        self._remember(self._histories[chosen], prompt, prefixes)
        return chosen

    def choose_least_busy(self, candidates: Sequence[ReplicaCandidate]) -> str:
        """Return the group for work that no cache can shorten. Equally busy ones take turns."""
        self._decisions += 1
        first = self._decisions % len(candidates)
        return min([*candidates[first:], *candidates[:first]], key=lambda candidate: candidate.in_flight).group

    def keep_only(self, groups: Collection[str]) -> None:
        """Forget the prompts of all other replicas."""
        for group in self._histories.keys() - set(groups):
            del self._histories[group]

    def _remember(self, history: _PromptHistory, prompt: Sequence[int], prefixes: list[int]) -> None:
        self._decisions += 1
        history.chosen_at = self._decisions
        for prefix in reversed(prefixes):
            history.prefixes.setdefault(prefix, {})
            history.prefixes.move_to_end(prefix)
        # The last token is left out: the next turn may merge it with what follows.
        blocks, rest = divmod(len(prompt) - 1, BLOCK_TOKENS)
        ends = history.prefixes[prefixes[blocks]]
        ends[hash(tuple(prompt[blocks * BLOCK_TOKENS : -1]))] = rest
        if len(ends) > MAX_REMEMBERED_ENDS:
            del ends[next(iter(ends))]
        while len(history.prefixes) > MAX_REMEMBERED_BLOCKS:
            history.prefixes.popitem(last=False)


def _prefix_hashes(prompt: Sequence[int], salt: Hashable) -> Iterator[int]:
    """Yield the hash of the prompt's first n whole blocks, for n = 0, 1, 2 and so on."""
    prefix = hash(salt)
    yield prefix
    for start in range(0, len(prompt) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        prefix = hash((prefix, *prompt[start : start + BLOCK_TOKENS]))
        yield prefix


def _overlap(history: _PromptHistory, prompt: Sequence[int], prefixes: list[int]) -> tuple[int, int]:
    """Return two token counts for a prompt and a replica's history.

    The first is the longest prefix that it shares with any earlier prompt. The second is the length of the longest
    earlier prompt that it extends.
    """
    shared = 0
    continued = 0
    for blocks, prefix in enumerate(prefixes):
        if (ends := history.prefixes.get(prefix)) is None:
            break
        shared = blocks * BLOCK_TOKENS
        for rest in set(ends.values()):
            if shared + rest + 1 < len(prompt) and hash(tuple(prompt[shared : shared + rest])) in ends:
                continued = max(continued, shared + rest)
    return shared, continued

"""One request's tokens, and the KV cache pages that it holds for them."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

import numpy as np

from kvcache.tree import Key, Salt, TreeNode


class PagedSequence:
    """A sequence with its page table. Its owner sets `tokens`, `slot` and `sent_pages`, and the cache the rest."""

    __slots__ = (
        "_hashes",
        "branches",
        "computed",
        "nodes",
        "pages",
        "prompt_length",
        "salt",
        "sent_pages",
        "slot",
        "tokens",
    )

    def __init__(self, tokens: Iterable[int], salt: Salt = "") -> None:
        self.tokens = array("i", tokens)
        self.prompt_length = len(self.tokens)
        self.salt = salt
        self.computed = 0  # how many tokens have their entries in `pages`
        self.pages = array("i")  # ids in the full pool, in order of position
        self.slot = -1  # while it runs, where the ranks keep its page table
        self.sent_pages = 0  # how many of `pages` the ranks know; the cache lowers it when it replaces one
        self.nodes: list[TreeNode] = []  # the pages that are complete, and so are shared through the prefix tree
        self.branches: set[int] = set()  # the page counts after which another prompt parts from this one
        self._hashes: list[bytes] = []

    def key(self, path: list[TreeNode], page_size: int) -> Key:
        """Return the prefix tree's key for the page of this sequence that follows `path`."""
        start = len(path) * page_size
        parent = path[-1] if path else self.salt
        return parent, self.tokens[start : start + page_size].tobytes()

    def page_hashes(self, pages: int, page_size: int) -> list[bytes]:
        """Return the host tier's hashes of the first `pages`. Each covers the hash before it and its own tokens."""
        for index in range(len(self._hashes), pages):
            before = self._hashes[-1] if index else sha256(f"salt {self.salt!a}".encode()).digest()
            tokens = self.tokens[index * page_size : (index + 1) * page_size]
            self._hashes.append(sha256(before + tokens.tobytes()).digest())
        return self._hashes[:pages]

    def pages_shared_with(self, other: "PagedSequence", page_size: int) -> int:
        """Count the pages of `other` that could serve this sequence, whose last token is always computed afresh."""
        if self.salt != other.salt or self.tokens[:page_size] != other.tokens[:page_size]:
            return 0
        count = min(len(self.tokens) - 1, len(other.tokens))
        differing = np.flatnonzero(np.asarray(self.tokens)[:count] != np.asarray(other.tokens)[:count])
        common_tokens = int(differing[0]) if len(differing) else count
        return common_tokens // page_size

"""The prefix tree of prefix caching, a radix tree with one node for each computed full page. Eviction is LRU."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

Key = tuple["TreeNode | str", bytes]
"""A page's parent (for a first page, the cache salt) and its tokens. Keys are compared exactly, so none collide."""


@dataclass(slots=True, eq=False)
class TreeNode:
    key: Key
    page: int
    locks: int = 0  # the running requests and transfers whose prefix includes this page


class PrefixTree:
    def __init__(self) -> None:
        self._nodes: dict[Key, TreeNode] = {}
        # Unlocked nodes, coldest first. Paths enter from their far end, so a node always stands after its
        # descendants, and the first one is a leaf.
        self._unlocked: OrderedDict[TreeNode, None] = OrderedDict()

    def __iter__(self) -> Iterator[TreeNode]:
        return iter(self._nodes.values())

    @property
    def evictable(self) -> int:
        return len(self._unlocked)

    def find(self, key: Key) -> TreeNode | None:
        return self._nodes.get(key)

    def insert(self, key: Key, page: int) -> TreeNode:
        """Add a page below a locked parent. The caller holds its first lock."""
        node = self._nodes[key] = TreeNode(key, page, locks=1)
        return node

    def insert_below(self, parent: TreeNode, tokens: bytes, pages: Sequence[int]) -> list[TreeNode]:
        """Add a run of pages, which share out `tokens` evenly, below a locked node that has no children."""
        size = len(tokens) // len(pages)
        nodes = []
        for start, page in zip(range(0, len(tokens), size), pages, strict=True):
            key = parent, tokens[start : start + size]
            parent = self._nodes[key] = TreeNode(key, page, 1)
            nodes.append(parent)
        return nodes

    def lock(self, path: Sequence[TreeNode]) -> None:
        for node in path:
            if not node.locks:
                del self._unlocked[node]
            node.locks += 1

    def unlock(self, path: Sequence[TreeNode]) -> None:
        for node in reversed(path):
            node.locks -= 1
            if not node.locks:
                self._unlocked[node] = None

    def touch(self, path: Sequence[TreeNode]) -> None:
        """Count a path, which starts at its root, as just used."""
        for node in reversed(path):
            if not node.locks:
                self._unlocked.move_to_end(node)

    def evict(self, count: int) -> list[TreeNode]:
        """Remove the coldest unlocked nodes, leaves first."""
        nodes = list(islice(self._unlocked, count))
        assert len(nodes) == count
        for node in nodes:
            del self._unlocked[node], self._nodes[node.key]
        return nodes

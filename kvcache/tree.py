"""The prefix tree of prefix caching, a radix tree with one node for each computed full page. Eviction is LRU."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Salt = str | tuple[str, ...]
"""Sequences share pages only if their salts are equal."""

Key = tuple["TreeNode | Salt", bytes]
"""A page's parent (for a first page, the cache salt) and its tokens. Keys are compared exactly, so none collide."""


@dataclass(slots=True, eq=False, repr=False)
class TreeNode:
    parent: "TreeNode | Salt"
    tokens: bytes
    page: int
    locks: int = 1  # the running requests and transfers whose prefix includes this page
    child: "TreeNode | None" = None  # Any further children are the tree's branches.
    branches: int = 0  # how many of those it has


class PrefixTree:
    """Nearly every node is an only child, which its parent points to. Only the others cost an entry in a hash table."""

    def __init__(self) -> None:
        self.evicted = 0  # nodes, in all
        self._branches: dict[Key, TreeNode] = {}
        # Unlocked nodes, coldest first. Paths enter from their far end, so a node always stands after its
        # descendants, and the first one is a leaf.
        self._unlocked: OrderedDict[TreeNode, None] = OrderedDict()

    def __iter__(self) -> Iterator[TreeNode]:
        node: TreeNode | None
        for node in self._branches.values():
            while node:
                yield node
                node = node.child

    @property
    def evictable(self) -> int:
        return len(self._unlocked)

    def find(self, key: Key) -> TreeNode | None:
        parent, tokens = key
        if isinstance(parent, TreeNode) and parent.child and parent.child.tokens == tokens:
            return parent.child
        return self._branches.get(key)

    def insert(self, key: Key, page: int) -> TreeNode:
        """Add a page below a locked parent. The caller holds its first lock."""
        parent, tokens = key
        node = TreeNode(parent, tokens, page)
        if isinstance(parent, TreeNode) and not parent.child:
            parent.child = node
        else:
            self._branches[key] = node
            if isinstance(parent, TreeNode):
                parent.branches += 1
        return node

    def insert_below(self, parent: TreeNode, tokens: bytes, pages: Sequence[int]) -> list[TreeNode]:
        """Add a run of pages, which share out `tokens` evenly, below a locked node that has no children."""
        size = len(tokens) // len(pages)
        nodes = []
        for start, page in zip(range(0, len(tokens), size), pages, strict=True):
            node = parent.child = TreeNode(parent, tokens[start : start + size], page)
            nodes.append(node)
            parent = node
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
        self.evicted += count
        nodes = []
        for _ in range(count):
            node = self._unlocked.popitem(last=False)[0]
            if isinstance(parent := node.parent, TreeNode) and parent.child is node:
                parent.child = None
            else:
                del self._branches[parent, node.tokens]
                if isinstance(parent, TreeNode):
                    parent.branches -= 1
            nodes.append(node)
        return nodes

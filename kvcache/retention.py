"""Decides which pages of a sliding-window pool or a state pool stay once no running request needs them.

A resume point is the window of pages, or the one snapshot, from which a cached prefix can be continued. Each page is
locked, or part of a resume point, or loose. Loose pages are evicted first, oldest first. After that, the resume point
with the least worth for its age is dissolved into loose pages.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from kvcache.layout import PoolSpec
from kvcache.pools import PairedPool
from kvcache.resume_points import ResumePoint, ResumePoints
from kvcache.tree import TreeNode


class Retention:
    """Applies the retention rule of one paired pool. The nodes that it locks or keeps must have a page in that pool."""

    def __init__(self, spec: PoolSpec, pool: PairedPool, page_size: int) -> None:
        self.pool = pool
        self.resume_points = ResumePoints()
        self.reclaimable = 0  # pages that no running request locks
        self.evicted = 0  # pages, in all
        self._spec = spec
        self._page_size = page_size
        self._locks: dict[TreeNode, int] = {}  # for each locked node, the requests whose window includes it
        self._memberships: Counter[TreeNode] = Counter()  # for each kept node, the resume points that include it
        self._loose: OrderedDict[TreeNode, None] = OrderedDict()
        self._provisional: dict[TreeNode, int] = {}  # the resume points that may be withdrawn, and by how many

    @property
    def locked(self) -> int:
        """The pages that running requests and transfers hold."""
        return self.pool.used - self.reclaimable

    def window_start(self, whole_pages: int) -> int:
        """Return the first page that is needed to continue after `whole_pages` pages."""
        return self._spec.first_needed_page(whole_pages, self._page_size)

    def window_of(self, path: list[TreeNode]) -> list[TreeNode]:
        """Return the nodes that are needed to continue after `path`."""
        return path[self.window_start(len(path)) :]

    def resumable(self, pages: int, has_page: Callable[[int], bool]) -> int:
        """Return the most of a prefix's `pages` that end in a whole window."""
        end = index = pages
        while index > self.window_start(end):
            index -= 1
            if not has_page(index):
                end = index
        return end

    def count_unlocked(self, nodes: Iterable[TreeNode]) -> int:
        return sum(node not in self._locks for node in nodes)

    def adopt(self, nodes: Iterable[TreeNode]) -> None:
        """Start to track nodes that have just been given their pages. The caller holds their first locks."""
        self._locks.update(dict.fromkeys(nodes, 1))

    def lock(self, nodes: Iterable[TreeNode]) -> None:
        for node in nodes:
            locks = self._locks.get(node, 0)
            if not locks:
                self.reclaimable -= 1
                self._loose.pop(node, None)
            self._locks[node] = locks + 1

    def lock_or_pair(self, node: TreeNode, page: int) -> bool:
        """Lock a node, and give it `page` if it has none in this pool. Say whether it took that page."""
        if self.pool.is_paired(node.page):
            self.lock([node])
            return False
        self.pool.pair(node.page, page)
        self.adopt([node])
        return True

    def unlock(self, nodes: Iterable[TreeNode]) -> None:
        for node in nodes:
            self._locks[node] -= 1
            if not self._locks[node]:
                del self._locks[node]
                self.reclaimable += 1
                if node not in self._memberships:
                    self._loose[node] = None

    def keep(self, window: Sequence[TreeNode], worth: float) -> None:
        """Make a resume point of consecutive nodes. Two that end at the same node are merged."""
        if window[-1] in self.resume_points:
            former = self._dissolve(window[-1])
            window = max(window, former.window, key=len)
            worth = max(worth, former.worth)
        self.resume_points.add(window, worth)
        self._memberships.update(window)
        for node in window:
            self._loose.pop(node, None)

    def keep_provisionally(self, node: TreeNode, worth: float) -> None:
        """Make a resume point of one node, which goes once all who made it so have withdrawn it, unless it is kept."""
        is_permanent = node in self.resume_points and node not in self._provisional
        makers = self._provisional.get(node, 0) + 1
        self.keep([node], worth)
        if not is_permanent:
            self._provisional[node] = makers

    def withdraw(self, node: TreeNode) -> bool:
        """Undo one `keep_provisionally`. True means that the node is no longer tracked, so its page must be freed."""
        if node not in self._provisional:
            return False
        self._provisional[node] -= 1
        if self._provisional[node] > 0 or node in self._locks:
            return False
        self.forget(node)
        return True

    def reclaim(self, count: int) -> list[TreeNode]:
        """Choose `count` unlocked nodes to lose their pages in this pool."""
        while len(self._loose) < count:
            self._dissolve(self.resume_points.least_valuable(locked=self._locks))
        self.reclaimable -= count
        self.evicted += count
        return [self._loose.popitem(last=False)[0] for _ in range(count)]

    def would_give_way(self, worth: float) -> bool:
        """Say whether the page that `reclaim` would take next matters less than a new resume point of this worth."""
        return bool(self._loose or (self.reclaimable and self.resume_points.lowest_score(self._locks) <= worth))

    def forget(self, leaf: TreeNode) -> None:
        """Stop tracking a node that is about to lose its page. No resume point may reach beyond it."""
        if leaf in self.resume_points:
            self._dissolve(leaf)
        del self._loose[leaf]
        self.reclaimable -= 1

    def _dissolve(self, end: TreeNode) -> ResumePoint:
        point = self.resume_points.remove(end)
        self._provisional.pop(end, None)
        for node in point.window:
            self._memberships[node] -= 1
            if not self._memberships[node]:
                del self._memberships[node]
                if node not in self._locks:
                    self._loose[node] = None
        return point

"""`choose_block` against a search of every block and every set of victims."""

from itertools import combinations, groupby
from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.control.placement import Demand, Resident, Row, Slot, choose_block
from cluster.state import Device
from kvcache.dtype import DType
from workers.spec import DeviceKind


@st.composite
def clusters(draw):
    def resident(tp_size, size):
        pinned = draw(st.integers(0, 5)) == 0
        return Resident(
            group="",
            model=draw(st.sampled_from(["wanted", *"abcdefg"])),
            tp_size=tp_size,
            bytes=size,
            pinned=pinned,
            evictable=not pinned and draw(st.integers(0, 7)) > 0,
            last_used=draw(st.sampled_from([1, 2, 3, 4, inf, inf])),
            loaded_at=draw(st.integers(0, 3)),
        )

    rows = []
    for node in range(draw(st.integers(1, 3))):
        memory, contents = draw(st.sampled_from([6, 12])), []
        for tp_size in draw(st.lists(st.sampled_from([0, 1, 1, 1, 2, 3]), min_size=1, max_size=4)):
            if tp_size == 1:
                sizes = draw(
                    st.lists(st.integers(1, 6), min_size=1, max_size=4).filter(lambda s, m=memory: sum(s) <= m)
                )
                contents.append(tuple(resident(1, size) for size in sizes))
            else:
                contents += [(resident(tp_size, 3),)] * tp_size or [()]
        devices = (Device(DeviceKind.GPU, index, memory, DType.BFLOAT16) for index in range(len(contents)))
        rows.append(Row(f"node{node}", [Slot(*pair) for pair in zip(devices, contents, strict=True)]))
    return rows


def replicas_on(rows, node):
    return len(
        {r for row in rows if row.node == node for slot in row.slots for r in slot.residents if r.model == "wanted"}
    )


def options(rows, tp_size, size):
    """Every legal choice with its cost by the documented rule, in device order."""
    for row in rows:
        for start in range(len(row.slots) - tp_size + 1):
            block = row.slots[start : start + tp_size]
            present = {resident for slot in block for resident in slot.residents}
            for victims in (
                set(chosen) for count in range(len(present) + 1) for chosen in combinations(present, count)
            ):
                staying = present - victims
                if any(r.model == "wanted" for r in present) or not all(r.evictable for r in victims):
                    continue
                if staying and (tp_size > 1 or any(r.tp_size > 1 for r in staying)):
                    continue
                if size + sum(r.bytes for r in staying) > block[0].device.memory:
                    continue
                spread = 0 if victims else replicas_on(rows, row.node)
                if present:
                    recency = max((r.last_used, r.loaded_at if r.last_used == inf else 0) for r in victims or present)
                    cost = 1, len(victims), spread, recency
                else:
                    cost = 0, spread, -widest_free_run(rows, row, block)
                yield cost, row.node, block, victims


def widest_free_run(rows, chosen_row, block):
    def runs(row):
        free = (not slot.residents and not (row is chosen_row and slot in block) for slot in row.slots)
        return [len(list(run)) for is_free, run in groupby(free) if is_free]

    return max((run for row in rows for run in runs(row)), default=0)


@settings(max_examples=600)
@given(rows=clusters(), tp_size=st.sampled_from([1, 1, 2, 3]), size=st.integers(1, 12))
def test_the_chosen_block_is_the_best_that_a_full_search_finds(rows, tp_size, size):
    demand = Demand("wanted", tp_size, lambda device, pinned: size if size <= device.memory - pinned else None)
    chosen = choose_block(rows, demand, lambda node: replicas_on(rows, node))
    legal = list(options(rows, tp_size, size))
    if not legal:
        assert chosen is None
        return
    least = min(cost for cost, *_ in legal)
    best = [(node, block, victims) for cost, node, block, victims in legal if cost == least]
    assert (chosen.node, chosen.slots, set(chosen.victims)) in best
    if not chosen.is_free:
        assert (chosen.node, chosen.slots) == best[0][:2]

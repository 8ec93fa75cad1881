"""Choosing a block among 1,000 nodes of 8 devices, all taken, so that every block is weighed."""

import random
import timeit
from statistics import median

from cluster.control.placement import Demand, Resident, Row, Slot, choose_block
from cluster.state import Device
from kvcache.dtype import DType
from workers.spec import DeviceKind


def _row(node: int) -> Row:
    contents: list[tuple[Resident, ...]] = []
    while len(contents) < 8:
        tp_size = random.choice([tp_size for tp_size in (1, 2, 4) if tp_size <= 8 - len(contents)])
        name = f"{node}/{len(contents)}"
        pinned = random.random() < 0.1
        contents += [(Resident(name, name, tp_size, 70, pinned, not pinned, random.random()),)] * tp_size
    return Row(
        str(node), [Slot(Device(DeviceKind.GPU, i, 80, DType.BFLOAT16), each) for i, each in enumerate(contents)]
    )


def main() -> None:
    random.seed(0)
    rows = [_row(node) for node in range(1000)]
    for tp_size in (1, 2, 4, 8):
        demand = Demand("new", tp_size, lambda device, pinned: 60)
        seconds = timeit.repeat(lambda demand=demand: choose_block(rows, demand, lambda node: 0), number=1, repeat=21)
        print(f"tp_size {tp_size}: {1000 * median(seconds):.1f} ms")


if __name__ == "__main__":
    main()

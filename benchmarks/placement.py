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
        width = random.choice([width for width in (1, 2, 4) if width <= 8 - len(contents)])
        name, pinned = f"{node}/{len(contents)}", random.random() < 0.1
        contents += [(Resident(name, name, width, 70, pinned, not pinned, random.random()),)] * width
    return Row(
        str(node), [Slot(Device(DeviceKind.GPU, i, 80, DType.BFLOAT16), each) for i, each in enumerate(contents)]
    )


def main() -> None:
    random.seed(0)
    rows = [_row(node) for node in range(1000)]
    for width in (1, 2, 4, 8):
        demand = Demand("new", width, lambda device, pinned: 60)
        seconds = timeit.repeat(lambda demand=demand: choose_block(rows, demand, lambda node: 0), number=1, repeat=21)
        print(f"width {width}: {1000 * median(seconds):.1f} ms")


if __name__ == "__main__":
    main()

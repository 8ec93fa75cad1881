"""How a quantised matrix lies in memory on a CPU. Packing and the kernels both follow it. It compiles nothing.

As in `linear`, a panel has 32 outputs, in two halves of one vector each. Its codes and its other terms lie apart.

Codes. The units of a matrix are numbered through, panel after panel. A unit has one line of 64 bytes for each word of
`workers.kernels.packing` and each half, with that word of all 16 outputs. Each of these lines belongs to a strand of
its own, since a core gets half again as much bandwidth from eight places as from one. So the codes are
[chunk, word, half, unit of the chunk, output], and a strand runs for one memory page before the next chunk begins.

Terms. These are [panel, block, half], and then each term that the format has, in the order of `TermPlaces`.
"""

from typing import NamedTuple

from workers.model.quantisation import UNIT, QuantFormat

HALF_COLUMNS = 16
LINE_BYTES = 64
CHUNK_UNITS = 64
STRAND_BYTES = CHUNK_UNITS * LINE_BYTES


class TermPlaces(NamedTuple):
    """Where each term begins, in bytes, within one half of one block. A term of the groups is [group, output]."""

    scales: int
    offsets: int
    zero_points: int
    group_scales: int
    group_offsets: int
    end: int

    @classmethod
    def of(cls, packing: QuantFormat) -> "TermPlaces":
        scale_bytes = HALF_COLUMNS * packing.scale_type.bytes
        group_bytes = HALF_COLUMNS * packing.block // packing.group if packing.group else 0
        zero_points = scale_bytes * (1 + packing.has_offsets)
        group_scales = zero_points + HALF_COLUMNS * packing.has_zero_points
        return cls(
            scales=0,
            offsets=scale_bytes,
            zero_points=zero_points,
            group_scales=group_scales,
            group_offsets=group_scales + group_bytes,
            end=group_scales + group_bytes * (1 + packing.has_offsets),
        )


def scales_per_unit(packing: QuantFormat) -> int:
    return UNIT // (packing.group or UNIT)

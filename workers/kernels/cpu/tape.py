"""The records that the back end writes and the kernels read. A pointer is an address; 0 stands for none."""

from enum import IntEnum
from typing import Any

import numpy as np

MOST_ROWS = 640
"""Rows in one run of the tape. Larger batches run in parts, so the buffers never grow."""


class Code(IntEnum):
    EMBED = 0
    NORM = 1
    ADD = 2
    LINEAR = 3
    WRITE_PAGES = 4
    ATTEND = 5
    SELECT = 6
    COPY = 7
    SUM = 8
    MEET = 9
    NARROW = 10
    SORT = 11
    SPREAD = 12
    EXPERTS = 13
    COMBINE = 14


class ActivationCode(IntEnum):
    """The activation of a linear layer."""

    NONE = 0
    SILU = 1
    GELU_TANH = 2


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, np.int64) for name in integers.split()] + [(name, np.float32) for name in floats.split()]
    return np.dtype(fields, align=True)


INSTRUCTION = _record(
    "code"
    " sampled"  # whether it runs over the sampled rows, rather than all
    " source source_stride target target_stride width"  # strides are in elements; the width is the target's
    " update update_stride"  # NORM: rows to add to the source first; COMBINE: the routes
    " weights bias value_weights"  # a packed matrix or a norm's weights; those of the values' norm
    " depth panels gated curve"  # a packed matrix: its inputs, its panels, and what follows the product
    " experts bits block scales"  # how many matrices; and if their weights are small floats, how they are packed
    " table"  # EMBED: the positions' rows; attention: the rotary angles; experts: the sorting
    " first count"  # EMBED: this rank's tokens; attention: its query heads; SUM and MEET: this rank and the width
    # for experts, `count` is how many a row chooses
    " kv_heads group head_dim window sinks"  # `group` query heads read each KV head
    " pool slabs slab_pages page_bytes page_size region",  # `region`: where the layer begins in a page, in bytes
    floats="scale update_scale epsilon value_epsilon cap limit offset sharpness",
)

STEP = _record(
    "rows sampled_rows tokens positions tables pages columns sampled"  # the fields of a `Batch`
    " spans span_count"  # where each run of rows that share a request and a block of 16 positions begins
    " threads"
    " start stop"  # the instructions to run
)

Instruction = Any
StepRecord = Any

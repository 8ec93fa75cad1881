"""What the Triton back end needs of a model, a machine and a card's memory. Needs neither torch nor Triton."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from kvcache.dtype import DType
from kvcache.geometry import PageCost
from kvcache.slab_size import gpu_slab_overhead
from workers.batch import MAX_PROMPT_LOGPROB_ROWS
from workers.model.description import Indexer, ModelDescription, find

MOST_SPLITS = 32
GRAPH_ROWS = 512
GRAPH_PAGES = 1 << 20
"""A step with more rows, or whose requests have more pages between them, runs without a graph."""

INDEXER_FLOATS = 1 << 25
"""The indexer takes as many rows at a time as keep their scores within this."""

_CONTEXT_BYTES = 768 << 20
"""CUDA's context, the kernels, cuBLAS's workspaces and the graphs themselves."""
_NCCL_BYTES = 512 << 20
_SPLIT_BYTES = 96 << 20
"""The states of split decoding, on the largest chips."""


def unmet_need(model: ModelDescription, dtype: DType, capability: tuple[int, int] | None) -> str | None:
    """In Triton's interpreter there is no `capability`."""
    widths = [layer.attention.head_dim for layer in model.layers] + [each.keys.width for each in find(model, Indexer)]
    if any(width % 8 or width > 512 for width in widths):
        return "head widths that are multiples of 8, up to 512"
    if not find_spec("triton"):
        return "the triton package"
    if capability is None:
        return None
    if capability < (7, 5):
        return "compute capability 7.5"
    if capability < (8, 0) and (dtype is DType.BFLOAT16 or max(widths) * dtype.bytes > 1024):
        return "compute capability 8.0 for bfloat16, and for float32 with heads wider than 256"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()):
        return "a C compiler and Python's headers, with which Triton builds its launchers"
    return None


def extra_bytes(model: ModelDescription, ranks: int, running: int, row_bytes: int, cost: PageCost, card: int) -> int:
    """An estimate of what a rank takes beyond weights, pages and one step's rows, which cost `row_bytes` each."""
    scratch = _SPLIT_BYTES + 4 * INDEXER_FLOATS * any(find(model, Indexer))
    logit_bytes = 3 * 4 * model.vocabulary  # as made, as capped or gathered, and as kept
    graphs = min(running, GRAPH_ROWS) * (row_bytes + logit_bytes) + 2 * 8 * GRAPH_PAGES + scratch
    runtime = _CONTEXT_BYTES + _NCCL_BYTES * (ranks > 1)
    return runtime + scratch + graphs + MAX_PROMPT_LOGPROB_ROWS * logit_bytes + gpu_slab_overhead(cost, card)

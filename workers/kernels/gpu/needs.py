"""What the Triton back end needs of a model, a machine and a GPU's memory. It imports neither torch nor Triton."""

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

MAX_SPLITS = 32
"""The most programs among which split-KV decode divides one request's entries."""

MAX_GRAPH_ROWS = 512
MAX_GRAPH_PAGES = 1 << 20
"""A batch with more rows, or whose requests have more pages between them, runs without a CUDA graph."""

MAX_INDEXER_FLOATS = 1 << 25
"""The size of the indexer's buffer of scores. It takes as many rows at a time as fit."""

_CONTEXT_BYTES = 768 << 20
"""Memory for the CUDA context, the kernels, cuBLAS's workspaces and the CUDA graphs themselves."""
_NCCL_BYTES = 512 << 20
_SPLIT_BYTES = 96 << 20
"""Memory for the softmax states of split-KV decode, on the largest GPUs."""


def unmet_need(model: ModelDescription, dtype: DType, capability: tuple[int, int] | None) -> str | None:
    """Describe the first requirement of the Triton back end that is not met, or return None if all are.

    `capability` is the GPU's compute capability, or None in Triton's interpreter.
    """
    head_dims = [layer.attention.head_dim for layer in model.layers]
    head_dims += [indexer.keys.width for indexer in find(model, Indexer)]
    if any(head_dim % 8 or head_dim > 512 for head_dim in head_dims):
        return "a head_dim that is a multiple of 8, up to 512"
    if not find_spec("triton"):
        return "the triton package"
    if capability is None:
        return None
    if capability < (7, 5):
        return "compute capability 7.5"
    if capability < (8, 0) and (dtype is DType.BFLOAT16 or max(head_dims) * dtype.bytes > 1024):
        return "compute capability 8.0 for bfloat16, and for float32 with a head_dim above 256"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()):
        return "a C compiler and Python's headers, with which Triton builds its launchers"
    return None


def extra_bytes(model: ModelDescription, ranks: int, running: int, row_bytes: int, cost: PageCost, card: int) -> int:
    """Estimate the GPU memory that a rank takes beyond its weights, its KV cache and one step's activations.

    `ranks` is the tensor-parallel size, `running` the most running requests, `row_bytes` the activations of one row,
    and `card` the GPU's memory in bytes.
    """
    scratch = _SPLIT_BYTES
    if any(find(model, Indexer)):
        scratch += 4 * MAX_INDEXER_FLOATS
    logit_bytes = 3 * 4 * model.vocabulary  # three float32 copies: as made, as capped or gathered, and as kept
    page_tables = len(cost.pools) * 8 * MAX_GRAPH_PAGES  # 8-byte addresses
    graphs = min(running, MAX_GRAPH_ROWS) * (row_bytes + logit_bytes) + page_tables + scratch
    runtime = _CONTEXT_BYTES + (_NCCL_BYTES if ranks > 1 else 0)
    prompt_logits = MAX_PROMPT_LOGPROB_ROWS * logit_bytes
    return runtime + scratch + graphs + prompt_logits + gpu_slab_overhead(cost, card)

"""What the Triton back end needs of a model and a machine, and its limits. It imports neither torch nor Triton."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from kvcache.dtype import DType
from workers.model.description import Indexer, ModelDescription, find
from workers.model.linear_attention import GatedDeltaNet
from workers.speculation import max_verified_rows

MAX_SPLITS = 32
"""The most programs among which split-KV decode divides one request's entries."""

MAX_SPLIT_STATE_FLOATS = 24 << 20
"""The most that the softmax states of split-KV decode take, on the largest GPUs or with the most drafts."""

MAX_SPLIT_K_FLOATS = 1 << 22
"""The most partial sums of a packed matrix whose inputs are split among programs."""

MAX_GRAPH_ROWS = 1024
"""A step with more rows runs without a CUDA graph. Its kernels then take longer than their launches."""

_PROMPT_GRAPH_ROWS = (16, 32, *range(64, 512, 64), *range(512, MAX_GRAPH_ROWS, 128))

MAX_INDEXER_FLOATS = 1 << 25
"""The size of the indexer's buffer of scores. It takes as many rows at a time as fit."""

LORA_RANK_BLOCK = 16
"""The LoRA kernels take this many of an update's ranks at a time."""

MAX_LORA_SPLIT_ROWS = 2048
"""The most rows of partial sums that a short step makes by splitting a LoRA update's inputs among programs."""

STATE_CHUNK_ROWS = 64
"""The most tokens that the gated delta rule takes at a time."""

MAX_TAPS = 16
"""The most tokens that Gated DeltaNet's convolution may span."""


def unmet_need(model: ModelDescription, dtype: DType, capability: tuple[int, int] | None) -> str | None:
    """Describe the first requirement of the Triton back end that is not met, or return None if all are.

    `capability` is the GPU's compute capability, or None in Triton's interpreter.
    """
    head_dims = [attention.head_dim for attention in model.attentions]
    head_dims += [indexer.keys.width for indexer in find(model, Indexer)]
    if any(head_dim % 8 or head_dim > 512 for head_dim in head_dims):
        return "a head_dim that is a multiple of 8, up to 512"
    for net in find(model, GatedDeltaNet):
        if any(size % 8 or size > 128 for size in (net.key_dim, net.value_dim)):
            return "a linear_key_head_dim and a linear_value_head_dim that are multiples of 8, up to 128"
        if net.taps > MAX_TAPS:
            return f"a linear_conv_kernel_dim of at most {MAX_TAPS}"
    if not find_spec("triton"):
        return "the triton package"
    if capability is None:
        return None
    if capability < (7, 5):
        return "compute capability 7.5"
    if capability < (8, 0) and (dtype is DType.BFLOAT16 or max(head_dims, default=0) * dtype.bytes > 1024):
        return "compute capability 8.0 for bfloat16, and for float32 with a head_dim above 256"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()):
        return "a C compiler and Python's headers, with which Triton builds its launchers"
    return None


def decode_graph_rows(running: int) -> list[int]:
    """Return the sizes of the graphs for steps that only decode."""
    return _sizes_up_to(running, (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768))


def verification_graph_rows(running: int) -> list[int]:
    """Return the sizes of the graphs for steps with drafts. The small ones lie far apart, since padding is free."""
    return _sizes_up_to(max_verified_rows(running), (4, 16, 32, 64, 128, 192, 256, 384, 512, 768))


def max_decode_span(model: ModelDescription, draft_tokens: int) -> int:
    """Return the most rows of a request that decodes. A recurrent model may compute its last draft again."""
    return 1 + draft_tokens * (2 if model.is_recurrent else 1)


def mixed_graph_rows(running: int, prefill: int) -> list[int]:
    """Return the sizes of the graphs for steps with prompt tokens. The large ones lie close, since padding is work."""
    return _sizes_up_to(running + prefill, _PROMPT_GRAPH_ROWS)


def pooling_graph_rows(most_rows: int) -> list[int]:
    """Return the sizes of a pooling model's graphs."""
    return _sizes_up_to(most_rows, _PROMPT_GRAPH_ROWS)


def _sizes_up_to(rows: int, series: tuple[int, ...]) -> list[int]:
    largest = min(rows, MAX_GRAPH_ROWS)
    return [*(size for size in series if size < largest), largest]

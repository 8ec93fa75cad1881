"""The checks: engines against transformers, kernels against the reference kernels, and what only a card can show."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from benchmarks.gpu import card
from benchmarks.gpu.jobs import Job
from tests.gpu import lora_serving, on_card, pooling_serving, recurrent_serving, rig, serving, speculative_serving
from tests.gpu.cases import CASES
from tests.support import offloading
from tests.support.models import TINY, write_tiny
from tests.support.pooling_models import write_pooling
from tests.support.quantised import QUANTISED, write_quantised
from tests.support.turmoil import check_replies_in_turmoil
from workers.kernels.gpu.graphs import StepGraphs


def jobs() -> Iterator[Job]:
    """Yield the checks, with those that say most about the whole first."""
    dtypes = card.dtypes()

    def engine(name: str, check: Callable[..., None], family: str, **options: object) -> Job:
        return Job(f"check engine {name}", partial(_with_tiny_model, partial(check, **options), family))

    yield engine(f"accuracy in {dtypes[-1]}", serving.check_accuracy, "qwen3", dtype=dtypes[-1])
    yield engine(f"qwen3_5 accuracy in {dtypes[-1]}", serving.check_accuracy, "qwen3_5", dtype=dtypes[-1])
    for family in ("llama", "gemma3", "gpt_oss", "qwen3_5"):
        yield engine(f"{family} with overlap in turmoil", _in_turmoil, family)
    for family in ("gemma3", "gpt_oss", "deepseek_v4", "qwen3_5"):
        yield engine(f"{family} waits only for tokens", serving.check_that_only_the_fetch_waits, family)
    for family in ("gemma3", "deepseek_v4", "qwen3_5"):
        yield engine(f"{family} speculation", speculative_serving.check_verification, family, prompt_length=124)
        yield engine(f"{family} speculation with a draft model", speculative_serving.check_a_draft_model, family)
    grammars = bool(find_spec("llguidance"))
    yield engine("speculation in turmoil", speculative_serving.check_drafts_in_turmoil, "qwen3_5", grammars=grammars)
    yield engine("speculation waits only for tokens", serving.check_that_only_the_fetch_waits, "gemma3", drafts=True)
    if torch.cuda.device_count() > 1:
        yield engine("speculation on two cards", speculative_serving.check_a_draft_model, "llama", tp_size=2)
    if card.IS_REAL:
        yield engine("shrink returns memory", on_card.check_that_a_shrink_returns_memory, "llama")
        yield engine("pinned host tier", on_card.check_the_pinned_host_tier, "gemma3")
        yield engine("qwen3_5 pinned host tier", on_card.check_the_pinned_host_tier, "qwen3_5")
    for family in reversed(TINY):
        yield engine(f"{family} across a rebuild", _across_a_rebuild, family, tp_size=1)
    for family in ("llama", "gpt_oss", "deepseek_v4", "qwen3_5_moe") if torch.cuda.device_count() > 1 else ():
        yield engine(f"{family} on two cards", _across_a_rebuild, family, tp_size=2)
    for tp_size in (1, 2) if torch.cuda.device_count() > 1 else (1,):
        where = " on two cards" if tp_size > 1 else ""
        for name, check in (
            ("states across a rebuild", recurrent_serving.check_states_across_a_rebuild),
            ("snapshots after a stop token", recurrent_serving.check_that_a_discarded_row_spoils_no_snapshot),
        ):
            yield engine(f"qwen3_5 {name}{where}", check, "qwen3_5", tp_size=tp_size)
        check_adapters = lora_serving.check_adapters_against_the_reference
        for family in ("llama", "gpt_oss", "deepseek_v4"):
            yield engine(f"{family} with LoRA adapters{where}", check_adapters, family, tp_size=tp_size)
        for family in ("deep_moe", "gpt_oss", "deepseek_v4"):
            yield engine(f"{family} with expert slots{where}", _with_expert_slots, family, tp_size=tp_size)
        yield engine(f"HiSparse{where}", _with_hisparse, "sparse_deepseek_v4", tp_size=tp_size)
        for name in ("bert_dense", "xlm_roberta_reranker", "qwen3_embedder"):
            yield Job(f"check engine pooling {name}{where}", partial(_pooling, name, tp_size))
    yield engine("FP8 KV cache", serving.check_the_fp8_cache, "gemma3")
    for name in QUANTISED:
        yield Job(f"check engine quantised {name}", partial(_against_its_twin, name))
    for dtype in reversed(dtypes):
        for name, case in reversed(CASES.items()):
            yield Job(f"check kernel {name} {dtype}", partial(rig.check, case, getattr(torch, dtype)))
    if card.IS_REAL and shutil.which("compute-sanitizer"):
        attention = ("attention-128", "attention-64-window-extras", "compressed-4-indexed-wide", "uncached-32")
        spans = ("attention-128-spans", "compressed-4-indexed-spans", "delta-rule-128-spans")
        others = ("moe-fp4", "dense-every-tiling", "dense-Q6_K", "lora-odd-sizes", "delta-rule-128")
        offloaded = ("moe-slots-streaming", "compressed-4-hisparse")
        for name in (*attention, *spans, *others, *offloaded):
            yield Job(f"check sanitised {name} {dtypes[-1]}", partial(_under_compute_sanitizer, name, dtypes[-1]))


def _under_compute_sanitizer(case: str, dtype: str) -> None:
    """Look for stray accesses, which a miscompiled kernel can make even where its results come out right."""
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    command = [*sanitizer, sys.executable, "-m", __name__, case, dtype]
    subprocess.run(command, check=True, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def _tiny_model(root: Path, family: str) -> Path:
    folder = write_tiny(family, root / family)
    if family == "gpt_oss" and not hasattr(transformers.GptOssConfig, "swiglu_limit"):
        # transformers 5.17 clamps at 7, whatever the config says.
        transformers.GptOssConfig.from_pretrained(folder, swiglu_limit=7.0).save_pretrained(folder)
    return folder


def _with_tiny_model(check: Callable[[Path], None], family: str) -> None:
    with tempfile.TemporaryDirectory() as root:
        check(_tiny_model(Path(root), family))


def _against_its_twin(name: str) -> None:
    with tempfile.TemporaryDirectory() as root:
        serving.check_against_its_twin(*write_quantised(name, partial(_tiny_model, Path(root)), Path(root)))


def _pooling(name: str, tp_size: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        pooling_serving.check_pooling_against_the_reference(write_pooling(name, Path(root)), tp_size)


def _across_a_rebuild(folder: Path, tp_size: int) -> None:
    with serving.on_triton(folder, tp_size=tp_size) as engine:
        serving.check_across_a_rebuild(engine, folder)


def _with_expert_slots(folder: Path, tp_size: int) -> None:
    with serving.on_triton(folder, expert_slots="least", tp_size=tp_size) as engine:
        offloading.check_every_size_across_rebuilds(engine, folder)


def _with_hisparse(folder: Path, tp_size: int) -> None:
    with serving.on_triton(folder, hot_buffer_size=20, tp_size=tp_size) as engine:
        offloading.check_hisparse(engine, folder, reply=card.size(12, 6))


def _in_turmoil(folder: Path) -> None:
    with serving.on_triton(folder) as engine:
        for seed in range(card.size(8, 1)):
            check_replies_in_turmoil(
                engine, folder, seed, reply=card.size(20, 4), grammars=bool(find_spec("llguidance"))
            )


if __name__ == "__main__":
    # A capture cannot allocate without torch's caching allocator, so the padded steps run eagerly.
    with patch.object(StepGraphs, "_capture"):
        rig.check(CASES[sys.argv[1]], getattr(torch, sys.argv[2]))

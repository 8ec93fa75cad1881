"""Expert slots on a CPU device, where the other experts stay in a mapped file."""

import os
import re
from itertools import product

import numpy as np
import pytest

from tests.support.broken_disk import make_unreadable
from tests.support.cases import sampled
from tests.support.engines import engine_spec, generate, generate_and_check, rebuild, running
from tests.support.gguf_files import write_dequantised, write_gguf, write_tiny_checkpoint
from tests.support.models import tokens
from tests.support.mtp_models import NOISY, DraftWitness, write_pair
from tests.support.offloading import check_every_size_across_rebuilds
from tests.support.quantised import write_quantised
from tests.support.simulation import resized
from tests.support.speculation import always_drafting
from workers.engine.core import Engine
from workers.engine.offloading import ReadFailed
from workers.model.description import ModelError
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep
from workers.status import CacheOutcome

FAMILIES = ["deep_moe", "mixtral", "qwen3_5_moe", "qwen3_next", "gemma4_experts", "gpt_oss", "deepseek_v4"]
FORMATS = ["gpt_oss_mxfp4", "deepseek_v4_fp4", "gemma4_fp8", "compressed_fp8", "awq_experts", "gptq_desc_act"]
WEIGHT_CACHE = {"weight_cache_bytes": 1 << 30}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MUNTIN_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def mapped_experts(engine):
    """Ask the operating system which experts lie in this process's memory. A part of one counts as a whole."""
    layers = engine.runner.offloading.experts._layers
    with open("/proc/self/pagemap", "rb") as pagemap:
        pages = [
            np.frombuffer(os.pread(pagemap.fileno(), each.nbytes // 512, each.data_ptr() // 512), np.int64)
            for each in (layer.records for layer in layers)
        ]
    is_present = np.concatenate([each.reshape(len(layers[0]), -1).min(axis=1) < 0 for each in pages])
    return set(np.flatnonzero(is_present).tolist())


@pytest.mark.parametrize(
    ("family", "reference", "tp_size"),
    sampled(
        product(FAMILIES, [False, True], [1, 2]),
        [("deep_moe", False, 1), ("deep_moe", True, 1), ("gpt_oss", False, 2), ("deepseek_v4", False, 2)],
    ),
)
def test_replies_match_transformers_at_every_size_across_rebuilds(tiny, family, reference, tp_size):
    with running(tiny(family), expert_slots="least", reference=reference, tp_size=tp_size) as engine:
        check_every_size_across_rebuilds(engine, tiny(family), steps_at_each=4)


@pytest.mark.parametrize(("name", "tp_size"), sampled(product(FORMATS, [1, 2]), [("gptq_desc_act", 1)]))
def test_quantised_experts_match_their_dequantised_twins(tiny, tmp_path, name, tp_size):
    packed, plain = write_quantised(name, tiny, tmp_path)
    with running(packed, expert_slots="least", tp_size=tp_size, **WEIGHT_CACHE) as engine:
        check_every_size_across_rebuilds(engine, plain)


@pytest.mark.slow
def test_the_layers_of_a_gguf_file_may_differ_in_format(tmp_path):
    def type_of(name):
        return "F32" if "_exps" not in name else "Q8_0" if "blk.0" in name else "Q4_0"

    folder = write_tiny_checkpoint("qwen3_moe", tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", type_of)
    with running(file, expert_slots="least") as engine:
        check_every_size_across_rebuilds(engine, write_dequantised(folder, file, tmp_path / "plain"))


@pytest.mark.parametrize("tp_size", sampled([1, 2], [2]))
def test_an_mtp_layer_shares_the_slots(tiny, tmp_path, tp_size):
    folder, speculation, judge = write_pair(tiny, "deepseek_v4", tmp_path)
    with running(folder, speculation=speculation, expert_slots="least", hot_buffer_size=12, tp_size=tp_size) as engine:
        witness = DraftWitness(always_drafting(engine))
        generate_and_check(engine, folder, [tokens(70, seed=1)], 12, **NOISY)
    assert witness.check(judge) == 3


@pytest.mark.parametrize("options", [{}, WEIGHT_CACHE, {"weight_cache_bytes": 1}], ids=["off", "on", "too-small"])
def test_no_more_experts_are_in_memory_than_there_are_slots(tiny, cache_folder, options):
    with running(tiny("deep_moe"), expert_slots=15, **options) as engine:
        assert not mapped_experts(engine)
        for seed in range(3):
            generate(engine, [tokens(40, seed)], 6)
            assert len(mapped_experts(engine)) == 15
    assert len(list(cache_folder.glob("*.weights"))) == (options is WEIGHT_CACHE)


def test_a_long_prompt_and_a_shrink_keep_the_hottest_experts(tiny):
    def misses_of_the_favourite():
        before = engine.status().expert_traffic.misses
        generate(engine, [[7]], 1)
        return engine.status().expert_traffic.misses - before

    with running(tiny("deep_moe"), expert_slots=24, **WEIGHT_CACHE) as engine:
        for _ in range(30):
            generate(engine, [[7]], 1)
        favourites = mapped_experts(engine)
        assert len(favourites) == 4 * 2
        generate(engine, [tokens(64 * 8, seed=1)], 1)
        assert misses_of_the_favourite() == 0

    with running(tiny("deep_moe"), **WEIGHT_CACHE) as engine:
        assert engine.weight_cache is CacheOutcome.HIT and len(mapped_experts(engine)) == 48
        generate(engine, [tokens(1, seed=2)], 20, temperature=1.0)
        for _ in range(30):
            generate(engine, [[7]], 1)
        rebuild(engine, expert_slots=12)
        assert len(mapped_experts(engine)) == 12 and mapped_experts(engine) >= favourites
        assert misses_of_the_favourite() == 0
        rebuild(engine, expert_slots="most")
        assert len(mapped_experts(engine)) == 48


def test_experts_that_lie_in_no_file_cannot_lose_their_slots(tiny):
    with running(tiny("deep_moe")) as engine:
        former = engine.cache.geometry
        target = resized(former, expert_slots="least", full_pages=2 * former.full_pages)
        for step in (RebuildStep.PREPARE, RebuildStep.APPLY):
            answer = engine.rebuilds.obey(RebuildOrder(1, step, target))
        assert answer.phase is RebuildPhase.FAILED and "without the weight cache" in answer.detail
        assert engine.cache.geometry == former
        generate_and_check(engine, tiny("deep_moe"), [tokens(20, seed=1)], 4)


def test_a_load_says_where_its_experts_found_no_file(tiny, cache_folder):
    cache_folder.write_text("A file is in the way.")
    with pytest.raises(ModelError, match=f"need a file of .* in {re.escape(str(cache_folder))}"):
        Engine(engine_spec(tiny("deep_moe"), expert_slots="least", **WEIGHT_CACHE))


@pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])
def test_an_expert_that_cannot_be_read_voids_its_step(tiny, reference):
    with running(tiny("deep_moe"), reference=reference, expert_slots="least", **WEIGHT_CACHE) as engine:
        generate_and_check(engine, tiny("deep_moe"), [[7]], 1)
        make_unreadable(engine.runner.offloading.experts._layers[1].records)
        with pytest.raises(ReadFailed, match="an expert of MoE layer 1 could not be read from its file"):
            generate(engine, [tokens(64, seed=1)], 1)


def test_an_expert_that_a_shrink_finds_unreadable_loses_its_slot_and_is_not_left_out_later(tiny):
    with running(tiny("deep_moe"), reference=True, **WEIGHT_CACHE) as engine:
        make_unreadable(engine.runner.offloading.experts._layers[0].records)
        rebuild(engine, expert_slots="middling")
        for step in (RebuildStep.PREPARE, RebuildStep.APPLY):
            answer = engine.rebuilds.obey(RebuildOrder(99, step, resized(engine.cache.geometry, expert_slots="most")))
        assert answer.phase is RebuildPhase.FAILED
        with pytest.raises(ReadFailed, match="MoE layer 0"):
            generate(engine, [[7]], 1)


def test_a_growth_that_cannot_read_its_experts_is_rolled_back(tiny):
    with running(tiny("deep_moe"), expert_slots="least", **WEIGHT_CACHE) as engine:
        make_unreadable(engine.runner.offloading.experts._layers[-1].records)
        for step in (RebuildStep.PREPARE, RebuildStep.APPLY):
            answer = engine.rebuilds.obey(RebuildOrder(1, step, resized(engine.cache.geometry, expert_slots="most")))
        assert answer.phase is RebuildPhase.FAILED and "could not be read" in answer.detail
        assert not mapped_experts(engine)

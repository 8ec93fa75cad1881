"""DeepSeek-V4's compressors, whose state lies in window pages."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from cluster.config import ModelConfig
from cluster.control.memory_planner import MemoryPlanner
from cluster.state import Device
from kvcache.dtype import DType
from kvcache.layout import FULL_POOL
from tests.support import oracle
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.models import tokens
from workers.kernels import compressed
from workers.messages import FinishReason, Request, Sampling
from workers.model.description import ModelError
from workers.model.folder import describe
from workers.model.sharding import WINDOW_POOL
from workers.spec import DeviceKind

WINDOW_ENTRIES = 3 * 128 * 32 * 4  # layers, tokens, width, bytes
STATE = 2 * (2 * 32 + 2 * 16 + 32) * 4  # a value and a gate for each open entry: of rate 4, of its indexer, of rate 128


@pytest.fixture
def folder(tiny):
    return tiny("deepseek_v4")


def fit(folder, **keys):
    device = Device(DeviceKind.CPU, 0, 8 << 30, DType.BFLOAT16)
    return MemoryPlanner(ModelConfig(model="m", **keys), describe(folder), device).plan(8 << 30)


def test_with_no_ratio_given_the_prefill_length_alone_sizes_the_window_pool(folder):
    keys = {"max_running_requests": 4, "max_prefill_length": 24_576, "max_model_len": 131_072, "num_tokens": 524_288}
    geometry = fit(folder, **keys).geometry
    assert (geometry.page_size, geometry.window_pages, geometry.prefill_cap) == (128, 407, 24_576)


def test_a_page_must_hold_whole_entries(folder):
    with pytest.raises(ModelError, match="page_size is 64; it must be a multiple of 128"):
        fit(folder, page_size=64)


@pytest.mark.parametrize(("chunk", "page_size"), [(3, 128), (127, 128), (1000, 128), (130, 256)])
def test_no_way_of_cutting_a_prompt_changes_its_entries(folder, chunk, page_size):
    with running(folder, max_prefill_length=chunk, page_size=page_size) as engine:
        generate_and_check(engine, folder, [tokens(131 if chunk == 3 else 766, seed=1)], 4)


@pytest.mark.parametrize("reference", [False, True], ids=["tuned", "reference"])
def test_queries_are_taken_in_tiles_each_of_which_shows_progress(folder, monkeypatch, reference):
    def progress_of_one_step(salt):
        before = engine.runner.progress
        generate_and_check(engine, folder, [tokens(300, seed=1)], 1, salt)
        return engine.runner.progress - before

    with running(folder, max_prefill_length=300, reference=reference) as engine:
        in_whole_tiles = progress_of_one_step("whole")
        monkeypatch.setattr(compressed, "MAX_TILE_FLOATS", 10 * 128 * 32)
        assert progress_of_one_step("small") >= in_whole_tiles + 3 * 29


def test_requests_that_resume_from_one_snapshot_leave_it_as_it_was(folder):
    common = tokens(256, seed=1)
    with running(folder) as engine:
        generate(engine, [[*common, 1]], 1)
        for seeds in ((2, 3), (4, 5)):
            outputs = generate_and_check(engine, folder, [common + tokens(seed, seed) for seed in seeds], 6)
            assert [output.cached_tokens for output in outputs] == [256, 256]


def test_a_running_request_keeps_its_state_when_its_pages_move_and_regains_it_after_preemption(folder):
    prompt = tokens(250, seed=1)
    with running(folder, max_running_requests=1, num_tokens=4096, swa_num_tokens=4096) as engine:
        generate(engine, [tokens(1000, seed=2)], 1)
        engine.scheduler.add(Request("", prompt, 20, Sampling(logprobs=0)))
        outputs = [output for _ in range(6) for output in engine.step()]
        assert rebuild(engine, full_pages=8).moved_locked_pages == 2  # its incomplete page, in both pools
        outputs += [output for _ in range(8) for output in engine.step()]
        engine.scheduler.preempt_newest()
        outputs.append(engine.generate([])[""])
    reply, scores = [t for o in outputs for t in o.tokens], [each.chosen for o in outputs for each in o.logprobs]
    assert len(reply) == 20
    oracle.check(folder, prompt, reply, scores)


def test_a_window_shrink_frees_snapshots_with_their_pages(folder):
    def held():
        slabs = engine.runner.storage.pools[WINDOW_POOL]
        return sum(slabs.page(page).nbytes for page in range(slabs.pages))

    prompts = [tokens(300, seed) for seed in range(12)]
    with running(
        folder, max_running_requests=1, max_prefill_length=128, num_tokens=8192, swa_num_tokens=4096
    ) as engine:
        generate(engine, prompts, 1)
        assert held() == 32 * (WINDOW_ENTRIES + STATE)
        full = engine.cache.usage()[FULL_POOL]
        rebuild(engine, window_pages=10)
        assert held() == engine.cache.geometry.cost.bytes([0, 10]) == 10 * (WINDOW_ENTRIES + STATE)
        assert engine.cache.usage()[FULL_POOL] == full
        kept, lost = (generate_and_check(engine, folder, [prompts[index]], 3)[0] for index in (-1, 0))
        assert (kept.cached_tokens, lost.cached_tokens) == (256, 0)


def test_a_request_that_overflows_spoils_neither_its_neighbour_nor_the_pages_before_the_overflow(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "model")
    weights = load_file(broken / "model.safetensors")
    weights["model.embed_tokens.weight"][0] = float("nan")
    save_file(weights, broken / "model.safetensors")
    start = tokens(130, seed=1)
    with running(broken, max_prefill_length=512, max_model_len=384, num_tokens=512) as engine:
        poisoned, beside = generate(engine, [[*start, 0, *start], tokens(5, seed=2)], 3, logit_bias={0: -100})
        assert (poisoned.finish, beside.finish) == (FinishReason.NOT_FINITE, FinishReason.LENGTH)
        outputs = generate_and_check(engine, folder, [start, tokens(200, seed=3)], 1)
        assert outputs[0].cached_tokens == 128

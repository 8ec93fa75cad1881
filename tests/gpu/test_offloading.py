"""Expert slots and HiSparse on the Triton back end: on the GPU if there is one, else in the interpreter."""

from contextlib import nullcontext
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from benchmarks.routing_traces import drifting_trace
from kvcache.expert_slots import ExpertSlots
from kvcache.slabs import Slabs
from tests.gpu.recording import recorded_graphs
from tests.gpu.rig import Rig
from tests.gpu.serving import on_triton
from tests.support.cases import sampled
from tests.support.engines import generate_and_check
from tests.support.models import tokens
from tests.support.offloading import check_every_size_across_rebuilds, check_hisparse, check_hisparse_with_drafts
from tests.support.quantised import write_quantised
from tests.support.simulation import resized
from tests.support.speculation import speculation
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.interface import ExpertLayers
from workers.kernels.slot_table import ExpertTable
from workers.rebuild import RebuildOrder, RebuildPhase, RebuildStep

GPUS = torch.cuda.device_count()
FAMILIES = ["deep_moe", "mixtral", "qwen3_5_moe", "gemma4_experts", "gpt_oss", "deepseek_v4"]
SMALL = {"max_running_requests": 2, "max_prefill_length": 14}


def graphs_for(tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    return nullcontext() if GPUS or tp_size > 1 else recorded_graphs()


@pytest.mark.parametrize(("family", "tp_size"), sampled(product(FAMILIES, [1, 2]), [("mixtral", 1)]))
def test_replies_match_transformers_at_every_size_across_rebuilds(tiny, family, tp_size):
    """The graphs are captured once, and would refuse any round trip to the host."""
    with graphs_for(tp_size), on_triton(tiny(family), expert_slots="least", tp_size=tp_size, **SMALL) as engine:
        check_every_size_across_rebuilds(engine, tiny(family))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "deepseek_v4_fp4", "gemma4_fp8", "gptq_desc_act"])
def test_quantised_experts_match_their_twins_and_return_from_the_weight_cache(tiny, tmp_path, name):
    packed, plain = write_quantised(name, tiny, tmp_path)
    with on_triton(packed, expert_slots="least", weight_cache_bytes=1 << 30, **SMALL) as engine:
        check_every_size_across_rebuilds(engine, plain)


@pytest.mark.parametrize(("start", "target"), sampled([("most", "least"), ("least", "middling")], [("most", "least")]))
def test_slots_that_cannot_be_allocated_are_rolled_back(tiny, start, target):
    def resize_or_fail(slabs, pages):
        if slabs.dtype is torch.uint8 and pages == order.target.expert_slots:
            raise torch.OutOfMemoryError("the card is full")
        resize(slabs, pages)

    resize = Slabs.resize
    with on_triton(tiny("mixtral"), expert_slots=start, **SMALL) as engine:
        generate_and_check(engine, tiny("mixtral"), [[7]], 1)
        with patch.object(Slabs, "resize", resize_or_fail):
            for step in (RebuildStep.PREPARE, RebuildStep.APPLY):
                order = RebuildOrder(1, step, resized(engine.cache.geometry, expert_slots=target))
                answer = engine.rebuilds.obey(order)
        assert answer.phase is RebuildPhase.FAILED and "the card is full" in answer.detail
        generate_and_check(engine, tiny("mixtral"), [tokens(3, seed=1)], 2)


def test_the_device_follows_the_rule_that_is_measured_and_streams_through_its_coldest_slots():
    layers, experts, slots = 4, 8, 24
    rig = Rig(torch.float32)
    records = torch.arange(layers * experts, dtype=torch.uint8).view(layers, experts, 1).repeat(1, 1, 128)
    held = [ExpertRecords(each, form=()) for each in records]
    size = ExpertSlots(slots, layers, experts, slot_bytes=128, all_bytes=records.numel(), is_file_backed=False)
    cache = rig.start().cache_experts(ExpertLayers(held, streaming_rows=8, are_mapped=False), size)
    table = ExpertTable(layers, experts, slots, streaming_rows=8)

    def step(counts, rows):
        cache.begin_pass(rows)
        for layer, chosen in zip(held, counts, strict=True):
            starts = torch.tensor([0, *chosen.cumsum()], dtype=torch.int32, device=rig.device)
            cache.fetch(layer, starts.new_full((1,), rows), starts)
        cache.end_pass()
        return cache._tensors.owners[:slots].tolist()

    for counts, rows in drifting_trace(layers, experts, top_k=2, steps=25, seed=0, prompt_rows=0):
        owners = step(counts, rows)
        for layer in range(layers):
            table.claim(layer, counts[layer], rows)
    np.testing.assert_allclose(cache._tensors.heat.cpu(), table.heat, rtol=1e-5)
    assert set(owners) - {-1} == set(table.owners.tolist()) - {-1}
    assert cache.counters.on_device[:2].tolist() == [table.hits, table.misses]

    hottest = set(np.argsort(-table.heat)[:4].tolist())
    prompt = np.full((layers, experts), 4)
    hot, lukewarm = np.argsort(-table.heat)[[0, 12]]
    prompt.flat[[hot, lukewarm]] = 0
    table._lasting.flat[hot] = cache._tensors.lasting.view(-1)[hot] = 0.9
    for _ in range(3):
        owners = step(prompt, rows=16)
        table.warm(slice(None), prompt, rows=16)
        assert hottest <= set(owners)
    np.testing.assert_allclose(cache._tensors.heat.cpu(), table.heat, rtol=1e-5)
    assert [cache._slabs.page(slot).unique().item() for slot in range(slots)] == owners


@pytest.mark.parametrize(("slots", "all_bytes", "most_rows"), [(32, 1 << 40, 99), (31, 1 << 20, 7), (16, 1 << 36, 2)])
def test_a_pass_that_streams_or_fetches_for_seconds_gets_no_graph(slots, all_bytes, most_rows):
    held = [ExpertRecords(torch.zeros(8, 128, dtype=torch.uint8), form=()) for _ in range(4)]
    size = ExpertSlots(slots, 4, 8, slot_bytes=all_bytes // 32, all_bytes=all_bytes, is_file_backed=False)
    cache = Rig(torch.float32).start().cache_experts(ExpertLayers(held, streaming_rows=8, are_mapped=False), size)
    assert [rows for rows in range(1, 100) if cache.allows_a_graph(rows)] == list(range(1, most_rows + 1))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("size", "tp_size"), [(8, 1), (20, 2), (256, 1)])
def test_hisparse_matches_transformers_with_prefix_hits_and_across_a_rebuild(tiny, size, tp_size):
    folder = tiny("sparse_deepseek_v4")
    with graphs_for(tp_size), on_triton(folder, hot_buffer_size=size, tp_size=tp_size) as engine:
        check_hisparse(engine, folder, reply=6)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("size", [8, 256])
def test_a_rejected_draft_leaves_no_entry_in_a_buffer(tiny, size):
    folder = tiny("sparse_deepseek_v4")
    with on_triton(folder, hot_buffer_size=size, expert_slots="least", speculation=speculation()) as engine:
        check_hisparse_with_drafts(engine, folder, reply=16)

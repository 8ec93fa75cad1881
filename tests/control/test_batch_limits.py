"""Defaulted batch limits follow the device."""

import json
import re
import shutil
from dataclasses import replace
from math import prod

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.config import ModelConfig
from cluster.control.memory_planner import MemoryPlanner
from cluster.control.rebuild.target import plan_rebuild
from cluster.rebuild_request import RebuildRequest
from cluster.state import Device, NodeReport
from kvcache.dtype import DType
from kvcache.sizing import SizingError
from tests.support.fleet import SOURCE, Stage
from tests.support.folders import published
from workers.model.folder import describe
from workers.spec import DeviceKind

MIB = 1 << 20
LLAMA = "meta-llama--Meta-Llama-3.1-8B"
QWEN = "Qwen--Qwen3-1.7B"
MODELS = [LLAMA, QWEN, "openai--gpt-oss-20b", "google--gemma-4-26B-A4B", "deepseek-ai--DeepSeek-V4-Flash"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        shutil.copy(published() / "configs" / f"{name}_config.json", folder / "config.json")
        return folder

    return folder_of


@pytest.fixture(scope="module")
def descriptions(folder_of):
    return {name: describe(folder_of(name)) for name in MODELS}


def write_hollow_weights(folder):
    """Write a sparse file with every tensor that transformers expects of the folder's config."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    header, size = {}, 0
    for name, weight in model.named_parameters():
        header[name] = {
            "dtype": "BF16",
            "shape": weight.shape,
            "data_offsets": [size, size := size + 2 * prod(weight.shape)],
        }
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)


def plan(model, mebibytes, kind=DeviceKind.GPU, **keys):
    device = Device(kind, 0, mebibytes * MIB, DType.BFLOAT16)
    return MemoryPlanner(ModelConfig(model="m", max_model_len=4096, **keys), model, device).plan(device.memory)


@pytest.mark.parametrize(("name", "memory"), [(LLAMA, "22500MiB"), (QWEN, "7600MiB")])
def test_check_accepts_a_model_on_the_card_that_people_run_it_on(tiny, folder_of, name, memory):
    folder = folder_of(name)
    shutil.copy(tiny("llama") / "tokenizer.json", folder)
    write_hollow_weights(folder)
    flags = ["--gpus", "1", "--gpu-memory", memory, "--max-model-len", "4096", "--json"]
    result = CliRunner().invoke(app, ["check", str(folder), *flags])
    (report,) = json.loads(result.stdout)["models"]
    assert (result.exit_code, report["error"]) == (0, None)
    assert report["geometry"]["num_pages"] * 16 >= 2 * 4096


@settings(max_examples=40)
@given(name=st.sampled_from(MODELS), kind=st.sampled_from(DeviceKind), precision=st.integers(0, 16).map(lambda n: 2**n))
def test_defaults_fit_wherever_the_smallest_limits_do(descriptions, name, kind, precision):
    def fits_with_the_smallest_limits(mebibytes):
        try:
            return bool(plan(model, mebibytes, kind, max_running_requests=1, max_prefill_length=model.page_size))
        except SizingError:
            return False

    model = descriptions[name]
    too_little, enough = 0, 1 << 20
    while enough - too_little > precision:
        middle = (too_little + enough) // 2
        too_little, enough = (too_little, middle) if fits_with_the_smallest_limits(middle) else (middle, enough)
    fitted = plan(model, enough, kind)
    assert fitted.bytes <= 0.9 * enough * MIB
    assert fitted.geometry.full_pages * fitted.geometry.page_size >= 4096
    with pytest.raises(SizingError):
        plan(model, too_little, kind)


def test_a_large_card_keeps_the_full_limits_and_a_small_one_gives_most_of_its_room_to_the_cache(descriptions):
    large, small = (plan(descriptions[LLAMA], mebibytes) for mebibytes in (81_000, 22_500))
    assert (large.geometry.max_running_requests, large.geometry.requested_prefill) == (256, 8192)
    assert 32 <= small.geometry.max_running_requests < 256 and 512 <= small.geometry.requested_prefill < 8192
    assert small.resizable_bytes > 0.4 * (0.9 * 22_500 * MIB - small.weight_bytes)


def test_a_given_limit_is_never_lowered_and_a_refusal_names_it(descriptions):
    assert plan(descriptions[LLAMA], 22_500, max_running_requests=256).geometry.max_running_requests == 256
    with pytest.raises(SizingError, match=r"or lower max_prefill_length$"):
        plan(descriptions[LLAMA], 22_500, max_prefill_length=65_536)


def test_half_precision_is_charged_less_than_float32(descriptions):
    limits = {"max_running_requests": 64, "max_prefill_length": 8192}
    half, full = (plan(descriptions[QWEN], 81_000, dtype=dtype, **limits) for dtype in ("bfloat16", "float32"))
    gate_and_up = 8192 * 2 * 6144  # elements
    assert full.working_bytes - half.working_bytes >= 2 * gate_and_up


def test_capped_logits_are_charged_for_their_copies(descriptions):
    limits = {"max_running_requests": 256, "max_prefill_length": 16}
    llama = descriptions[LLAMA]
    capped, plain = (plan(model, 81_000, **limits) for model in (replace(llama, logit_cap=30), llama))
    assert capped.working_bytes - plain.working_bytes >= 2 * 4 * 256 * llama.vocabulary


def staged(model, models, cards, **cluster_keys):
    """Return a cluster with one card of each size in MiB, on nodes that are named after the sizes."""
    stage = Stage({name: {"max_model_len": 4096} | keys for name, keys in models.items()}, nodes=(), **cluster_keys)
    for mebibytes in cards:
        card = Device(DeviceKind.GPU, 0, mebibytes * MIB, DType.BFLOAT16)
        stage.fleet.update_node(NodeReport(str(mebibytes), 1, (card,)), stage.now)
    for name in models:
        stage[name].source = replace(SOURCE, description=model)
    return stage


@pytest.mark.parametrize("cards", [[19_000, 81_000], [81_000, 19_000], [19_000, 20_000, 22_500], [19_000]])
def test_a_model_takes_no_card_that_would_cramp_it_more_than_another(descriptions, cards):
    stage = staged(descriptions[LLAMA], {"m": {}}, cards)
    stage.load("m")
    assert [group.spec.node for group in stage.groups("m")] == [str(max(cards))]


@pytest.mark.parametrize(("pinned", "node"), [(False, "81000"), (True, "19000")])
def test_a_cramped_card_is_taken_only_where_no_eviction_gives_a_better_one(descriptions, pinned, node):
    stage = staged(descriptions[LLAMA], {"first": {"pinned": pinned}, "m": {}}, [19_000, 81_000], elastic_cache=False)
    stage.load("first", "m")
    assert [group.spec.node for group in stage.groups("m")] == [node]
    assert bool(stage.groups("first")) == pinned


@pytest.mark.parametrize("pinned", [False, True])
def test_a_cramped_card_is_not_taken_where_a_neighbour_can_shrink_on_a_better_one(descriptions, pinned):
    stage = staged(descriptions[LLAMA], {"first": {"pinned": pinned}, "m": {}}, [19_000, 81_000])
    stage.load("first", "m")
    assert [group.spec.node for name in ("first", "m") for group in stage.groups(name)] == ["81000", "81000"]


@pytest.mark.parametrize(
    ("card", "keys", "lowered"),
    [
        (81_000, {}, []),
        (22_500, {}, ["max_running_requests", "max_prefill_length"]),
        (22_500, {"max_running_requests": 8}, ["max_prefill_length"]),
    ],
)
def test_the_event_of_a_placement_names_each_lowered_default(descriptions, card, keys, lowered):
    stage = staged(descriptions[LLAMA], {"m": keys}, [card])
    stage.load("m")
    (placed,) = (event for event in stage.fleet.events if event.kind == "placed")
    assert re.findall(r"(\w+) is lowered", placed.message) == lowered


def test_a_rebuild_to_a_lower_prefill_limit_frees_nothing_of_the_graphs(descriptions):
    limits = {"max_running_requests": 64, "max_prefill_length": 960}
    stage = staged(descriptions[LLAMA], {"m": limits}, [22_500])
    stage.load("m")
    _, rebuilt = plan_rebuild(stage.fleet, stage["m"], RebuildRequest("m", "", max_prefill_length=16))
    fresh = plan(descriptions[LLAMA], 22_500, max_running_requests=64, max_prefill_length=16)
    gate_and_up = (960 - 16) * 2 * 14_336 * 2  # bytes
    assert rebuilt.memory_plan.working_bytes - fresh.working_bytes >= gate_and_up

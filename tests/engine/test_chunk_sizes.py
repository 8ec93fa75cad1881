"""A defaulted prefill chunk grows with the threads and while its prompt is alone."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers

from tests.support.engines import engine_spec
from tests.support.models import tokens
from tests.support.simulation import Simulation, geometry
from workers.engine import Engine
from workers.engine.chunk_sizes import ChunkSizes
from workers.messages import Request
from workers.model.folder import describe

SIZES = SimpleNamespace(wanted=lambda position, alone, **_: 512 if alone else 192 if position < 2000 else 0)
SMOLLM_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMOLLM_1_7B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}


def growing(*sizes, **keys):
    return Simulation(replace(geometry(*sizes, prefill=128, **keys), prefill_may_grow=True), SIZES)


def described(config, folder):
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(folder)
    return describe(folder)


def test_a_lone_prompt_takes_long_chunks_until_another_request_comes():
    simulation = growing(200)
    simulation.add(range(1500), reply=1)
    simulation.step()
    simulation.add([1], reply=3)
    simulation.run()
    assert simulation.chunks == [512, 192, 193, 193, 413]


def test_a_prompt_that_starts_far_along_is_costed_there():
    simulation = growing(400)
    simulation.cached(range(2048), reply=1)
    simulation.add([7], reply=9)
    simulation.step()
    simulation.add(range(2300), reply=1)
    simulation.run()
    assert simulation.chunks[5:7] == [1 + 128, 1 + 124]


def test_a_given_limit_binds():
    simulation = Simulation(geometry(200, prefill=128), SIZES)
    simulation.add(range(300), reply=1)
    simulation.run()
    assert simulation.chunks == [128, 128, 44]


def test_the_window_pool_binds():
    reserve = geometry(200, 100, window=32).cost.reserve(running=4)
    simulation = growing(200, reserve + 2 * 10, window=32)
    simulation.add(range(400), reply=1)
    simulation.run()
    assert simulation.chunks == [160, 160, 80]


@pytest.mark.parametrize(
    ("shape", "threads", "shared", "alone"),
    [
        (SMOLLM_135M | {"num_key_value_heads": 3}, 2, 128, 512),
        (SMOLLM_1_7B, 2, 128, 128),
        (SMOLLM_1_7B, 16, 128, 256),
        (SMOLLM_1_7B, 64, 192, 512),
    ],
)
def test_the_sizes_are_those_that_the_manual_gives(tmp_path, shape, threads, shared, alone):
    sizes = ChunkSizes(described(transformers.LlamaConfig(**shape), tmp_path), threads)
    grown = growing(200).cache.limits.grown_prefill
    assert [grown(sizes.wanted(position=0, alone=each)) for each in (False, True)] == [shared, alone]


def test_attention_over_a_long_context_counts_against_the_budget(tmp_path):
    config = transformers.LlamaConfig(**SMOLLM_1_7B, max_position_embeddings=32_768)
    sizes = ChunkSizes(described(config, tmp_path), threads=128)
    assert [sizes.wanted(position=each, alone=False) for each in (0, 16_384, 32_000)] == [448, 192, 128]


def test_a_chunk_grows_four_times_as_far_while_experts_lack_slots(tmp_path):
    sizes = ChunkSizes(described(transformers.GptOssConfig(), tmp_path), threads=20)
    plain, streaming = (sizes.wanted(position=0, alone=False, streams_experts=each) for each in (False, True))
    assert (plain, streaming) == (0, 64)  # A token takes 8 GFLOP, and chunks are multiples of 64.


def test_only_the_experts_that_a_token_takes_count(tmp_path):
    models = [described(transformers.GptOssConfig(num_local_experts=each), tmp_path / str(each)) for each in (8, 128)]
    few, many = (ChunkSizes(model, threads=32).wanted(position=0, alone=True) for model in models)
    assert 0 < few == many < 512


@pytest.mark.parametrize(("reference", "computed"), [(False, 512), (True, 64)])
def test_an_engine_grows_a_defaulted_chunk_only_on_the_tuned_kernels(tiny, reference, computed):
    spec = engine_spec(tiny("llama"), reference=reference)
    with closing(Engine(replace(spec, geometry=replace(spec.geometry, prefill_may_grow=True)))) as engine:
        engine.scheduler.add(Request("long", tokens(900, seed=0), 1))
        engine.step()
        assert engine.scheduler.running["long"].computed == computed

"""A defaulted prefill chunk grows with the threads and while its prompt is alone."""

from dataclasses import replace

import pytest
import transformers

from tests.support.simulation import Simulation, geometry
from workers.engine.chunk_sizes import ChunkSizes, chunk_sizes
from workers.model.folder import describe

SIZES = ChunkSizes(shared=192, alone=512)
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
    sizes = chunk_sizes(described(transformers.LlamaConfig(**shape), tmp_path), threads)
    assert list(map(growing(200).cache.limits.grown_prefill, sizes)) == [shared, alone]


def test_only_the_experts_that_a_token_takes_count(tmp_path):
    few, many = (
        chunk_sizes(described(transformers.GptOssConfig(num_local_experts=count), tmp_path / str(count)), threads=32)
        for count in (8, 128)
    )
    assert few == many and 0 < few.alone < 512

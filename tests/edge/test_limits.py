"""The arithmetic of `benchmarks.limits`, against counts made by hand from published models' sizes."""

import pytest
import transformers

from benchmarks.limits import Machine, limit
from benchmarks.random_qwen3_5 import SHAPE
from benchmarks.workloads import Workload
from tests.support.models import SMOLLM, download
from workers.model.folder import describe, describe_config

PARAMETERS = 134_515_008
EMBEDDING = 49_152 * 576
TOKEN_BYTES = 30 * 2 * 3 * 64 * 2


def test_a_step_reads_the_weights_and_a_shared_prefix_once():
    slow_memory = Machine(bandwidth=1e9, matrix_rate=1e30)
    workload = Workload(clients=4, prompt=10, reply=2, prefix=1000)
    moved_bytes = 2 * 2 * PARAMETERS + (1040 + 1044) * TOKEN_BYTES
    assert limit(slow_memory, describe(download(SMOLLM)), workload) == pytest.approx(8 / (moved_bytes / 1e9), rel=1e-3)


def test_a_prompt_costs_its_layers_for_every_token_and_its_logits_once():
    slow_cores = Machine(bandwidth=1e30, matrix_rate=1e9)
    flops = 2 * 1000 * (PARAMETERS - EMBEDDING) + 2 * EMBEDDING + 30 * 9 * 64 * 4 * 1000**2 / 2
    found = limit(slow_cores, describe(download(SMOLLM)), Workload(clients=1, prompt=1000, reply=1))
    assert found == pytest.approx(1000 / (flops / 1e9), rel=1e-3)


def test_a_step_reads_and_writes_each_request_s_recurrent_state_once(tmp_path):
    transformers.Qwen3_5TextConfig(**SHAPE).save_pretrained(tmp_path)
    weight_bytes = 2 * 752_393_024
    state_bytes = 18 * 16 * 128 * 128 * 4
    token_bytes = 6 * 2 * 2 * 256 * 2
    moved_bytes = 2 * (weight_bytes + 8 * 2 * state_bytes) + 8 * (500 + 501) * token_bytes
    slow_memory = Machine(bandwidth=1e9, matrix_rate=1e30)
    found = limit(slow_memory, describe_config(tmp_path), Workload(clients=8, prompt=500, reply=2))
    assert found == pytest.approx(16 / (moved_bytes / 1e9), rel=3e-3)

"""The arithmetic of `benchmarks.limits`, against counts made by hand from SmolLM2-135M's published sizes."""

import pytest

from benchmarks.limits import Machine, limit
from benchmarks.workloads import Workload
from tests.support.models import SMOLLM, download
from workers.model.folder import describe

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

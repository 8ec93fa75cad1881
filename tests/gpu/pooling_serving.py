"""A pooling model's engine. Needs neither pytest nor sentence-transformers, since the GPU benchmark uses it."""

import numpy as np

from tests.gpu.serving import on_triton
from tests.support.engines import running
from tests.support.models import tokens
from workers.messages import PoolingRequest

LIMITS = {"max_running_requests": 4, "max_prefill_length": 48}
LENGTHS = (5, 1, 20, 140, 44, 2)
"""Under `LIMITS` these make steps of several inputs, padded ones, and one input that is longer than a step."""


def pooled(engine, inputs, **options):
    return engine.pool([PoolingRequest("only", inputs, **options)])["only"].pooled


def check_pooling_against_the_reference(folder, tp_size=1):
    inputs = [tokens(length, seed=length) for length in LENGTHS]
    with on_triton(folder, tp_size=tp_size, **LIMITS) as engine:
        ours = pooled(engine, inputs)
    with running(folder, reference=True) as engine:
        np.testing.assert_allclose(ours, pooled(engine, inputs), atol=1e-4, rtol=0)

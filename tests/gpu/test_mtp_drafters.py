"""The MTP drafters on the Triton back end against transformers' layers: on a GPU, or else in the interpreter."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.recording import recorded_graphs
from tests.gpu.serving import on_triton
from tests.support import oracle
from tests.support.engines import rebuild
from tests.support.models import tokens
from tests.support.mtp_models import NOISY, DraftWitness, write_pair
from tests.support.speculation import always_drafting
from workers.messages import Request, Sampling

GPUS = torch.cuda.device_count()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("family", "tp_size"), list(product(["deepseek_v4", "gemma4"], [1, 2])))
def test_drafts_match_the_oracle_in_graphs_after_overlapped_steps_and_a_rebuild(tiny, tmp_path, family, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    folder, speculation, judge = write_pair(tiny, family, tmp_path)
    limits = {"max_running_requests": 2, "max_prefill_length": 14, "num_tokens": 1024, "max_model_len": 256}
    requests = [Request(str(length), tokens(length, seed=length), 8, Sampling(**NOISY)) for length in (15, 2)]
    with (
        nullcontext() if GPUS or tp_size > 1 else recorded_graphs(),
        on_triton(folder, speculation=speculation, tp_size=tp_size, **limits) as engine,
    ):
        witness = DraftWitness(always_drafting(engine))
        for request in requests:
            engine.scheduler.add(request)
        outputs = {}
        while engine.busy:
            for output in engine.step():
                output.merge_into(outputs)
            if witness.drafts and not engine.rebuilds.revision:
                rebuild(engine, full_pages=512 // engine.cache.page_size)
    assert any(output.accepted_drafts for output in outputs.values())
    assert witness.check(judge) == 3
    for request in requests:
        oracle.check(folder, request.prompt, outputs[request.id].tokens, **NOISY)

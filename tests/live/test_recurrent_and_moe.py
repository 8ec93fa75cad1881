"""The recurrent and MoE families through a real server, in all that can befall a request, against transformers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.support import oracle
from tests.support.cases import sampled
from tests.support.client import wait_for
from tests.support.models import tokens

RECURRENT = ["qwen3_5", "qwen3_5_moe", "qwen3_next"]
CASES = list(product([*RECURRENT, "qwen3_moe", "mixtral"], [1, 2]))
SIZES = {"max_model_len": 1024, "num_tokens": 4096, "max_running_requests": 4, "max_prefill_length": 101}


@pytest.fixture
def client(ray, tiny):
    common = {"dtype": "float32", "host_cache": "64MiB", **SIZES}
    models = [
        {"name": f"{family}-{tp_size}", "model": str(tiny(family)), "tensor_parallel_size": tp_size, **common}
        for family, tp_size in CASES
    ]
    return ray.deploy({"cpu_devices": 2, "models": models})


@pytest.mark.parametrize(("family", "tp_size"), sampled(CASES, [("qwen3_5_moe", 2)]))
def test_scores_survive_a_hit_a_rebuild_a_preemption_a_killed_rank_and_an_unload(client, ray, tiny, family, tp_size):
    name = f"{family}-{tp_size}"

    def ask(prompt, count=8):
        """Check a reply's log-probabilities, and return its cached tokens."""
        reply = client.complete(name, prompt, count, logprobs=0)
        replies.append((prompt, reply["choices"][0]))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def held_requests(pool, seeds):
        """Start requests that outgrow 1,024 tokens together, and wait until all have finished their prompts."""
        futures = [pool.submit(ask, tokens(200, seed), 100) for seed in seeds]
        wait_for(lambda: client.cache(name)["replicas"][0]["full"]["locked"] == len(seeds) * 13)
        return futures

    replies = []
    long = tokens(700, seed=700)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, [tokens(5, seed=5), tokens(130, seed=130), long])) == [0, 0, 0]
        assert ask(long[:600] + tokens(17, seed=1)) >= 512

        with ray.holding_streams():
            futures = held_requests(pool, seeds=range(10, 14))
            slots = {"num_state_slots": 6} if family in RECURRENT else {}
            assert client.resize(name, num_tokens=1024, **slots)["last_rebuild"]["moved_locked_pages"]
        assert [future.result() for future in futures] == [0] * 4
        wait_for(lambda: client.metric(f'muntin_preemptions_total{{model="{name}"}}'))

        (replica,) = client.model(name)["replicas"]
        with ray.holding_streams():
            futures = held_requests(pool, seeds=range(20, 22))
            os.kill(replica["pids"][-1], signal.SIGKILL)
        assert [future.result() for future in futures] == [0] * 2
        assert client.model(name)["replicas"][0]["id"] != replica["id"]

    client.unload(name)
    assert ask(long + tokens(30, seed=2)) >= 688  # from the host tier
    client.unload(name)
    for prompt, choice in replies:
        oracle.check(tiny(family), prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

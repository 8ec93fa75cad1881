"""Speculation through a real server, in all that can befall a request, against the same model without it."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import oracle
from tests.support.cases import sampled
from tests.support.client import wait_for
from tests.support.models import TINY, tokens
from tests.support.mtp_models import write_pair
from tests.support.speculation import reply_file

DRAFT = 5
REPLY = 120
FAMILIES = sorted(TINY.keys() - {"long_gemma3"})
CASES = [
    *(("ngram", family, 1) for family in FAMILIES),
    *(("ngram", family, 2) for family in ("gemma3", "qwen3_5", "deepseek_v4")),
    ("draft_model", "gemma3", 2),
    ("draft_model", "qwen3_5", 1),
    *(("mtp", family, tp_size) for family in ("deepseek_v4", "gemma4") for tp_size in (1, 2)),
]
SIZES = {"max_model_len": 1024, "num_tokens": 4096, "max_running_requests": 4, "max_prefill_length": 256}


@pytest.fixture
def replies(ray):
    """The folder from which the test proposer drafts. `faults/sitecustomize.py` puts it in place of `ngram`."""
    (folder := ray.faults / "replies").mkdir()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def mtp_pairs(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("mtp")
    return {family: write_pair(tiny, family, root) for family in ("deepseek_v4", "gemma4")}


@pytest.fixture
def client(ray, tiny, replies, mtp_pairs):
    def model(name, folder, tp_size, **speculative_config):
        keys = {"dtype": "float32", "tensor_parallel_size": tp_size, "speculative_config": speculative_config}
        return {"name": name, "model": str(folder), **keys, **SIZES}

    models = [model(f"{family}-off", tiny(family), 1, method="off") for family in FAMILIES]
    for method, family, tp_size in CASES:
        folder, keys = tiny(family), {"method": method, "num_speculative_tokens": DRAFT}
        if method == "draft_model":
            keys["model"] = str(folder)
        elif method == "mtp":
            folder, speculation, _ = mtp_pairs[family]
            keys |= {"model": str(speculation.drafter.folder)} if speculation.drafter else {}
        models.append(model(f"{family}-{method}-{tp_size}", folder, tp_size, **keys))
    return ray.deploy({"cpu_devices": 2, "models": models})


@pytest.mark.parametrize(("method", "family", "tp_size"), sampled(CASES, [("ngram", "deepseek_v4", 2)]))
def test_replies_are_the_same_through_a_rebuild_a_preemption_and_a_killed_rank(
    client, ray, tiny, replies, method, family, tp_size
):
    name = f"{family}-{method}-{tp_size}"
    samplings = [{"temperature": [0, 2][seed % 2], "seed": seed} for seed in range(6)]
    prompts = [tokens(200 + seed, seed) for seed in range(6)]

    def ask(model, index):
        return client.complete(model, prompts[index], REPLY, logprobs=0, **samplings[index])

    def held_requests(pool, indices):
        """Start requests, and wait until all have finished their prompts."""
        futures = [pool.submit(ask, name, index) for index in indices]
        wait_for(lambda: client.cache(name)["replicas"][0]["full"]["locked"] >= len(indices) * -(-200 // page_size))
        return futures

    with ThreadPoolExecutor() as pool:
        plain = [reply["choices"][0]["token_ids"] for reply in pool.map(ask, [f"{family}-off"] * 6, range(6))]
        client.unload(f"{family}-off")
        for prompt, reply in zip(prompts, plain, strict=True):
            reply_file(replies, prompt).write_text(json.dumps(reply))
        client.load(name)
        page_size = client.cache(name)["geometry"]["page_size"]

        with ray.holding_streams():
            futures = held_requests(pool, range(4))
            client.resize(name, num_tokens=1024)  # which they outgrow together
        drafted = [future.result() for future in futures]
        wait_for(lambda: client.metric(f'muntin_preemptions_total{{model="{name}"}}'))

        (replica,) = client.model(name)["replicas"]
        with ray.holding_streams():
            futures = held_requests(pool, range(4, 6))
            os.kill(replica["pids"][-1], signal.SIGKILL)
        drafted += [future.result() for future in futures]
        assert client.model(name)["replicas"][0]["id"] != replica["id"]

    client.unload(name)
    for prompt, sampling, expected, reply in zip(prompts, samplings, plain, drafted, strict=True):
        (choice,) = reply["choices"]
        assert choice["token_ids"] == expected
        oracle.check(tiny(family), prompt, expected, choice["logprobs"]["token_logprobs"], **sampling)
    counts = [reply["usage"]["completion_tokens_details"] for reply in drafted]
    accepted, rejected = ([each[f"{kind}_prediction_tokens"] for each in counts] for kind in ("accepted", "rejected"))
    assert any(accepted) if method == "mtp" else min(accepted) > REPLY / 4  # A random MTP drafter is seldom right.
    assert all(rejected) or method == "draft_model"  # That drafter is the model itself.

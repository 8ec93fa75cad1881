"""The families through HTTP. Those that run by default are in `tests/engine`."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from tests.support import oracle
from tests.support.client import completion, wait_for
from tests.support.models import tokens
from tests.support.quantised import write_quantised

pytestmark = pytest.mark.slow

FAMILIES = ["qwen2", "qwen3", "granite", "mistral", "ministral3", "gemma2", "gemma4", "gemma4_experts"]
QUANTISED = ["gpt_oss_mxfp4", "deepseek_v4_fp4"]
LONG_SECONDS = 900
LONG = {"max_running_requests": 4, "max_prefill_length": 24_576, "max_model_len": 131_072, "num_tokens": 524_288}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """For each model, the folder to serve and the one to judge by."""
    plain = {name: (tiny(name), tiny(name)) for name in FAMILIES}
    return plain | {name: write_quantised(name, tiny, tmp_path_factory.mktemp(name)) for name in QUANTISED}


@pytest.fixture
def client(ray, tiny, folders):
    common = {"dtype": "float32", "max_model_len": 1024, "num_tokens": 8192, "max_prefill_length": 200}
    models = [
        {"name": f"{name}-{tp_size}", "model": str(folders[name][0]), "tensor_parallel_size": tp_size, **common}
        for name, tp_size in product(folders, [1, 2])
    ]
    long = {"name": "long", "model": str(tiny("deepseek_v4")), "dtype": "float32", **LONG}
    return ray.deploy({"cpu_devices": 2, "cpu_device_memory": "8GiB", "models": [*models, long]})


@pytest.mark.parametrize(("name", "tp_size"), list(product(FAMILIES + QUANTISED, [1, 2])))
def test_a_family_matches_transformers_batched_and_on_a_hit_after_a_rebuild(client, folders, name, tp_size):
    def ask(prompt):
        return client.complete(f"{name}-{tp_size}", prompt, 8, logprobs=0)

    prompts = [tokens(length, seed=length) for length in (5, 130, 700)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, prompts))
    client.resize(f"{name}-{tp_size}", num_tokens=2048)
    replies.append(ask(longer := prompts[-1] + prompts[1]))
    client.unload(f"{name}-{tp_size}")
    assert replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 640
    for prompt, (choice,) in zip([*prompts, longer], (reply["choices"] for reply in replies), strict=True):
        oracle.check(folders[name][1], prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.timeout(2 * LONG_SECONDS)
def test_deepseek_takes_65525_tokens_in_three_chunks_and_in_smaller_ones_after_a_window_shrink(client):
    def run(salt):
        """The reply, and where each chunk of the prompt but the last ended."""
        locked = set()  # between steps, a request locks the full pages that it has computed
        body = completion("long", tokens(65_525, seed=1), 2, logprobs=0, cache_salt=salt)

        def is_done():
            locked.add(client.cache("long")["replicas"][0]["full"]["locked"])
            return reply.done()

        with ThreadPoolExecutor() as pool:
            reply = pool.submit(client.http.post, "/v1/completions", json=body, timeout=LONG_SECONDS)
            wait_for(is_done, LONG_SECONDS, pause=1)
        return reply.result().json()["choices"][0], sorted(128 * pages for pages in locked if 0 < 128 * pages < 65_525)

    client.load("long")
    report = client.cache("long")
    assert (report["geometry"]["num_swa_pages"], report["effective_prefill_tokens"]) == (407, 24_576)
    first, ends = run("before")
    assert ends == [24_576, 49_152]

    report = client.resize("long", swa_num_tokens=41_344)
    assert (report["pool_prefill_cap_tokens"], report["effective_prefill_tokens"]) == (19_200, 19_200)
    second, ends = run("after")
    assert ends == [19_200, 38_400, 57_600]
    assert second["token_ids"] == first["token_ids"]
    assert second["logprobs"]["token_logprobs"] == pytest.approx(first["logprobs"]["token_logprobs"], abs=1e-3)

    (pid,) = client.model("long")["replicas"][0]["pids"]
    with open(f"/proc/{pid}/status") as status:
        peak = 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])
    print(f"peak memory: {peak:,} bytes")
    assert peak < 8e9

"""The whole server on a logical GPU, whose kernels run in Triton's interpreter or on a stand-in card."""

import re
import time

import pytest
from tokenizers import Tokenizer

from tests.support import oracle
from tests.support.client import wait_for
from tests.support.models import tokens
from tests.support.nvml import Card, driver
from tests.support.ray_cluster import ray_cluster

STICKING_ROWS = 1313  # as in `faults/sitecustomize.py`


@pytest.mark.slow
def test_a_model_is_sized_for_a_gpu_served_on_triton_and_rebuilt(tiny, tmp_path):
    folder, prompt = tiny("gemma3"), tokens(50, seed=0)
    model = {"name": "m", "model": str(folder), "dtype": "float32", "max_model_len": 256, "pinned": True}
    with ray_cluster(**driver(tmp_path, [Card(4096)]), TRITON_INTERPRET="1") as ray:
        ray.add_node(cpus=1, gpus=1)
        client = ray.deploy({"models": [model]})
        (card,) = (device for device in client.get("/v1/cluster")["devices"] if device["models"])
        assert (card["kind"], card["memory_bytes"]) == ("gpu", 4 << 30)
        assert 1 << 30 < card["used_bytes"] <= 0.9 * card["memory_bytes"]
        for pool, cached in ((1024, 0), (512, 48)):
            client.resize("m", num_tokens=pool)
            reply = client.complete("m", prompt)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            oracle.check(folder, prompt, reply["choices"][0]["token_ids"])


@pytest.mark.slow
def test_overlapped_replies_survive_stop_strings_grammars_a_hang_up_and_a_preempting_rebuild(tiny, tmp_path):
    folder = tiny("llama")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = {"name": "m", "model": str(folder), "dtype": "float32", "max_model_len": 96, "pinned": True}
    with ray_cluster(**driver(tmp_path, [Card(4096)]), TRITON_INTERPRET="1") as ray:
        ray.add_node(cpus=1, gpus=1)
        client = ray.deploy({"models": [model | {"max_running_requests": 4}]})
        streams = [client.stream("m", tokens(40, seed), 24).begun() for seed in range(3)]
        assert client.resize("m", num_tokens=112, mode="preempt")
        assert client.cache("m")["replicas"][0]["waiting"]
        streams.pop().hang_up = True
        for stream in streams:
            stream.check(folder)

        prompt = tokens(20, seed=5)
        whole = client.complete("m", prompt, 12)["choices"][0]
        oracle.check(folder, prompt, whole["token_ids"])
        stop = next(text for token in whole["token_ids"][3:] if (text := tokenizer.decode([token])).isascii() and text)
        stopped = client.complete("m", prompt, 12, stop=[stop])["choices"][0]
        assert (stopped["text"], stopped["finish_reason"]) == (whole["text"].split(stop)[0], "stop")

        pattern = "[a-f]{3}-[0-9]{2}"
        guided = client.complete("m", prompt, 12, ignore_eos=False, structured_outputs={"regex": pattern})
        assert re.fullmatch(pattern, guided["choices"][0]["text"])
        wait_for(lambda: not client.cache("m")["replicas"][0]["full"]["locked"])


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "hang_timeout"), [(12, 4), (60, 10)])
def test_a_long_prefill_on_a_slow_card_is_no_hang_but_a_stuck_one_is(tiny, tmp_path, seconds, hang_timeout):
    """The host launches the whole prompt at once, and then waits. Only the card's own progress shows that it lives."""
    prompt = tokens(3000, seed=0)
    model = {"name": "m", "model": str(tiny("gemma3")), "max_model_len": 4096, "pinned": True}
    slow_card = {"TRITON_INTERPRET": "1", "TEST_SECONDS_PER_ROW": str(seconds / len(prompt))}
    with ray_cluster(**driver(tmp_path, [Card(4096)]), **slow_card) as ray:
        ray.add_node(cpus=1, gpus=1)
        client = ray.deploy({"hang_timeout": hang_timeout, "models": [model]})
        (before,) = client.model("m")["replicas"]
        started = time.monotonic()
        assert client.complete("m", prompt, 2)["usage"]["completion_tokens"] == 2
        assert time.monotonic() - started >= seconds
        assert [replica["id"] for replica in client.model("m")["replicas"]] == [before["id"]]

        stuck = client.stream("m", tokens(STICKING_ROWS, seed=1), 1)
        (failure,) = wait_for(lambda: client.events("lost"))
        assert "it had requests but made no progress" in failure["message"]
        stuck.hang_up = True

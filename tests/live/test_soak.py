"""The host tier through a real server, and a short run of `benchmarks.soak`, on one deployment."""

from itertools import count

import pytest
from transformers import AutoTokenizer

from benchmarks.soak.faults import LONG_STOP_SECONDS, SHORT_STOP_SECONDS, Fault
from benchmarks.soak.models import POOL_TOKENS, TIER_BYTES, basic_cast
from benchmarks.soak.run import Soak
from tests.support import oracle
from tests.support.client import wait_for
from tests.support.models import GPT_NEO, download, tokens
from tests.support.ray_cluster import ROOT

SPARE_SCENES = 4


@pytest.fixture(scope="module")
def args(tiny):
    soak = basic_cast(tiny).configuration()
    neo = {"name": "neo", "model": GPT_NEO, "dtype": "float32", "num_tokens": 2048, "host_cache": "256MiB"}
    return soak | {"models": [*soak["models"], neo]}


@pytest.fixture
def client(ray, args):
    return ray.deploy(args)


@pytest.mark.slow
def test_a_short_soak_finds_nothing_wrong(ray, args, tiny):
    ray.deploy_afresh(args)
    soak = Soak(ray, basic_cast(tiny), seed=1)
    soak.play(scenes=2, seconds_each=0)
    soak.rest()
    tally = soak.tally
    assert not tally.problems
    assert tally.counts["kills of ranks"] == tally.counts["kills of controllers"] == 1
    assert all(tally.counts[what] for what in ("replies", "swaps", "rebuilds ok"))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["agent", "deployment"])
def test_streams_survive_exactly_when_a_process_is_stopped_for_short_or_long_or_killed(ray, args, tiny, victim):
    ray.deploy_afresh(args)
    faults = [Fault(victim, SHORT_STOP_SECONDS), Fault(victim, LONG_STOP_SECONDS), Fault(victim)]

    def unmet():
        """A fault can fall between two streams. It is then tried again in a later scene."""
        return [fault for fault in faults if not soak.tally.counts[f"streams under way at {fault.kind}"]]

    soak = Soak(ray, basic_cast(tiny), seed=2, faults=(unmet()[0] for _ in count()))
    soak.play(scenes=len(faults), seconds_each=0)
    for _ in range(SPARE_SCENES):
        if unmet():
            soak.play(scenes=1, seconds_each=0)
    soak.rest()
    assert not soak.tally.problems
    assert not unmet()


def test_repeated_prefixes_hit_with_a_working_set_of_four_times_the_device(client):
    prompts = [tokens(512, seed) for seed in range(100, 116)]
    assert sum(map(len, prompts)) == 4 * client.resize("steady", num_tokens=POOL_TOKENS)["geometry"]["num_tokens"]
    assert not any(client.cached("steady", prompt, 1) for prompt in prompts)
    assert [client.cached("steady", [*prompt, 5], 1) for prompt in prompts] == [512] * 16

    (tier,) = wait_for(lambda: client.cache("steady")["host_cache"]["tiers"])
    assert 0 < tier["used_bytes"] <= TIER_BYTES and tier["num_tokens"] >= 4 * POOL_TOKENS
    labels = f'{{model="steady",node="{tier["node"][:8]}"}}'
    series = dict(line.split(" ", 1) for line in client.http.get("/metrics").text.splitlines())
    assert float(series[f"muntin_host_cache_loaded_bytes_total{labels}"]) == tier["loaded_bytes"] > 0


@pytest.mark.slow
def test_a_conversation_comes_back_warm_and_unchanged_after_its_model_was_evicted(client):
    folder = download(GPT_NEO)
    prompt = AutoTokenizer.from_pretrained(folder).encode((ROOT / "tests/support/prose.txt").read_text() * 8)[:1500]
    cold = client.complete("neo", prompt, 12, logprobs=0)
    client.load("wide")
    assert client.model("neo")["state"] == "unloaded"
    (tier,) = client.cache("neo")["host_cache"]["tiers"]
    assert (tier["replica"], tier["num_tokens"]) == (None, 1504)

    warm = client.complete("neo", prompt, 12, logprobs=0)
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm)] == [0, 1488]
    (choice,) = warm["choices"]
    assert choice["token_ids"] == cold["choices"][0]["token_ids"]
    oracle.check(folder, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

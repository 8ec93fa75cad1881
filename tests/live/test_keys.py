"""Keys are in the environment of a whole Ray, so this takes one of its own. `test_gateway.py` has the quick form."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest

from cluster import user_home
from tests.support.api import check_keys, requests
from tests.support.client import Client, completion, wait_for
from tests.support.ray_cluster import family_of, kill_family, ray_cluster

ONE, TWO, ADMIN = "sk-first-secret", "sk-second-secret", "sk-admin-secret"


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    """A cluster with two API keys, and a client for each key and for the operator. `~/keys.yaml` is the head's."""
    home = tmp_path_factory.mktemp("home")
    (home / "keys.yaml").write_text("[]")

    def start(ray):
        ray.env[user_home.VARIABLE] = str(home)
        ray.start_head()

    with ray_cluster(start=start, MUNTIN_API_KEYS=f"{ONE},{TWO}", MUNTIN_ADMIN_KEY=ADMIN) as ray:
        ray.deploy({"models": [{"name": "m", "model": str(tiny("llama")), "pinned": True}]}, "run")
        one, two, admin = (Client(ray.port, authorization=f"Bearer {key}") for key in (ONE, TWO, ADMIN))
        yield SimpleNamespace(ray=ray, one=one, two=two, admin=admin)


@pytest.mark.slow
def test_every_route_wants_its_key_and_one_key_never_gets_anothers_cache_hit(keyed):
    ray, nobody = keyed.ray, keyed.ray.client
    check_keys(nobody.http, nobody.get("/openapi.json"), TWO, ADMIN)

    def cached(key, path, body):
        usage = Client(ray.port, authorization=f"Bearer {key}").post(path, **body)["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    for index, path in enumerate(requests("")):
        body = requests(str(index) * 40, "m")[path]
        salted = [body | {"cache_salt": salt} for salt in (ONE, "/", "../")]
        calls = [
            (ONE, body),
            (ONE, body),
            *((TWO, each) for each in (*salted, body)),
            (ONE, salted[0]),
            (TWO, body),
        ]
        assert [cached(key, path, each) for key, each in calls] == [0, 32, 0, 0, 0, 0, 0, 32]

    for module, make, url in (
        (openai, openai.OpenAI, f"{nobody.url}/v1"),
        (anthropic, anthropic.Anthropic, nobody.url),
    ):
        assert [model.id for model in make(base_url=url, api_key=ONE).models.list()] == ["m"]
        with pytest.raises(module.AuthenticationError):
            make(base_url=url, api_key=ADMIN).models.list()

    logs = [file.read_bytes() for file in ray.folder.rglob("*") if file.suffix in (".log", ".out", ".err")]
    assert any(b"outcome=length" in log for log in logs) and not any(b"-secret" in log for log in logs)


@pytest.mark.slow
def test_one_key_cannot_take_the_whole_queue_and_another_keys_request_does_not_wait_for_it(keyed):
    def queued():
        (replica,) = keyed.admin.cache("m")["replicas"]
        return replica["running"] + replica["waiting"]

    body = completion("m", [1, 2, 3], 20, n=128)
    with ThreadPoolExecutor(17) as pool:
        with keyed.ray.holding_streams():
            greedy = [pool.submit(keyed.one.http.post, "/v1/completions", json=body) for _ in range(16)]
            wait_for(lambda: sum(each.done() for each in greedy) == 8 and queued() == 1024)
            polite = pool.submit(keyed.two.complete, "m", [4, 5, 6], 20)
            wait_for(lambda: queued() == 1025)
        polite.result()
        assert sum(each.done() for each in greedy) < 16
    assert sorted(each.result().status_code for each in greedy) == [200] * 8 + [429] * 8


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize"])
def test_twenty_30_mb_bodies_are_each_answered_within_2_gb_while_others_are_served(keyed, path):
    def memory():
        total = 0
        for process in family_of(keyed.ray.nodes[0]):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    body = json.dumps({"model": "m", "prompt": "word " * 6_000_000}).encode()
    before = peak = memory()
    with ThreadPoolExecutor(20) as pool:
        large = [pool.submit(keyed.one.http.post, path, content=body) for _ in range(20)]
        while not all(each.done() for each in large):
            assert keyed.two.complete("m", [4, 5, 6]) and keyed.two.is_healthy()
            peak = max(peak, memory())
    assert {each.result().status_code for each in large} <= {400, 429}
    assert peak - before < 2e9
    wait_for(lambda: keyed.admin.metric("muntin_body_bytes_in_flight") == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "keys", "cause"),
    [
        ("MUNTIN_API_KEYS", {}, "MUNTIN_API_KEYS is set on the head, but not on node"),
        (user_home.VARIABLE, {"keys_file": "~/keys.yaml"}, "~/keys.yaml can be read on the head, but not on node"),
    ],
    ids=["variable", "file"],
)
def test_a_gateway_does_not_start_on_a_node_that_lacks_the_heads_keys(keyed, tiny, variable, keys, cause):
    ray = keyed.ray
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(ray.env, variable)
        ray.add_node(cpus=1)
    try:
        ray.delete_application()
        wait_for(lambda: not ray.replica_pids(""))
        ray.submit({"models": [{"name": "m", "model": str(tiny("llama")), "pinned": True}], "gateways": 2} | keys)
        logs = ray.folder / "ray/session_latest/logs/serve"
        wait_for(lambda: any(cause in file.read_text() for file in logs.glob("controller_*.log")))
    finally:
        kill_family(ray.nodes.pop())
        ray.deploy({"models": [{"name": "m", "model": str(tiny("llama")), "pinned": True}]})

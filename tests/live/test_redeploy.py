"""`serve deploy` on a serving cluster."""

import threading

import psutil
import pytest

from tests.support.client import steady_requests, wait_for
from tests.support.models import tokens
from tests.support.ray_cluster import is_running


@pytest.mark.slow
def test_a_changed_model_list_leaves_the_untouched_model_serving(ray, tiny):
    def model(name, **keys):
        return {"name": name, "model": str(tiny("gemma3")), "pinned": True, "dtype": "float32"} | keys

    def keep_streaming():
        while not enough.is_set():
            streams.append(client.stream("kept", [3, 4, 5], 3000))
            streams[-1].join()

    client = ray.deploy({"models": [model("kept"), model("changed"), model("removed")]}, "deploy")
    before = {name: client.model(name)["replicas"] for name in client.states()}
    client.complete("kept", prompt := tokens(100, seed=0))
    streams, enough = [], threading.Event()
    streamers = [threading.Thread(target=keep_streaming) for _ in range(2)]
    for streamer in streamers:
        streamer.start()
    try:
        changed = {"models": [model("kept"), model("changed", max_prefill_length=48), model("added")]}
        ray.deploy(changed, "deploy")
        wait_for(lambda: client.states() == dict.fromkeys(["kept", "changed", "added"], "ready"))
        ray.submit(invalid := {"models": [model("kept", replicas=0)]}, "deploy")
        assert "model 'kept': replicas is 0" in ray.settled_application(invalid)["message"]
        assert client.cache("changed")["effective_prefill_tokens"] == 48
        client.complete("added", [1])
    finally:
        enough.set()
    for streamer in streamers:
        streamer.join()
    assert len({tuple(stream.finish()) for stream in streams}) == 1
    assert client.model("kept")["replicas"] == before["kept"]
    assert client.cached("kept", prompt) == 96
    assert client.http.post("/v1/completions", json={"model": "removed", "prompt": [1]}).status_code == 404
    wait_for(lambda: not any(is_running(before[name][0]["pids"][0]) for name in ("changed", "removed")))


@pytest.mark.slow
def test_unpinning_and_pinning_a_model_fails_no_request_while_two_gateways_are_replaced_in_turn(ray, tiny):
    def config(pinned):
        return {"gateways": 2, "models": [{"name": "m", "model": str(tiny("llama")), "pinned": pinned}]}

    client = ray.deploy(config(pinned=True))
    with steady_requests(client) as outcomes:
        ray.deploy(config(pinned=False))
        ray.deploy(config(pinned=True))
    assert set(outcomes) == {200}


@pytest.mark.slow
def test_a_changed_route_prefix_is_followed(ray, tiny):
    client = ray.deploy(args := {"models": [{"name": "m", "model": str(tiny("gpt2")), "pinned": True}]})
    ray.submit(args, route_prefix="/llm")
    wait_for(lambda: client.http.get("/llm/v1/models").status_code == 200)
    assert client.http.get("/v1/models").status_code == 404
    ray.deploy(args)


@pytest.mark.slow
def test_deleting_the_application_ends_every_actor_and_claim(ray, tiny):
    client = ray.deploy({"models": [{"name": "m", "model": str(tiny("gpt2")), "pinned": True}]})
    pids = [client.get("/v1/cluster")["controller"]["pid"], *client.model("m")["replicas"][0]["pids"]]
    ray.delete_application()
    wait_for(lambda: {actor["class_name"] for actor in ray.actors()} == {"ServeController"}, pause=0.5)
    wait_for(lambda: not any(map(is_running, pids)) and not ray.claims())
    wait_for(lambda: ray.port not in {each.laddr.port for each in psutil.net_connections() if each.status == "LISTEN"})

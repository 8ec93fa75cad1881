"""Model deployments, gateways and the controller die or hang, and requests misbehave. The others do not notice."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import oracle
from tests.support.cases import sampled
from tests.support.client import completion, steady_requests, wait_for, without_traffic
from tests.support.models import tokens
from tests.support.ray_cluster import is_running, kill_family, ray_cluster
from tests.support.signals import signalled

REPLY = 60
RESUMED = 'muntin_resumed_streams_total{model="m"}'
FINISHED = 'muntin_requests_total{model="m",outcome="length"}'


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama")


def config(folder, pinned=True, **keys):
    return {
        "cpu_devices": 1,
        "models": [{"name": "m", "model": str(folder), "dtype": "float32", "pinned": pinned}],
    } | keys


def open_streams(client, count=8):
    streams = [client.stream("m", tokens(30, seed), REPLY, temperature=seed % 2, seed=seed) for seed in range(count)]
    return [stream.begun() for stream in streams]


@pytest.mark.parametrize(
    ("fault", "pinned"), sampled([("SIGKILL", True), ("SIGSTOP", True), ("SIGKILL", False)], [("SIGKILL", True)])
)
def test_requests_finish_with_the_same_tokens_when_their_deployment_dies_or_hangs(ray, folder, fault, pinned):
    client = ray.deploy(config(folder, pinned))
    (deployment,) = wait_for(lambda: len(pids := ray.replica_pids("m-" if pinned else "on-demand")) == 1 and pids)
    client.load("m")
    group, resumed = client.model("m")["replicas"], client.metric(RESUMED)
    with ThreadPoolExecutor(1) as pool:
        with ray.holding_streams():
            streams = open_streams(client)
            unstreamed = pool.submit(client.complete, "m", prompt := tokens(30, seed=9), REPLY)
            wait_for(lambda: client.cache("m")["replicas"][0]["running"] == 9)
            with signalled(fault, deployment):
                wait_for(lambda: client.metric(RESUMED) == resumed + 9 and not is_running(deployment))
        oracle.check(folder, prompt, unstreamed.result()["choices"][0]["token_ids"])
    for stream in streams:
        stream.check(folder)
    assert client.model("m")["replicas"] == group
    wait_for(lambda: client.cache("m")["replicas"][0]["full"]["locked"] == 0)


@pytest.mark.slow
def test_streams_resume_on_a_deployment_that_was_stopped_until_its_group_had_dropped_them(ray, folder):
    client = ray.deploy(config(folder))
    (deployment,) = wait_for(lambda: len(pids := ray.replica_pids("m-")) == 1 and pids)
    with ray.holding_streams():
        streams = open_streams(client)
        with signalled("SIGSTOP", deployment):
            wait_for(lambda: client.cache("m")["replicas"][0]["running"] == 0)
    for stream in streams:
        stream.check(folder)


def test_a_client_waits_while_a_lone_gateway_is_replaced(ray, folder):
    client = ray.deploy(config(folder))
    (gateway,) = wait_for(lambda: len(pids := ray.replica_pids("gateway")) == 1 and pids)
    client.get("/v1/cluster")
    os.kill(gateway, signal.SIGKILL)
    wait_for(lambda: not is_running(gateway))
    oracle.check(folder, [1, 2, 3], client.complete("m", [1, 2, 3])["choices"][0]["token_ids"])


def test_a_request_that_kills_its_group_after_each_token_is_stopped(ray, folder):
    client = ray.deploy(config(folder))
    client.load("m")  # This forgets any earlier crashes.
    since = time.time()
    killer = client.stream("m", [13] * 13, 1000)
    killer.join()
    assert "request_kills_groups" in str(killer.error) and len(killer.tokens) == 3
    wait_for(lambda: len(client.events("lost", since)) == 3)
    assert client.events("backoff", since)
    client.load("m")
    client.stream("m", tokens(30, seed=0), REPLY).check(folder)


@pytest.mark.slow
def test_a_controller_that_hangs_is_restarted(ray, folder):
    client = ray.deploy(config(folder))
    before = client.get("/v1/cluster")
    with signalled("SIGSTOP", before["controller"]["pid"]):
        client.stream("m", tokens(30, seed=0), REPLY).check(folder)
        after = client.get("/v1/cluster")
        wait_for(lambda: not is_running(before["controller"]["pid"]))
    assert after["models"][0]["replicas"] == before["models"][0]["replicas"]


def test_a_replica_of_other_code_ends_the_controller_only_if_it_was_deployed_later(ray, folder):
    client = ray.deploy(config(folder))
    before = client.get("/v1/cluster")
    script = """
from ray import serve
from cluster.config import DeployedConfig, parse
from cluster import controller_link
from types import SimpleNamespace
serve.get_replica_context = lambda: SimpleNamespace(app_name="muntin")
controller_link.code_version = lambda: "0123456789ab"
link = controller_link.ControllerLink(DeployedConfig(parse({"models": [{"model": "m"}]}), built_at=1.0))
print(link._controller)
"""
    assert ray.job(script) == "None"
    after = client.get("/v1/cluster")
    assert after["controller"] == before["controller"]
    assert without_traffic(after["models"]) == without_traffic(before["models"])

    script = """
from cluster import versions
from cluster.identity import ActorNames
old, new = ActorNames("another", "old"), ActorNames("another", "new")
actor = ray.remote(type("Controller", (), {"ping": lambda self: None})).options(
    name=old.controller, namespace="muntin", lifetime="detached", num_cpus=0
).remote()
ray.get(actor.ping.remote())
claims = [versions.claim(old, built_at=1.0), versions.claim(new, built_at=2.0), versions.claim(old, built_at=1.0)]
named = [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)]
print(claims, old.controller in named, versions.claim(old, built_at=3.0))
"""
    assert ray.job(script) == "[True, True, False] False True"


def test_a_reply_does_not_continue_on_replaced_weights(ray, folder, tmp_path):
    from safetensors.torch import load_file, save_file

    copy = shutil.copytree(folder, tmp_path / "model")
    client = ray.deploy(config(copy))
    (replica,) = client.model("m")["replicas"]
    with ray.holding_streams():
        (stream,) = open_streams(client, count=1)
        file = min(copy.glob("*.safetensors"))
        weights = {name: tensor.flip(0) for name, tensor in load_file(file).items()}
        save_file(weights, tmp_path / "new", metadata={"format": "pt"})
        (tmp_path / "new").replace(file)
        os.kill(replica["pids"][0], signal.SIGKILL)
    stream.join()
    assert "its weights were replaced" in str(stream.error)
    oracle.check(folder, stream.body["prompt"], stream.tokens)
    client.stream("m", tokens(30, seed=0), REPLY).check(copy)


@pytest.mark.parametrize("fault", sampled(["SIGKILL", "SIGSTOP"], ["SIGKILL"]))
def test_with_two_gateways_new_requests_never_stop_and_either_counts_them_all(ray, folder, fault):
    client = ray.deploy(config(folder, gateways=2))
    victim, _ = wait_for(lambda: len(pids := ray.listening_gateways()) == 2 and pids)
    wait_for(lambda: client.metric("muntin_gateways_ready") == 2)
    before = client.metric(FINISHED)
    for seed in range(20):
        client.complete("m", tokens(5, seed))
    wait_for(lambda: {client.metric(FINISHED) for _ in range(10)} == {before + 20})

    with signalled(fault, victim), steady_requests(client) as outcomes:
        wait_for(lambda: outcomes)
        assert ray.replica_pids("gateway") and client.metric(FINISHED) >= before + 20
        wait_for(lambda: not is_running(victim) and len(ray.listening_gateways() - {victim}) == 2)
        wait_for(lambda: client.metric("muntin_gateways_ready") == 2)
    assert set(outcomes) == {200}
    wait_for(lambda: client.metric(FINISHED) == before + 20 + len(outcomes))


@pytest.mark.slow
def test_gateways_are_spread_over_nodes_and_outlive_one(ray, folder):
    ray.add_node(cpus=1)
    ray.delete_application()
    wait_for(lambda: not ray.replica_pids(""))
    try:
        client = ray.deploy(config(folder, gateways=2))

        def nodes():
            return [actor["node_id"] for actor in ray.actors() if actor["class_name"] == "ServeReplica:muntin:gateway"]

        assert len(set(wait_for(lambda: len(found := nodes()) == 2 and found))) == 2
    finally:
        kill_family(ray.nodes.pop())
    assert client.get("/v1/models")
    wait_for(lambda: len(found := nodes()) == 2 and len(set(found)) == 1 and client.is_healthy())
    wait_for(lambda: client.get("/v1/cluster")["gateways"] == {"ready": 2, "configured": 2})


@pytest.mark.slow
def test_behind_serves_proxy_requests_are_served_cancelled_and_survive_a_gateway(folder):
    with ray_cluster(proxy_location="HeadOnly") as ray:
        client = ray.deploy(config(folder, gateways=2))
        client.stream("m", tokens(30, seed=0), REPLY).check(folder)
        with ray.holding_streams():
            with client.http.stream("POST", "/v1/completions", json=completion("m", [1], REPLY, stream=True)):
                wait_for(lambda: client.cache("m")["replicas"][0]["running"] == 1)
            wait_for(lambda: client.cache("m")["replicas"][0]["running"] == 0)
        victim, _ = ray.replica_pids("gateway")
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: victim not in ray.replica_pids("gateway"))
        for seed in range(10):
            client.complete("m", tokens(5, seed))

"""The chart's pods, run from the built image without Kubernetes. `docs/deployment.md` says how to run this, as root."""

import os
import time

import pytest

from tests.deploy.pods.installation import FAULT_TOLERANCE, START_SECONDS, Installation
from tests.deploy.pods.network import NODE_ADDRESS, pod_network
from tests.support import oracle
from tests.support.chart import Release
from tests.support.client import wait_for
from tests.support.mock_hub import mock_hub
from tests.support.models import SMOLLM, download

IMAGE = os.environ.get("MUNTIN_IMAGE")
API_KEY = "api-key"
ADMIN_KEY = "admin-key"
PROMPT = [504, 3575, 282, 4649, 314]

LONG_ABSENCE_SECONDS = 150
"""Longer than the workers' liveness probes may fail."""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.live,
    pytest.mark.timeout(2 * START_SECONDS),
    pytest.mark.skipif(not IMAGE, reason="MUNTIN_IMAGE does not name an image in buildah's storage"),
]

VARIANTS = {
    "one gateway": {"args": {}, "secrets": {"adminKey": ADMIN_KEY, "apiKeys": [API_KEY]}},
    "two gateways": {
        "args": {"gateways": 2},
        "secrets": {"adminKey": ADMIN_KEY},
        "keysFile": {"enabled": True, "keys": [{"name": "team", "key": API_KEY}]},
        "modelCache": {"create": True},
    },
}


@pytest.fixture(scope="module")
def weights():
    return download(SMOLLM)


@pytest.fixture(scope="module")
def network(tmp_path_factory, weights):
    with pod_network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture(scope="module", params=VARIANTS)
def installed(request, network, weights, tiny, tmp_path_factory):
    """A head and two workers, which download their models. Each test leaves the release whole."""
    model = {"name": "chat", "model": SMOLLM, "dtype": "float32", "max_model_len": 1024, "num_tokens": 4096}
    model |= {"pinned": True, "replicas": 2, "speculative_config": "off"}
    with mock_hub(NODE_ADDRESS) as hub:
        hub.add(SMOLLM, weights)
        hub.add("tiny/llama", tiny("llama"))
        values = VARIANTS[request.param] | {
            "workers": {"cpu": {"replicas": 2, "cpus": 1, "memory": "4Gi"}},
            "head": {"memory": "4Gi"},
            "gcsFaultTolerance": FAULT_TOLERANCE,
            "env": [{"name": "HF_ENDPOINT", "value": hub.url}],
        }
        values["args"] = values["args"] | {"models": [model]}
        installation = Installation(Release(values), IMAGE, network, tmp_path_factory.mktemp("pods"))
        try:
            started = time.monotonic()
            installation.install()
            print(f"The release was running after {time.monotonic() - started:.0f} s.")
            yield installation
        finally:
            installation.uninstall()


def ready_replicas(installed, count):
    def replicas():
        ready = [each for each in installed.client(ADMIN_KEY).model("chat")["replicas"] if each["state"] == "ready"]
        return len(ready) == count and {replica["id"]: replica for replica in ready}

    return wait_for(replicas, seconds=START_SECONDS, pause=1)


def worker_of(installed, replica):
    nodes = installed.ask_ray("GET", "/api/v0/nodes").json()["data"]["result"]["result"]
    (address,) = (node["node_ip"] for node in nodes if replica["devices"][0].startswith(node["node_id"][:8]))
    return next(pod for pod in installed.workers if pod.address == address)


def check_a_reply(client, model, folder):
    (choice,) = client.complete(model, [1, 2, 3], 8, logprobs=0)["choices"]
    oracle.check(folder, [1, 2, 3], choice["token_ids"], choice["logprobs"]["token_logprobs"])


def test_the_release_answers_as_transformers_does_and_passes_helm_test(installed, weights):
    code, log = installed.helm_test()
    assert code == 0 and "chat: generated 1 token" in log, log
    for pod in installed.endpoints():
        check_a_reply(installed.client(API_KEY, pod), "chat", weights)
        assert installed.client("wrong", pod).http.get("/v1/models").status_code == 401
    assert {worker_of(installed, replica) for replica in ready_replicas(installed, 2).values()} == {*installed.workers}


def test_a_stream_outlives_the_worker_that_ran_it_and_a_new_worker_takes_its_place(installed, weights):
    replicas = ready_replicas(installed, 2)
    client = installed.client(API_KEY)
    streams = [client.stream("chat", [token, *PROMPT], 400).begun() for token in range(4)]
    homes = {worker_of(installed, replicas[stream.replica]) for stream in streams}
    victim = next(pod for pod in homes if pod is not installed.endpoints()[0])
    assert not any(stream.done for stream in streams)

    installed.lose(victim)
    lost_at = time.monotonic()
    for stream in streams:
        stream.check(weights)
    installed.start_worker()
    wait_for(lambda: all(worker.is_ready for worker in installed.workers), seconds=START_SECONDS)
    wait_for(lambda: ready_replicas(installed, 2).keys() != replicas.keys(), seconds=START_SECONDS, pause=1)
    print(f"Both replicas were ready {time.monotonic() - lost_at:.0f} s after the loss of a worker.")
    assert not installed.faults()


def test_a_new_head_finds_the_replicas_with_their_caches_and_what_operators_changed(installed, weights, tiny):
    """A gateway on a worker also keeps its stream. A head that has the only gateway stays away for long instead."""
    admin = installed.client(ADMIN_KEY)
    added = admin.http.post("/v1/models", json={"name": "added", "model": "tiny/llama", "dtype": "float32"})
    assert added.status_code == 201, added.text
    admin.resize("chat", num_tokens=2048)
    replicas = ready_replicas(installed, 2)
    prompt = PROMPT * 20
    client = installed.client(API_KEY)
    homes = set()
    while homes != replicas.keys():  # The new head will not know which replica has the prompt.
        streams = [client.stream("chat", prompt, 16) for _ in range(8)]
        homes |= {stream.replica for stream in streams if stream.finish()}

    has_gateway = installed.head in installed.endpoints()
    stream = None if has_gateway else client.stream("chat", PROMPT, 200).begun()
    installed.lose(installed.head)
    assert has_gateway or not stream.done
    time.sleep(LONG_ABSENCE_SECONDS if has_gateway else 0)
    replaced_at = time.monotonic()
    installed.start_head()
    installed.wait_until_running()
    wait_for(lambda: installed.client(API_KEY).is_healthy(), seconds=START_SECONDS)
    client = installed.client(API_KEY)
    assert client.cached("chat", prompt) == 96
    print(f"The release answered {time.monotonic() - replaced_at:.0f} s after its new head was started.")
    if stream:
        stream.check(weights)

    assert ready_replicas(installed, 2).keys() == replicas.keys()
    assert installed.client(ADMIN_KEY).cache("chat")["geometry"]["num_tokens"] == 2048
    check_a_reply(client, "chat", weights)
    check_a_reply(client, "added", tiny("llama"))
    assert installed.helm_test()[0] == 0
    assert not installed.faults()


def test_no_pod_calls_anything_outside_the_cluster(installed, network):
    assert network.packets_for_outside() == 0
    assert {name for name in network.names_looked_up if "." in name and not name.endswith((".local", ".arpa"))} == set()

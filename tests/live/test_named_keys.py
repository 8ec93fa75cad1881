"""Named keys on a real server: rotation, limits, and turns in the queue."""

import http.client
import json
import subprocess
import sys
from contextlib import ExitStack
from hashlib import sha256

import pytest

from tests.support.chart import Release, needs_helm, with_keys
from tests.support.client import Client, completion, wait_for
from tests.support.models import tokens

PLACES = 4
FLOOD = 200
SHORT_POOL = {"max_running_requests": 32, "max_model_len": 1024, "num_tokens": 3072}  # for four prompts of 700
KEYS = [
    {"name": "flood", "key": "sk-flood-secret"},
    {"name": "single", "key_sha256": sha256(b"sk-single-secret").hexdigest()},
    {"name": "limited", "key": "sk-limited-secret", "models": ["m"], "max_requests": 2},
]


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys.yaml"


@pytest.fixture
def deploy(ray, tiny, keys_file):
    """A function that serves `KEYS` and the model `m`, and returns the operator's client."""

    def deploy(gateways=1, cpu_devices=None, **keys):
        keys_file.write_text(json.dumps(KEYS))
        model = {"name": "m", "model": str(tiny("llama")), "pinned": True, "max_running_requests": PLACES} | keys
        cluster_keys = {"keys_file": str(keys_file), "gateways": gateways, "cpu_devices": cpu_devices}
        client = ray.deploy({"models": [model]} | {key: value for key, value in cluster_keys.items() if value})
        wait_for(lambda: status_of(holder(ray, "limited")) == 200 and not sum(count(client, "running", "waiting")))
        return client

    return deploy


def holder(ray, name):
    return Client(ray.port, authorization=f"Bearer sk-{name}-secret")


def status_of(client):
    return client.http.post("/v1/completions", json=completion("m", [1, 2, 3], 1)).status_code


def count(client, *figures):
    replicas = client.cache("m")["replicas"]
    return [sum(replica[figure] for replica in replicas) for figure in figures]


def open_stream(stack, client, prompt):
    """Begin a long reply. Return its replica, and a function that hangs up."""
    body = completion("m", prompt, 200, stream=True)
    response = stack.enter_context(client.http.stream("POST", "/v1/completions", json=body))
    assert response.status_code == 200
    return response.headers["x-muntin-replica"], response.close


def queue_flood(stack, client, prompt_length):
    """Queue `FLOOD` long requests, as the prompts of one call. Leaving `stack` hangs up."""
    prompts = [tokens(prompt_length, seed) for seed in range(100, 100 + FLOOD)]
    body = json.dumps(completion("m", prompts, 200))
    connection = http.client.HTTPConnection(client.http.base_url.host, client.http.base_url.port)
    stack.callback(connection.close)
    connection.request("POST", "/v1/completions", body, {"authorization": client.http.headers["authorization"]})


@pytest.mark.parametrize(
    ("prompt_length", "keys"),
    [
        pytest.param(700, SHORT_POOL, id="a short KV pool", marks=pytest.mark.slow),
        pytest.param(5, {"replicas": 2, "cpu_devices": 2}, id="two replicas", marks=pytest.mark.slow),
        pytest.param(5, {}, id="short prompts"),
        pytest.param(700, {}, id="long prompts"),
    ],
)
def test_a_request_takes_the_first_free_place_though_another_key_has_200_waiting(ray, deploy, prompt_length, keys):
    operator, flood = deploy(**keys), holder(ray, "flood")
    replicas = keys.get("replicas", 1)
    places = PLACES * replicas
    # No reply ends while they are held, so a place that went to the flood would never be free again.
    with ray.holding_streams(), ExitStack() as stack:
        wait_for(lambda: len(operator.cache("m")["replicas"]) == replicas)
        hang_ups = dict(open_stream(stack, flood, tokens(prompt_length, seed)) for seed in range(places))
        queue_flood(stack, flood, prompt_length)
        wait_for(lambda: count(operator, "running", "waiting") == [places, FLOOD])
        single = holder(ray, "single").stream("m", tokens(prompt_length, 99), 20)
        wait_for(lambda: count(operator, "waiting") == [FLOOD + 1])
        assert not single.tokens
        for hang_up in hang_ups.values():  # one place on each replica, since a request waits at one of them
            hang_up()
        single.begun()
        wait_for(lambda: count(operator, "running", "waiting") == [places, FLOOD + 1 - replicas])
    single.finish()


def test_a_key_is_rotated_under_its_open_stream_and_a_wrong_file_changes_nothing(ray, deploy, keys_file):
    deploy()
    old, new, prompt = holder(ray, "limited"), holder(ray, "new"), tokens(40, 7)
    assert status_of(new) == status_of(ray.client) == 401
    with ray.holding_streams():
        stream = old.stream("m", prompt, 30).begun()
        keys_file.write_text(json.dumps([*KEYS[:2], KEYS[2] | {"key": "sk-new-secret"}]))
        wait_for(lambda: status_of(old) == 401)
        second = new.stream("m", tokens(5, 8), 30).begun()
        assert status_of(new) == 429  # The old key's stream counts against the name.
    stream.finish(), second.finish()
    assert new.cached("m", prompt) == 32 and holder(ray, "flood").cached("m", prompt) == 0

    def logs():
        return "".join(file.read_text() for file in (ray.folder / "ray/session_latest/logs").glob("worker-*.err"))

    keys_file.write_text('- name: limited\n  key: "sk-limited-secret')
    wait_for(lambda: "unexpected end of stream, at line 2" in logs())
    assert (status_of(old), status_of(new)) == (401, 200)
    assert "-secret" not in logs() + ray.client.http.get("/metrics").text


def test_a_client_that_hangs_up_while_it_waits_or_streams_gets_its_places_back(ray, deploy):
    operator, limited = deploy(), holder(ray, "limited")
    with ray.holding_streams():
        for _ in range(2):
            with ExitStack() as stack:
                open_stream(stack, limited, [1, 2, 3])
                queue_flood(stack, limited, prompt_length=5)
                wait_for(lambda: sum(count(operator, "running", "waiting")) == 1 + FLOOD)
                assert status_of(limited) == 429
            wait_for(lambda: not sum(count(operator, "running", "waiting")))
        assert status_of(limited) == 200


@needs_helm
@pytest.mark.parametrize(("keys", "expected"), [(KEYS, "m: generated 1 token"), (KEYS[1:], "Nothing was generated")])
def test_the_charts_own_test_finds_a_key_in_the_file_or_says_that_it_cannot(deploy, tmp_path, keys, expected):
    release = Release(with_keys(*keys) | {"args": {"models": [{"model": "m", "pinned": True}]}})
    (tmp_path / "keys.yaml").write_bytes(release.keys_file())
    _, *arguments = release.one("Pod")["spec"]["containers"][0]["command"]
    env = {"MUNTIN_URL": deploy().url, "KEYS_FILE": str(tmp_path / "keys.yaml")}
    hook = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert hook.returncode == 0 and expected in hook.stdout, hook.stderr


@pytest.mark.slow
def test_max_requests_holds_across_gateways_and_never_refuses_a_client_within_it(ray, deploy):
    operator, limited = deploy(gateways=2), holder(ray, "limited")
    wait_for(lambda: operator.get("/v1/cluster")["gateways"]["ready"] == 2)
    with ray.holding_streams(), ExitStack() as stack:
        open_stream(stack, limited, [1, 2, 3])
        assert {status_of(limited) for _ in range(50)} == {200}  # Each is a new connection, to either gateway.
        open_stream(stack, limited, [4, 5, 6])
        assert {status_of(limited) for _ in range(50)} == {429}

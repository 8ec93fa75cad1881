"""What a named key may do at a gateway. `tests/live/test_named_keys.py` has the same on a real server."""

import asyncio
import pickle
from types import SimpleNamespace

import httpx
import pytest
import yaml
from starlette.testclient import TestClient

from cluster.config import parse
from cluster.errors import ApiError, no_such_model
from cluster.http import openapi
from cluster.http.application import GatewayApplication
from cluster.http.pooling import RERANK_PATHS
from cluster.http.traffic_view import TrafficView
from cluster.key_limits import KeyRefused
from cluster.tallies import ClusterTraffic, GatewayLoad, Tallies
from tests.support.api import check_keys, operations_of, requests
from tests.support.gateway import Handle

KEYS = [
    {"name": "alice", "key": "sk-alice"},
    {"name": "bob", "key": ["sk-bob", "sk-bob-new"], "models": ["m", "later"], "max_requests": 2},
]
MODELS = [{"model": "m"}, {"model": "private"}]


class HeldHandle(Handle):
    """A deployment that answers only once `go` is set."""

    def __init__(self):
        super().__init__()
        self.go, self.arrivals = asyncio.Event(), asyncio.Queue()

    async def stream(self, message):
        self.arrivals.put_nowait(message)
        await self.go.wait()
        for item in self.items:
            yield item


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """A function that makes a gateway over a handle. Its `refusals` are those that the monitor was told of."""
    monkeypatch.setenv("MUNTIN_ADMIN_KEY", "admin")
    monkeypatch.delenv("MUNTIN_API_KEYS", raising=False)
    file = tmp_path / "keys.yaml"
    file.write_text(yaml.safe_dump(KEYS))

    async def no_controller(*_):
        raise ApiError(503, "controller_unavailable", "There is none.")

    def serve(handle, keys_file=str(file)):
        controller = SimpleNamespace(call=no_controller)
        traffic, refusals = TrafficView(1, controller), []
        traffic.monitor.record_refused_key = lambda *refusal: refusals.append(refusal)
        config = parse({"models": MODELS, "keys_file": keys_file})
        app = GatewayApplication(config, {"m": handle, "private": handle}, controller, traffic)
        return SimpleNamespace(app=app, http=TestClient(app.asgi), refusals=refusals, monitor=traffic.monitor)

    return serve


def key(value):
    return {"x-api-key": value}


def bodies_for(model):
    """A request for each inference route that takes a body."""
    bodies = requests("Hi", model) | {
        "/v1/messages/count_tokens": {"model": model, "messages": [{"role": "user", "content": "Hi"}]},
        "/tokenize": {"model": model, "prompt": "Hi"},
        "/detokenize": {"model": model, "tokens": [1]},
        "/v1/embeddings": {"model": model, "input": "Hi"},
        **{path: {"model": model, "query": "Hi", "documents": ["Hi"]} for path in RERANK_PATHS},
    }
    routes = operations_of(openapi.document())
    assert bodies.keys() == {path for method, path, each in routes if method == "post" and "inference" in each["tags"]}
    return bodies


def test_a_keys_file_guards_every_inference_route(serve):
    check_keys(serve(Handle()).http, openapi.document(), "sk-alice", "admin")


def test_each_refusal_is_counted_by_its_reason_and_a_control_route_names_the_admin_key(serve):
    server = serve(Handle())
    server.http.get("/v1/models")
    server.http.get("/v1/models", headers=key("admin"))
    assert "MUNTIN_ADMIN_KEY" in server.http.get("/v1/config", headers=key("sk-alice")).text
    assert server.refusals == [("", "missing"), ("", "unknown"), ("", "admin")]


def test_a_key_neither_sees_nor_uses_other_models(serve):
    handle = Handle()
    server = serve(handle)
    for secret, expected in ("sk-alice", ["m", "private"]), ("sk-bob", ["m"]):
        assert [card["id"] for card in server.http.get("/v1/models", headers=key(secret)).json()["data"]] == expected

    def answers(model):
        posted = [server.http.post(path, json=body, headers=key("sk-bob")) for path, body in bodies_for(model).items()]
        return [*posted, server.http.get(f"/v1/models/{model}", headers=key("sk-bob"))]

    for forbidden, absent in zip(answers("private"), answers("absent"), strict=True):
        assert forbidden.status_code == absent.status_code == 404
        assert forbidden.text.replace("private", "absent") == absent.text and "private" not in absent.text
    assert server.refusals == [("bob", "model")] * 12 and not handle.generations


def test_a_model_that_is_removed_during_a_call_reveals_no_other(serve):
    handle = Handle()
    handle.items = [no_such_model("m", known=["private"])]
    response = serve(handle).http.post("/v1/completions", json={"model": "m", "prompt": "Hi"}, headers=key("sk-bob"))
    assert response.status_code == 404 and "private" not in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["answered", "failed", "cancelled"])
def test_max_requests_counts_all_of_a_names_requests_until_they_end(serve, stream, ending):
    async def scenario():
        handle = HeldHandle()
        server = serve(handle)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(server.app.asgi), base_url="http://localhost")
        body = {"model": "m", "prompt": "Hi", "stream": stream}
        if ending == "failed":
            handle.items = [ApiError(500, "internal_error", "It failed.")]
        for _ in range(2):  # The second round needs the places of the first.
            handle.go.clear()
            assert (await http.post("/v1/completions", content="{", headers=key("sk-bob"))).status_code == 400
            held = []
            for secret in ("sk-bob", "sk-bob-new", "sk-alice"):
                held.append(asyncio.create_task(http.post("/v1/completions", json=body, headers=key(secret))))
                await handle.arrivals.get()
            for path, other in bodies_for("m").items():
                refused = await http.post(path, json=other, headers=key("sk-bob"))
                assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert (await http.get("/v1/models", headers=key("sk-bob"))).status_code == 200
            for task in held:
                task.cancel() if ending == "cancelled" else handle.go.set()
            await asyncio.wait(held)
        assert server.refusals == [("bob", "max_requests")] * 22

    asyncio.run(scenario())


def test_a_deployments_refusal_reaches_the_gateway_whole():
    refusal = KeyRefused(429, "max_requests", "Too many.", retry_after=1, reason="max_requests", key_name="bob")
    assert pickle.loads(pickle.dumps(refusal)) == refusal


def test_keys_of_the_environment_work_beside_the_file_and_are_named_by_position(serve, monkeypatch):
    monkeypatch.setenv("MUNTIN_API_KEYS", "first, second,sk-bob")
    handle = HeldHandle()
    handle.go.set()
    http = serve(handle).http
    for secret, name in ("first", "env-1"), ("second", "env-2"), ("sk-alice", "alice"), ("sk-bob", "bob"):
        assert http.post("/v1/completions", json={"model": "m", "prompt": "Hi"}, headers=key(secret)).is_success
        assert handle.arrivals.get_nowait().sender.key_name == name


def test_a_gateway_that_cannot_read_the_file_admits_nobody_and_says_so(serve, tmp_path):
    server = serve(Handle(), keys_file=str(tmp_path / "absent.yaml"))
    for headers in ({}, key("sk-alice")):
        response = server.http.get("/v1/models", headers=headers)
        assert response.status_code == 401 and "cannot read its keys_file" in response.text
    assert server.http.get("/dashboard/access").json()["api_key"] and server.monitor.keys_file_ok is False


def test_a_change_of_the_configuration_sets_moves_and_removes_the_file(serve, tmp_path):
    server = serve(Handle(), keys_file=None)
    (tmp_path / "other.yaml").write_text("- {name: carol, key: sk-carol}")
    for name, expected, is_ok in [
        ("keys.yaml", [401, 200, 401], True),
        ("absent.yaml", [401, 200, 401], False),
        ("other.yaml", [401, 401, 200], True),
        (None, [200, 200, 200], None),
    ]:
        server.app.configure(parse({"models": MODELS, "keys_file": name and str(tmp_path / name)}))
        statuses = [server.http.get("/v1/models", headers=key(each)).status_code for each in ("", "sk-bob", "sk-carol")]
        assert (statuses, server.monitor.keys_file_ok) == (expected, is_ok)


@pytest.mark.parametrize(("each", "whole"), [([None], None), ([True, True], True), ([True, False, None], False)])
def test_the_clusters_keys_file_is_good_only_if_every_gateways_is(each, whole):
    loads = [GatewayLoad(requests={}, body_bytes=0, keys_file_ok=is_ok) for is_ok in each]
    assert ClusterTraffic(Tallies(), loads).keys_file_ok is whole

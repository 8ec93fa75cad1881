"""An adapter's name as `model`: which group gets the request, and what happens while adapters come and go."""

import json

import pytest
import yaml

from cluster.http import metrics
from cluster.http.model_cards import KnownFacts
from cluster.serving.pooling_reply import PART_TOKENS
from tests.support.api import requests
from tests.support.pooling_models import write_pooling
from tests.support.stand_in_deployment import StandInGroup, stand_in_server, until

pytestmark = pytest.mark.anyio

COMPLETE = "/v1/completions"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("llama")


def ask(server, model="sql", **fields):
    return server.post(COMPLETE, **{"model": model, "prompt": [1, 2], "max_tokens": 2} | fields)


async def test_every_route_sends_an_adapter_only_to_a_group_that_holds_it_and_echoes_its_name(folder):
    without, holder = StandInGroup("a"), StandInGroup("b", adapters={"sql": "key"})
    async with stand_in_server(folder, without, holder, adapters=["sql"]) as server:
        for path, body in requests("Hi", "sql", most=2).items():
            assert (await server.post(path, **body)).json()["model"] == "sql"
        assert [request.adapter for request in holder.requests] == ["key"] * 4 and not without.requests
        assert (await server.post("/tokenize", model="sql", prompt="Hi")).status_code == 200
        assert (await ask(server, "m")).json()["model"] == "m"
        assert [request.adapter for request in [*without.requests, *holder.requests]].count(None) == 1

        figures = await server.traffic.read(with_history=False)
        text = metrics.write(["m"], 1, figures, None, targets=server.app._models.targets.values())
        assert 'muntin_adapter_requests_total{adapter="sql",model="m",outcome="length"} 4.0' in text
        assert 'muntin_requests_total{model="m",outcome="length"} 5.0' in text


async def test_an_embedder_takes_an_adapter_too(tmp_path):
    group = StandInGroup("g", adapters={"legal": "key"})
    async with stand_in_server(write_pooling("bert", tmp_path), group, adapters=["legal"]) as server:
        assert (await server.post("/v1/embeddings", model="legal", input="a")).json()["model"] == "legal"
        assert group.requests[0].adapter == "key"


async def test_a_large_embedding_request_ends_on_the_adapters_weights_that_it_began_with(tmp_path):
    group = StandInGroup("g", adapters={"legal": "old"}, allowance=0)
    async with stand_in_server(write_pooling("bert", tmp_path), group, adapters=["legal"]) as server:
        inputs = [[2, *[5] * 62, 3]] * (PART_TOKENS // 64 * 20)
        posted = server.post("/v1/embeddings", model="legal", input=inputs)
        await until(lambda: group.open == 20)
        group.adapters = {"legal": "new"}
        server.route(group)
        await until(lambda: server.service.replicas._connections["g"].route.adapters == group.adapters)
        group.allowance = 10**9
        response = await posted
        assert len(response.json()["data"]) == len(inputs)
        assert {request.adapter for request in group.requests} == {"old"}


async def test_a_refusal_names_the_adapter_that_was_asked_for_and_not_its_base(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    async with stand_in_server(write_pooling("bert", tmp_path), adapters=["legal"]) as server:
        for path in "/tokenize", "/v1/messages/count_tokens", "/v1/chat/completions":
            response = await server.post(path, model="legal", **chat)
            assert response.json()["error"]["message"].startswith("Model 'legal' is an embedding model")
        server.service._queue.limit = 0
        response = await server.post("/v1/embeddings", model="legal", input="a")
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert response.json()["error"]["message"].startswith("Model 'legal' has no room in its queue")


async def test_a_conversation_draws_only_the_same_adapter_to_its_replica(folder):
    groups = [StandInGroup(name, adapters={"sql": "key"}) for name in "ab"]
    async with stand_in_server(folder, *groups, adapters=["sql"]) as server:
        turns = [("m", 20), ("m", 25), ("sql", 30), ("sql", 35), ("m", 40)]
        replies = [await ask(server, model, prompt=list(range(length))) for model, length in turns]
        assert [reply.headers["x-muntin-replica"] for reply in replies] == ["a", "a", "b", "b", "a"]


@pytest.mark.parametrize(
    ("outcome", "status", "words"),
    [("loads", 200, "sql"), ("fails", 503, "no such file"), ("removed", 404, "'sql' has been removed")],
)
async def test_a_request_loads_the_base_and_waits_for_its_adapter(folder, outcome, status, words):
    group = StandInGroup("g")
    async with stand_in_server(folder, adapters=["sql"]) as server:
        waiting = ask(server)
        await until(lambda: server.loads)
        server.route(group)
        assert (await ask(server, "m")).status_code == 200 and not waiting.done()
        group.adapters = {"sql": "key"} if outcome == "loads" else {}
        if outcome == "removed":
            server.configure(adapters=[])
        server.route(group, faults={"sql": "no such file"} if outcome == "fails" else {"other": "broken"})
        response = await waiting
        assert response.status_code == status and words in response.text
        server.controller_hangs = True  # The base goes on serving without it.
        assert (await ask(server, "m")).status_code == 200


async def test_an_adapter_that_one_replica_lacks_leaves_that_replica_its_conversations(folder):
    groups = [StandInGroup(name, adapters={"sql": "key"} if name != "b" else {}) for name in "abc"]
    async with stand_in_server(folder, *groups, adapters=["sql"]) as server:
        turns = [("m", [9] * 20), ("m", [7] * 20), ("m", [6] * 20), ("sql", [8] * 20), ("m", [5] * 20), ("m", [7] * 30)]
        replies = [await ask(server, model, prompt=prompt) for model, prompt in turns]
        assert replies[1].headers["x-muntin-replica"] == replies[-1].headers["x-muntin-replica"] == "b"


async def test_a_request_that_waits_for_its_adapter_follows_a_change_of_the_base(folder):
    async with stand_in_server(folder, StandInGroup("old"), adapters=["sql"], load_timeout=5) as server:
        await until(lambda: server.service.replicas.has_groups)
        waiting = ask(server)
        await until(lambda: server.service._queue.taken)
        server.replace_service()
        server.route(StandInGroup("new", adapters={"sql": "key"}))
        assert (await waiting).headers.get("x-muntin-replica") == "new"


async def test_the_wait_for_an_adapter_is_bounded(folder):
    async with stand_in_server(folder, StandInGroup("g"), adapters=["sql"], load_timeout=0.1) as server:
        response = await ask(server)
        assert response.status_code == 503 and "within load_timeout" in response.text


async def test_a_group_that_has_just_dropped_the_key_is_asked_again_with_the_new_one(folder):
    group = StandInGroup("g", adapters={"sql": "old"})
    group.dropped_keys = {"old"}
    async with stand_in_server(folder, group, adapters=["sql"]) as server:
        waiting = ask(server)
        await until(lambda: group.requests)
        group.adapters = {"sql": "new"}
        server.route(group)
        assert (await waiting).status_code == 200 and group.requests[-1].adapter == "new"


@pytest.mark.parametrize("key", ["same", "other"])
@pytest.mark.parametrize("lost", ["group", "deployment"])
async def test_a_reply_goes_on_only_with_the_adapter_that_it_began_with(folder, lost, key):
    first, second = StandInGroup("a", adapters={"sql": "same"}, allowance=0), StandInGroup("b", adapters={"sql": key})
    async with stand_in_server(folder, first, adapters=["sql"]) as server:
        streaming = ask(server, stream=True, max_tokens=3)
        await until(lambda: server.total("generated_tokens"))
        server.route(second)
        first.die() if lost == "group" else server.lose_deployment()
        events = [line.removeprefix("data: ") for line in (await streaming).text.split("\n\n") if line]
        if key == "same":
            assert events[-1] == "[DONE]" and [(r.adapter, r.generated) for r in second.requests] == [("same", (40,))]
        else:
            assert "'sql' is unavailable: its weights were replaced" in json.loads(events[-1])["error"]["message"]
            assert not second.requests


async def test_a_key_is_granted_each_name_apart_and_a_control_route_takes_only_the_base(folder, tmp_path):
    keys = [{"name": name, "key": f"sk-{name}", "models": [name]} for name in ("m", "sql")]
    (file := tmp_path / "keys.yaml").write_text(yaml.safe_dump(keys))
    group = StandInGroup("g", adapters={"sql": "key"})
    async with stand_in_server(folder, group, adapters=["sql"], keys_file=str(file)) as server:
        for own, other in ("m", "sql"), ("sql", "m"):
            headers = {"x-api-key": f"sk-{own}"}
            assert [(await ask(server, name, headers=headers)).status_code for name in (own, other)] == [200, 404]
            (card,) = (await server.http.get("/v1/models", headers=headers)).json()["data"]
            assert (card["id"], card.get("parent")) == (own, None)
        response = await server.post("/v1/models/unload", model="sql")
        assert response.status_code == 400 and "its base model, 'm'" in response.text


async def test_cards_list_adapters_and_facts_and_do_not_wait_for_a_controller_that_hangs(folder):
    async def cards():
        listed = (await server.http.get("/v1/models")).json()["data"]
        return [(card["id"], card.get("parent"), card["task"], card["max_model_len"]) for card in listed]

    async with stand_in_server(folder, adapters=["sql"]) as server:
        length = server._source.description.max_length
        assert await cards() == [("m", None, "generate", length), ("sql", "m", "generate", length)]
        server.controller_hangs = True
        assert (await server.http.get("/v1/models/sql")).json()["max_model_len"] == length
        assert await KnownFacts(server).read() == {}

"""The way of a request to an embedder or a reranker, from its body to stand-in groups and back."""

import base64
import json
import logging
import time
from functools import cache

import numpy as np
import pytest
from pydantic import TypeAdapter

from cluster.http import traffic_reports
from cluster.http.pooling import RERANK_PATHS
from cluster.http.protocols import shapes
from cluster.http.protocols.pooling_replies import write_embeddings
from cluster.http.protocols.pooling_requests import EmbeddingsBody
from cluster.serving.pooling_reply import PART_TOKENS
from tests.support.pooling_models import text_of, write_pooling
from tests.support.stand_in_deployment import StandInGroup, stand_in_server, summary_of, until

pytestmark = pytest.mark.anyio

EMBED = "/v1/embeddings"
PARTS = 40
CORPUS = [[2, 5 + index % 200, 5 + index // 200, *[9] * 252, 3] for index in range(PARTS * PART_TOKENS // 256)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_pooling(name, tmp_path_factory.mktemp(name)))


def vectors(response):
    assert response.status_code == 200, response.text
    reply = TypeAdapter(shapes.EmbeddingList).validate_json(response.content, extra="forbid")
    assert [entry["index"] for entry in reply["data"]] == list(range(len(reply["data"])))
    return [entry["embedding"] for entry in reply["data"]]


def test_a_float32_reads_back_exactly_from_at_most_nine_digits_and_from_base64():
    values = np.random.default_rng(0).integers(0, 2**32, (200, 50), np.uint32).view(np.float32)
    values = np.where(np.isfinite(values), values, np.float32(0))

    def written(values, encoding_format):
        body = EmbeddingsBody(model='m"', input="a", encoding_format=encoding_format)
        return [entry["embedding"] for entry in json.loads(write_embeddings(body, "id", values, 1))["data"]]

    np.testing.assert_array_equal(np.array(written(values, "float"), np.float32), values)
    assert b"".join(map(base64.b64decode, written(values[:, :7], "base64"))) == values[:, :7].tobytes()
    assert written(np.array([[0.1, -0.0123456789]], np.float32), "float") == [[0.100000001, -0.0123456791]]


async def test_each_form_of_input_is_embedded_and_counted(folder_of):
    async with stand_in_server(folder_of("bert"), StandInGroup("g")) as server:
        for one in "the", ["the"], [2, 5, 3], [[2, 5, 3]]:
            response = await server.post(EMBED, input=one, user="u")
            assert vectors(response) == [summary_of([2, 5, 3])]
            assert response.json()["usage"] == {"prompt_tokens": 3, "total_tokens": 3}
            assert (response.headers["x-muntin-ignored"], response.headers["x-muntin-replica"]) == ("user", "g")
        assert (await server.post("/tokenize", prompt="the")).json()["tokens"] == [2, 5, 3]
        assert (await server.post("/detokenize", tokens=[5])).json() == {"prompt": "the"}


@pytest.mark.parametrize("path", RERANK_PATHS)
async def test_documents_come_best_first_and_ties_keep_their_order(folder_of, path):
    group = StandInGroup("g")
    group.pool = lambda ids: [len(ids) - 6]
    documents = ["a", {"text": "a a a", "id": 7}, *["a a"] * 30]
    async with stand_in_server(folder_of("bert_reranker"), group) as server:
        response = await server.post(path, query="a", documents=documents)
        results = TypeAdapter(shapes.Ranking).validate_json(response.content, extra="forbid")["results"]
        assert [result["index"] for result in results] == [*range(1, 32), 0]
        assert results[1] == {"index": 2, "relevance_score": 0.5}
        assert response.headers["x-muntin-ignored"] == "documents.1.id"
        best = await server.post(path, query="a", documents=documents, top_n=1, return_documents=True)
        assert [result["document"] for result in best.json()["results"]] == [{"text": "a a a"}]


async def test_a_bad_body_is_refused_by_its_field_and_loads_nothing(folder_of):
    rerank = {"query": "a", "documents": ["b"]}
    async with stand_in_server(folder_of("bert")) as server:
        for path, body, field in [
            (EMBED, {"input": []}, "input"),
            (EMBED, {"input": ["a"] * 2049}, "input"),
            (EMBED, {"input": ["a", 1]}, "input.1"),
            (EMBED, {"input": [*["a"] * 2000, text_of(300)]}, "input.2000"),
            (EMBED, {"input": "a", "dimension": 3}, "dimension"),
            (EMBED, {"input": "a", "normalize": False}, "normalize"),
            (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
            (EMBED, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
            (EMBED, {"input": "\ud800"}, None),
            ("/rerank", rerank | {"documents": []}, "documents"),
            ("/rerank", rerank | {"documents": ["b"] * 2049}, "documents"),
            ("/rerank", rerank | {"documents": ["b", {"title": "c"}]}, "documents.1.text"),
            ("/rerank", rerank | {"query": " "}, "query"),
            ("/rerank", rerank | {"rank_fields": ["title"]}, "rank_fields"),
            ("/rerank", rerank | {"top_k": 1}, "top_k"),
        ]:
            response = await server.http.post(path, content=json.dumps({"model": "m"} | body))
            assert (response.status_code, response.json()["error"]["param"]) == (400, field)
        assert not server.loads


@pytest.mark.parametrize(
    ("name", "right"), [("bert", EMBED), ("bert_reranker", "/v1/rerank"), ("llama", "/v1/chat/completions")]
)
async def test_a_model_on_the_wrong_route_is_told_the_right_one_and_is_not_loaded(folder_of, tiny, name, right):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies = {EMBED: {"input": "a"}, "/v1/rerank": {"query": "a", "documents": ["b"]}}
    if name != "llama":
        bodies |= {"/v1/completions": {"prompt": "a", "stream": True}, "/v1/responses": {"input": "a"}}
        bodies |= {"/v1/chat/completions": chat, "/v1/messages": chat | {"max_tokens": 1}, "/tokenize": chat}
    bodies.pop(right, None)
    async with stand_in_server(tiny(name) if name == "llama" else folder_of(name)) as server:
        for path, body in bodies.items():
            response = await server.post(path, **body)
            assert response.status_code == 400 and f"call it on {right}" in response.text
        assert not server.loads


async def test_a_large_request_spreads_over_the_replicas_which_finish_it_as_they_drain(folder_of):
    groups = [StandInGroup(name, allowance=0) for name in "ab"]
    async with stand_in_server(folder_of("bert"), *groups) as server:
        posted = server.post(EMBED, input=CORPUS)
        await until(lambda: sum(group.open for group in groups) == PARTS)
        assert [len(group.requests) for group in groups] == [PARTS // 2] * 2
        assert {request.total_tokens for request in groups[0].requests} == {PARTS * PART_TOKENS}
        server.route()
        await until(lambda: not server.service.replicas.has_groups)
        for group in groups:
            group.allowance = PARTS
        assert vectors(await posted) == list(map(summary_of, CORPUS))
        assert sum(len(group.requests) for group in groups) == PARTS


async def test_a_client_that_leaves_cancels_its_parts_and_what_was_done_is_counted(folder_of):
    group = StandInGroup("g", allowance=2)
    async with stand_in_server(folder_of("bert"), group) as server:
        posted = server.post(EMBED, input=CORPUS)
        await until(lambda: len(group.requests) == PARTS and server.total("prompt_tokens") == 2 * PART_TOKENS)
        posted.cancel()
        await until(lambda: not group.open and server.total("requests:cancelled"))
        assert (len(group.requests), server.total("prompt_tokens")) == (PARTS, 2 * PART_TOKENS)
        assert not server.service._queue.taken


@pytest.mark.parametrize("weights", ["same", "other"])
@pytest.mark.parametrize("lost", ["group", "deployment"])
async def test_after_a_loss_only_the_rest_is_computed_and_only_with_the_same_weights(folder_of, lost, weights):
    first, second = StandInGroup("a", allowance=3), StandInGroup("b", weights)
    async with stand_in_server(folder_of("bert"), first) as server:
        posted = server.post(EMBED, input=CORPUS)
        await until(lambda: len(first.requests) == PARTS and server.total("prompt_tokens") == 3 * PART_TOKENS)
        server.route(second)
        first.die() if lost == "group" else server.lose_deployment()
        response = await posted
        if weights == "same":
            assert vectors(response) == list(map(summary_of, CORPUS)) and len(second.requests) == PARTS - 3
            assert response.json()["usage"]["total_tokens"] == server.total("prompt_tokens") == PARTS * PART_TOKENS
        else:
            assert response.status_code == 503 and "weights were replaced" in response.text and not second.requests


async def test_a_result_that_is_not_finite_fails_the_request_with_its_index(folder_of):
    group = StandInGroup("g")
    group.pool = lambda ids: [np.nan if ids == CORPUS[21] else 0]
    async with stand_in_server(folder_of("bert"), group) as server:
        response = await server.post(EMBED, input=CORPUS)
        assert response.status_code == 500 and "input 21 is not finite" in response.text
        await until(lambda: not group.open)


async def test_large_requests_fill_the_queue_by_their_inputs(folder_of):
    group = StandInGroup("g", allowance=0)
    async with stand_in_server(folder_of("bert"), group) as server:
        await until(lambda: server.service.replicas.has_groups)
        server.service._queue.limit = 3
        held = server.post(EMBED, input=["a"] * 64)
        await until(lambda: group.open)
        refused = await server.post(EMBED, input=["a"] * 33)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        group.allowance = 1
        assert len(vectors(await held)) == 64


async def test_the_figures_and_the_log_have_no_first_token_and_no_decode(folder_of, caplog):
    caplog.set_level(logging.INFO, "muntin")
    async with stand_in_server(folder_of("bert"), StandInGroup("g")) as server:
        reply = (await server.post(EMBED, input=CORPUS)).json()
        figures = await server.traffic.read(with_history=True)
    timed = {figure.removesuffix(":sum") for _, figure in figures.tallies.totals if figure.endswith(":sum")}
    assert timed == {"request_duration_seconds", *(f"request_{p}_time_seconds" for p in ("load", "queue", "prefill"))}
    assert (server.total("requests:stop"), server.total("generated_tokens")) == (1, 0)
    traffic = traffic_reports.model_traffic(figures, ["m"], time.time())["m"]
    assert traffic["tokens_per_second"] > 0
    assert traffic["time_to_first_token_seconds"] is traffic["time_per_output_token_seconds"] is None
    (line,) = [message for message in caplog.messages if reply["id"] in message]
    fields = dict(field.split("=") for field in line.split()[1:])
    assert list(fields)[2:] == ["outcome", "seconds", "prompt_tokens", "replica", "load", "queue", "prefill"]
    parts = sum(float(fields[phase]) for phase in ("load", "queue", "prefill"))
    assert parts == pytest.approx(float(fields["seconds"]), abs=0.003)

"""Clients that leave, do not read, wait, or come all at once."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from benchmarks.crowd import crowd
from tests.support.api import GENERATING, raw_request, requests
from tests.support.client import wait_for
from tests.support.models import GPT_NEO, SMOLLM
from tests.support.reciter import RECITER


def pools(client, model=GPT_NEO):
    report = client.cache(model)
    (replica,) = report["replicas"]
    assert sum(replica["full"].values()) == report["geometry"]["num_pages"]
    assert sum(replica["swa"].values()) == report["geometry"]["num_swa_pages"]
    return replica


def holds_nothing(client, model=GPT_NEO):
    replica = pools(client, model)
    return (replica["running"] + replica["waiting"], replica["full"]["locked"], replica["swa"]["locked"]) == (0, 0, 0)


@pytest.mark.slow
def test_a_long_generation_holds_only_its_window(client):
    stream, seen = client.stream(GPT_NEO, [11] * 40, 1900).begun(), []
    wait_for(lambda: seen.append(pools(client)) or not stream.is_alive(), pause=0.2)
    stream.finish()
    assert max(replica["full"]["locked"] for replica in seen) > 3 * 16
    assert max(replica["swa"]["locked"] for replica in seen) <= 256 // 16 + 2
    assert holds_nothing(client)


def send(ray, path, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", ray.port))
    connection.sendall(raw_request(path, body))
    return connection


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", GENERATING)
def test_a_client_that_disconnects_ends_all_its_choices_and_frees_their_pages(client, ray, path, stream):
    before = pools(client, SMOLLM)["full"]["cached"]
    options = {"ignore_eos": True, "stream": stream} | ({"n": 3} if "completions" in path else {})
    with send(ray, path, requests("Hi", most=4000)[path] | options):
        wait_for(lambda: pools(client, SMOLLM)["running"] == options.get("n", 1))
    wait_for(lambda: holds_nothing(client, SMOLLM))
    assert pools(client, SMOLLM)["full"]["cached"] - before < 2000 // 16


def test_a_client_that_disconnects_does_not_disturb_one_that_came_after_it(client, ray):
    """One call fetches the tokens of both. If it went with the first request, the group would pass for lost."""
    wait_for(lambda: holds_nothing(client, SMOLLM))
    with send(ray, path := "/v1/completions", requests("Hi", most=4000)[path] | {"ignore_eos": True}):
        wait_for(lambda: pools(client, SMOLLM)["running"])
        neighbour = client.stream(SMOLLM, "Once", 100).begun()
    wait_for(lambda: not neighbour.is_alive() or not client.is_healthy())
    assert client.is_healthy() and len(neighbour.finish()) == 100


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(client, ray):
    client.load(RECITER)
    options = {"stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "n": 2}
    with send(ray, path := "/v1/chat/completions", requests("Hi", RECITER, 2500)[path] | options) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: holds_nothing(client, RECITER))
        assert len(client.stream(RECITER, "Hi", 50).finish()) == 50
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        data = connection.makefile("rb").read()
    assert len(data) > 4 << 20 and data.count(b'"top_logprobs"') == 5000 and b"data: [DONE]" in data


@pytest.mark.slow
def test_control_routes_answer_behind_open_streams_and_a_full_queue_says_when_to_retry(client, ray):
    body = {"model": SMOLLM, "prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with ExitStack() as open_streams:
        for n in [1] * 128 + [128] * 15:
            open_streams.enter_context(send(ray, "/v1/completions", body | {"n": n}))
        wait_for(lambda: (replica := pools(client, SMOLLM))["running"] + replica["waiting"] == 2048, pause=0.2)
        for path, request in requests("Hi").items():
            response = client.http.post(path, json=request)
            assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
            assert int(response.headers["retry-after"]) > 0
        assert client.is_healthy() and client.load(RECITER)[0]["state"] == "ready"
        assert client.rebuild(SMOLLM, max_prefill_length=256, dry_run=True)[0] == 200
        assert len(client.stream(RECITER, "Hi", 5).finish()) == 5
    wait_for(lambda: holds_nothing(client, SMOLLM))
    assert client.complete(SMOLLM, "Hi")


def test_health_answers_beside_a_crowd_on_another_route_which_is_answered_in_full(client, ray):
    with ExitStack() as stack:
        waiting = [stack.enter_context(send(ray, "/tokenize", {"model": "none", "prompt": ""})) for _ in range(400)]
        assert client.is_healthy()
        assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.1 404"}


@pytest.mark.slow
def test_512_clients_at_once_all_get_a_reply_and_leave_no_page_locked(client):
    result = crowd(client.url, SMOLLM, 512, tokens=2)
    assert result.statuses == {200: 512} and result.health.keys() == {200}
    assert holds_nothing(client, SMOLLM)


@pytest.mark.slow
def test_a_grammar_and_a_prompts_scores_go_on_in_the_next_group_when_one_is_killed(client, sdk):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 60, "maxItems": 60}
    form = {"type": "json_schema", "json_schema": {"name": "colours", "schema": schema}}
    guided = sdk.chat.completions.create(
        **requests("Hi", most=1000)["/v1/chat/completions"], response_format=form, stream=True
    )
    prompt, text, scored = [1000 + index % 90 for index in range(3000)], next(guided).choices[0].delta.content, []
    body = {"model": SMOLLM, "prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0, "stream": True}
    (group,) = client.model(SMOLLM)["replicas"]
    with client.http.stream("POST", "/v1/completions", json=body) as response:
        for line in (line for line in response.iter_lines() if line.startswith("data: {")):
            logprobs = json.loads(line[6:])["choices"][0]["logprobs"] or {"tokens": [], "token_logprobs": []}
            if not scored:
                assert 0 < len(logprobs["tokens"]) < 3000 and pools(client, SMOLLM)["running"] == 2
                os.kill(group["pids"][0], signal.SIGKILL)
            scored += logprobs["token_logprobs"]
    assert len(json.loads(text + "".join(chunk.choices[0].delta.content for chunk in guided))) == 60
    calm = client.post("/v1/completions", **body | {"stream": False})["choices"][0]["logprobs"]["token_logprobs"]
    assert scored[1:] == pytest.approx(calm[1:], abs=0.3) and client.model(SMOLLM)["replicas"][0]["id"] != group["id"]


@pytest.mark.slow
def test_a_stream_that_waits_for_a_load_gets_keep_alives_and_then_its_reply(client, ray, sdk, claude):
    client.load(RECITER)
    client.unload(RECITER)
    controller, bodies = client.get("/v1/cluster")["controller"]["pid"], requests("Hi", RECITER, 20)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        os.kill(controller, signal.SIGSTOP)
        try:
            through_sdks = [
                pool.submit(sdk.chat.completions.create, **bodies["/v1/chat/completions"], stream=True),
                pool.submit(sdk.responses.create, **bodies["/v1/responses"], stream=True),
                pool.submit(claude.messages.create, **bodies["/v1/messages"], stream=True),
            ]
            raw = stack.enter_context(
                client.http.stream("POST", "/v1/completions", json=bodies["/v1/completions"] | {"stream": True})
            )
            lines = raw.iter_lines()
            assert (raw.status_code, next(lines)) == (200, ": keep-alive")
            chat, response, message = (opened.result() for opened in through_sdks)
        finally:
            os.kill(controller, signal.SIGCONT)
        assert "data: [DONE]" in list(lines)
        assert list(chat)[-1].choices[0].finish_reason == "stop"
        assert (list(response)[-1].type, list(message)[-1].type) == ("response.completed", "message_stop")

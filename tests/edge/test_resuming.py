"""A reply whose deployment is lost continues on the next, and the client sees the same reply."""

import asyncio
import json
from random import Random
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from cluster.http import inference, models
from cluster.serving import reply as replies
from cluster.serving.model import ServedModel
from cluster.serving.reply import Reply
from tests.support.gateway import gateway
from tests.support.parsers import write_family
from workers.messages import FinishReason, Logprobs, RequestOutput
from workers.rpc.client import PeerLost

TEXT = (
    "<think>\nÉcoute, 日本 is 🙂.</think>\n\nIt is nearly STOP, or STOP.\n"
    '<tool_call>\n{"name": "clock", "arguments": {"city": "Zürich"}}\n</tool_call>'
)
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
BODIES = {
    "tools": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "n": 3}),
    "stop": ("/v1/completions", {"prompt": "Hi", "stop": "STOP.", "n": 2}),
    "scores": ("/v1/completions", {"prompt": "Hello there", "echo": True, "logprobs": 1}),
}


class Deployments:
    """Stands in for a model's deployments, with the real `Reply`. Each is lost after the next of `lives` deltas.

    A step drafts `drafts` tokens, and its position decides how many of them are right.
    """

    def __init__(self, model, lives, seed=0, drafts=4):
        self.drafts = drafts
        self.model, self.lives, self.luck = model, list(lives), Random(seed)
        self.script = model.tokenizer.backend.encode(TEXT, add_special_tokens=False).ids

    async def connect(self, seconds):
        return True

    async def stream(self, message):
        generation, progress = message.call
        life = self.lives.pop(0) if self.lives else None
        reply = Reply(self.model, generation, self.model._build_tasks(generation))
        if progress:
            reply.catch_up(progress)
        deltas = [delta async for delta in reply.run(SimpleNamespace(generate=self._generate))]
        for delta in deltas[:life]:
            yield delta
        raise PeerLost

    async def _generate(self, request, whereabouts):
        def score(position):
            return Logprobs(-position / 8, ())

        for position in range(request.score_from or len(request.prompt), len(request.prompt)):
            yield RequestOutput("", [], [], 0, None, (score(position),))
            await asyncio.sleep(0)
        stop = len(request.generated)
        while (start := stop) < len(self.script):
            stop = min(start + 1 + Random(start).randint(0, self.drafts), len(self.script))
            scores = [] if request.sampling.logprobs is None else [*map(score, range(start, stop))]
            finish = FinishReason.LENGTH if stop == len(self.script) else None
            output = RequestOutput("", self.script[start:stop], scores, 0, finish, accepted_drafts=stop - start - 1)
            output.rejected_drafts = self.drafts - output.accepted_drafts
            yield output
            for _ in range(self.luck.randrange(3)):
                await asyncio.sleep(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ServedModel(write_family("qwen3", tmp_path_factory.mktemp("qwen3")), vocabulary=400, max_length=4096)


def streamed(deployments, path, body):
    """Return what a client has once it has joined the chunks of each choice, and the number of resumes."""
    body = body | {"model": "m", "max_tokens": 1000, "stream": True, "stream_options": {"include_usage": True}}
    with TestClient(gateway(deployments)) as http:
        lines = http.post(path, json=body).text.splitlines()
        (resumes,) = (line for line in http.get("/metrics").text.splitlines() if line.startswith("muntin_resumed"))
    joined = {}

    def join(value, at):
        if isinstance(value, dict):
            for key in value.keys() - {"id", "index"}:
                join(value[key], f"{at}.{key}")
        elif at.endswith("tool_calls"):
            for call in value:
                join(call, f"{at}.{call['index']}")
        elif value:
            joined[at] = joined[at] + value if at in joined else value

    for chunk in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
        for choice in chunk.get("choices", ()):
            join(choice, str(choice["index"]))
        join({key: chunk.get(key) for key in ("usage", "error")}, "")
    return joined, float(resumes.split()[-1])


@pytest.mark.parametrize("name", BODIES)
def test_a_stream_is_the_same_however_many_tokens_a_step_makes(model, name):
    plain, _ = streamed(Deployments(model, lives=[], drafts=0), *BODIES[name])
    for drafts in (1, 4, 31):
        drafted, _ = streamed(Deployments(model, lives=[], drafts=drafts), *BODIES[name])
        accepted = drafted.pop(".usage.completion_tokens_details.accepted_prediction_tokens")
        assert drafted.pop(".usage.completion_tokens_details.rejected_prediction_tokens")
        assert drafted == plain and accepted < plain[".usage.completion_tokens"]


@pytest.mark.parametrize("name", BODIES)
def test_a_stream_is_the_same_wherever_its_deployments_are_lost(model, name):
    undisturbed, _ = streamed(Deployments(model, lives=[]), *BODIES[name])
    assert "Zürich" in str(undisturbed) or undisturbed["0.stop_reason"] == "STOP."
    for seed in range(15):
        lives = [Random(seed).randrange(8), *Random(seed).choices(range(25), k=models.MAX_DEPLOYMENT_LOSSES - 2)]
        disturbed, resumes = streamed(Deployments(model, lives, seed), *BODIES[name])
        assert disturbed == undisturbed and resumes, seed


@pytest.mark.parametrize("name", BODIES)
def test_a_large_unstreamed_reply_travels_in_pieces_and_is_the_same_wherever_they_are_lost(model, name, monkeypatch):
    def whole(deployments):
        path, body = BODIES[name]
        with TestClient(gateway(deployments)) as http:
            reply = http.post(path, json=body | {"model": "m", "max_tokens": 1000}).json()
        for choice in reply["choices"]:
            for call in choice.get("message", {}).get("tool_calls", ()):
                del call["id"]
        return reply["choices"], reply["usage"]

    in_one_piece = whole(Deployments(model, lives=[1, 0, 0, 0, 0]))
    monkeypatch.setattr(replies, "DELTA_ENTRIES", 5)
    monkeypatch.setattr(inference, "HEAVY_BYTES", 0)
    for seed in range(5):
        deployments = Deployments(model, lives=[1 + seed, 2], seed=seed)
        assert whole(deployments) == in_one_piece and not deployments.lives


def test_a_request_under_which_every_deployment_is_lost_ends_with_an_error(model):
    joined, resumes = streamed(Deployments(model, lives=[1] * 100), *BODIES["stop"])
    assert "stopped 5 times" in joined[".error.message"] and resumes == 4


def test_a_request_does_not_wait_for_ever_for_a_deployment():
    async def never(seconds):
        waits.append(seconds)
        return False

    waits = []
    with TestClient(gateway(SimpleNamespace(connect=never))) as http:
        for path in ("/v1/completions", "/tokenize"):
            assert http.post(path, json={"model": "m", "prompt": "Hi"}).status_code == 503
    assert sum(waits) == 2 * models.DEPLOYMENT_WAIT_SECONDS

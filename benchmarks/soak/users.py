"""The soak's clients. Every token and its log-probability is checked against transformers."""

import json
import random
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.soak.tally import Tally
from tests.support import oracle
from tests.support.client import PATIENCE, Client, completion
from tests.support.models import tokens
from tests.support.simulation import cost_of

LONGEST = 1024
WIDEST_WINDOW = 48
HELD_AFTER_TOKENS = 8
"""Where `RayCluster.holding_streams` holds a reply."""

DOCUMENTS = 12
"""Long prompts are cut from these, which together are several times what a device holds."""


class User:
    """Keeps one conversation with each model, across that model's evictions."""

    def __init__(self, client: Client, folders: dict[str, Path], tally: Tally, seed: str) -> None:
        self._client = client
        self._folders = folders
        self._tally = tally
        self._luck = random.Random(seed)
        self._tokenizers = {model: AutoTokenizer.from_pretrained(folder) for model, folder in folders.items()}
        self._histories: dict[str, list] = {model: [] for model in folders}
        self.streaming_from: str | None = None  # the model, while a reply that is long enough to be held has begun

    def act(self, model: str) -> None:
        converse = self._chat if self._tokenizers[model].chat_template else self._continue
        self._luck.choice([converse, converse, self._ask_about_a_document, self._hang_up])(model)

    def _chat(self, model: str) -> None:
        tokenizer = self._tokenizers[model]
        messages = self._histories[model]
        messages.append({"role": "user", "content": "".join(self._luck.choices("abcdefg ", k=40))})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = self._ask(model, prompt, self._luck.randrange(1, 40), messages=messages)
        messages.append({"role": "assistant", "content": tokenizer.decode(reply)[:100]})
        if len(prompt) > LONGEST - 400:
            messages.clear()

    def _continue(self, model: str) -> None:
        history = self._histories[model]
        history += tokens(self._luck.randrange(1, 60), self._luck.random())
        history += self._ask(model, history, self._luck.randrange(1, 150))
        if len(history) > LONGEST - 210:
            history.clear()

    def _ask_about_a_document(self, model: str) -> None:
        self._ask(model, self._document() + tokens(10, self._luck.random()), self._luck.randrange(1, 200))

    def _hang_up(self, model: str) -> None:
        self._ask(model, self._document(), 200, hang_up_after=self._luck.randrange(1, 50))

    def _document(self) -> list[int]:
        return tokens(800, self._luck.randrange(DOCUMENTS))[: self._luck.choice([800, 800, 600])]

    def _ask(
        self, model: str, prompt: list[int], count: int, hang_up_after: int | None = None, messages=None
    ) -> list[int]:
        sampling = {"temperature": self._luck.choice([0, 1]), "seed": self._luck.randrange(1 << 30)}
        body = completion(model, prompt, count, stream=True, stream_options={"include_usage": True}, **sampling)
        body |= {"logprobs": 0, "cache_salt": self._luck.choice(["", "", "", "other"])}
        if messages:
            del body["prompt"]
            body |= {"messages": messages, "logprobs": True}
        try:
            reply, scores = self._stream(body, hang_up_after)
        except Exception as error:
            self._tally.problem("lost reply", f"{model}: {error!r}")
            return []
        finally:
            self.streaming_from = None
        try:
            oracle.check(self._folders[model], prompt, reply, scores, **sampling)
        except AssertionError as error:
            self._tally.problem("wrong reply", f"{error} in answer to {json.dumps(body)}")
        self._tally.count("replies cut off by their client" if hang_up_after else "replies")
        self._tally.count("tokens checked", len(reply))
        return reply

    def _stream(self, body: dict, hang_up_after: int | None) -> tuple[list[int], list[float]]:
        reply = []
        scores = []
        usage = None
        deadline = time.monotonic() + PATIENCE
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        with self._client.http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                chunk = json.loads(line[5:]) if line.startswith("data: {") else {"choices": []}
                assert "error" not in chunk, chunk
                assert time.monotonic() < deadline, f"it took over {PATIENCE} s"
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    reply += choice.get("token_ids") or []
                    logprobs = choice.get("logprobs") or {}
                    scores += logprobs.get("token_logprobs") or [t["logprob"] for t in logprobs.get("content") or []]
                if reply and (hang_up_after or body["max_tokens"]) > HELD_AFTER_TOKENS:
                    self.streaming_from = body["model"]
                if hang_up_after and len(reply) >= hang_up_after:
                    return reply, scores
        assert usage and len(reply) == body["max_tokens"], f"{len(reply)} of {body['max_tokens']} tokens came"
        self._tally.count("prompt tokens", usage["prompt_tokens"])
        self._tally.count("prompt tokens cached", usage["prompt_tokens_details"]["cached_tokens"])
        return reply, scores


class Resizer:
    """An operator who is never content with a cache's size. Some rebuilds are given too little time, to roll back."""

    def __init__(self, client: Client, tally: Tally, seed: str) -> None:
        self._client = client
        self._tally = tally
        self._luck = random.Random(seed)

    def act(self, model: str) -> None:
        luck = self._luck
        before = self._client.cache(model)
        if not before["replicas"]:
            return
        least = LONGEST // before["geometry"]["page_size"]
        pages = luck.randrange(least, 4 * least)
        fields = {"num_pages": pages, "max_prefill_length": luck.choice([32, 128, 512])}
        fields |= {"mode": luck.choice(["wait", "preempt"]), "timeout": luck.choice([0.005, *[60] * 7])}
        if before["geometry"]["num_swa_pages"]:
            fields["num_swa_pages"] = luck.randrange(min(pages, _floor(before)), pages + 1)
        _, reply = self._client.rebuild(model, **fields)
        self._tally.count(f"rebuilds {reply['status']}")
        expected = (before["revision"] + 1, pages) if reply["status"] == "ok" else _size(before)
        if reply["status"] not in ("ok", "rolled_back", "timeout") or _size(reply) != expected:
            self._tally.problem("rebuild", f"{fields} gave {reply}")


def _size(report: dict) -> tuple[int, int]:
    return report["revision"], report["geometry"]["num_pages"]


def _floor(report: dict) -> int:
    """Of the window pool, for a window of at most `WIDEST_WINDOW`."""
    size = report["geometry"]["page_size"]
    return cost_of(size, WIDEST_WINDOW, 0, 0).minimum(report["max_running_requests"], size)

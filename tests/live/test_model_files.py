"""Odd folders and a troubled hub, through `muntin serve`."""

import re
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from kvcache.dtype import DType
from tests.support import oracle, tokenizer_forms
from tests.support.client import Client, completion, wait_for
from tests.support.folders import edit_config, edit_json, with_own_head
from tests.support.launcher import launched, wait_until_ready
from tests.support.mock_hub import mock_hub
from tests.support.models import tokens
from tests.support.ray_cluster import family_of, free_port
from workers.kernels.selection import warm_up
from workers.model.folder import WEIGHTS_INDEX

pytestmark = pytest.mark.slow

LOAD_TIMEOUT = 20
CHAT = "{% for message in messages %}{{ message.content }}{% endfor %}"
TOKENIZERS = {
    "vocab": ("gpt2", tokenizer_forms.write_vocab_and_merges, {}),
    "sentencepiece": ("mistral", tokenizer_forms.write_sentencepiece, {}),
    "end-token": ("qwen3", tokenizer_forms.write_byte_level_json, {"eos_token": "<|stop|>"}),
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    for dtype in (DType.BFLOAT16, DType.FLOAT32):
        warm_up(dtype)  # compiling the kernels would outlast so short a load_timeout
    root, port = tmp_path_factory.mktemp("files"), free_port()
    with mock_hub() as hub:

        def publish(name, family="gpt2", **behaviour):
            return hub.add(f"hub/{name}", shutil.copytree(tiny(family), root / name), **behaviour).folder

        (with_own_head(publish("own-head")) / WEIGHTS_INDEX).write_text('{"weight_map": {"a": "gone.safetensors"}}')
        for name, (family, write_vocabulary, settings) in TOKENIZERS.items():
            (publish(name, family) / "tokenizer.json").unlink()
            write_vocabulary(root / name)
            (root / name / "tokenizer_config.json").write_text("{}")
            (root / name / "generation_config.json").unlink()
            edit_json(root / name / "tokenizer_config.json", chat_template=CHAT, **settings)
            edit_config(root / name, eos_token_id=None)
        (publish("broken") / "generation_config.json").write_text('{"top_p": "most"}')
        publish("gated", gated=True)
        publish("slow", seconds=2.5 * LOAD_TIMEOUT)
        publish("stalled")
        hub.repositories["hub/stalled"].flowing.clear()
        models = [{"model": name} for name in (*hub.repositories, "hub/absent")]
        models += [
            {"name": "folder", "model": str(root / "own-head"), "pinned": True},
            {"name": "no-revision", "model": "hub/slow", "model_revision": "v2"},
        ]
        keys = {"dtype": "float32", "num_tokens": 4096}
        args = {"models": [model | keys for model in models], "load_timeout": LOAD_TIMEOUT, "drain_timeout": 1}
        with launched(root, args, port, HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(root / "cache")) as (process, log):
            wait_until_ready(process, log)
            yield SimpleNamespace(client=Client(port), hub=hub, root=root, process=process)


def ask(server, model):
    return server.client.http.post("/v1/completions", json=completion(model, [1], 1))


@pytest.mark.parametrize("model", ["folder", "hub/own-head"])
def test_a_stored_head_is_used_and_a_stale_index_is_not(server, model):
    prompt = tokens(9, seed=0)
    (choice,) = server.client.complete(model, prompt, 5, logprobs=0)["choices"]
    oracle.check(server.root / "own-head", prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_in_any_form_tokenises_and_follows_a_grammar(server, name):
    client, model, text = server.client, f"hub/{name}", "the  end of 1234"
    if (file := server.root / name / "tokenizer.json").exists():  # `AutoTokenizer` would replace its rule for splitting
        expected = Tokenizer.from_file(str(file)).encode(text).ids
    else:
        expected = AutoTokenizer.from_pretrained(server.root / name).encode(text)
    assert client.post("/tokenize", model=model, prompt=text)["tokens"] == expected
    schema = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": ["the end", "an end"]}}}
    messages = [{"role": "user", "content": text}]
    reply = client.post("/v1/chat/completions", model=model, messages=messages, response_format=schema, seed=0)
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == "stop" and re.fullmatch('"(the|an) end"', choice["message"]["content"].strip())
    deployments = [each for each in family_of(server.process) if "on-demand" in " ".join(each.cmdline())]
    assert deployments and not any(map(has_torch, deployments))


def has_torch(process: psutil.Process):
    return any("libtorch" in region.path for region in process.memory_maps())


@pytest.mark.parametrize(
    ("model", "cause"), [("hub/absent", "was not found on the hub"), ("no-revision", "has no revision 'v2'")]
)
def test_a_model_that_can_never_load_is_not_worth_retrying(server, model, cause):
    response = ask(server, model)
    assert (response.status_code, response.json()["error"]["code"]) == (503, "model_unavailable")
    assert cause in response.text and "retry-after" not in response.headers
    assert response.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(("model", "cause"), [("hub/gated", "HF_TOKEN"), ("hub/broken", "top_p in")])
def test_a_model_loads_without_a_restart_once_it_is_mended(server, model, cause):
    response = ask(server, model)
    assert response.status_code == 503 and cause in response.text and "retry-after" not in response.headers
    repository = server.hub.repositories[model]
    repository.gated = False
    (repository.folder / "generation_config.json").write_text("{}")
    wait_for(lambda: ask(server, model).status_code == 200)


def test_one_request_waits_out_a_download_that_outlasts_every_timeout(server):
    started = time.monotonic()
    assert ask(server, "hub/slow").status_code == 200
    assert time.monotonic() - started > 2 * LOAD_TIMEOUT + 1


def test_offline_mode_serves_a_cache_that_lacks_files_which_are_never_read(tiny, tmp_path):
    folder, cache, port = shutil.copytree(tiny("gpt2"), tmp_path / "model"), tmp_path / "cache", free_port()
    (folder / "original").mkdir()
    (folder / "original/config.json").write_text("{}")
    with mock_hub() as hub:
        hub.add("hub/model", folder)
        snapshot_download("hub/model", endpoint=hub.url, cache_dir=cache, ignore_patterns="original/*")
        asked, args = hub.requests, {"models": [{"model": "hub/model", "pinned": True}]}
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
        with launched(tmp_path, args, port, **variables) as (process, log):
            wait_until_ready(process, log)
            assert Client(port).complete("hub/model", [1], 3)["usage"]["completion_tokens"] == 3
        assert hub.requests == asked


def test_a_stalled_download_is_worth_retrying(server):
    response = ask(server, "hub/stalled")
    assert response.status_code == 503 and "stalled" in response.text and int(response.headers["retry-after"]) > 0
    server.hub.repositories["hub/stalled"].flowing.set()
    wait_for(lambda: ask(server, "hub/stalled").status_code == 200)

"""The retrieval guide, run as it is written, and what an operator's tools make of its server."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from cluster import serve_file
from cluster.cli.example_request import example_request
from tests.live.test_operator_commands import muntin
from tests.support.client import PATIENCE, Client
from tests.support.launcher import launched, wait_until_ready
from tests.support.models import download
from tests.support.ray_cluster import ROOT, free_port

pytestmark = pytest.mark.slow

GUIDE = (ROOT / "docs/guides/retrieval.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)


def lines_of(output, label):
    return re.findall(rf"^{label}: +(.*)$", output, re.MULTILINE)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client of one `muntin serve`, with the guide's configuration."""
    (config,) = map(yaml.safe_load, blocks("yaml"))
    assert config == serve_file.read(ROOT / "deploy/retrieval.yaml").application["args"]
    for model in config["models"]:
        download(model["model"])
    port = free_port()
    with launched(tmp_path_factory.mktemp("retrieval"), config, port, HF_HUB_OFFLINE="1") as (process, log):
        wait_until_ready(process, log)
        yield Client(port)


def run_python(client, *arguments):
    env = os.environ | {"MUNTIN_URL": client.url}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_guides_program_finds_its_passages_and_answers_from_them(client):
    printed = run_python(client, "-c", "\n".join(blocks("python")))
    (promised,) = blocks("text")
    for label in ("Question", "Nearest", "Best"):
        assert lines_of(printed, label) == lines_of(promised, label), printed
    assert lines_of(printed, "Nearest") != lines_of(printed, "Best")  # The reranker has changed an order.
    price, builder = lines_of(printed, "Answer")
    assert "12 euros" in price and "guild" in builder, printed


def test_the_charts_own_test_sends_each_model_a_request_of_its_kind(client):
    printed = run_python(client, ROOT / "helm/muntin/files/check.py", "embed", "rerank", "chat")
    assert printed.splitlines()[1:] == [
        "embed: embedded a text in 384 dimensions",
        "rerank: ranked 1 document",
        "chat: generated 1 token",
    ]


def test_the_example_requests_for_an_embedder_and_a_reranker_work(client):
    def reply_to_the_example(name):
        line = example_request(client.url, [client.model(name)], chat_models=set(), key_option="")
        return json.loads(subprocess.check_output(line, shell=True))

    assert len(reply_to_the_example("embed")["data"][0]["embedding"]) == 384
    assert [result["index"] for result in reply_to_the_example("rerank")["results"]] == [1, 0]


def test_the_commands_know_which_models_generate(client):
    url = "--url", client.url
    assert "embed, 384 dimensions, inputs of up to 256 tokens" in muntin("status", *url).stdout
    assert "none: a reranker has no KV cache" in muntin("cache", "rerank", *url).stdout
    assert json.loads(muntin("chat", "-m", "Hi", "--max-tokens", 1, "--json", *url).stdout)["model"] == "chat"
    refused = muntin("chat", "embed", *url, input="Hi\n")
    assert refused.exit_code == 2
    assert refused.stderr.splitlines() == [
        "embed is an embedder, which writes no text. Call it with POST /v1/embeddings.",
        "These can chat: chat",
    ]

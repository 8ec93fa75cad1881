"""What the subcommands that need no server make of embedders, rerankers and adapters."""

import json
import re
import shlex

import pytest
from safetensors.torch import load_file

from cluster.cli.example_request import example_request
from cluster.cli.views import status
from tests.edge.test_cli import muntin
from tests.edge.test_cli_output import first_release_report
from tests.support.adapters import write_adapter
from tests.support.pooling_models import write_pooling

ON_THE_CPU = "--gpus", 0, "--dtype", "float32"


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return write_adapter(tiny("llama"), tmp_path_factory.mktemp("adapter"))


def rows(result):
    """Return the table that a command has printed, by its labels. A long path may wrap onto a line without one."""
    lines = (line.partition("  ") for line in result.stdout.splitlines())
    return {label: text.strip() for label, _, text in lines if label}


@pytest.mark.parametrize(
    ("name", "task", "noun"),
    [
        ("bert_dense", "embed, 24 dimensions, inputs of up to 512 tokens", "an embedder"),
        ("bert_reranker", "rerank, inputs of up to 512 tokens", "a reranker"),
    ],
)
def test_check_shows_a_pooling_models_task_and_no_pools(tmp_path, name, task, noun):
    result = muntin("check", write_pooling(name, tmp_path), *ON_THE_CPU, "--max-prefill-length", "2K")
    shown = rows(result)
    assert (result.exit_code, list(shown)) == (0, ["model", "task", "weights", "cache", "batch"])
    assert (shown["task"], shown["cache"]) == (task, f"none: {noun} has no KV cache")
    assert shown["batch"] == "256 inputs, 2,048 tokens"


def test_check_and_pull_follow_the_task_flag(tiny, tmp_path):
    assert rows(muntin("check", tiny("llama"), *ON_THE_CPU, "--task", "embed"))["task"].startswith("embed, 96 dim")
    encoder = write_pooling("bert", tmp_path)
    for command in ("check", "pull"):
        assert muntin(command, encoder).exit_code == 0
        refused = muntin(command, encoder, "--task", "generate")
        assert refused.exit_code == 1 and "generate" in refused.output


def test_check_counts_an_adapter_in_the_plan(tiny, adapter):
    flags = tiny("llama"), *ON_THE_CPU, "--num-tokens", 4096
    (without,) = json.loads(muntin("check", *flags, "--json").stdout)["models"]
    (report,) = json.loads(muntin("check", *flags, "--adapters", f"sql={adapter}", "--json").stdout)["models"]
    stored = sum(tensor.nbytes for tensor in load_file(adapter / "adapter_model.safetensors").values())
    assert report["adapters"][0]["bytes"] == stored <= report["adapter_bytes"]  # which has their working memory too
    assert report["device_bytes"] == without["device_bytes"] + report["adapter_bytes"]
    shown = rows(muntin("check", *flags, "--lora-modules", f"sql={adapter}"))
    assert shown["adapter"] == f"sql: rank 8, {stored / 1024:.0f} KiB"


def test_check_names_the_adapter_that_has_no_room_and_sizes_the_model_without_it(tiny, adapter, tmp_path):
    huge = write_adapter(tiny("llama"), tmp_path, r=4096)
    flags = "--cpu-device-memory", "32MiB", "--max-model-len", 64, "--adapters", f"sql={adapter},huge={huge}"
    result = muntin("check", tiny("llama"), *ON_THE_CPU, *flags, "--json")
    (report,) = json.loads(result.stdout)["models"]
    fitting, refused = report["adapters"]
    assert (result.exit_code, result.stderr) == (1, "These could not be served: 'huge'\n")
    assert "could not be loaded" in refused["error"]
    assert fitting["bytes"] <= report["adapter_bytes"] < refused["bytes"]


@pytest.mark.parametrize("command", ["check", "pull"])
def test_each_adapter_that_cannot_be_served_is_named(tiny, adapter, command):
    result = muntin(command, tiny("gpt2"), "--adapters", f"foreign={adapter},lost=/nowhere")
    assert result.exit_code == 1
    assert re.search("foreign(': |: failed: )the adapter does not fit this base model", result.output)
    assert re.search("lost(': |: failed: )/nowhere is not a folder", result.output)


def test_pull_says_where_an_adapter_is(tiny, adapter):
    (report,) = json.loads(muntin("pull", tiny("llama"), "--adapters", f"sql={adapter}", "--json").stdout)["models"]
    assert report["adapters"] == [{"name": "sql", "path": str(adapter)}]


def test_status_shows_a_task_and_each_adapter(capsys):
    ready = {"name": "legal", "state": "ready", "added": True, "rank": 16, "bytes": 9 << 20, "error": None}
    failed = {"name": "lost\x1b", "state": "failed", "added": False, "rank": None, "bytes": None, "error": "no files"}
    report = first_release_report(task="embed", dimensions=1024, max_model_len=8192, adapters=[ready, failed])
    status.model(report["models"][0])
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  task        embed, 1,024 dimensions, inputs of up to 8,192 tokens",
        "  g-01c43d6f  ready on 1b251da5/cpu0",
        "  adapter     legal: ready, added, rank 16, 9 MiB",
        "  adapter     lost\ufffd: failed: no files",
    ]


@pytest.mark.parametrize(
    ("tasks", "route", "fields"),
    [
        ({"a": "embed"}, "embeddings", {"model", "input"}),
        ({"a": None, "it's": "rerank"}, "rerank", {"model", "query", "documents"}),
        ({"a": "embed", "chat": "generate"}, "chat/completions", {"model", "messages", "max_tokens"}),
        ({"a": "generate"}, "completions", {"model", "prompt", "max_tokens"}),
        ({"a": None}, "models", set()),
    ],
)
def test_the_example_request_suits_the_models_task(tasks, route, fields):
    models = [{"name": name, "task": task, "pinned": False} for name, task in tasks.items()]
    words = shlex.split(example_request("http://here", models, chat_models={"chat"}, key_option=""))
    assert words[:2] == ["curl", f"http://here/v1/{route}"]
    assert (json.loads(words[-1]).keys() if "-d" in words else set()) == fields

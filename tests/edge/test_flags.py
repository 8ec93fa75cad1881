"""Configuration keys as flags, in Muntin's spelling and in vLLM's."""

import os
import shlex

import pytest
from typer.testing import CliRunner

from cluster.cli import flags, launcher, server_keys, targets, vllm_flags
from cluster.cli.main import app
from cluster.config import ConfigError


@pytest.fixture
def serve(monkeypatch):
    """Run `muntin serve` up to the launch. The result has the launched `file` and its `read_again`."""
    monkeypatch.setattr(os, "environ", os.environ | {"MUNTIN_API_KEYS": ""})

    def run(line):
        launched = {"file": None}
        monkeypatch.setattr(launcher, "launch", lambda file, **more: launched.update(more, file=file))
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        vars(result).update(launched)
        return result

    return run


def test_a_line_for_vllm_gives_the_same_server_as_muntins_own_flags(serve):
    theirs = serve(
        "-tp 2 --served-model-name chat --enable-prefix-caching --model a/b --max-num-seqs=8 -dp=3 --dtype half "
        "--gpu_memory_utilization 0.5 --max-model-len 4k --port 9000 --max-num-batched-tokens 1K --block-size 32 "
        """--revision v1 -asc 2 --device cuda --kv-cache-dtype fp8_e4m3 --allowed-origins '["*"]'"""
    )
    ours = serve(
        "a/b --tensor-parallel-size 2 --name chat --max-running-requests 8 --replicas 3 --dtype float16 "
        "--memory-ratio 0.5 --max-model-len 4000 --port 9000 --max-prefill-length 1024 --page-size 32 "
        "--model-revision v1 --gateways 2 --device gpu --kv-cache-dtype fp8 --allowed-origins '*'"
    )
    assert (theirs.file.config, theirs.file.http) == (ours.file.config, {"host": "127.0.0.1", "port": 9000})
    assert (ours.file.config.models[0].tensor_parallel_size, ours.read_again) == (2, None)


@pytest.mark.parametrize(
    "line",
    [
        "a/b --adapters sql=./x_y,chat=c/d",
        "a/b --enable-lora --lora-modules sql=./x_y chat=c/d",
        "--lora_modules sql=./x_y chat=c/d a/b",
        """--lora-modules '{"name": "sql", "path": "./x_y", "base_model_name": "a/b"}' chat=c/d --model a/b""",
        """a/b --adapters '[{"name": "sql", "model": "./x_y"}, {"name": "chat", "model": "c/d"}]'""",
    ],
)
def test_adapters_are_given_in_muntins_spelling_or_in_vllms(serve, line):
    (model,) = serve(line).file.config.models
    assert model.model == "a/b"
    assert [(adapter.name, adapter.model) for adapter in model.adapters] == [("sql", "./x_y"), ("chat", "c/d")]


@pytest.mark.parametrize(
    ("flag", "is_elastic"), [("", True), ("--elastic-cache", True), ("--elastic-cache false", False)]
)
def test_elastic_cache_is_a_switch_that_is_on_by_default(serve, flag, is_elastic):
    config = serve(f"{flag} a/b --max-replicas 3").file.config
    assert (config.elastic_cache, config.models[0].max_replicas) == (is_elastic, 3)


def test_no_flag_of_vllms_is_both_taken_and_refused():
    assert not vllm_flags.WITHOUT_EQUIVALENT.keys() & {*flags.KEY_OF_FLAG, *vllm_flags.ALWAYS_ON}


@pytest.mark.parametrize(
    ("line", "pinned"),
    [
        ("a/b", True),
        ("--pinned a/b", True),
        ("--pinned false a/b", False),
        ("--weight-cache a/b", True),
        ("--weight-cache 2Gi --wait-for-pinned --port 1 a/b", True),
        ("a/b --idle-timeout 60", False),
        ("a/b --idle-timeout off", True),
        ("--idle-timeout 60 --pinned a/b --keys-file keys.yaml", True),
    ],
)
def test_flags_may_come_before_the_model_which_is_pinned_unless_it_is_to_idle(serve, line, pinned):
    (model,) = serve(line).file.config.models
    assert (model.model, model.pinned) == ("a/b", pinned)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--trust-remote-code a/b -pp 2", "never runs a model's own code, so leave it out\nvLLM's -pp has no"),
        ("a/b --max-num-seq 2", "unknown flag --max-num-seq (did you mean --max-num-seqs?)"),
        ("--cpu-device 2 a/b", "did you mean --cpu-devices?"),
        ("a/b -x", "unknown flag -x"),
        ("a/b --name a --served-model-name b", "--name and --served-model-name both set name"),
        ("a/b --served-model-name a b", "a model has only one name"),
        ("a/b --replicas -1", "replicas is '-1'"),
        ("a/b --enable-prefix-caching=false", "always on"),
        ("a/b --allowed-origins [x", "allowed_origins is '[x'"),
        ("a/b --task classify", "task is 'classify'; it must be auto, generate, embed or rerank"),
        ("a/b --runner pooling", "give --task embed or rerank"),
        ("a/b --language-model-only --mamba-cache-mode align", "leave it out; --num-state-slots sizes their pool"),
        ("a/b --enable-lora --max-lora-rank 64 --max-loras 4", "any rank, so leave it out\nvLLM's --max-loras has no"),
        ("a/b --lora-modules", "--lora-modules needs an adapter"),
        ("a/b --lora-modules sql=", "adapter 'sql': model is ''"),
        ("a/b --lora-modules {", "--lora-modules sets adapters"),
        ("a/b --lora-modules=a=x --adapters b=y", "--lora-modules and --adapters both set adapters"),
        ("a/b --adapters a=x b=y", "separate adapters with commas"),
        ("--dtype half", "name a model or a file"),
        ("--model", "--model needs a value"),
        ("a/b --max-num-seqs 0", "--max-num-seqs sets max_running_requests"),
        ("--model a/b --api-key=secret secret", "an --api-key of its own"),
        ("serve.yaml -tp 2", "-tp goes with a model's name"),
        ("a/b --api-key", "--api-key needs a key"),
        ("a/b --api-key ''", "--api-key is empty"),
        ("a/b --api-key secret,secret", "without commas"),
        ("--api-key secret secret a/b", "an --api-key of its own"),
        ("a/b --api-keys=secret", "did you mean --api-key?"),
        ("a/b --admin-key secret", "MUNTIN_ADMIN_KEY"),
        ("a/b --hf-token=secret", "set HF_TOKEN"),
    ],
)
def test_a_wrong_line_is_explained_and_shows_no_key(serve, line, message):
    result = serve(line)
    assert (result.exit_code, result.file) == (2, None)
    assert message in result.stderr and "secret" not in result.output


@pytest.mark.parametrize(
    "line", ["a/b --api-key one two", "--api-key one a/b --api_key=two", "--api-key one two --model a/b"]
)
def test_api_keys_join_those_of_the_environment_and_stay_out_of_the_config(serve, line):
    os.environ["MUNTIN_API_KEYS"] = "first"
    assert serve(line).file.application["args"] == {"models": [{"model": "a/b", "pinned": True}]}
    assert os.environ["MUNTIN_API_KEYS"] == "first,one,two"


def test_the_example_request_takes_a_flags_key_from_a_private_file(serve, tmp_path):
    option = server_keys.curl_option(serve("a/b --api-key secret").api_key, tmp_path, has_keys_file=False)
    (header,) = tmp_path.iterdir()
    assert shlex.split(option) == ["-H", f"@{header}"]
    assert (header.read_text(), header.stat().st_mode & 0o777) == ("Authorization: Bearer secret\n", 0o600)


def test_a_file_is_read_again_under_the_same_flags(serve, tmp_path):
    (tmp_path / "serve.yaml").write_text("port: 1\nmodels: [{model: a/b}]")
    result = serve(f"--api-key one {tmp_path}/serve.yaml --port 2")
    (tmp_path / "serve.yaml").write_text("port: 1\nmodels: [{model: c/d}]")
    again = result.read_again()
    assert (again.url, again.config.models[0].model) == ("http://127.0.0.1:2", "c/d")
    assert os.environ["MUNTIN_API_KEYS"] == "one"


def test_a_model_to_add_has_absolute_paths_and_the_name_that_was_typed(tmp_path, monkeypatch):
    (tmp_path / "models/tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)

    def keys(line):
        return targets.model_to_add(flags.parse(line.split())).as_written()

    folder = f"{tmp_path}/models/tiny"
    assert keys("models/tiny:Q8_0") == {"model": f"{folder}:Q8_0", "name": "models/tiny:Q8_0"}
    assert keys("./missing --name m") == {"model": f"{tmp_path}/missing", "name": "m"}
    assert keys("a/b --tokenizer models/tiny") == {"model": "a/b", "tokenizer": folder}
    assert keys("a/b --adapters models/tiny,x=c/d")["adapters"] == [
        {"model": folder, "name": "models/tiny"},
        {"model": "c/d", "name": "x"},
    ]
    assert keys("~/tiny --pinned") == {"model": "~/tiny", "pinned": True}
    for line, advice in [("a/b --gateways 2", "muntin apply"), ("a.yaml", "muntin apply"), ("a/b --port 1", "--url")]:
        with pytest.raises(ConfigError, match=advice):
            keys(line)


def test_an_adapter_to_add_has_an_absolute_path_and_only_an_adapters_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def keys(line):
        return targets.adapter_to_add(flags.parse(line.split())).as_written()

    assert keys("./sql") == {"model": f"{tmp_path}/sql", "name": "./sql"}
    assert keys("--revision v2 c/d --name sql") == {"model": "c/d", "name": "sql", "model_revision": "v2"}
    with pytest.raises(ConfigError, match="--pinned does not go with --base-model"):
        keys("c/d --pinned")

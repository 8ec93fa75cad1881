"""Reading `args` and Serve config files, and the messages for wrong ones."""

import pytest
import yaml

from cluster import serve_file
from cluster.cli import flags, targets
from cluster.config import ConfigError, parse
from tests.support.ray_cluster import ROOT

SHIPPED = (ROOT / "deploy/serve.yaml").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"swa_full_tokens_ratio": 0}, r"swa_full_tokens_ratio is 0; it must be a number in \(0, 1\]"),
        ({"swa_full_tokens_ratio": 1.5}, r"is 1.5; it must be a number in \(0, 1\]"),
        ({"swa_full_tokens_ratio": float("nan")}, r"is nan; it must be a number in \(0, 1\]"),
        ({"swa_full_tokens_ratio": "0,3"}, r"is '0,3'; it must be a number in \(0, 1\]"),
        ({"swa_full_tokens_ratio": True}, "is True"),
        ({"swa_num_tokens": -16}, "swa_num_tokens is -16; it must be a positive multiple of page_size"),
        ({"swa_num_tokens": 16, "swa_full_tokens_ratio": 0.5}, "not both"),
        ({"num_state_slots": 1}, "num_state_slots is 1; it must be a whole number above max_running_requests"),
        ({"num_state_slots": 8, "max_running_requests": 8}, "it must be above max_running_requests, which is 8"),
        ({"replicas": 1.5}, "replicas is 1.5; it must be a whole number from 1"),
        ({"max_model_len": "0.1K"}, "max_model_len is '0.1K'; it must be a whole number from 1"),
        ({"num_tokens": "4kB"}, "num_tokens is '4kB'"),
        ({"dtype": ["half"]}, r"dtype is \['half'\]"),
        ({"dtype": "int8"}, "dtype is 'int8'; it must be auto, bfloat16, float16 or float32"),
        ({"tensor-parallel-size": 2}, r"did you mean tensor_parallel_size\?"),
        ({"model": None}, "model is missing; it must be a hub id, a folder, a GGUF file"),
        ({"kv_cache_dtype": "int8"}, "kv_cache_dtype is 'int8'; it must be auto or fp8"),
    ],
    ids=str,
)
def test_a_wrong_model_key_gives_one_line_with_the_model_the_key_and_what_is_allowed(keys, message):
    with pytest.raises(ConfigError, match=f"^model 'chat': [^\n]*{message}[^\n]*$"):
        parse({"models": [{"name": "chat", "model": "a/b"} | keys]})


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "args: models is missing"),
        ({"models": []}, "a list of one or more models"),
        ({"models": "a/b"}, "a list of one or more models"),
        ({"models": ["a/b"]}, "model number 1: expected keys and values"),
        ({"models": [{"model": "a/b"}] * 2}, "2 models have the name 'a/b'"),
        ({"models": [{"model": "a/b"}], "cpu_device_memory": 4}, "such as 4GiB"),
        ({"models": [{"model": "a/b"}], "cpu_device": 2}, "did you mean cpu_devices"),
        ({"models": [{"model": "a/b"}], "weight_cache": 0}, "weight_cache is 0; it must be on, off, or a size"),
    ],
    ids=str,
)
def test_wrong_args_are_explained(args, message):
    with pytest.raises(ConfigError, match=message):
        parse(args)


@pytest.mark.parametrize(
    ("size", "count"), [("4GiB", 4 << 30), ("4Gi", 4 << 30), ("4 GB", 4 * 10**9), ("512M", 512 * 10**6), (2**21, 2**21)]
)
def test_sizes_read_as_people_write_them(size, count):
    assert parse({"models": [{"model": "a/b"}], "cpu_device_memory": size}).cpu_device_memory == count


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ([], 64 << 30),
        (["--weight-cache"], 64 << 30),
        (["--weight-cache", "off"], None),
        (["--weight-cache=2Gi"], 2 << 30),
    ],
)
def test_the_weight_cache_is_on_unless_a_flag_bounds_it_or_turns_it_off(words, size):
    config = targets.config_for(flags.parse(["a/b", *words, "--kv-cache-dtype", "fp8", "--tokenizer", "c/d"])).config
    assert (config.weight_cache, config.models[0].kv_cache_dtype, config.models[0].tokenizer) == (size, "fp8", "c/d")


@pytest.mark.parametrize(
    ("text", "count"), [("4k", 4000), ("4K", 4096), ("32.3k", 32_300), ("1M", 2**20), ("1m", 10**6)]
)
def test_token_counts_read_as_in_vllm(text, count):
    config = parse({"models": [{"model": "a/b", "max_model_len": text, "num_tokens": text, "dtype": "half"}]})
    written = {"model": "a/b", "max_model_len": count, "num_tokens": count, "dtype": "float16"}
    assert config.as_written() == {"models": [written]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_hold_only_muntins_keys_and_the_address(tmp_path, encoding):
    text = "host: '::'\nport: '9000'\ncpu_devices: 2\nmodels:\n- model: a/b\n"
    (tmp_path / "short.yaml").write_text(text, encoding=encoding, newline="\r\n")
    file = serve_file.read(tmp_path / "short.yaml")
    assert file.config == parse({"cpu_devices": 2, "models": [{"model": "a/b"}]})
    assert file.url == "http://[::1]:9000"
    assert serve_file.check(file.document, origin="its long form") == file


def test_the_address_of_a_serve_config_has_its_scheme_and_its_prefix():
    document = yaml.safe_load(SHIPPED)
    document["http_options"] |= {"host": "0.0.0.0", "ssl_certfile": "a.crt", "ssl_keyfile": "a.key"}
    document["applications"][0]["route_prefix"] = "/llm"
    assert serve_file.check(document, origin="").url == "https://127.0.0.1:8000/llm"


def test_quoted_numbers_and_empty_keys_read_as_plain_ones():
    typed = {"model": " a/b ", "replicas": "2", "memory_ratio": "0.5", "pinned": "true", "dtype": None}
    assert parse({"models": [typed]}) == parse(
        {"models": [{"model": "a/b", "replicas": 2, "memory_ratio": 0.5, "pinned": True}]}
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "serve.yaml").write_text(SHIPPED, encoding=encoding, newline="\r\n")
    assert serve_file.read(tmp_path / "serve.yaml") == serve_file.read(ROOT / "deploy/serve.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must list, under `applications`"),
        (SHIPPED.replace("  port", "\tport"), "not valid YAML"),
        (SHIPPED.replace("- model: Eleuther", "  model: Eleuther"), "'model' is given twice"),
        (SHIPPED + "          model_revision: 2024-13-45", "not valid YAML"),
        (SHIPPED.replace("http_options", "http_option"), "did you mean http_options"),
        (SHIPPED.replace("port: 8", "prot: 8"), "http_options: unknown key 'prot' .did you mean port"),
        (SHIPPED.replace("8000", "abc"), "http_options.port: "),
        (SHIPPED + "    cpu_devices: 2", "cpu_devices belongs under `args`"),
        ("model: a/b", "must have `models` at its top"),
        ("models:", "serve.yaml: models is missing"),
        ("prot: 1\nmodels: [{model: a/b}]", "serve.yaml: unknown key 'prot' .did you mean port"),
        ("port: 65536\nmodels: [{model: a/b}]", "port is 65536; it must be a whole number from 1 to 65535"),
        (SHIPPED + "models: [{model: a/b}]", "models belongs under `args`"),
    ],
    ids=[
        "empty",
        "tab",
        "missing-dash",
        "date",
        "section",
        "key",
        "port",
        "indent",
        "no-list",
        "no-models",
        "typo",
        "range",
        "both",
    ],
)
def test_a_broken_file_is_refused_with_the_reason(tmp_path, text, message):
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        serve_file.read(tmp_path / "serve.yaml")


def test_an_adapters_path_may_hold_an_equals_sign():
    (model,) = parse({"models": [{"model": "m", "adapters": "/runs/lr=1e-4/best,x=/runs/lr=1e-5"}]}).models
    assert [(each.name, each.model) for each in model.adapters] == [("/runs/lr=1e-4/best",) * 2, ("x", "/runs/lr=1e-5")]


@pytest.mark.parametrize(
    "adapters",
    [
        [{"name": "x", "model": "/a"}, {"model": "b/c"}],
        "x=/a, b/c",
        ["x=/a", "b/c"],
        ['{"name": "x", "path": "/a", "base_model_name": "any"}', "b/c"],
        '[{"name": "x", "path": "/a"}, {"model": "b/c", "name": null}]',
    ],
)
def test_adapters_read_the_same_from_a_file_and_from_flags_and_leave_the_fingerprint_alone(adapters):
    config = parse({"models": [{"model": "m", "adapters": adapters, "task": "embedding"}]})
    written = {"model": "m", "task": "embed", "adapters": [{"name": "x", "model": "/a"}, {"model": "b/c"}]}
    assert config.as_written() == {"models": [written]} and parse(config.as_written()) == config
    assert config.models[0].fingerprint == parse({"models": [{"model": "m", "task": "embed"}]}).models[0].fingerprint


@pytest.mark.parametrize(
    ("adapters", "message"),
    [
        ([{"name": "x"}], "model 'm', adapter 'x': model is missing"),
        ([{"model": "/a", "nme": "x"}], "model 'm', adapter '/a': unknown key 'nme' .did you mean name"),
        (["x=/a", 3], "model 'm', adapter number 2: expected keys and values"),
        ("x=", "model 'm', adapter 'x': model is ''"),
        ("{broken", "model 'm': adapters is '{broken'; it must be a list"),
        ("x=/a,x=/b", "model 'm': adapter 'x' has the name of an adapter of model 'm'"),
        ("other=/a", "model 'm': adapter 'other' has the name of a model"),
        ([f"a/{index}" for index in range(257)], "model 'm': it has 257 adapters, and a model may have at most 256"),
    ],
)
def test_a_wrong_adapter_is_named_with_its_model_and_its_key(adapters, message):
    with pytest.raises(ConfigError, match=message):
        parse({"models": [{"model": "m", "adapters": adapters}, {"model": "other"}]})


def test_keys_that_are_written_where_their_files_path_belongs_are_not_quoted():
    with pytest.raises(ConfigError, match=r"keys_file is no path; it must be the path of a YAML file$"):
        parse({"models": [{"model": "m"}], "keys_file": [{"name": "alice", "key": "secret"}]})


@pytest.mark.parametrize(
    "keys", ["deployments: [gateway]", "runtime_env: {working_dir: 3}", "name: !!bool x", "name: !!int ''"]
)
def test_a_value_that_crashes_yaml_or_serves_own_check_is_a_wrong_file_too(tmp_path, keys):
    text = f"applications:\n- import_path: cluster.app:build\n  args: {{models: [{{model: m}}]}}\n  {keys}\n"
    (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"wrong type|YAML tag"):
        serve_file.read(tmp_path / "serve.yaml")

"""The subcommands that need no server."""

import io
import json
import re
import shutil
import subprocess
import sys
import tomllib
from urllib.error import HTTPError

import pytest
from rich.text import Text
from starlette.testclient import TestClient
from typer.main import get_command
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.cli.server import _command_error_for
from cluster.cli.vllm_flags import ALIASES
from cluster.config import ClusterConfig, ModelConfig
from tests.support.folders import edit_config, edit_weights, with_own_head
from tests.support.gateway import Handle, gateway
from tests.support.models import GPT_NEO, SMOLLM
from tests.support.ray_cluster import ROOT

COMMANDS = get_command(app).commands


def muntin(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_help_imports_nothing_heavy():
    script = "import sys; from cluster.cli.main import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).splitlines()[-1].split()
    assert not {"ray", "torch", "numpy", "pydantic", "transformers", "huggingface_hub"} & set(modules)


def test_the_version_is_the_projects_on_the_command_line_and_at_its_route(monkeypatch):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    monkeypatch.setenv("MUNTIN_API_KEYS", "key")
    monkeypatch.delattr("importlib.metadata.version")  # A node that has only the source has no metadata.
    assert muntin("--version").stdout == f"muntin {version}\n"
    assert TestClient(gateway(Handle())).get("/version").json() == {"version": version}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_says_what_each_option_does_and_what_its_default_is(name):
    text = " ".join(muntin(name, "-h").stdout.split())
    for option in COMMANDS[name].params:
        assert option.help and option.help.split()[-1] in text, option.name
        assert option.required or option.default is not None or "By default" in option.help, option.name


@pytest.mark.parametrize("name", ["serve", "check", "pull", "add"])
def test_help_describes_every_key_and_alias(name):
    keys = ModelConfig.model_fields.keys() | (ClusterConfig.model_fields.keys() if name != "add" else set())
    keys -= {"model", "models"}
    listed = muntin(name, "--help").stdout.partition("Model keys")[2]
    entries = [" ".join(entry.split()) for entry in re.split(r"\n  (?=--)", listed)[1:]]
    for key in keys:
        (entry,) = (entry for entry in entries if re.match(f"--{key.replace('_', '-')}[, ]", entry))
        assert re.search(r"\w\. Takes .+ \[default: (?!None).+\]", entry)
    assert {alias for alias, key in ALIASES.items() if key in keys} <= set(re.findall(r"-[\w-]+", listed))


def test_check_takes_keys_as_flags(tiny):
    flags = "--num-tokens", 32_768, "--swa-full-tokens-ratio=0.3", "--cpu-devices", 2, "--tensor-parallel-size", 2
    (report,) = json.loads(muntin("check", tiny("gemma3"), *flags, "--gpus", 0, "--json").stdout)["models"]
    assert report["geometry"]["num_swa_pages"] == 614
    assert report["swa_capacity_source"] == "explicit"
    assert report["error"] is None


def checked(folder):
    """Run `muntin check` on a folder, and return its exit code and the model's report."""
    result = muntin("check", folder, "--gpus", 0, "--dtype", "float32", "--num-tokens", 1024, "--json")
    (report,) = json.loads(result.stdout)["models"]
    return result.exit_code, report


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "is not a safetensors file"),
        ("tokenizer.json", "{}", "the tokenizer in"),
        ("tokenizer_config.json", "[", "tokenizer_config.json cannot be read"),
        ("generation_config.json", '{"temperature": "warm"}', "temperature in"),
        ("generation_config.json", '{"eos_token_id": "<end>"}', "'<end>', which is no token id"),
        ("chat_template.jinja", "{% for message in messages %}", "chat template"),
    ],
)
def test_check_finds_a_file_that_a_load_would_fail_on(tiny, tmp_path, name, content, message):
    file = shutil.copytree(tiny("gpt2"), tmp_path / "model") / name
    if content is None:
        file.unlink()
    else:
        file.write_text(content)
    code, report = checked(file.parent)
    assert code == 1 and message in report["error"]


def test_check_finds_missing_and_misshapen_tensors_and_still_sizes_the_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    edit_config(folder, n_inner=100)
    assert "c_fc.weight has shape [96, 384]" in checked(folder)[1]["error"]
    edit_weights(folder, lambda weights: {name: tensor for name, tensor in weights.items() if "wpe" not in name})
    code, report = checked(folder)
    assert code == 1
    assert report["geometry"]["num_pages"] == 64
    assert "lack the tensor transformer.wpe" in report["error"]


def test_check_counts_a_head_that_the_config_calls_tied(tiny, tmp_path):
    folder = with_own_head(shutil.copytree(tiny("gpt2"), tmp_path / "model"))
    assert checked(folder)[1]["device_bytes"] - checked(tiny("gpt2"))[1]["device_bytes"] == 301 * 96 * 4


def test_check_shows_that_both_shipped_models_fit_one_small_gpu():
    result = muntin("check", ROOT / "deploy/serve.yaml", "--gpus", 1, "--gpu-memory", "8GiB", "--json")
    sizes = {report["model"]: report["device_bytes"] for report in json.loads(result.stdout)["models"]}
    assert (result.exit_code, list(sizes)) == (0, [SMOLLM, GPT_NEO])
    assert sum(sizes.values()) <= 8 << 30


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--num-token", "16"], 2, "did you mean --num-tokens"),
        (["--swa-full-tokens-ratio", "2"], 2, "a number in (0, 1]"),
        (["--replicas"], 2, "--replicas needs a value"),
        (["--replicas", "1", "--replicas", "2"], 2, "given twice"),
        (["--model", "other"], 2, "--name sets"),
        (["another/model"], 2, "list them in a file"),
        (["--swa-num-tokens", "16"], 1, "swa_num_tokens is 16"),
        (["--tensor-parallel-size", "2"], 1, "no node has more than 1"),
    ],
    ids=str,
)
def test_check_names_what_is_wrong(tiny, flags, code, message):
    result = muntin("check", tiny("gemma3"), "--gpus", 0, *flags)
    assert result.exit_code == code
    assert message in result.output


@pytest.mark.parametrize("target", ["~nobody-here/serve.yaml", "/" + "x" * 300])
def test_a_path_that_leads_nowhere_gives_a_message(target):
    result = muntin("check", target)
    assert isinstance(result.exception, SystemExit) and target[:12] in result.output


def test_a_key_that_cannot_be_sent_is_named_but_not_shown():
    result = CliRunner().invoke(app, ["status"], env={"MUNTIN_ADMIN_KEY": "sec\nret"})
    assert (result.exit_code, result.output) == (2, "MUNTIN_ADMIN_KEY must hold printable ASCII only.\n")


@pytest.mark.parametrize("option", [["--dry-run"], ["--no-elastic"], ["--if-revision", "0"], ["--mode", "if_idle"]])
def test_cancel_ignores_no_other_option(option):
    result = muntin("rebuild", "--cancel", *option, "--url", "no server")
    assert result.exit_code == 2 and option[0] in Text.from_ansi(result.output).plain


@pytest.mark.parametrize(("status", "code"), [(400, 2), (409, 4), (429, 4), (503, 1)])
def test_a_refusal_that_may_pass_has_an_exit_code_of_its_own(status, code):
    body = io.BytesIO(b'{"error": {"message": "No."}}')
    error = HTTPError(url="", code=status, msg="", hdrs={}, fp=body)
    assert _command_error_for(error).code == code

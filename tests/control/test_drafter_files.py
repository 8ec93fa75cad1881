"""Finding, checking and downloading the drafter that `speculative_config` names."""

import json
import shutil

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.config import parse_model
from cluster.control.file_checks import resolve, unless_files_stall
from cluster.errors import HubUnavailable
from tests.support.folders import edit_config, edit_weights
from tests.support.gguf_files import write_gguf, write_tiny_checkpoint
from tests.support.mock_hub import TOKEN, mock_hub_in_use
from tests.support.models import VOCABULARY
from tests.support.mtp_models import write_assistant, write_with_mtp_layer
from tests.support.pooling_models import write_pooling
from workers.model.description import ModelError
from workers.model.folder import WEIGHTS


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub_in_use(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def drafter(tiny, tmp_path):
    return shutil.copytree(tiny("gpt2"), tmp_path / "drafter")


def config_of(target, **speculation):
    return parse_model({"model": str(target), "speculative_config": speculation})


def run(command, target, *flags, **speculation):
    keys = ["--speculative-config", json.dumps(speculation, default=str)] if speculation else []
    return CliRunner().invoke(app, [command, str(target), *keys, *flags]).stdout


def check(target, *flags, **speculation):
    """Return what `muntin check` reports."""
    (report,) = json.loads(run("check", target, "--gpus", "0", "--json", *flags, **speculation))["models"]
    return report


def edit_tokenizer(folder, edit):
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    edit(tokenizer["model"]["vocab"], tokenizer["added_tokens"])
    file.write_text(json.dumps(tokenizer))


def adding(*texts):
    def edit(_, added):
        added += [added[0] | {"id": VOCABULARY + index, "content": text} for index, text in enumerate(texts)]

    return edit


def test_a_drafter_on_the_hub_is_checked_without_its_weights_and_is_pulled_for_offline_use(
    hub, tiny, drafter, monkeypatch
):
    repository = hub.add("maker/small", drafter, gated=True)
    error = check(tiny("llama"), model="maker/small")["error"]
    assert error.startswith("speculative_config, drafter maker/small: ") and "HF_TOKEN" in error

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    report = check(tiny("llama"), model="maker/small", num_speculative_tokens=4)
    assert report["error"] is None and WEIGHTS not in hub.downloads
    assert report["speculation"] == {"method": "draft_model", "model": "maker/small", "num_speculative_tokens": 4}
    config = config_of(tiny("llama"), model="maker/small")
    size = (drafter / WEIGHTS).stat().st_size
    assert resolve(config).download_progress() == (0, size)

    (pulled,) = json.loads(run("pull", tiny("llama"), "--json", model="maker/small"))["models"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = resolve(config).fetch()
    assert pulled["drafter"] == {"path": str(source.drafter.path), "commit": repository.commit}
    assert source.download_progress() == (size, size)


@pytest.mark.slow
def test_a_drafters_slow_download_is_no_stall_but_a_stopped_one_is(hub, tiny, drafter):
    config = config_of(tiny("llama"), model="maker/small")
    repository = hub.add("maker/small", drafter, seconds=5)
    repository.flowing.clear()
    source = resolve(config)
    with pytest.raises(HubUnavailable, match="maker/small"):
        unless_files_stall(config, 0.2, source.fetch)
    repository.flowing.set()
    assert (unless_files_stall(config, 1.5, source.fetch).drafter.path / WEIGHTS).is_file()


def test_a_gguf_file_drafts_for_a_folder_from_the_disk_or_from_the_hub(hub, tmp_path):
    target = write_tiny_checkpoint("qwen3", tmp_path / "target")
    (tmp_path / "repository").mkdir()
    file = write_gguf(target, tmp_path / "repository" / "small-Q8_0.gguf", types="Q8_0")
    hub.add("maker/small", file.parent)
    local, remote = (check(target, model=location) for location in (file, "maker/small:Q8_0"))
    assert (local["error"], remote["error"], hub.downloads) == (None, None, [])
    assert 0 < local["drafter"]["weight_bytes"] == remote["drafter"]["weight_bytes"] < local["weight_bytes"]


def test_added_tokens_that_only_one_model_has_are_no_other_tokenizer(tiny, drafter, tmp_path):
    target = shutil.copytree(tiny("llama"), tmp_path / "target")
    edit_tokenizer(drafter, adding("<tool>", "<|reserved_0|>"))
    assert resolve(config_of(target, model=str(drafter))).drafter
    edit_tokenizer(target, adding("<tool>", "<think>", "<|reserved_0|>"))
    assert resolve(config_of(target, model=str(drafter))).drafter


def test_a_drafter_with_another_tokenizer_is_refused_with_a_token_that_differs(tiny, drafter, tmp_path):
    target = shutil.copytree(tiny("llama"), tmp_path / "target")
    edit_tokenizer(target, adding("<user>", "<tool>"))
    edit_tokenizer(drafter, adding("<tool>", "<user>"))
    assert f"'<user>' is token {VOCABULARY + 1} in the drafter" in check(target, model=drafter)["error"]

    edit_tokenizer(drafter, lambda ids, _: ids.update(word1=ids["word2"], word2=ids["word1"]))
    error = check(target, model=drafter)["error"]
    assert error.startswith(f"speculative_config, drafter {drafter}: it has another tokenizer than the model: 2 of ")
    assert "'word2' in the drafter and 'word1' in the model" in error


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), "it has no tokenizer to compare"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "cannot be read"),
        (lambda folder: edit_weights(folder, lambda weights: dict(list(weights.items())[1:])), "tensor"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_fault_in_the_drafters_files_is_blamed_on_the_drafter(tiny, drafter, damage, message):
    damage(drafter)
    error = check(tiny("llama"), model=drafter)["error"]
    assert error.startswith(f"speculative_config, drafter {drafter}: ") and message in error


def test_an_embedder_neither_drafts_nor_takes_drafts(tiny, tmp_path):
    embedder = write_pooling("bert", tmp_path)
    assert "its task is embed, and a draft model must generate" in check(tiny("llama"), model=embedder)["error"]
    assert check(embedder, method="ngram")["error"].endswith("remove speculative_config")
    for report in (check(embedder), check(embedder, method="off")):
        assert (report["error"], report["speculation"]) == (None, None)


def test_an_mtp_layer_adds_weights_and_window_pages_and_is_refused_where_there_is_none(tiny, tmp_path):
    folder = write_with_mtp_layer(tiny("deepseek_v4"), tmp_path / "mtp")
    plain, drafting = (check(folder, "--num-tokens", "128K", method=method) for method in ("ngram", "mtp"))
    assert drafting["speculation"] == {"method": "mtp", "model": None, "num_speculative_tokens": 3}
    assert drafting["weight_bytes"] > plain["weight_bytes"]
    assert drafting["geometry"]["bytes"] > plain["geometry"]["bytes"]
    assert "saved without its mtp.* tensors" in check(tiny("deepseek_v4"), method="mtp")["error"]
    assert "this is a llama model" in check(tiny("llama"), method="mtp")["error"]


def test_an_assistant_is_sharded_and_has_no_cache_and_is_refused_for_another_model(hub, tiny, tmp_path):
    target = tiny("gemma4")
    hub.add("maker/assistant", write_assistant(target, tmp_path / "assistant"))
    keys = {"method": "mtp", "model": "maker/assistant"}
    whole, split = (check(target, "--cpu-devices", "2", "-tp", size, **keys) for size in "12")
    assert (whole["error"], split["error"], whole["drafter"]["cache_bytes"]) == (None, None, 0)
    assert split["drafter"]["weight_bytes"] < 0.8 * whole["drafter"]["weight_bytes"]
    assert resolve(config_of(target, **keys)).fetch().drafter.description.assistant
    assert "of another family" in check(tiny("llama"), **keys)["error"]
    assert "with method mtp" in check(target, model="maker/assistant")["error"]


def test_a_checkpoint_with_dspark_is_served_without_it_and_says_so(tiny, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v4"), tmp_path / "dspark")
    assert not check(folder)["notes"]
    edit_config(folder, dspark_block_size=5)
    assert "DSpark tensors" in run("check", folder, "--gpus", "0") and check(folder)["error"] is None
    with pytest.raises(ModelError, match="holds DSpark instead"):
        resolve(config_of(folder, method="mtp"))

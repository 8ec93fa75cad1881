"""Finding, checking and downloading a model, against a hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from huggingface_hub import constants, hf_hub_download
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.errors import HubUnavailable, is_permanent
from cluster.hub import resolve
from cluster.hub_client import unless_stalled
from tests.support.client import wait_for
from tests.support.folders import edit_config, with_own_head
from tests.support.mock_hub import TOKEN, mock_hub_in_use
from tests.support.ray_cluster import ROOT, free_port, program
from tests.support.tokenizer_forms import write_vocab_and_merges
from workers.model.description import ModelError
from workers.model.folder import WEIGHTS, WEIGHTS_INDEX

MODEL = "maker/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub_in_use(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def repository(hub, tiny, tmp_path):
    return hub.add(MODEL, shutil.copytree(tiny("gpt2"), tmp_path / "repository"))


def fetch():
    return resolve(MODEL, "main").fetch()


def check():
    """Run `muntin check` on the model, and return the error that it finds, if any."""
    (report,) = json.loads(CliRunner().invoke(app, ["check", MODEL, "--gpus", "0", "--json"]).stdout)["models"]
    return report["error"]


@pytest.mark.parametrize(
    ("location", "revision", "message"),
    [
        ("maker/other", "main", "maker/other is not a folder, and was not found on the hub"),
        (MODEL, "v2", "maker/model has no revision 'v2'"),
        (MODEL, "0" * 40, "has no revision '0000"),
        ("a/b/c", "main", "nor a valid hub id"),
    ],
)
def test_a_wrong_name_or_revision_is_told_apart_and_is_final(repository, location, revision, message):
    with pytest.raises(ModelError, match=message) as refusal:
        resolve(location, revision)
    assert is_permanent(refusal.value)


def test_a_gated_model_names_the_token_and_loads_with_it(repository, monkeypatch):
    repository.gated = True
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN") as refusal:
        fetch()
    assert is_permanent(refusal.value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert check() is None
    assert (fetch().path / WEIGHTS).read_bytes() == (repository.folder / WEIGHTS).read_bytes()


def test_a_gate_is_named_when_only_the_weights_are_missing_from_the_cache(repository):
    source = resolve(MODEL, "main")
    repository.gated = True
    for attempt in (source.fetch, source.check_weights):
        with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
            attempt()


@pytest.mark.parametrize(
    ("missing", "message"),
    [("config.json", "has no config.json"), ("tokenizer.json", "has no tokenizer.json"), (WEIGHTS, "Only safetensors")],
)
def test_a_file_that_the_repository_lacks_is_named(repository, missing, message):
    (repository.folder / missing).unlink()
    with pytest.raises(ModelError, match=message) as refusal:
        resolve(MODEL, "main")
    assert is_permanent(refusal.value)


def test_an_outage_is_worth_retrying_and_does_not_stop_a_cached_model(repository):
    hf_hub_download(MODEL, "config.json")
    repository.status = 500
    with pytest.raises(ModelError, match=r"could not be downloaded.*500") as refusal:
        fetch()
    assert not is_permanent(refusal.value)
    repository.status = None
    online = fetch()
    repository.status = 500
    assert fetch() == online


def test_only_the_files_that_are_used_are_downloaded(hub, repository):
    used = set(repository.files)
    (repository.folder / "original").mkdir()
    for name in (
        "original/config.json",
        "pytorch_model.bin",
        "modeling.py",
        "vocab.json",
        "merges.txt",
        "a.safetensors",
    ):
        (repository.folder / name).write_text(name)
    (repository.folder / WEIGHTS_INDEX).write_text('{"weight_map": {"stale": "model-00001-of-00002.safetensors"}}')
    assert check() is None
    fetch()
    assert set(hub.downloads) == used


def test_shards_and_a_tokenizer_in_older_files_are_fetched(hub, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "repository")
    (folder / "tokenizer.json").unlink()
    write_vocab_and_merges(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    repository = hub.add(MODEL, folder)
    assert check() is None
    assert {file.name for file in fetch().path.iterdir()} == set(repository.files)


def test_offline_mode_serves_whatever_cache_suffices_and_names_what_it_lacks(hub, repository, monkeypatch):
    needed = set(repository.files) - {WEIGHTS}
    (repository.folder / "original").mkdir()
    (repository.folder / "original/config.json").write_text("{}")

    def offline():
        requests = hub.requests
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            try:
                return fetch()
            finally:
                assert hub.requests == requests

    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE is set, and the cache has no config\.json"):
        offline()
    for name in needed:
        hf_hub_download(MODEL, name)
    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE is set\) has no model\.safetensors"):
        offline()
    hf_hub_download(MODEL, WEIGHTS)
    assert offline() == fetch()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / WEIGHTS, (folder / WEIGHTS).stat().st_size - 1), "is truncated"),
        (lambda folder: (folder / WEIGHTS).write_text("not weights at all"), "is not a safetensors file"),
        (lambda folder: edit_config(folder, n_layer=3), "lack the tensor transformer.h.2"),
        (lambda folder: edit_config(folder, vocab_size=300), "wte.weight has shape [301, 96]"),
    ],
)
def test_check_finds_damaged_weights_without_downloading_them(hub, repository, damage, message):
    damage(repository.folder)
    assert message in check()
    assert WEIGHTS not in hub.downloads


def test_a_head_of_its_own_is_described_once_the_weights_are_there(repository):
    with_own_head(repository.folder)
    assert fetch().description.head.name == "lm_head"


def test_a_slow_download_outlasts_the_timeout_for_all_who_wait_for_it(repository):
    """The second download only waits for the lock that the first, in another process, holds."""
    source = resolve(MODEL, "main")
    repository.seconds = 3.0
    script = f"""
from cluster import hub, hub_client
hub_client.unless_stalled({MODEL!r}, 1, hub.resolve({MODEL!r}, "main").fetch)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as first:
        wait_for(lambda: list(source.path.parents[1].glob("blobs/*.incomplete")) or first.poll() is not None)
        started = time.monotonic()
        assert (unless_stalled(MODEL, 1, source.fetch).path / WEIGHTS).is_file()
        assert time.monotonic() - started > 1
    assert first.returncode == 0


def test_a_stalled_download_is_given_up_and_is_worth_retrying(repository):
    source = resolve(MODEL, "main")
    repository.flowing.clear()
    with pytest.raises(HubUnavailable, match=r"stalled.*load_timeout, 0.3 s") as refusal:
        unless_stalled(MODEL, 0.3, source.fetch)
    assert not is_permanent(refusal.value)
    repository.flowing.set()
    assert (unless_stalled(MODEL, 60, source.fetch).path / WEIGHTS).is_file()


@pytest.mark.slow
def test_the_launcher_exits_on_a_stalled_download_and_leaves_no_part_of_it(repository, tmp_path):
    repository.flowing.clear()
    command = [program("muntin"), "serve", MODEL, "--load-timeout", "2", "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "stalled" in done.stderr
    assert not list(tmp_path.rglob("*.incomplete"))

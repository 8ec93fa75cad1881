"""GGUF repositories and the `tokenizer` key, against a hub on loopback."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.errors import is_permanent
from cluster.hub import resolve
from cluster.serving.tokenizer import Tokenizer
from tests.support.client import wait_for
from tests.support.gguf_files import write_gguf, write_tiny_checkpoint
from tests.support.mock_hub import TOKEN, mock_hub_in_use
from workers.model.description import ModelError
from workers.model.folder import describe

REPO = "maker/model-GGUF"
WHOLE = "model-Q4_0.gguf"
SPLITS = [f"F32/model-F32-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"), intermediate_size=1024)


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    (folder / "F32").mkdir()
    write_gguf(checkpoint, folder / WHOLE, "Q4_0")
    write_gguf(checkpoint, folder / "F32/model-F32.gguf", splits=2)
    write_gguf(checkpoint, folder / "model-odd.gguf", "Q8_0", metadata={"tokenizer.ggml.pre": "novel"})
    (folder / "mmproj-F32.gguf").write_text("no model")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub_in_use(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def repository(hub, published, tmp_path):
    return hub.add(REPO, shutil.copytree(published, tmp_path / "repository"))


def check(*arguments):
    """Run `muntin check`, and return the error that it finds, if any."""
    (report,) = json.loads(CliRunner().invoke(app, ["check", *arguments, "--gpus", "0", "--json"]).stdout)["models"]
    return report["error"]


@pytest.mark.parametrize(("tag", "names"), [("", [WHOLE]), (":q4_0", [WHOLE]), (":F32", SPLITS)])
def test_only_the_chosen_model_is_downloaded_and_only_when_it_is_fetched(hub, repository, tag, names):
    assert check(REPO + tag) is None
    source = resolve(REPO + tag, "main")
    assert source.has_chat_template and Tokenizer(source.fetch_text_files()).added["<|endoftext|>"] == 0
    assert hub.downloads == []
    assert source.fetch() == source and source.description == describe(repository.folder / names[0])
    assert sorted(hub.downloads) == names
    assert resolve(str(source.path), "main").description == source.description
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_describing_a_model_reads_a_small_part_of_it(hub, repository):
    resolve(f"{REPO}:F32", "main")
    assert hub.ranged_bytes < sum(repository.files[name].stat().st_size for name in SPLITS) / 4


def test_safetensors_come_first_unless_a_tag_is_given(hub, checkpoint, repository):
    shutil.copy(checkpoint / "config.json", repository.folder)
    assert resolve(REPO, "main").weight_files == (WHOLE,)
    shutil.copytree(checkpoint, repository.folder, dirs_exist_ok=True)
    assert resolve(f"{REPO}:Q4_0", "main").fetch().weight_files == (WHOLE,)
    assert resolve(REPO, "main").fetch().description == describe(checkpoint)


@pytest.mark.parametrize(
    ("tag", "damage", "message"),
    [
        ("Q2_K", lambda folder: None, f"no GGUF model with the tag Q2_K; it has: {SPLITS[0]}, {WHOLE}, model-odd.gguf"),
        ("F32", lambda folder: (folder / SPLITS[0]).unlink(), f"has no {SPLITS[0]}"),
        ("F32", lambda folder: os.truncate(folder / SPLITS[1], 50_000), f"{SPLITS[1]} is truncated"),
        ("Q4_0", lambda folder: (folder / WHOLE).write_text("<html>"), "is not a GGUF file"),
        ("odd", lambda folder: None, "pre-tokenizer is 'novel'.*the key `tokenizer`"),
    ],
)
def test_a_fault_is_final_and_is_found_without_a_download(hub, repository, tag, damage, message):
    damage(repository.folder)
    with pytest.raises(ModelError, match=message) as refusal:
        resolve(f"{REPO}:{tag}", "main")
    assert is_permanent(refusal.value) and hub.downloads == []


def test_a_gated_repository_names_the_token(repository, monkeypatch):
    repository.gated = True
    assert "is gated" in check(REPO) and "is gated" in check(f"{REPO}:F32")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert check(REPO) is None


@pytest.mark.parametrize("location", [REPO, f"{REPO}:F32"])
def test_a_cached_model_is_served_in_an_outage_and_offline(hub, repository, monkeypatch, location):
    source = resolve(location, "main")
    repository.status = 500
    with pytest.raises(ModelError, match="500") as refusal:
        resolve(location, "main")
    assert not is_permanent(refusal.value)
    repository.status = None
    source.fetch()
    repository.status = 500
    assert resolve(location, "main").fetch() == source
    requests = hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(location, "main").fetch() == resolve(location, source.commit) == source
    assert hub.requests == requests


def test_offline_mode_takes_a_file_that_the_hubs_client_downloaded(repository, monkeypatch):
    hf_hub_download(REPO, WHOLE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert check(f"{REPO}:Q4_0") is None
    assert f"HF_HUB_OFFLINE is set) has no GGUF model with the tag F32; it has: {WHOLE}" in check(f"{REPO}:F32")


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_a_download_tells_its_progress(repository, lists_sizes):
    repository.lists_sizes = lists_sizes
    source = resolve(f"{REPO}:F32", "main")
    total = sum(repository.files[name].stat().st_size for name in SPLITS)
    assert source.download_progress() == (0, total)
    repository.flowing.clear()
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(source.fetch)
        try:
            wait_for(lambda: total / 4 < source.download_progress()[0] <= total / 2)
        finally:
            repository.flowing.set()
    assert fetching.result().download_progress() == (total, total)
    assert resolve(str(source.path), "main").download_progress() is None


def test_the_tokenizer_key_replaces_one_that_cannot_be_used(hub, checkpoint, repository, tmp_path):
    hub.add("maker/model", checkpoint)
    assert check(f"{REPO}:odd", "--tokenizer", "maker/model") is None
    assert check(f"{REPO}:odd", "--tokenizer", str(checkpoint)) is None
    source = resolve(f"{REPO}:odd", "main", tokenizer="maker/model")
    shutil.rmtree(tmp_path / "cache")  # as on another node
    assert Tokenizer(source.fetch().tokenizer_path).pretrained.chat_template
    assert "model.safetensors" not in hub.downloads


def test_the_tokenizer_key_serves_safetensors_that_lack_one(hub, checkpoint, tmp_path):
    bare = shutil.copytree(checkpoint, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    hub.add("maker/bare", bare)
    hub.add("maker/words", shutil.copytree(checkpoint, tmp_path / "words", ignore=shutil.ignore_patterns("config*")))
    for location in ("maker/bare", str(bare)):
        assert "the key `tokenizer`" in check(location)
        assert check(location, "--tokenizer", "maker/words") is None
        assert resolve(location, "main", tokenizer="maker/words").has_chat_template


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [("maker/absent", "was not found on the hub"), ("/absent", "is not a folder"), (REPO, "has no tokenizer.json")],
)
def test_a_wrong_tokenizer_key_is_named(repository, tokenizer, message):
    with pytest.raises(ModelError, match=f"^tokenizer: .*{message}") as refusal:
        resolve(REPO, "main", tokenizer=tokenizer)
    assert is_permanent(refusal.value)

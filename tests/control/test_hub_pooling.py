"""Finding, checking and downloading embedders, rerankers and adapters, against a hub on loopback."""

import json
import pickle
import shutil

import pytest
from huggingface_hub import constants

from cluster.errors import is_permanent
from cluster.hub import resolve, resolve_adapter
from tests.support.adapters import write_adapter
from tests.support.folders import edit_config, edit_json, edit_weights
from tests.support.gguf_files import write_gguf, write_tiny_checkpoint
from tests.support.mock_hub import mock_hub_in_use
from tests.support.pooling_models import write_modules, write_pooling
from workers.model.description import ModelError
from workers.model.folder import describe
from workers.model.peft import ADAPTER_WEIGHTS, read_adapter
from workers.model.peft_config import ADAPTER_CONFIG
from workers.model.tokenizer_files import load_backend
from workers.model.weights_identity import files_version, identify

MODEL = "maker/model"
ADAPTER = "maker/adapter"
DENSE_WEIGHTS = ["2_Dense/model.safetensors", "3_Dense/model.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub_in_use(tmp_path, monkeypatch) as hub:
        yield hub


@pytest.fixture
def folder(tmp_path):
    return write_pooling("bert_dense", tmp_path / "repository")


@pytest.fixture
def adapter(hub, tiny, tmp_path):
    return hub.add(ADAPTER, write_adapter(tiny("llama"), tmp_path / "adapter")).folder


def test_dense_layers_are_checked_without_a_download_and_then_fetched_with_the_weights(hub, folder, monkeypatch):
    (folder / "onnx").mkdir()
    for unwanted in ("onnx/config.json", "2_Dense/pytorch_model.bin"):
        (folder / unwanted).write_text("{}")
    hub.add(MODEL, folder)
    source = resolve(MODEL, "main").check_weights()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert source.fetch().description == describe(folder) == describe(source.path)
    assert {*DENSE_WEIGHTS} < {*hub.downloads} and not [
        name for name in hub.downloads if "onnx" in name or "bin" in name
    ]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(MODEL, "main").fetch().description == source.description


def test_a_dense_layer_of_the_wrong_shape_is_found_in_its_header(hub, folder):
    edit_json(folder / "3_Dense/config.json", out_features=25)
    hub.add(MODEL, folder)
    with pytest.raises(ModelError, match=r"linear\.weight has shape \[24, 48\]"):
        resolve(MODEL, "main").check_weights()


def test_a_transformer_in_a_subfolder_is_fetched(hub, tmp_path):
    inner = write_pooling("bert", tmp_path / "repository/0_Transformer")
    for name in ("1_Pooling", "config_sentence_transformers.json", "modules.json"):
        (inner / name).rename(inner.parent / name)
    first, *others = json.loads((inner.parent / "modules.json").read_text())
    (inner.parent / "modules.json").write_text(json.dumps([first | {"path": inner.name}, *others]))
    hub.add(MODEL, inner.parent)
    source = resolve(MODEL, "main").fetch()
    assert source.description.max_length == 256
    assert load_backend(source.path).encode("the cat").tokens == ["[CLS]", "the", "cat", "[SEP]"]


def test_a_change_in_a_modules_folder_is_a_change_of_the_model(folder):
    source = resolve(str(folder), "main")

    def versions():
        version = files_version(folder)
        return source.local_version(), version, identify(folder, source.description, version).contents

    before = versions()
    edit_weights(folder / "2_Dense", lambda weights: {name: -tensor for name, tensor in weights.items()})
    assert all(old != new for old, new in zip(before, versions(), strict=True))


def test_the_task_that_was_asked_for_outlasts_the_fetch(hub, tiny, tmp_path):
    hub.add(MODEL, write_modules(shutil.copytree(tiny("qwen3"), tmp_path / "repository")))
    tasks = [resolve(MODEL, "main", task=task).fetch().description.task for task in ("auto", "generate")]
    assert tasks == ["embed", "generate"]


def test_a_gguf_file_embeds_by_its_pooling_type_and_an_encoder_or_a_reranker_is_refused(tmp_path):
    folder = write_tiny_checkpoint("qwen3", tmp_path / "model")

    def task_of(task="auto", **metadata):
        file = write_gguf(folder, tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf", metadata=metadata)
        return resolve(str(file), "main", task=task).fetch().description.task

    assert [task_of(**{"qwen3.pooling_type": kind}) for kind in (0, 3)] == ["generate", "embed"]
    assert [task_of("generate", **{"qwen3.pooling_type": 3}), task_of("embed")] == ["generate", "embed"]
    with pytest.raises(ModelError, match="rerankers are not served from GGUF"):
        task_of(**{"qwen3.pooling_type": 4})
    with pytest.raises(ModelError, match="encoder, and those are not served from GGUF"):
        task_of(**{"general.architecture": "bert"})


def test_a_decoder_is_refused_as_a_reranker_if_its_last_token_would_be_the_wrong_one(tmp_path):
    folder = write_pooling("qwen3_reranker", tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert resolve(str(folder), "main").description.task == "rerank"
    (folder / "chat_template.jinja").write_text("{% for role in ['query', 'document'] %}{% endfor %}")
    with pytest.raises(ModelError, match="the chat template joins a query and a document"):
        resolve(str(folder), "main")
    edit_config(folder, pad_token_id=0)
    with pytest.raises(ModelError, match="ends each input with the pad_token_id"):
        resolve(str(folder), "main")


def test_an_adapter_has_one_key_wherever_it_is_and_another_node_fetches_only_its_weights(
    hub, adapter, tiny, tmp_path, monkeypatch
):
    base = describe(tiny("llama"))
    source = pickle.loads(pickle.dumps(resolve_adapter(ADAPTER, "main", base)))
    assert source.key == resolve_adapter(str(adapter), "main", base).key == read_adapter(adapter, base).key
    hub.repositories[ADAPTER].status = 503
    assert resolve_adapter(ADAPTER, "main", base) == source
    hub.repositories[ADAPTER].status = None
    hub.downloads.clear()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another node"))
    spec = source.fetch()
    assert (spec.key, spec.file.read_bytes()) == (source.key, (adapter / ADAPTER_WEIGHTS).read_bytes())
    assert hub.downloads == [ADAPTER_WEIGHTS]


def test_what_is_in_the_wrong_place_or_not_served_is_refused_before_any_weights_are_downloaded(hub, adapter, tiny):
    base = describe(tiny("llama"))
    hub.add(MODEL, tiny("llama"))
    edit_json(adapter / ADAPTER_CONFIG, use_dora=True)
    for attempt, message in [
        (lambda: resolve(ADAPTER, "main"), "maker/adapter is an adapter, not a model"),
        (lambda: resolve_adapter(MODEL, "main", base), "maker/model is a whole model, not an adapter"),
        (lambda: resolve_adapter(ADAPTER, "main", base), "use_dora"),
        (lambda: resolve_adapter(ADAPTER, "v2", base), "has no revision 'v2'"),
        (lambda: resolve_adapter("maker/other", "main", base), "was not found on the hub"),
        (lambda: resolve_adapter(str(adapter / ADAPTER_WEIGHTS), "main", base), "is not a folder"),
    ]:
        with pytest.raises(ModelError, match=message) as refusal:
            attempt()
        assert is_permanent(refusal.value)
    assert hub.downloads == [ADAPTER_CONFIG]

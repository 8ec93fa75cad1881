"""Which task a checkpoint is served for, what its sentence-transformers files say, and what is refused. No weights."""

import json

import pytest

from tests.support.folders import edit_config, edit_json
from tests.support.pooling_models import write_modules
from workers.model.description import ModelError
from workers.model.folder import describe
from workers.model.pooling import PoolingMode
from workers.model.sentence_transformers import TextSettings, read_text_settings

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 99,
}
SETTINGS = "sentence_bert_config.json"
MODEL_SETTINGS = "config_sentence_transformers.json"


@pytest.fixture
def configured(tmp_path):
    def write(family, architecture, **keys):
        config = _SIZES | {"model_type": family, "architectures": [architecture]} | keys
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.fixture
def folder(configured):
    return write_modules(configured("bert", "BertModel"), dense=[(8, "Tanh")])


def list_modules(folder, *types):
    paths = {"Pooling": "1_Pooling", "Dense": "2_Dense"}
    entries = [
        {"type": kind if "." in kind else f"sentence_transformers.models.{kind}", "path": paths.get(kind, "")}
        for kind in types
    ]
    (folder / "modules.json").write_text(json.dumps(entries))


@pytest.mark.parametrize(
    ("family", "architecture", "has_modules", "task", "served", "mode"),
    [
        ("bert", "BertForMaskedLM", False, "auto", "embed", "mean"),
        ("bert", "BertForSequenceClassification", False, "auto", "rerank", "cls"),
        ("bert", "BertForSequenceClassification", False, "embed", "embed", "mean"),
        ("bert", "BertForSequenceClassification", True, "auto", "embed", "max"),
        ("bert", "BertForSequenceClassification", True, "rerank", "rerank", "cls"),
        ("qwen3", "Qwen3ForCausalLM", False, "auto", "generate", None),
        ("qwen3", "Qwen3ForCausalLM", False, "embed", "embed", "lasttoken"),
        ("qwen3", "Qwen3ForCausalLM", True, "auto", "embed", "max"),
        ("qwen3", "Qwen3ForCausalLM", True, "generate", "generate", None),
        ("qwen3", "Qwen3Model", False, "auto", "generate", None),
        ("qwen3", "Qwen3Model", False, "embed", "embed", "mean"),
        ("llama", "LlamaForSequenceClassification", False, "auto", "rerank", "lasttoken"),
    ],
)
def test_the_task_and_the_pooling_follow_the_files(configured, family, architecture, has_modules, task, served, mode):
    folder = configured(family, architecture)
    model = describe(write_modules(folder, modes=["max"]) if has_modules else folder, task)
    assert (model.task, model.pooler and model.pooler.modes) == (served, mode and (PoolingMode(mode),))


@pytest.mark.parametrize(
    ("family", "architecture", "keys", "task", "message"),
    [
        ("bert", "BertModel", {}, "generate", "a bert model is an encoder, and cannot generate"),
        ("bert", "BertModel", {}, "rerank", "is a BertModel, which has no head that scores"),
        ("bert", "BertModel", {}, "classify", "task 'classify' is not supported"),
        ("qwen3", "Qwen3ForCausalLM", {}, "rerank", '"yes" or "no"'),
        ("bert", "BertModel", {"position_embedding_type": "relative_key"}, "auto", "'relative_key' is not supported"),
        ("bert", "BertLMHeadModel", {"is_decoder": True}, "auto", "is_decoder is not supported"),
        ("bert", "HF_ColBERT", {}, "auto", "multi-vector"),
        ("bert", "BertModel", {"num_attention_heads": 3}, "auto", "3 attention heads cannot share"),
        ("roberta", "RobertaModel", {"pad_token_id": 600}, "auto", "pad_token_id must be from 0 to 510"),
        ("xlm-roberta", "XLMRobertaModel", {"auto_map": {"AutoModel": "own.Model"}}, "auto", "its own code"),
        ("bert", "BertForSequenceClassification", {"id2label": dict.fromkeys("012")}, "auto", "with 3 labels"),
        ("qwen2", "Qwen2Model", {"is_causal": False}, "embed", "is_causal false"),
        ("gemma3_text", "Gemma3TextModel", {"use_bidirectional_attention": True}, "embed", "use_bidirectional"),
    ],
)
def test_what_a_config_rules_out_is_refused_by_name(configured, family, architecture, keys, task, message):
    with pytest.raises(ModelError, match=message):
        describe(configured(family, architecture, **keys), task)


@pytest.mark.parametrize(("name", "message"), [("deepseek_v4", "compressed attention"), ("gemma4", "KV sharing")])
def test_layers_that_need_a_kv_cache_cannot_embed(tiny, name, message):
    with pytest.raises(ModelError, match=f"{message}.* cannot embed"):
        describe(tiny(name), "embed")


def test_a_language_model_that_reranks_by_yes_and_no_still_generates(configured):
    folder = configured("qwen3", "Qwen3ForCausalLM")
    list_modules(folder, "Transformer", "LogitScore")
    (folder / MODEL_SETTINGS).write_text('{"model_type": "CrossEncoder"}')
    assert describe(folder).task == "generate"
    with pytest.raises(ModelError, match='"yes" or "no"'):
        describe(folder, "rerank")


@pytest.mark.parametrize(
    ("family", "max_seq_length", "model_max_length", "longest"),
    [
        ("bert", 128, 64, 128),
        ("bert", None, 64, 64),
        ("bert", None, 1e30, 512),
        ("bert", 4096, None, 512),
        ("xlm-roberta", None, None, 510),
    ],
)
def test_the_longest_input_is_the_first_limit_given_and_fits_the_positions(
    configured, family, max_seq_length, model_max_length, longest
):
    folder = write_modules(configured(family, "Model"), max_seq_length=max_seq_length)
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": model_max_length}))
    assert describe(folder).max_length == longest


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        (MODEL_SETTINGS, {"model_type": "SparseEncoder"}, "Sparse and multi-vector models are not served"),
        (MODEL_SETTINGS, {"truncate_dim": 4}, "truncate_dim is not supported"),
        (MODEL_SETTINGS, {"default_prompt_name": "query"}, "'query' is not one of its prompts"),
        (MODEL_SETTINGS, {"prompts": ["query"]}, "prompts must be a JSON object"),
        (MODEL_SETTINGS, {"prompts": {"query": 1}}, "must be a text"),
        (SETTINGS, {"max_seq_length": "256"}, "max_seq_length must be a positive integer"),
        (SETTINGS, {"modality_config": {"message": {}}}, "need a chat template"),
        (SETTINGS, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "'pooler_output' is not"),
        (SETTINGS, {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token in tokenizer_args"),
        (SETTINGS, {"query_length": 32}, "query_length is not supported"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "median"]}, "pooling_mode .* is not supported"),
        ("2_Dense/config.json", {"in_features": 65}, "in_features is 65, but its input has 64"),
        ("2_Dense/config.json", {"out_features": None}, "out_features must be"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.SiLU"}, "'torch.nn.SiLU' is not supported"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "'own.Tanh' is not supported"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "'token_embeddings' is not supported"),
    ],
)
def test_a_setting_that_is_not_served_is_refused_with_its_file(folder, file, keys, message):
    edit_json(folder / file, **keys)
    with pytest.raises(ModelError, match=f"{file}: .*{message}"):
        describe(folder)


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (["Transformer", "Pooling", "LayerNorm"], "the module LayerNorm is not supported"),
        (["custom_st.Transformer", "Pooling"], "the module custom_st.Transformer is not supported"),
        (["Transformer", "Dense"], "a vector for each token"),
        (["Transformer"], "must list Transformer, Pooling"),
    ],
)
def test_other_modules_are_refused(folder, types, message):
    list_modules(folder, *types)
    with pytest.raises(ModelError, match=message):
        describe(folder)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("{}", "must list modules"),
        ('[{"type": "Pooling"}]', "must list modules"),
        ("[", "cannot be read"),
        pytest.param("[" * 100_000, "cannot be read", id="nested too deeply"),
        ('[{"type": "Pooling", "path": ".."}]', "not directly within"),
        ('[{"type": "Pooling", "path": "/"}]', "not directly within"),
    ],
)
def test_a_faulty_list_of_modules_is_refused(folder, contents, message):
    (folder / "modules.json").write_text(contents)
    with pytest.raises(ModelError, match=message):
        describe(folder)


def test_a_dense_layer_that_is_only_pickled_is_refused_with_the_reason(folder):
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ModelError, match=r"no 2_Dense/model\.safetensors.*can run code"):
        describe(folder)


def test_text_settings_are_read_also_from_files_that_windows_saved(folder):
    write_modules(folder, prompts={"query": "é: ", "document": None}, default_prompt="query", lower_case=True)
    edit_config(folder, is_causal=False)
    described = describe(folder)
    for file in folder.rglob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert describe(folder) == described
    assert read_text_settings(folder) == TextSettings({"query": "é: ", "document": ""}, "query", lower_case=True)

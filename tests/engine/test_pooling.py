"""Embedders and rerankers in an engine, against sentence-transformers."""

import json
import shutil
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoModel

from tests.support.cases import sampled
from tests.support.engines import running
from tests.support.folders import edit_config, edit_weights
from tests.support.gguf_files import write_dequantised, write_gguf, write_tiny_checkpoint
from tests.support.models import download, tokens
from tests.support.pooling_models import (
    E5,
    MINILM,
    MS_MARCO,
    POOLING_MODES,
    TINY_POOLING,
    cross_encoder,
    embedder,
    text_of,
    write_modules,
    write_pooling,
)
from workers.messages import PoolingRequest
from workers.model.folder import describe
from workers.model.pooling import ModelTask
from workers.model.sentence_transformers import read_text_settings
from workers.model.tokenizer_files import load_backend

TOLERANCE = 1e-4
BACK_ENDS = ("reference", "cpu")
QUERY = "How many people live in Berlin?"
TEXTS = [
    "a",
    "Berlin has 3,520,031 registered inhabitants, in an area of 891.82 km².",
    *(text_of(words, seed=words) for words in (14, 63, 200)),  # The last has over 640 of a tiny decoder's tokens.
    "Ünïcödé, 你好 and\ta tab",
]
TOO_LONG = text_of(700)  # It is cut to the longest input.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_pooling(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


def request_for(folder, texts, name="request", **options):
    """Tokenise as a server does, with Muntin's own reading of the tokenizer and of the longest input."""
    model = describe(folder)
    tokenizer = load_backend(folder)
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_length)
    encodings = tokenizer.encode_batch([(QUERY, text) for text in texts] if model.task is ModelTask.RERANK else texts)
    return PoolingRequest(name, [each.ids for each in encodings], [each.type_ids for each in encodings], **options)


def pooled(engine, request):
    return engine.pool([request])[request.id].pooled


@cache
def expected(folder, *texts):
    if describe(folder).task is ModelTask.RERANK:
        return cross_encoder(folder).predict([(QUERY, text) for text in texts], batch_size=1).reshape(len(texts), -1)
    return embedder(folder).encode(list(texts), batch_size=1)


def assert_matches(folder, texts=TEXTS, tolerance=TOLERANCE, **options):
    """The results are right when the inputs share steps, and when each has a step to itself."""
    request = request_for(folder, texts)
    with running(folder, max_prefill_length=1024, **options) as engine:
        together = pooled(engine, request)
        alone = [
            pooled(engine, PoolingRequest("alone", [ids], [types]))[0]
            for ids, types in zip(request.inputs, request.token_types, strict=True)
        ]
    for results in (together, np.stack(alone)):
        np.testing.assert_allclose(results, expected(folder, *texts), atol=tolerance, rtol=0)
    return request


@pytest.mark.parametrize(
    ("name", "longest", "back_end"),
    sampled(
        [(*model, back_end) for model in [(MINILM, 256), (E5, 512), (MS_MARCO, 512)] for back_end in BACK_ENDS],
        always=[(MINILM, 256, "cpu"), (E5, 512, "cpu"), (MS_MARCO, 512, "cpu")],
    ),
)
def test_a_real_model_matches_alone_and_batched_up_to_its_longest_input(name, longest, back_end):
    request = assert_matches(download(name), [*TEXTS, TOO_LONG], reference=back_end == "reference")
    assert len(request.inputs[-1]) == longest


@pytest.mark.parametrize(
    ("name", "back_end", "tp_size"),
    sampled(
        list(product(TINY_POOLING, BACK_ENDS, [1, 2])),
        always=[
            *product(TINY_POOLING, BACK_ENDS, [1]),
            ("xlm_roberta_reranker", "cpu", 2),
            ("qwen3_embedder", "cpu", 2),
            ("bert_dense", "reference", 2),
        ],
    ),
)
def test_a_tiny_model_matches_alone_and_batched(checkpoint, name, back_end, tp_size):
    folder = checkpoint(name)
    request = assert_matches(folder, [*TEXTS, TOO_LONG], reference=back_end == "reference", tp_size=tp_size)
    assert len(request.inputs[-1]) == describe(folder).max_length


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["bert", "qwen3_embedder"])
def test_bfloat16_stays_close(checkpoint, name, back_end):
    assert_matches(checkpoint(name), tolerance=0.02, dtype="bfloat16", reference=back_end == "reference")


@pytest.mark.parametrize("modes", [*([mode] for mode in POOLING_MODES), POOLING_MODES], ids="+".join)
def test_each_pooling_mode_matches_and_several_are_joined_in_the_same_order(copy_of, modes):
    assert_matches(write_modules(copy_of("bert"), modes=modes, normalise=False), TEXTS[:4])


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("modes", [POOLING_MODES, ["cls"]], ids=["all", "cls"])
def test_a_prompt_can_be_left_out_of_the_pooling(copy_of, modes, back_end):
    prompts = {"query": "query of the "}
    folder = write_modules(copy_of("bert"), modes=modes, prompts=prompts, default_prompt="query", include_prompt=False)
    assert not read_text_settings(folder).pools_prompt
    request = request_for(folder, [prompts["query"] + text for text in TEXTS], unpooled=4)  # [CLS] and three words
    with running(folder, reference=back_end == "reference") as engine:
        np.testing.assert_allclose(pooled(engine, request), expected(folder, *TEXTS), atol=TOLERANCE, rtol=0)


def test_inputs_that_the_kernels_would_read_out_of_bounds_for_are_refused(checkpoint):
    with running(checkpoint("xlm_roberta")) as engine:  # It has one token type, and 512 positions.
        for inputs, types in [([[]], None), ([[5] * 513], None), ([[5, 5]], [[0]]), ([[5]], [[1]]), ([[5]], [[-1]])]:
            with pytest.raises(ValueError, match="must have"):
                pooled(engine, PoolingRequest("faulty", inputs, types))


def test_each_activation_of_a_dense_layer_matches(copy_of):
    dense = [(40, "ReLU"), (40, "GELU"), (33, "Sigmoid"), (17, "Tanh"), (5, "Identity")]
    assert_matches(write_modules(copy_of("xlm_roberta"), dense=dense, normalise=False), TEXTS[:3])


def test_the_present_file_format_matches(checkpoint, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(checkpoint("bert")), max_seq_length=100)
    pooling = modules.Pooling(96, ["lasttoken", "max", "cls"], include_prompt=False)
    steps = [modules.Normalize(), modules.Dropout(), modules.Dense(288, 20, bias=False)]
    model = SentenceTransformer(modules=[transformer, pooling, *steps], device="cpu", prompts={"query": "q: "})
    model.save(str(tmp_path), create_model_card=False)
    assert len(assert_matches(tmp_path).inputs[4]) == 100
    settings = read_text_settings(tmp_path)
    assert (settings.prompts["query"], settings.default_prompt, settings.pools_prompt) == ("q: ", None, False)


def test_a_reranker_that_sentence_transformers_saved_matches_whatever_makes_its_head(checkpoint, tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer import modules

    cross_encoder(checkpoint("xlm_roberta_reranker")).save(str(tmp_path / "classifier"), create_model_card=False)
    head = [modules.Pooling(96, "cls"), modules.Dense(96, 1, module_output_name="scores")]
    composed = CrossEncoder(modules=[modules.Transformer(str(checkpoint("bert"))), *head], device="cpu")
    composed.save(str(tmp_path / "composed"), create_model_card=False)
    for name in ("classifier", "composed"):
        assert describe(tmp_path / name).task is ModelTask.RERANK
        assert_matches(tmp_path / name, TEXTS[:3])


def test_a_transformer_in_a_subfolder_matches(copy_of):
    folder = copy_of("bert_dense")
    (folder / "0_Transformer").mkdir()
    for file in folder.iterdir():
        if file.is_file() and file.name not in ("modules.json", "config_sentence_transformers.json"):
            file.rename(folder / "0_Transformer" / file.name)
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": "0_Transformer"}, *others]))
    assert_matches(folder, TEXTS[:3])


def test_an_encoder_without_sentence_transformers_files_in_tensorflows_spelling_matches(copy_of):
    folder = copy_of("bert_reranker")
    edit_config(folder, architectures=["BertForPreTraining"])

    def respelt(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_weights(folder, lambda weights: {respelt(name): tensor for name, tensor in weights.items()})
    vocabulary = load_backend(folder).get_vocab()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (folder / "tokenizer.json").unlink()
    assert_matches(folder, TEXTS[:3])


@pytest.mark.parametrize("family", ["roberta", "camembert"])
def test_robertas_siblings_match(copy_of, family):
    folder = copy_of("xlm_roberta_reranker")
    edit_config(folder, model_type=family, architectures=[f"{family.title()}ForSequenceClassification"])
    assert_matches(folder, TEXTS[:3])


DECODERS = ["llama", "qwen2", "granite", "gemma2", "gemma3", "gemma4_experts", "gpt_oss", "gpt2", "gpt_neo"]


@pytest.mark.parametrize(
    ("name", "back_end"),
    sampled(list(product(DECODERS, BACK_ENDS)), always=[("granite", "reference"), ("gemma3", "cpu"), ("gpt2", "cpu")]),
)
def test_a_language_model_with_a_pooling_module_embeds(tiny, tmp_path, name, back_end):
    folder = shutil.copytree(tiny(name), tmp_path / name)
    model = AutoModel.from_pretrained(folder, attn_implementation="eager")
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"hidden_size": model.config.hidden_size}))
    write_modules(folder, normalise=False)
    inputs = [tokens(length, seed=length) for length in (1, 30, 200)]
    with torch.no_grad():
        means = [model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in inputs]
    with running(folder, reference=back_end == "reference") as engine:
        np.testing.assert_allclose(pooled(engine, PoolingRequest("all", inputs)), means, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
def test_a_sentencepiece_vocabulary_alone_is_read_as_xlm_robertas(copy_of):
    import sentencepiece

    folder = copy_of("xlm_roberta")
    (folder / "tokenizer.json").unlink()
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=file, vocab_size=60)
    assert_matches(folder, TEXTS[:3])


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_exact_gelu_may_be_gated(copy_of, back_end):
    folder = copy_of("qwen3_embedder")
    edit_config(folder, hidden_act="gelu")
    assert_matches(folder, TEXTS[:3], reference=back_end == "reference")


def test_a_gguf_decoder_with_a_pooling_type_embeds(tmp_path):
    folder = write_tiny_checkpoint("qwen3", tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", "Q8_0", metadata={"qwen3.pooling_type": 3})
    oracle = write_modules(write_dequantised(folder, file, tmp_path / "dequantised"), modes=["lasttoken"])
    with running(file) as engine:
        results = pooled(engine, request_for(file, TEXTS[:3]))
    np.testing.assert_allclose(results, expected(oracle, *TEXTS[:3]), atol=TOLERANCE, rtol=0)

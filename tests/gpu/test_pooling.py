"""Embedders and rerankers on the Triton back end, against sentence-transformers and PEFT."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from tests.gpu.pooling_serving import LENGTHS, LIMITS, check_pooling_against_the_reference, pooled
from tests.gpu.recording import recorded_graphs
from tests.gpu.serving import on_triton
from tests.support import adapters
from tests.support.cases import sampled
from tests.support.models import tokens
from tests.support.pooling_models import TINY_POOLING, cross_encoder, embedder, text_of, write_pooling
from tests.support.stand_in_card import StandInCard
from workers.messages import FinishReason, PoolingRequest
from workers.model.folder import describe
from workers.model.peft import read_adapter

GPUS = torch.cuda.device_count()
with_graphs = nullcontext if GPUS else recorded_graphs


@pytest.mark.parametrize(
    ("name", "tp_size"),
    sampled(
        [*((name, 1) for name in TINY_POOLING), ("bert_reranker", 2), ("xlm_roberta", 2), ("qwen3_embedder", 2)],
        [("bert_reranker", 1)],
    ),
)
def test_a_pooling_model_matches_sentence_transformers(tmp_path, name, tp_size):
    if 0 < GPUS < tp_size:
        pytest.skip("needs two GPUs, or none")
    folder = write_pooling(name, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [text_of(length // 4 if "qwen3" in name or "mistral" in name else length) for length in LENGTHS]
    if name.endswith("reranker"):
        encoded = tokenizer(["cat"] * len(texts), [f"dog {text}" for text in texts])
        expected = cross_encoder(folder).predict([("cat", f"dog {text}") for text in texts]).reshape(len(texts), -1)
    else:
        encoded = tokenizer(texts)
        expected = embedder(folder).encode(texts)
    with with_graphs() if tp_size == 1 else nullcontext(), on_triton(folder, tp_size=tp_size, **LIMITS) as engine:
        ours = pooled(engine, encoded["input_ids"], token_types=encoded.get("token_type_ids"))
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_embedder_matches_the_reference_kernels(tmp_path):
    check_pooling_against_the_reference(write_pooling("bert_dense", tmp_path))


@pytest.mark.slow
def test_an_adapted_embedder_that_pools_one_token_matches_peft_beside_its_base(tmp_path):
    """Its last MLP runs over the pooled rows alone."""
    folder = write_pooling("xlm_roberta", tmp_path / "base")
    adapter = adapters.write_adapter(folder, tmp_path / "adapter")
    spec = read_adapter(adapter, describe(folder))
    inputs = [[token + 2 for token in tokens(length, seed=length) if token < 290] for length in (9, 4)]  # no padding
    with with_graphs(), on_triton(folder, **LIMITS) as engine:
        engine.adapters.set([spec])
        outputs = engine.pool([PoolingRequest("adapted", inputs, adapter=spec.key), PoolingRequest("base", inputs)])
    for name, model in (("adapted", adapters.adapted(folder, adapter)), ("base", adapters.adapted(folder, None))):
        expected = [model(input_ids=torch.tensor([each])).last_hidden_state[0, 0].tolist() for each in inputs]
        np.testing.assert_allclose(outputs[name].pooled, expected, atol=1e-4, rtol=0)


def test_an_input_that_overflows_spoils_no_other_and_the_warm_up_none(tmp_path):
    folder = write_pooling("bert", tmp_path, max_seq_length=32)
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][[0, 7]] = torch.nan  # Padding and the warm-up use token 0.
    save_file(weights, folder / "model.safetensors")
    inputs = {"before": [5, 6, 8], "overflows": [5, 7, 9], "after": [9]}
    with with_graphs(), on_triton(folder, max_running_requests=3, max_prefill_length=16) as engine:
        engine.runner.kernels.warm_up(engine.runner.run)
        outputs = engine.pool(PoolingRequest(name, [each]) for name, each in inputs.items())
    finishes = [outputs[name].finish for name in inputs]
    assert finishes == [FinishReason.STOP, FinishReason.NOT_FINITE, FinishReason.STOP]


@pytest.mark.skipif(GPUS > 0, reason="the stand-in card needs the interpreter")
def test_short_steps_replay_a_graph_however_many_inputs_they_have(tmp_path):
    limits = {"max_running_requests": 256, "max_prefill_length": 2048}
    with (
        StandInCard(lambda rows: 0).installed() as card,
        on_triton(write_pooling("bert", tmp_path), **limits) as engine,
    ):
        for lengths in ([1], [1] * 256, [129] * 7, [256] * 4, [256] * 5):
            pooled(engine, [tokens(length, seed=0) for length in lengths])
        assert card.steps == {"graph": 4, "eager": 1}

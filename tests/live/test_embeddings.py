"""Embedders, rerankers and adapters through a real server, with real clients. Their own libraries are the judges."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
import torch
from langchain_openai import OpenAIEmbeddings

from tests.support import adapters
from tests.support.client import wait_for
from tests.support.models import download, tokens
from tests.support.pooling_models import E5, MINILM, MS_MARCO, cross_encoder, embedder, text_of, write_pooling
from tests.support.ray_cluster import ROOT
from tests.support.signals import signalled
from tests.support.tiktoken_cache import fill_tiktoken_cache

TOLERANCE = 1e-4
PROSE = (ROOT / "tests/support/prose.txt").read_text() * 2  # It is too long for every model.
TEXTS = ["Hello", "", "  Naïve CAFÉ, 猫 and 🐈 \n", "a [SEP] b", PROSE[:90], PROSE[200:700]]
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin has many museums.", "About 3.7 million people live in Berlin.", "", PROSE[:400]]


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    prompts = {"query": "query: ", "document": "passage: "}
    options = {"prompts": prompts, "default_prompt": "document", "include_prompt": False, "lower_case": True}
    small = write_pooling("xlm_roberta", root / "small", modes=["mean"], normalise=True, **options)
    return {
        "small": small,
        "legal": adapters.write_adapter(small, root / "legal"),
        "chat": tiny("llama"),
        "sql": adapters.write_adapter(tiny("llama"), root / "sql", seed=1),
        "poet": adapters.write_adapter(tiny("llama"), root / "poet", seed=2, r=3, use_rslora=True),
    }


@pytest.fixture
def client(ray, folders):
    def entry(name):
        return {"name": name, "model": str(folders[name])}

    models = [
        *({"model": name} for name in (MINILM, E5, MS_MARCO)),
        entry("small") | {"adapters": [entry("legal")]},
        entry("chat") | {"adapters": [entry("sql"), entry("poet")]},
    ]
    return ray.deploy({"cpu_devices": 1, "models": [model | {"dtype": "float32"} for model in models]})


@pytest.fixture
def sdk(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


def embed(sdk, model, inputs, extra=None, **options):
    reply = sdk.embeddings.create(model=model, input=inputs, extra_body=extra, **options)
    assert reply.model == model
    return [entry.embedding for entry in reply.data]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=0)


def test_a_model_on_the_wrong_route_stays_unloaded_and_its_card_says_what_it_is_for(client, sdk):
    client.unload(E5)
    with pytest.raises(openai.BadRequestError, match="call it on /v1/embeddings"):
        sdk.completions.create(model=E5, prompt="Hi")
    assert client.post("/tokenize", model=E5, prompt="Hello")["tokens"] == [101, 7592, 102]
    assert client.states()[E5] == "unloaded"
    card = sdk.models.retrieve(E5)
    assert (card.task, card.max_model_len, sdk.models.retrieve("sql").parent) == ("embed", 512, "chat")


@pytest.mark.parametrize("model", [MINILM, E5])
def test_embeddings_are_those_of_sentence_transformers_alone_and_batched(client, sdk, model):
    judge = embedder(download(model))
    expected = judge.encode([*TEXTS, PROSE])
    assert_close(embed(sdk, model, [*TEXTS, PROSE], {"truncate_prompt_tokens": -1}), expected)
    assert_close([embed(sdk, model, text, encoding_format="float")[0] for text in TEXTS], expected[:-1])
    assert_close(embed(sdk, model, judge.tokenizer(TEXTS[:4])["input_ids"]), expected[:4])
    short = judge.encode(TEXTS[:2], truncate_dim=32, normalize_embeddings=True)
    assert_close(embed(sdk, model, TEXTS[:2], dimensions=32), short)
    with pytest.raises(openai.BadRequestError, match=rf"is {judge.max_seq_length} tokens, but input 1 has \d+ tokens"):
        embed(sdk, model, ["Hello", PROSE])
    assert client.metric(f'muntin_time_to_first_token_seconds_count{{model="{model}"}}') == 0
    assert client.metric(f'muntin_prompt_tokens_total{{model="{model}"}}') > judge.max_seq_length


@pytest.mark.parametrize("options", [{}, {"check_embedding_ctx_length": False}], ids=["token ids", "text"])
def test_langchain_embeds_documents_and_queries(client, options, tmp_path, monkeypatch):
    fill_tiktoken_cache(tmp_path, monkeypatch)
    langchain = OpenAIEmbeddings(model=MINILM, base_url=f"{client.url}/v1", api_key="none", **options)
    expected = embedder(download(MINILM)).encode(TEXTS)
    assert_close(langchain.embed_documents(TEXTS), expected)
    assert_close(langchain.embed_query(TEXTS[0]), expected[0])


def test_both_cohere_clients_get_the_scores_of_sentence_transformers_alone_and_batched(client):
    logits = cross_encoder(download(MS_MARCO)).predict([(QUERY, document) for document in [*DOCUMENTS, PROSE]])
    expected = torch.tensor(logits).sigmoid().tolist()

    def check(results, indices):
        scores = np.array([result.relevance_score for result in results])
        assert [indices[result.index] for result in results] == sorted(indices, key=lambda index: -expected[index])
        assert_close(scores, sorted((expected[index] for index in indices), reverse=True))
        # Most scores are so near 0 that any would pass. Their logits tell.
        np.testing.assert_allclose(np.log(scores), np.log(sorted(expected[i] for i in indices)[::-1]), atol=2e-4)

    address = {"api_key": "none", "base_url": client.url}
    with cohere.Client(**address) as first, cohere.ClientV2(**address) as second:
        reply = first.rerank(model=MS_MARCO, query=QUERY, documents=DOCUMENTS, return_documents=True)
        check(reply.results, range(4))
        assert reply.results[0].document.text == DOCUMENTS[1] and reply.meta.tokens.input_tokens > 100
        reply = second.rerank(model=MS_MARCO, query=QUERY, documents=[*DOCUMENTS, PROSE], max_tokens_per_doc=4096)
        check(reply.results, range(5))
        for index, document in enumerate(DOCUMENTS):
            check(first.rerank(model=MS_MARCO, query=QUERY, documents=[{"text": document}]).results, [index])
        with pytest.raises(cohere.BadRequestError, match="document 0 with the query has"):
            second.rerank(model=MS_MARCO, query=QUERY, documents=[PROSE])


def test_prompts_and_casing_are_those_of_sentence_transformers(sdk, folders):
    judge = embedder(folders["small"])
    assert_close(embed(sdk, "small", TEXTS[:5]), judge.encode(TEXTS[:5]))
    assert_close(embed(sdk, "small", TEXTS[:5], {"input_type": "query"}), judge.encode_query(TEXTS[:5]))


def test_an_embedders_adapter_gives_the_vectors_of_peft(sdk, folders):
    ids = embedder(folders["small"]).tokenizer(text_of(30))["input_ids"]
    for name, adapter in ("legal", folders["legal"]), ("small", None):
        with torch.no_grad():
            mean = adapters.adapted(folders["small"], adapter)(input_ids=torch.tensor([ids]))[0].mean(dim=1)
        assert_close(embed(sdk, name, ids), torch.nn.functional.normalize(mean))


def test_adapters_and_their_base_answer_together_as_peft_does_and_share_no_cache_hit(client, folders):
    prompt, names = tokens(70, seed=3), ["chat", "sql", "poet"]
    assert [client.cached(name, prompt) for name in names] == [0, 0, 0]
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(lambda name: client.complete(name, prompt, 20, logprobs=0), names))
    for name, reply in zip(names, replies, strict=True):
        (choice,) = reply["choices"]
        adapter = None if name == "chat" else folders[name]
        adapters.check(folders["chat"], adapter, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
        assert reply["model"] == name and reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert client.metric('muntin_adapter_requests_total{adapter="sql",model="chat",outcome="length"}') == 2
    assert client.metric('muntin_adapter_state{adapter="sql",model="chat",state="ready"}') == 1
    assert client.metric('muntin_model_adapter_bytes{model="chat"}') > 0


@pytest.mark.parametrize("victim", ["group", pytest.param("deployment", marks=pytest.mark.slow)])
def test_a_large_request_outlives_its_group_and_its_deployment(ray, client, sdk, folders, victim):
    """The group is paused as soon as some inputs are done, so the request cannot end before the kill."""
    texts = [text_of(400 + seed, seed) for seed in range(8)]
    counter = 'muntin_prompt_tokens_total{model="small"}'
    client.load("small")
    (worker,) = client.model("small")["replicas"][0]["pids"]
    (deployment,) = ray.replica_pids("on-demand")
    before = client.metric(counter)
    with ThreadPoolExecutor(1) as pool:
        embedding = pool.submit(embed, sdk, "small", texts * 60)
        wait_for(lambda: embedding.done() or client.metric(counter) > before, pause=0.01)
        with signalled("SIGSTOP", worker):
            assert not embedding.done(), embedding.exception()
            os.kill(worker if victim == "group" else deployment, signal.SIGKILL)
        assert_close(embedding.result(), np.tile(embedder(folders["small"]).encode(texts), (60, 1)))
    assert client.metric(counter) - before == 60 * sum(map(len, tokens_of(folders["small"], texts)))


def tokens_of(folder, texts):
    return embedder(folder).tokenizer([f"passage: {text}" for text in texts])["input_ids"]

"""The tokens of an embedder's or a reranker's inputs. The judge is the tokenizer call of sentence-transformers."""

import json
import random
from functools import cache

import numpy as np
import pytest
import tiktoken
import transformers

from cluster.errors import ApiError
from cluster.hub import resolve
from cluster.serving import limits
from cluster.serving.pooling_messages import EmbeddingQuery, RerankQuery
from cluster.serving.text_files import check_text_files, read_text_side
from tests.support.pooling_models import text_of, write_pooling
from tests.support.tiktoken_cache import fill_tiktoken_cache
from workers.model.description import ModelError

AWKWARD = [
    "",
    " ",
    "  The Cat\n",
    "café 猫 🐈",
    "a [SEP] b </s> <end>",
    "x" * 150,
    "tab\tand\x00null",
    "dog  dog ",
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_pooling(name, tmp_path_factory.mktemp(name)))


def served(folder, max_model_len=None):
    return read_text_side(resolve(str(folder), "main"), folder, max_model_len)


def sent(model, query):
    return model.prepare(query).request(slice(None), tenant="")


def ids_of(model, inputs, **fields):
    return [list(ids) for ids in sent(model, EmbeddingQuery(inputs, **fields)).inputs]


def refusal(model, query):
    with pytest.raises(ApiError) as caught:
        model.prepare(query)
    assert caught.value.status == 400
    return caught.value


def edit(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


@pytest.mark.parametrize("name", ["bert", "xlm_roberta", "qwen3_embedder"])
def test_texts_get_the_tokens_of_transformers_whole_or_cut(folder_of, name):
    model, judge = served(folder_of(name)), transformers.AutoTokenizer.from_pretrained(folder_of(name))
    assert ids_of(model, AWKWARD) == judge(AWKWARD)["input_ids"]
    texts = [*AWKWARD, text_of(3000), " " * 9000 + text_of(900), " ".join(["y" * 101] * 400)]
    for asked, length in (-1, model.max_length), (7, 7), (10**6, model.max_length):
        assert ids_of(model, texts, truncate_to=asked) == judge(texts, truncation=True, max_length=length)["input_ids"]


@pytest.mark.parametrize("name", ["bert_reranker", "xlm_roberta_reranker", "qwen3_reranker"])
def test_pairs_get_the_tokens_and_types_of_transformers_whole_or_cut(folder_of, name):
    model, judge = served(folder_of(name)), transformers.AutoTokenizer.from_pretrained(folder_of(name))
    choose = random.Random(0)
    for length in [None, *range(12, 42)]:
        query = text_of(choose.randint(1, 20))
        documents = [*AWKWARD, *(text_of(words, seed=words) for words in range(1, 40))]
        request = sent(model, RerankQuery(query, documents, truncate_to=length))
        expected = judge([[query, each] for each in documents], truncation=bool(length), max_length=length)
        assert list(map(list, request.inputs)) == expected["input_ids"]
        assert (request.token_types and list(map(list, request.token_types))) == expected.get("token_type_ids")


def test_a_tokenizer_that_cuts_on_the_left_keeps_the_end(tmp_path):
    folder = write_pooling("bert", tmp_path)
    edit(folder / "tokenizer_config.json", lambda values: values.update(truncation_side="left"))
    texts = ["the cat", text_of(5000)]
    expected = transformers.AutoTokenizer.from_pretrained(folder)(texts, truncation=True, max_length=20)
    assert ids_of(served(folder), texts, truncate_to=20) == expected["input_ids"]


def test_max_tokens_per_doc_cuts_the_document_and_then_the_pair(folder_of):
    model = served(folder_of("bert_reranker"))
    for most, lengths in (5, [2 + 3 + 3, 2 + 5 + 3]), (4096, [2 + 3 + 3, 512]):
        query = RerankQuery("the cat", [text_of(3), text_of(900)], max_document_tokens=most)
        assert model.prepare(query).lengths == lengths


def test_an_input_that_is_too_long_is_refused_with_its_index_and_both_lengths(folder_of):
    embedder, reranker = served(folder_of("bert"), max_model_len=100), served(folder_of("bert_reranker"))
    assert embedder.prepare(EmbeddingQuery([text_of(98)])).lengths == [100]
    for model, query, field, numbers in [
        (embedder, EmbeddingQuery(["a", text_of(99)]), "input.1", "100 tokens, but input 1 has 101 tokens"),
        (embedder, EmbeddingQuery([text_of(20_000)]), "input.0", "100 tokens, but input 0 has 20002 tokens"),
        (embedder, EmbeddingQuery([[5], [5] * 101]), "input.1", "100 tokens, but input 1 has 101 tokens"),
        (reranker, RerankQuery("a", ["b", text_of(509)]), "documents.1", "document 1 with the query has 513 tokens"),
        (reranker, RerankQuery(text_of(600), ["b"]), "query", "512 tokens, but the query has 603 tokens"),
    ]:
        error = refusal(model, query)
        assert (error.field, error.code) == (field, "context_length_exceeded") and numbers in error.message


def test_a_huge_text_is_refused_or_cut_without_being_tokenised_whole(folder_of, monkeypatch):
    model, characters = served(folder_of("bert")), []
    backend = model._texts._backend

    class Counting:
        def encode_batch_fast(self, texts, **options):
            characters.extend(map(len, texts))
            return backend.encode_batch_fast(texts, **options)

    monkeypatch.setattr(model._texts, "_backend", Counting())
    texts = ["the cat " * 1_000_000] * 3
    assert "input 0 has at least" in refusal(model, EmbeddingQuery(texts)).message
    assert model.prepare(EmbeddingQuery(texts, truncate_to=-1)).lengths == [256] * 3
    assert sum(characters) < 300_000


def test_the_limit_on_tokens_counts_the_query_for_each_document(folder_of, monkeypatch):
    monkeypatch.setattr(limits, "POOLING_TOKENS", 1040)
    model = served(folder_of("bert_reranker"))
    assert sum(model.prepare(RerankQuery(text_of(100), ["a"] * 10)).lengths) == 1040
    assert "limit of 1040 tokens" in refusal(model, RerankQuery(text_of(100), ["a"] * 11)).message


def test_token_ids_are_taken_as_they_are_and_keep_their_special_tokens_when_cut(folder_of):
    model = served(folder_of("bert"))
    assert (
        ids_of(model, [[7, 8]]) == ids_of(model, [[7, 8]], add_special_tokens=False, may_be_tiktoken=True) == [[7, 8]]
    )
    assert ids_of(model, [[7, 8]], add_special_tokens=True, may_be_tiktoken=True) == [[2, 7, 8, 3]]
    assert ids_of(model, [[2, 7, 8, 9, 3]], truncate_to=4, may_be_tiktoken=True) == [[2, 7, 8, 3]]
    assert ids_of(model, ["the"], add_special_tokens=False) == [[5]]


@pytest.mark.parametrize(
    ("query", "field"),
    [
        (EmbeddingQuery([[2, 3], []]), "input.1"),
        (EmbeddingQuery([[5], [301]]), "input.1"),
        (EmbeddingQuery([[-1]]), "input.0"),
        (EmbeddingQuery([[10**30]]), "input.0"),
        (EmbeddingQuery([[2, 5, 3], [5]], may_be_tiktoken=True), "input.1"),
        (EmbeddingQuery([" "], add_special_tokens=False), "input.0"),
        (EmbeddingQuery(["a"], truncate_to=2), "truncate_prompt_tokens"),
        (EmbeddingQuery(["a"], dimensions=97), "dimensions"),
        (EmbeddingQuery(["a"], prompt_name="poem"), "prompt_name"),
        (EmbeddingQuery([[5]], prompt_name="query"), "prompt_name"),
    ],
)
def test_what_the_engine_cannot_take_is_refused_by_name(folder_of, query, field):
    assert refusal(served(folder_of("bert")), query).field == field


def test_a_token_type_that_the_model_lacks_is_found_by_the_check_and_one_type_means_none(folder_of, tmp_path):
    assert sent(served(folder_of("xlm_roberta_reranker")), RerankQuery("a", ["b"])).token_types is None
    folder = write_pooling("bert_reranker", tmp_path)
    assert check_text_files(resolve(str(folder), "main")) is None
    edit(folder / "tokenizer.json", lambda values: values["post_processor"]["pair"][3]["Sequence"].update(type_id=2))
    with pytest.raises(ModelError, match="token type 2, and the model has only 2"):
        check_text_files(resolve(str(folder), "main"))


def test_a_prompt_is_picked_by_name_by_type_or_by_default_and_may_stay_out_of_the_pooling(tmp_path):
    prompts = {"query": "query ", "passage": "passage of ", "other": "this "}
    options = {"prompts": prompts, "default_prompt": "other", "include_prompt": False, "lower_case": True}
    model = served(write_pooling("xlm_roberta", tmp_path, **options))
    for fields, text, unpooled in [
        ({}, "this cat", 2),
        ({"input_type": "clustering"}, "this cat", 2),
        ({"prompt_name": "passage"}, "passage of cat", 3),
        ({"input_type": "search_document"}, "passage of cat", 3),
        ({"input_type": "query"}, "query cat", 2),
        ({"prompt_name": "document"}, "cat", 0),
    ]:
        request = sent(model, EmbeddingQuery(["CAT"], **fields))
        assert (list(request.inputs[0]), request.unpooled) == (model.tokenize(text, True), unpooled)


def test_fewer_dimensions_are_normalised_again_only_if_the_model_normalises(folder_of):
    pooled, query = np.array([[0.3, 0.4, 0.5], [0, 0, 1]], np.float32), EmbeddingQuery(["a"], dimensions=2)
    np.testing.assert_allclose(served(folder_of("bert")).finish(pooled, query), [[0.6, 0.8], [0, 0]], rtol=1e-6)
    np.testing.assert_array_equal(served(folder_of("xlm_roberta")).finish(pooled, query), pooled[:, :2])


@pytest.mark.filterwarnings("error")
def test_a_score_is_the_sigmoid_of_one_logit_or_the_softmax_of_two(folder_of):
    model, query = served(folder_of("bert_reranker")), RerankQuery("a", ["b"])
    one = model.finish(np.array([[0], [np.log(3)], [-1e4], [1e4]], np.float32), query)
    np.testing.assert_allclose(one, [0.5, 0.75, 0, 1], rtol=1e-6)
    np.testing.assert_allclose(model.finish(np.log(np.array([[4, 1]], np.float32)), query), [0.2], rtol=1e-6)


def test_the_ids_that_langchain_sends_are_decoded_or_refused_but_never_embedded(folder_of, tmp_path, monkeypatch):
    model = served(folder_of("bert"))
    fill_tiktoken_cache(tmp_path, monkeypatch)
    encode = tiktoken.get_encoding("cl100k_base").encode_ordinary
    texts = [*filter(None, AWKWARD), "It's 12345.67, isn't it?\r\n\r\n  DON'T  ", text_of(40)]
    assert ids_of(model, list(map(encode, texts)), may_be_tiktoken=True) == ids_of(model, texts)
    long = encode("東京は日本の首都であり、多くの人々が暮らしています。" * 20)
    pieces = [long[start : start + 64] for start in range(0, len(long), 64)]
    assert len(ids_of(model, pieces, may_be_tiktoken=True)) == len(pieces)
    for ids in [encode("c") + encode("at"), (encode(" c") + encode("at")) * 20, [200_000], [-1], [10**30]]:
        error = refusal(model, EmbeddingQuery([ids], may_be_tiktoken=True))
        assert "check_embedding_ctx_length=False" in error.message


@pytest.mark.parametrize(("name", "shortest"), [("bert", 3), ("bert_reranker", 5)])
def test_a_limit_that_leaves_no_room_for_text_is_refused(folder_of, name, shortest):
    source = resolve(str(folder_of(name)), "main")
    assert check_text_files(source, max_model_len=shortest) is None
    with pytest.raises(ModelError, match=f"max_model_len must be at least {shortest}"):
        check_text_files(source, max_model_len=shortest - 1)

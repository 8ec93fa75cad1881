"""Tokenizers, chat templates and defaults from GGUF metadata, against the tokenizers that it was made from."""

import json

import gguf
import pytest
import tokenizers
import transformers
from sentencepiece import SentencePieceProcessor

from cluster.serving.defaults import read_defaults
from cluster.serving.messages import Chat, ConversationMessage
from cluster.serving.model import ServedModel
from cluster.serving.tokenizer import Tokenizer
from tests.support.gguf_files import write_metadata
from tests.support.gguf_metadata import tokenizer_metadata
from tests.support.models import GPT2, SMOLLM, download
from tests.support.tokenizer_forms import PROSE, write_sentencepiece
from workers.engine.grammars import GrammarCompiler
from workers.messages import Request, Sampling
from workers.model.description import ModelError

TEXTS = [
    *PROSE[:20],
    "",
    " the end",
    "  two  spaces \n\n\tand a tab   ",
    "In 2024, 1234567 weren't 3.5%; I'LL see CamelCase/paths\r\n",
    "naïve e\u0301 ½ ２ 日本語 🦙",  # noqa: RUF001
]
CONTROL, USER_DEFINED = int(gguf.TokenType.CONTROL), int(gguf.TokenType.USER_DEFINED)


def byte_level_metadata(name):
    folder = download(name)
    return tokenizer_metadata(folder, json.loads((folder / "config.json").read_text()))


@pytest.fixture
def pieces(tmp_path):
    write_sentencepiece(tmp_path)
    return SentencePieceProcessor(str(tmp_path / "tokenizer.model"))


def sentencepiece_metadata(pieces, added=(), **keys):
    """Return what the converter writes for a SentencePiece model, with `added` pairs of a text and a type."""
    ids = range(len(pieces))
    types = [2 if pieces.is_unknown(i) else 3 if pieces.is_control(i) else 6 if pieces.is_byte(i) else 1 for i in ids]
    values = {
        "model": "llama",
        "tokens": [*map(pieces.id_to_piece, ids), *(text for text, _ in added)],
        "token_type": [*types, *(its_type for _, its_type in added)],
        "scores": [*map(pieces.get_score, ids), *(-1000.0 for _ in added)],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (values | keys).items()}


def assert_same_ids(file, encode, texts=TEXTS):
    ours = Tokenizer(file)
    assert [ours.encode(text, token_limit=9999) for text in texts] == [encode(text) for text in texts]
    return ours


@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_byte_level_ids_equal_the_original_tokenizers(tmp_path, name):
    original = tokenizers.Tokenizer.from_file(str(download(name) / "tokenizer.json"))
    texts = [*TEXTS, "<|im_start|>user\nHi<|im_end|> <|endoftext|>"]
    file = write_metadata(tmp_path / "model.gguf", byte_level_metadata(name))
    ours = assert_same_ids(file, lambda text: original.encode(text).ids, texts)
    assert [ours.decode(original.encode(text).ids) for text in texts] == texts


@pytest.mark.parametrize(("rule", "class_name"), [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwens_rules_equal_those_of_transformers(tmp_path, rule, class_name):
    metadata = byte_level_metadata(GPT2) | {"tokenizer.ggml.pre": rule}
    original = getattr(transformers, class_name)(
        vocab={text: token for token, text in enumerate(metadata["tokenizer.ggml.tokens"])},
        merges=[tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]],
    )
    marks = "q\u0301's x\u0302.y \u0939\u093f\u0928\u094d\u0926\u0940"  # The rules differ on combining marks.
    assert_same_ids(write_metadata(tmp_path / "model.gguf", metadata), original.encode, [*TEXTS, marks])


def test_sentencepiece_ids_equal_those_of_sentencepiece(pieces, tmp_path):
    file = write_metadata(tmp_path / "model.gguf", sentencepiece_metadata(pieces))
    ours = assert_same_ids(file, lambda text: pieces.encode(text, add_bos=True))
    assert [ours.decode(pieces.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize(
    "keys", [{"model": "gemma4"}, {"pre": "gemma4", "add_bos_token": False}], ids=["llama.cpp", "Ollama"]
)
def test_gemma_4s_ids_equal_those_of_transformers(pieces, tmp_path, keys):
    original = transformers.GemmaTokenizer.from_pretrained(tmp_path, bos_token="<s>", eos_token="</s>")
    merges = [" ".join(merge) for merge in json.loads(original.backend_tokenizer.to_str())["model"]["merges"]]
    metadata = sentencepiece_metadata(pieces, merges=merges, bos_token_id=1, **keys)
    file = write_metadata(tmp_path / "model.gguf", metadata)
    assert_same_ids(file, lambda text: [1, *original.encode(text, add_special_tokens=False)])


@pytest.mark.parametrize(
    ("marker", "keys", "expected"),
    [
        ("<turn>", {}, "▁the<turn>▁the"),
        ("<turn>", {"add_space_prefix": False}, "the<turn>the"),
        ("<turn>", {"metaspace.prepend_scheme": "first"}, "▁the<turn>the"),
        ("[INST]", {}, "▁the[INST]the"),
    ],
)
def test_a_leading_space_goes_where_the_file_says(pieces, tmp_path, marker, keys, expected):
    metadata = sentencepiece_metadata(pieces, added=[(marker, CONTROL)], add_bos_token=False, **keys)
    ours = Tokenizer(write_metadata(tmp_path / "model.gguf", metadata))
    assert "".join(map(ours.backend.id_to_token, ours.encode(f"the{marker}the", token_limit=99))) == expected


def test_a_grammar_forces_its_text_in_a_sentencepiece_vocabulary(pieces, tmp_path):
    file = write_metadata(tmp_path / "model.gguf", sentencepiece_metadata(pieces, added=[("  ", USER_DEFINED)]))
    request = Request("", [1], 30, Sampling(), stop_tokens=frozenset({2}), grammar='start: "the  end é"')
    matcher, ours, text = GrammarCompiler(file).make(request), Tokenizer(file), b""
    while (token := int((~matcher.forbidden(len(pieces) + 1)).nonzero()[0][-1])) != 2:
        matcher.advance(token)
        text += ours.token_bytes(token)
    assert text.decode() == "the  end é"


def test_a_chat_has_the_tokens_that_transformers_gives_it(tmp_path):
    model = ServedModel(write_metadata(tmp_path / "model.gguf", byte_level_metadata(SMOLLM)), 49_152, 1000)
    original = transformers.AutoTokenizer.from_pretrained(download(SMOLLM))
    expected = original.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert model.tokenize(Chat([ConversationMessage("user", "Hi")]), False) == expected["input_ids"]
    assert model.stop_tokens == set(original.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))


def test_a_second_template_for_tools_is_kept(pieces, tmp_path):
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "with tools"}
    ours = Tokenizer(write_metadata(tmp_path / "model.gguf", sentencepiece_metadata(pieces) | templates)).pretrained
    assert [ours.get_chat_template(tools=tools) for tools in (None, [{}])] == ["plain", "with tools"]


@pytest.mark.parametrize(
    ("added", "keys", "ends"),
    [
        (["<a>", "<b>", "<c>"], {"eot_token_id": 298, "eom_token_id": 300}, ["<a>", "<c>"]),
        (["<start_of_turn>", "<end_of_turn>"], {}, ["<end_of_turn>"]),
        (["<a>", "<b>"], {"eos_token_ids": [2, 299]}, ["<b>"]),
        (["<|end|>"], {}, ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>"], {}, ["<|return|>", "<|call|>"]),
    ],
)
def test_a_reply_ends_at_the_named_tokens_and_at_well_known_ones(pieces, tmp_path, added, keys, ends):
    metadata = sentencepiece_metadata(pieces, added=[(text, CONTROL) for text in added], **keys)
    stop_tokens = read_defaults(write_metadata(tmp_path / "model.gguf", metadata)).stop_tokens
    assert {metadata["tokenizer.ggml.tokens"][token] for token in stop_tokens} == {"</s>", *ends}


def test_turn_markers_that_are_typed_as_plain_text_are_single_tokens_and_end_a_reply(pieces, tmp_path):
    added = [("<start_of_turn>", 1), ("<end_of_turn>", 1)]
    file = write_metadata(tmp_path / "model.gguf", sentencepiece_metadata(pieces, added=added, add_bos_token=False))
    assert Tokenizer(file).encode("<start_of_turn><end_of_turn>", token_limit=99) == [len(pieces), len(pieces) + 1]
    assert len(pieces) + 1 in read_defaults(file).stop_tokens


def test_a_tokenizer_of_another_model_is_refused(tiny, tmp_path):
    file = write_metadata(tmp_path / "model.gguf", byte_level_metadata(SMOLLM))
    assert ServedModel(file, 49_152, 1000, tokenizer=download(SMOLLM)).tokenizer.encode("Hi", token_limit=9)
    with pytest.raises(ModelError, match="`tokenizer` gives 301 tokens, and the model has 49,152"):
        ServedModel(file, 49_152, 1000, tokenizer=tiny("llama"))
    with pytest.raises(ModelError, match=r"`tokenizer` gives other token ids than model\.gguf"):
        ServedModel(file, 49_152, 1000, tokenizer=download(GPT2))


def test_a_panic_in_the_tokenizers_library_is_a_refusal(tmp_path):
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": ["aaaa", "bbbb"], "merges": ["aaaa bbbb"]}
    with pytest.raises(ModelError, match="cannot be used"):
        Tokenizer(
            write_metadata(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
        )


def test_sampling_defaults_come_from_the_metadata(tmp_path):
    stored = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 2}
    file = write_metadata(tmp_path / "model.gguf", {f"general.sampling.{key}": value for key, value in stored.items()})
    assert read_defaults(file).sampling == Sampling(
        temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.1
    )


@pytest.mark.parametrize("keys", [{"model": "gemma4", "merges": ["no such"]}, {"scores": [0.0]}, {"tokens": [1, 2]}])
def test_a_vocabulary_that_contradicts_itself_names_the_key(pieces, tmp_path, keys):
    with pytest.raises(ModelError, match=r"the tokenizer in .* cannot be used.*the key `tokenizer`"):
        Tokenizer(write_metadata(tmp_path / "model.gguf", sentencepiece_metadata(pieces, **keys)))

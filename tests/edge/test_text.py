"""Tokenising, incremental detokenisation, stop strings and a model's generation defaults."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, processors
from transformers import AutoTokenizer

from cluster.http.protocols.openai_replies import CompletionWriter
from cluster.http.protocols.openai_requests import CompletionBody
from cluster.serving.choice import ChoiceBuilder
from cluster.serving.defaults import read_defaults
from cluster.serving.messages import Chat, ConversationMessage, Generation
from cluster.serving.model import ServedModel
from cluster.serving.text import Detokenizer, StopChecker
from cluster.serving.tokenizer import TextTooLong, Tokenizer
from tests.support.models import GPT2, GPT_NEO, SMOLLM, download
from tests.support.parsers import write_tokenizer
from workers.messages import FinishReason, Logprobs, RequestOutput
from workers.model.description import ModelError

texts = st.text("ab .\né😀字", max_size=30)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(download(SMOLLM))


def streamed(backend, prompt, reply, stops=()):
    special = frozenset(backend.get_added_tokens_decoder())
    detokenizer, stops = Detokenizer(backend, prompt, special), StopChecker(stops)
    pieces = [*map(detokenizer.push, reply), detokenizer.flush()]
    return [*(stops.push(piece) for piece in pieces if not stops.found), stops.flush()]


@given(text=texts, stops=st.lists(st.text("ab .😀", min_size=2, max_size=4), max_size=1), prompt=st.integers(0, 400))
def test_streamed_text_is_the_text_up_to_the_stop_in_whole_characters(tokenizer, text, stops, prompt):
    expected = text.partition(stops[0])[0] if stops else text
    assert "".join(streamed(tokenizer.backend, [prompt], tokenizer.encode(text, 100), stops)) == expected


@given(pieces=st.lists(st.text("ab", max_size=1)), stops=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_with_several_stops_only_what_could_begin_one_is_held_back(pieces, stops):
    held, text, sent = StopChecker(stops), "", ""
    for piece in pieces:
        text, sent = text + piece, sent + held.push(piece)
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert sent == text[: min(found)] and text.startswith(sent + held.found)
            return
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        assert sent == text[: next(open_ends, len(text))]
    assert sent + held.flush() == text


@given(reply=st.lists(st.integers(0, 300), max_size=20), prompt=st.integers(0, 300))
def test_any_tokens_stream_as_they_decode_whole(tokenizer, reply, prompt):
    assert "".join(streamed(tokenizer.backend, [prompt], reply)) == tokenizer.backend.decode(reply)


@pytest.mark.parametrize("junk", range(60, 70))
def test_a_run_of_bytes_that_make_no_character_is_not_held_and_harms_no_character_after_it(tokenizer, junk):
    of_byte = {tokenizer.token_bytes(token): token for token in range(400)}
    data = b"\x80" * junk + "😀".encode() + b"\xe5" * 1000 + "字".encode()
    pieces = streamed(tokenizer.backend, [50], [of_byte[bytes([byte])] for byte in data])
    assert "".join(pieces) == data.decode(errors="replace") and max(map(len, pieces)) < 70


@given(text=texts)
def test_the_bytes_of_tokens_add_up_to_the_text(tokenizer, text):
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, 100))) == text.encode()


def test_a_reply_keeps_its_first_space_under_a_decoder_that_strips_one():
    backend = Backend(models.WordLevel({"▁Hello": 0, "▁world": 1}, "▁Hello"))
    backend.decoder = decoders.Metaspace()
    assert "".join(streamed(backend, [0], [1, 1])) == " world world"


@pytest.mark.parametrize("name", [SMOLLM, GPT_NEO, GPT2])
def test_text_is_tokenised_as_transformers_does(name):
    text = "  Hello, wörld!\n\nIn 1234 <|endoftext|> isn't 😀"
    theirs, ours = AutoTokenizer.from_pretrained(download(name)), ServedModel(download(name), 60_000, 100)
    assert ours.tokenize(text, add_special_tokens=True) == theirs.encode(text)
    assert ours.stop_tokens == {theirs.eos_token_id}


def test_a_huge_text_is_refused_from_its_beginning_and_one_of_long_tokens_is_not(tokenizer, monkeypatch):
    spaces = " " * 30_000
    assert tokenizer.encode(spaces, 1024) == tokenizer.backend.encode(spaces).ids
    encode, lengths = tokenizer._encode, []
    monkeypatch.setattr(tokenizer, "_encode", lambda text, special: lengths.append(len(text)) or encode(text, special))
    with pytest.raises(TextTooLong):
        tokenizer.encode("word " * 5_000_000, 1024)
    assert sum(lengths) < 50_000


def test_a_prompt_has_one_start_token_whoever_writes_it(tmp_path):
    wrapped = write_tokenizer(tmp_path, "{{ bos_token }}{{ messages[0].content }}", ["<bos>"], bos_token="<bos>")
    start, backend = wrapped.bos_token_id, wrapped.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", start)])
    backend.save(str(tmp_path / "tokenizer.json"))
    tasks = ServedModel(tmp_path, 300, 100)._build_tasks(
        Generation(["a", "<bos>a", Chat([ConversationMessage("user", "a")])])
    )
    assert [task.request.prompt for task in tasks] == [[start, 1 + ord("a")]] * 3


@pytest.mark.parametrize("count", [1, 2])
def test_start_tokens_are_all_kept_where_the_tokenizer_adds_none(count):
    assert Tokenizer(download(GPT2)).encode("<|endoftext|>" * count, 100) == [50256] * count


def test_offsets_skip_the_tokens_that_the_text_does_not_show(tmp_path):
    wrapped = write_tokenizer(tmp_path, None, ["<bos>"], bos_token="<bos>")
    start, backend = wrapped.bos_token_id, wrapped.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", start)])
    backend.save(str(tmp_path / "tokenizer.json"))
    model, score = ServedModel(tmp_path, 300, 100), Logprobs(-1.0, [])
    for prompt, expected in (("ab", [0, 0, 1, 2, 2]), ("<bos>ab", [0, 5, 6, 7, 7])):
        body = CompletionBody(model="m", prompt=prompt, echo=True, logprobs=0, max_tokens=2)
        builder = ChoiceBuilder(0, model, model._build_tasks(body.generation(""))[0], [])
        builder.add(
            RequestOutput("", [start, 1 + ord("c")], [score] * 2, 0, FinishReason.LENGTH, prompt_logprobs=[score] * 2)
        )
        written = CompletionWriter(body)._choice(builder.take())
        assert (written["text"], written["logprobs"]["text_offset"]) == (prompt + "c", expected)


def test_a_template_is_found_where_a_processor_keeps_it(tmp_path):
    write_tokenizer(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    model = ServedModel(tmp_path, 300, 100)
    assert model.detokenize(model.tokenize(Chat([ConversationMessage("user", "Hi")]), False)) == "Hi!"


def test_defaults_come_from_the_models_files_and_yield_to_the_request(tmp_path):
    write_tokenizer(tmp_path, None)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": [5, 6]}}))
    file, values = tmp_path / "generation_config.json", {"temperature": 0.6, "top_k": 20, "max_new_tokens": 9}
    file.write_text(json.dumps(values | {"eos_token_id": 7, "top_p": None}))
    model = ServedModel(tmp_path, 300, 100)
    plain, given = (model._build_tasks(Generation(["a"], *rest))[0].request for rest in ((), (50, {"top_k": -1})))
    assert (plain.sampling.temperature, plain.sampling.top_k, plain.max_tokens) == (0.6, 20, 9)
    assert (given.sampling.temperature, given.sampling.top_k, given.max_tokens) == (0.6, None, 50)
    assert plain.stop_tokens == {0, 5, 6, 7}

    file.write_text(json.dumps(values | {"do_sample": False}))
    assert read_defaults(tmp_path).sampling.temperature == 0
    file.write_text(json.dumps({"top_p": "most"}))
    with pytest.raises(ModelError, match="top_p in"):
        read_defaults(tmp_path)

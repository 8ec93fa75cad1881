"""Tokenizers in every published form, against transformers' `AutoTokenizer`."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

from cluster.serving.model import ServedModel
from cluster.serving.tokenizer import Tokenizer
from tests.support import tokenizer_forms as forms
from tests.support.engines import running
from tests.support.folders import edit_config
from tests.support.models import GPT2, GPT_NEO, SMOLLM, VOCABULARY, download
from tests.support.ray_cluster import ROOT
from workers.messages import FinishReason, Request, Sampling
from workers.model.description import ModelError
from workers.model.families import FAMILIES, MULTIMODAL

TEXTS = [forms.PROSE[0], " the  end\n\n  1234, it's", "cafe\u0301 \u4e16\u754c \U0001f600", "a</s>the<|endoftext|> the"]

# By name: a family that publishes such files, how they are written, and their tokenizer_config.json.
FORMS = {
    "vocab.json, no settings": ("gpt2", forms.write_vocab_and_merges, {}),
    "vocab.json, Qwen": ("qwen3", forms.write_vocab_and_merges, {"tokenizer_class": "Qwen2Tokenizer"}),
    "SentencePiece, Llama": (
        "llama",
        forms.write_sentencepiece,
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
    ),
    "SentencePiece, Mistral": ("mistral", forms.write_sentencepiece, {"tokenizer_class": "LlamaTokenizer"}),
    "SentencePiece, Gemma": ("gemma2", forms.write_sentencepiece, {"eos_token": "</s>", "bos_token": "<s>"}),
    "tekken.json": ("mistral", forms.write_tekken, {"eos_token": "</s>"}),
    "tiktoken": ("llama", forms.write_tiktoken, {"eos_token": "</s>"}),
    "an end token only in the settings": ("llama", forms.write_byte_level_json, {"eos_token": "<|stop|>"}),
}


def write(folder, family, write_vocabulary, settings):
    write_vocabulary(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_tokenises_as_transformers(folder):
    ours = Tokenizer(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text, 10_000) == tokens
        assert ours.decode(tokens) == theirs.decode(tokens, clean_up_tokenization_spaces=False)
    assert ours.pretrained.eos_token_id == theirs.eos_token_id


@pytest.mark.parametrize("form", FORMS)
def test_each_form_tokenises_as_in_transformers(tmp_path, form):
    assert_tokenises_as_transformers(write(tmp_path, *FORMS[form]))


NEED_TOKENIZER_JSON = ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"]


@pytest.mark.parametrize("family", NEED_TOKENIZER_JSON)
def test_older_files_in_which_transformers_finds_no_vocabulary_are_refused(tmp_path, family):
    folder = write(tmp_path, family, forms.write_vocab_and_merges, {"tokenizer_class": "Qwen2Tokenizer"})
    assert AutoTokenizer.from_pretrained(folder).encode("the end") == []
    with pytest.raises(ModelError, match="Qwen3_5Tokenizer finds no vocabulary"):
        Tokenizer(folder)


@pytest.mark.parametrize("family", [family for family in FAMILIES | MULTIMODAL if family not in NEED_TOKENIZER_JSON])
def test_each_familys_sentencepiece_file_tokenises_as_in_transformers_whatever_class_is_named(tmp_path, family):
    if family == "qwen2":
        class_names = ["Qwen2Tokenizer"]
        write_vocabulary = forms.write_vocab_and_merges
    else:
        class_names = ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer"]
        write_vocabulary = forms.write_sentencepiece
    for name in class_names:
        folder = tmp_path / name
        folder.mkdir()
        assert_tokenises_as_transformers(write(folder, family, write_vocabulary, {"tokenizer_class": name}))


@pytest.mark.parametrize("name", [SMOLLM, GPT_NEO, GPT2])
def test_a_tokenizer_json_is_followed_as_it_stands(name):
    """`AutoTokenizer` would replace SmolLM2's rule for digits, with which the model was trained, by GPT-2's."""
    ours = Tokenizer(download(name))
    file = tokenizers.Tokenizer.from_file(str(download(name) / "tokenizer.json"))
    assert [ours.encode(text, 10_000) for text in TEXTS] == [file.encode(text).ids for text in TEXTS]


def test_a_worker_reads_a_complete_tokenizer_json_without_transformers():
    script = """
import pathlib, sys
from workers.model.tokenizer_files import load_backend
print(load_backend(pathlib.Path(sys.argv[1])).token_to_id("<|im_end|>"), "transformers" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, download(SMOLLM)], cwd=ROOT) == b"2 False\n"


def test_granite_in_older_files_is_read_by_the_class_that_they_name(tmp_path):
    """`AutoTokenizer` has no way to read these, so the oracle is the same files under GPT-2."""
    write(tmp_path, "gpt2", forms.write_vocab_and_merges, {"tokenizer_class": "GPT2Tokenizer"})
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(TEXTS[1])
    edit_config(tmp_path, model_type="granite")
    assert Tokenizer(tmp_path).encode(TEXTS[1], 100) == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_grammar_is_followed_to_the_end_token(tiny, tmp_path, form):
    family, write_vocabulary, settings = FORMS[form]
    folder = shutil.copytree(tiny(family), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "gener*"))
    write_vocabulary(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_config(folder, eos_token_id=None if "eos_token" in settings else 50_256)  # one that no tokenizer here has
    pattern = "<(the|and) [0-9]{3} e\u0301>"
    model = ServedModel(folder, VOCABULARY, 100)
    request = Request("", [9], 40, Sampling(seed=1), model.stop_tokens, grammar=f"start: /{pattern}/")
    with running(folder) as engine:
        output = engine.generate([request])[""]
    theirs = AutoTokenizer.from_pretrained(folder)
    assert (output.finish, output.tokens[-1]) == (FinishReason.STOP, theirs.eos_token_id)
    assert re.fullmatch(pattern, theirs.decode(output.tokens[:-1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "merges.txt").unlink(), "has no tokenizer.json, nor any of these"),
        (lambda folder: (folder / "vocab.json").write_text("["), "cannot be read"),
        (lambda folder: edit_config(folder, model_type="gemma2"), "cannot be read"),
    ],
)
def test_a_tokenizer_without_a_vocabulary_is_refused(tmp_path, damage, message):
    damage(write(tmp_path, *FORMS["vocab.json, no settings"]))
    with pytest.raises(ModelError, match=message):
        Tokenizer(tmp_path)


def test_no_form_imports_torch_or_the_folders_own_code(tmp_path):
    own_code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    folders = []
    for index, form in enumerate([*FORMS.values(), ("llama", forms.write_byte_level_json, own_code)]):
        folder = tmp_path / str(index)
        folder.mkdir()
        (folder / "own.py").write_text("raise SystemExit('this was run')")
        folders.append(write(folder, *form))
    script = """
import pathlib, sys
from cluster.serving.model import ServedModel
models = [ServedModel(pathlib.Path(folder), 301, 100) for folder in sys.argv[1:]]
print([bool(model.tokenizer.encode("the", 9)) for model in models], "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, *folders], cwd=ROOT, text=True)
    assert printed == f"{[True] * len(folders)} False\n"

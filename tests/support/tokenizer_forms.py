"""Small tokenizers, trained on one text, in each of the forms that models are published in."""

import base64
import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import ByteLevelBPETokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

PROSE = (Path(__file__).parent / "prose.txt").read_text().splitlines()
SIZE = 298  # with a few added tokens, within a tiny model's vocabulary
_SPECIAL = ["<|endoftext|>", "<unk>"]


@cache
def _byte_level():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([*PROSE, "1234 " * 99], SIZE, show_progress=False, special_tokens=_SPECIAL)
    return tokenizer


@cache
def _sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def _ranked_bytes():
    byte_of = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    vocabulary = _byte_level().get_vocab()
    pieces = sorted(vocabulary, key=vocabulary.get)[len(_SPECIAL) :]
    return [base64.b64encode(bytes(map(byte_of.get, piece))).decode() for piece in pieces]


def write_byte_level_json(folder):
    _byte_level().save(str(folder / "tokenizer.json"))


def write_vocab_and_merges(folder):
    _byte_level().save_model(str(folder))


def write_sentencepiece(folder):
    (folder / "tokenizer.model").write_bytes(_sentencepiece())


def write_tiktoken(folder):
    (folder / "tiktoken.model").write_text("".join(f"{piece} {rank}\n" for rank, piece in enumerate(_ranked_bytes())))


def write_tekken(folder):
    specials = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    vocabulary = [{"rank": rank, "token_bytes": piece} for rank, piece in enumerate(_ranked_bytes())]
    config = {"pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+", "default_num_special_tokens": len(specials)}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary, "special_tokens": specials}))

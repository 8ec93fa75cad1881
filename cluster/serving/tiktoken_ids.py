"""Reads the token ids that LangChain's `OpenAIEmbeddings` sends by default, which are those of OpenAI's own models.

Their vocabulary comes with no package. It is read from tiktoken's cache if it is there, and is never downloaded.
"""

import base64
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import tiktoken

from cluster.errors import invalid

CACHED_NAME = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
"""The name that tiktoken gives `cl100k_base` in its cache."""

SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"

_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
"""How that encoding splits a text into words."""

_CHUNK_TOKENS = 8191
"""LangChain cuts a longer text into pieces of this many tokens, between any two, and averages their vectors."""

_NOT_THIS_MODELS = (
    "These token ids lack the model's special tokens, so they seem to be another tokenizer's. In LangChain, give "
    "OpenAIEmbeddings check_embedding_ctx_length=False, so that it sends text. If the ids are this model's, set "
    "add_special_tokens to true or false."
)


def decode(inputs: Sequence[list[int]]) -> list[str]:
    """Return the texts that the ids stand for in `cl100k_base`, or raise a 400 that says what to send instead."""
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or Path(tempfile.gettempdir(), "data-gym-cache")
    with suppress(OSError, KeyError, OverflowError):
        encoding = _read_encoding(Path(folder, CACHED_NAME))
        texts = list(map(encoding.decode, inputs))
        # Another tokenizer's ids decode too, but seldom to a text of which they are the encoding.
        # Only whole texts tell, since a cut may fall within a word or a character.
        was_cut = any(len(ids) == _CHUNK_TOKENS for ids in inputs)
        if was_cut or all(encoding.encode_ordinary(text) == ids for ids, text in zip(inputs, texts, strict=True)):
            return texts
    raise invalid("input", _NOT_THIS_MODELS, "foreign_token_ids")


@cache
def _read_encoding(file: Path) -> tiktoken.Encoding:
    """Build the encoding by hand, since tiktoken's own loader would download a file that is missing or damaged."""
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise OSError(f"{file} is not cl100k_base")
    ranks = {base64.b64decode(piece): int(token) for piece, token in map(bytes.split, content.splitlines())}
    return tiktoken.Encoding("cl100k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})

"""Reads the token ids that LangChain's `OpenAIEmbeddings` sends by default, which are those of OpenAI's own models.

Their vocabulary ships with Muntin, since tiktoken would download it.
"""

import base64
import lzma
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import tiktoken

from cluster.errors import invalid

VOCABULARY = Path(__file__).with_name("cl100k_base") / "cl100k_base.tiktoken.xz"

_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
"""How that encoding splits a text into words."""

_SHORTEST_PIECE = 32
"""LangChain cuts a long text into pieces. A request whose inputs are all shorter than this is taken to have none."""

_TOKENS_NEAR_A_CUT = 8
"""A cut may fall within a character, so this many tokens at each end of a piece need not encode back to themselves."""

_UNKNOWN_IDS = (
    "These token ids lack the model's special tokens, and are not OpenAI's either. If they are this model's, set "
    "add_special_tokens to true or false. Otherwise send text: in LangChain, give OpenAIEmbeddings "
    "check_embedding_ctx_length=False."
)


def decode(inputs: Sequence[list[int]]) -> list[str]:
    """Return the texts that the ids stand for in `cl100k_base`, or raise a 400 that says what to send instead."""
    encoding = _encoding()
    with suppress(KeyError, OverflowError):
        texts = list(map(encoding.decode, inputs))
        # Another tokenizer's ids decode too, but seldom to a text of which they are the encoding.
        margin = _TOKENS_NEAR_A_CUT if max(map(len, inputs)) >= _SHORTEST_PIECE else 0
        if all(_agree(ids, encoding.encode_ordinary(text), margin) for ids, text in zip(inputs, texts, strict=True)):
            return texts
    raise invalid("input", _UNKNOWN_IDS, "foreign_token_ids")


def _agree(ids: list[int], encoded: list[int], margin: int) -> bool:
    """Say whether `encoded` contains `ids` without their first and last `margin` tokens."""
    return array("i", ids[margin : max(len(ids) - margin, 0)]).tobytes() in array("i", encoded).tobytes()


@cache
def _encoding() -> tiktoken.Encoding:
    lines = lzma.decompress(VOCABULARY.read_bytes()).splitlines()
    ranks = {base64.b64decode(piece): int(token) for piece, token in map(bytes.split, lines)}
    return tiktoken.Encoding("cl100k_base", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})

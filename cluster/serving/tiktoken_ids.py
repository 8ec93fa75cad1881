"""Reads the token ids that LangChain's `OpenAIEmbeddings` sends by default, which are those of OpenAI's own models.

Their vocabulary comes with no package. It is read from tiktoken's cache if it is there, and is never downloaded.
"""

import base64
import hashlib
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cluster.errors import invalid

CACHED_NAME = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
"""The name that tiktoken gives `cl100k_base` in its cache."""

SHA256 = "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"

_NOT_THIS_MODELS = (
    "These token ids lack the model's special tokens, so they seem to be another tokenizer's. In LangChain, give "
    "OpenAIEmbeddings check_embedding_ctx_length=False, so that it sends text. If the ids are this model's, set "
    "add_special_tokens to true or false."
)


def decode(inputs: Sequence[Sequence[int]]) -> list[str]:
    """Return the texts that the ids stand for in `cl100k_base`, or raise a 400 that says what to send instead."""
    folder = os.environ.get("TIKTOKEN_CACHE_DIR") or Path(tempfile.gettempdir(), "data-gym-cache")
    try:
        pieces = _read_vocabulary(Path(folder, CACHED_NAME))
        # LangChain cuts a long text between any two tokens, which may be within a character.
        return [b"".join(map(pieces.__getitem__, ids)).decode(errors="ignore") for ids in inputs]
    except (OSError, KeyError):
        raise invalid("input", _NOT_THIS_MODELS, "foreign_token_ids") from None


@cache
def _read_vocabulary(file: Path) -> dict[int, bytes]:
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != SHA256:
        raise OSError(f"{file} is not cl100k_base")
    return {int(token): base64.b64decode(piece) for piece, token in map(bytes.split, content.splitlines())}

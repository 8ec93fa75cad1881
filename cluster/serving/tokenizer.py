"""A model's tokenizer, without torch."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import decoders

from workers.model.folder import read_json
from workers.model.tokenizer_files import load_tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""Byte-level vocabularies write a printable byte as itself, and the others in order from U+0100."""

_CHARACTERS_PER_TOKEN = 8
"""More than most text has. Only the time that a refusal takes depends on it."""


class TooLong(Exception):
    """The text's beginning alone has far more tokens than are allowed."""


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.pretrained: Any = load_tokenizer(folder)
        if not self.pretrained.chat_template:  # a multimodal checkpoint may keep it with its processor
            self.pretrained.chat_template = read_json(folder, "chat_template.json").get("chat_template")
        self.backend = self.pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)
        self.token_bytes = lru_cache(1 << 16)(self._token_bytes)

    def encode(self, text: str, most: int, add_special_tokens: bool = True) -> list[int]:
        """The work is bounded by `most`, however long the text is. The result may still exceed it."""
        characters = _CHARACTERS_PER_TOKEN * max(most, 1024)
        while characters < len(text):
            if len(self._encode(text[:characters], False)) > most + 1024:
                raise TooLong
            characters *= 2
        start = self.pretrained.bos_token
        tokens = self._encode(text, add_special_tokens)
        added = self._encode("", True)[:1] if add_special_tokens and start and text.startswith(start) else []
        return tokens[1:] if added and tokens[:2] == added * 2 else tokens

    def decode(self, tokens: list[int]) -> str:
        (text,) = self.backend.decode_batch([tokens], skip_special_tokens=False)
        return str(text)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # frees the GIL
        return list(encoding.ids)

    def _token_bytes(self, token: int) -> bytes:
        """A token may hold part of a character."""
        piece = self.backend.id_to_token(token) or ""
        if piece in self.added and not piece.startswith("\u2581"):
            return piece.encode()
        if isinstance(self.backend.decoder, decoders.ByteLevel) and all(symbol in _BYTE_OF for symbol in piece):
            return bytes(_BYTE_OF[symbol] for symbol in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

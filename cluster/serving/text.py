"""From a reply's tokens to text that is safe to send: whole characters, and no part of a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

INCOMPLETE = "\ufffd"
MOST_UNDECODED = 64
"""Tokens. While its text ends in bytes that make no character, the decoder holds all and reads it again for each."""


class Detokenizer:
    def __init__(self, tokenizer: Any, prompt: Sequence[int], hidden: frozenset[int]) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        # Some decoders drop a text's first space, so the reply is decoded as a sequel of the prompt.
        context = [token for token in prompt[-1:] if token not in hidden]
        self._decoder = DecodeStream([] if self._decode(context).endswith(INCOMPLETE) else context)
        self._undecoded: list[int] = []

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        try:
            piece: str | None = self._decoder.step(self._tokenizer, token)
        except Exception:  # raised, as a plain exception, where a later byte changes how earlier ones decode
            self._decoder = DecodeStream()
            return self.flush()
        if piece is None:
            return self._let_go() if len(self._undecoded) > MOST_UNDECODED else ""
        self._undecoded.clear()
        return piece

    def flush(self) -> str:
        tokens, self._undecoded = self._undecoded, []
        return self._decode(tokens)

    def _let_go(self) -> str:
        """All but the last three or more tokens, which a later byte could yet complete, cut between characters."""
        tokens, whole = self._undecoded, self._decode(self._undecoded)
        for cut in range(-3, -7, -1):
            if (head := self._decode(tokens[:cut])) + self._decode(tokens[cut:]) == whole:
                self._decoder, self._undecoded = DecodeStream(), []
                return head + "".join(map(self.push, tokens[cut:]))
        return ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now known to lie before any stop string. Must not be called once one is `found`.

        A stop string that ends in a piece with `may_stop` false is ordinary text.
        """
        text = self._held + piece
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        found = [(at, stop) for at, stop in starts if at >= 0] if may_stop else []
        at, self.found = min(found) if found else (_unfinished_at(text, self._stops), None)
        self._held = "" if self.found else text[at:]
        return text[:at]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Where the earliest marker lies, and which it is; else where one could yet begin, and None."""
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        return min(found)
    return _unfinished_at(text, markers), None


def _unfinished_at(text: str, markers: Sequence[str]) -> int:
    """Where a marker begins that more text could complete; else the text's length."""
    longest = max(map(len, markers), default=0)
    for at in range(max(0, len(text) - longest + 1), len(text)):
        rest = text[at:]
        if any(marker.startswith(rest) for marker in markers):
            return at
    return len(text)

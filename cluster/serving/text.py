"""Incremental detokenisation and stop strings. Text is released only in whole characters, with no part of a stop."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

INCOMPLETE = "\ufffd"
MAX_UNDECODED_TOKENS = 64
"""Bounds the tokens that the decoder holds back.

While their text ends in bytes that make no character, it holds them all, and decodes them again for each new token.
"""


class Detokenizer:
    """Decodes a reply one token at a time, and leaves out the `hidden` tokens."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], hidden: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        # Some decoders drop a text's first space, so the reply is decoded as a continuation of the prompt.
        context = [token for token in prompt[-1:] if token not in hidden]
        self._decoder = DecodeStream([] if self._decode(context).endswith(INCOMPLETE) else context)
        self._undecoded: list[int] = []

    def push(self, token: int) -> str:
        """Return the characters that this token completes."""
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        try:
            piece: str | None = self._decoder.step(self._tokenizer, token)
        except Exception:  # It raises a plain exception when a later byte changes how earlier ones decode.
            self._decoder = DecodeStream()
            return self.flush()
        if piece is None:
            return self._release_backlog() if len(self._undecoded) > MAX_UNDECODED_TOKENS else ""
        self._undecoded.clear()
        return piece

    def flush(self) -> str:
        """Return the text of the tokens that are held back, even if it ends in an incomplete character."""
        tokens = self._undecoded
        self._undecoded = []
        return self._decode(tokens)

    def _release_backlog(self) -> str:
        """Return the text of most of the held tokens, cut between characters.

        The last three or more tokens stay, since a later byte could still complete their character.
        """
        tokens = self._undecoded
        whole = self._decode(tokens)
        for cut in range(-3, -7, -1):
            head = self._decode(tokens[:cut])
            if head + self._decode(tokens[cut:]) == whole:
                self._decoder = DecodeStream()
                self._undecoded = []
                return head + "".join(map(self.push, tokens[cut:]))
        return ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))


class StopChecker:
    """Finds the first stop string in streamed text, and holds back whatever could be the beginning of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # text that could be the beginning of a stop string
        self.found: str | None = None

    def push(self, piece: str, may_stop: bool = True) -> str:
        """Add a piece, and return the text that is now known to lie before any stop string.

        A stop string that ends in a piece with `may_stop` false is ordinary text. Do not call this once one is `found`.
        """
        text = self._held + piece
        matches = []
        if may_stop:
            for stop in self._stops:
                earliest = max(0, len(self._held) - len(stop) + 1)  # The match must end in the new piece.
                if (at := text.find(stop, earliest)) >= 0:
                    matches.append((at, stop))
        at, self.found = min(matches) if matches else (_unfinished_at(text, self._stops), None)
        self._held = "" if self.found else text[at:]
        return text[:at]

    def flush(self) -> str:
        """Return the text that is held back."""
        text = self._held
        self._held = ""
        return text


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Return the position of the earliest marker, and that marker.

    If there is none, return the position at which one could still begin, and None.
    """
    if found := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
        return min(found)
    return _unfinished_at(text, markers), None


def _unfinished_at(text: str, markers: Sequence[str]) -> int:
    """Return the start of a marker that more text could complete, or else the text's length."""
    longest = max(map(len, markers), default=0)
    for at in range(max(0, len(text) - longest + 1), len(text)):
        rest = text[at:]
        if any(marker.startswith(rest) for marker in markers):
            return at
    return len(text)

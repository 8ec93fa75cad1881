"""Seeded chats that come in bursts. Every policy gets the same requests at the same times."""

import random
from array import array
from dataclasses import dataclass
from math import log

from tests.support.serving_world import KEYS, TOKEN

PAGE = KEYS["page_size"]
REPLY_TOKENS = 4

MEAN_BURST_SECONDS = 240
MEAN_QUIET_SECONDS = 1200
USERS_IN_A_BURST = (8, 24)
USERS_WHEN_QUIET = 0.5

FIRST_PROMPT_TOKENS = (1000, 3000)
TURN_TOKENS = (50, 400)
TURNS = (3, 10)
MEAN_THINK_SECONDS = 15
THINK_SIGMA = 0.7


@dataclass(frozen=True, eq=False)
class Turn:
    time: float
    prompt: array
    previous: "Turn | None"

    @property
    def kept_tokens(self) -> int:
        """The whole pages that it leaves in a cache, in tokens."""
        return (len(self.prompt) + REPLY_TOKENS - 1) // PAGE * PAGE

    @property
    def known_tokens(self) -> int:
        """What a cache without a limit would have of its prompt."""
        return self.previous.kept_tokens if self.previous else 0


def chats(luck: random.Random, seconds: float, load: float) -> list[Turn]:
    """Return one model's requests in order. `load` multiplies the users of a burst."""
    chat_seconds = MEAN_THINK_SECONDS * (sum(TURNS) / 2 - 1)
    turns = []
    start = 0.0
    is_burst = luck.random() < MEAN_BURST_SECONDS / (MEAN_BURST_SECONDS + MEAN_QUIET_SECONDS)
    while start < seconds:
        end = start + luck.expovariate(1 / (MEAN_BURST_SECONDS if is_burst else MEAN_QUIET_SECONDS))
        users = load * luck.uniform(*USERS_IN_A_BURST) if is_burst else USERS_WHEN_QUIET
        while (start := start + luck.expovariate(users / chat_seconds)) < min(end, seconds):
            turns += _chat(luck, start)
        start = end
        is_burst = not is_burst
    return sorted((turn for turn in turns if turn.time < seconds), key=lambda turn: turn.time)


def _chat(luck: random.Random, time: float) -> list[Turn]:
    def text(lengths: tuple[int, int]) -> array:
        return array("i", [luck.randrange(8, 1 << 30)]) * luck.randint(*lengths)

    turns = [Turn(time, text(FIRST_PROMPT_TOKENS), previous=None)]
    for _ in range(luck.randint(*TURNS) - 1):
        last = turns[-1]
        think_seconds = luck.lognormvariate(log(MEAN_THINK_SECONDS) - THINK_SIGMA**2 / 2, THINK_SIGMA)
        prompt = last.prompt + array("i", [TOKEN] * REPLY_TOKENS) + text(TURN_TOKENS)
        turns.append(Turn(last.time + think_seconds, prompt, previous=last))
    return turns

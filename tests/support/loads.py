"""Loads for a `ServingWorld`. Each runs until it is cancelled or its time is up."""

import asyncio
import random
from array import array
from itertools import count

DOCUMENT = 2048
"""The tokens that one prompt leaves in a cache."""


def document(number, tokens=DOCUMENT):
    return array("i", [10 + number]) * (tokens + 1)


async def go_round(world, model, tokens, seconds, pause=0.2):
    """Send a working set of that many tokens round and round. Return the time and the cached share of each."""
    start = world.now()
    shares = []
    for number in count():
        if (sent := world.now() - start) > seconds:
            return shares
        reply = await world.send(model, document(number % (int(tokens) // DOCUMENT)), max_tokens=1)
        shares.append((sent, reply.cached_tokens / DOCUMENT))
        await asyncio.sleep(pause)


def cached_after(shares, seconds):
    late = [share for sent, share in shares if sent >= seconds]
    return sum(late) / len(late)


async def at_random(world, model, choose, rate, seconds, noise=0.0, seed=0):
    """Send the documents that `choose` numbers at random times. Every 10 s, the rate is off by up to `noise`."""
    luck = random.Random(f"{model} {seed}")
    end = world.now() + seconds
    for number in count():
        if world.now() > end:
            return
        factor = random.Random(f"{model} {seed} {world.now() // 10}").uniform(1 - noise, 1 + noise)
        await asyncio.sleep(luck.expovariate(rate * factor))
        world.send(model, document(choose(luck, number)), max_tokens=1)


async def crowd(world, model, users, seconds, prompt_tokens=DOCUMENT, reply=200):
    """Have that many users each send new prompts one after another, and return all the replies."""
    end = world.now() + seconds
    numbers = count(1000)
    replies = []

    async def user():
        while world.now() < end:
            replies.append(await world.send(model, document(next(numbers), prompt_tokens), max_tokens=reply))

    await asyncio.gather(*(user() for _ in range(users)))
    return replies

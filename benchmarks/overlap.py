"""How busy the host keeps a stand-in GPU that takes a fixed time for every step, and how much each rank is sent.

The engine runs as in a worker: on its own thread, behind the RPC server. Another process keeps every place in the
batch taken, with prompts that share nothing, and reads the streams. The KV cache is full, so each prompt evicts.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import time
from array import array
from contextlib import aclosing
from itertools import count
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import numpy as np

from workers.messages import Request, Sampling
from workers.rpc.client import RpcClient
from workers.rpc.link import Endpoint
from workers.rpc.server import RpcServer

RUNNING = 256
PROMPT = 8000


class Workload(NamedTuple):
    prefill: int  # max_prefill_length
    reply: int  # the mean length of a reply, which sets the rate of arrivals


WORKLOADS = [
    Workload(prefill=768, reply=3000),  # Most steps have a chunk of a prompt, and all fit a graph.
    Workload(prefill=8192, reply=512),  # Every second step has a whole prompt, and is launched kernel by kernel.
]


def send_requests(endpoint: Endpoint, reply: int) -> None:
    """Replace each request that ends. Replies vary by half around `reply`, and the first ones are spread out."""

    async def user(client: RpcClient, luck: random.Random) -> None:
        lengths = (luck.randint(reply // 2, reply * 3 // 2) if turn else luck.randint(1, reply) for turn in count())
        for length in lengths:
            number = next(numbers)
            prompt = array("i", np.random.default_rng(number).integers(1, 300, PROMPT, np.int32).tobytes())
            request = Request(str(number), prompt, length, Sampling(temperature=0.7, top_p=0.9, seed=number))
            async with aclosing(client.stream(request)) as outputs:
                async for _ in outputs:
                    pass

    async def users() -> None:
        client = await RpcClient.connect(endpoint)
        await asyncio.gather(*(user(client, random.Random(seed)) for seed in range(RUNNING)))

    numbers = count()
    asyncio.run(users())


async def measure(folder: Path, workload: Workload, options: argparse.Namespace) -> None:
    from tests.support.engines import running
    from tests.support.stand_in_card import StandInCard
    from workers.server.actor import MAX_CHUNKS_PER_SECOND, tune_interpreter
    from workers.server.service import EngineService
    from workers.spec import DeviceKind

    longest = -(-(PROMPT + workload.reply * 3 // 2) // 16) * 16
    card = StandInCard(lambda rows: options.step_ms / 1000)
    limits = {"max_running_requests": RUNNING, "max_prefill_length": workload.prefill, "max_model_len": longest}
    with (
        card.installed(),
        running(folder, kind=DeviceKind.GPU, num_tokens=RUNNING * longest, budget=1 << 40, **limits) as engine,
    ):
        sent = []  # for each step: whether it only decodes, its requests, and the bytes for each other rank

        def note_batch(batch) -> None:
            only_decodes = len(batch) == len(batch.sampled)
            sent.append((only_decodes, len(batch.sampled), len(pickle.dumps(batch))))

        engine._channel.send = note_batch
        engine.overlaps = not options.no_overlap
        service = EngineService(engine, asyncio.get_running_loop(), MAX_CHUNKS_PER_SECOND)
        endpoint = await RpcServer(service.generate).listen("127.0.0.1")
        tune_interpreter(DeviceKind.GPU)
        engine_thread = Thread(target=service.run)
        engine_thread.start()
        users = multiprocessing.get_context("spawn").Process(target=send_requests, args=(endpoint, workload.reply))
        users.start()
        try:
            while len(sent) < 2 * workload.reply or engine.cache.usage()[0].free > 4 * PROMPT // 16:
                assert users.is_alive() and engine_thread.is_alive()
                await asyncio.sleep(0.1)
            sent.clear()
            card.steps.clear()
            card.idle_seconds = 0
            started = time.monotonic()
            await asyncio.sleep(options.seconds)
            seconds = time.monotonic() - started
            idle, graph_share = card.idle_seconds / seconds, card.steps["graph"] / card.steps.total()
            decodes, requests, sizes = np.array(sent).T
        finally:
            users.kill()
            service._commands.put(sys.exit)  # This ends only that thread.
            engine_thread.join()
            gc.unfreeze()  # Otherwise Triton reports the frozen objects as leaks at exit.
    print(f"  {len(sizes) / seconds:.0f} steps/s, {requests.mean():.0f} requests decoding in each")
    print(f"  {1 - decodes.mean():.0%} of steps have prompt tokens, and {graph_share:.0%} replay a graph")
    print(f"  The card is idle {idle:.1%} of the time.")
    for label, chosen in (("A decode step", decodes == 1), ("A step with prompt tokens", decodes == 0)):
        if chosen.any():
            print(f"  {label} sends each rank at most {sizes[chosen].max():,} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--step-ms", type=float, default=5, help="the card's time for any step")
    parser.add_argument("--workload", type=int, nargs=2, metavar=Workload._fields, help="in place of the usual two")
    parser.add_argument("--seconds", type=float, default=20, help="how long to measure")
    parser.add_argument("--sliding-window", action="store_true", help="use a model with a window pool too")
    parser.add_argument("--no-overlap", action="store_true", help="wait for each step before scheduling the next")
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    from tests.support.models import write_tiny

    with tempfile.TemporaryDirectory() as name:
        folder = write_tiny("long_gemma3" if options.sliding_window else "llama", Path(name))
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2 * PROMPT}))
        for workload in [Workload(*options.workload)] if options.workload else WORKLOADS:
            print(f"Chunks of up to {workload.prefill:,} tokens, and replies of about {workload.reply:,}:", flush=True)
            asyncio.run(measure(folder, workload, options))


if __name__ == "__main__":
    main()

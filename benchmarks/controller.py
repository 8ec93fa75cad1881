"""The real controller on 200 simulated nodes with 500 models: its share of a core, and how long a placement takes.

The clock is virtual, but the controller's real CPU time passes on it. Every message is pickled and unpickled. Ray's own
cost of a call is not there, so it is estimated from the number of calls.
"""

import argparse
import asyncio
import logging
import time
from statistics import median

from cluster.control.ray_runtime import RayRuntime
from cluster.hub import ModelSource
from tests.support import virtual_time
from tests.support.fleet import GIB
from tests.support.simulated_cluster import CONTROLLER, World
from workers.model.families import describe
from workers.spec import DeviceKind

RAY_CALL_SECONDS = 0.0007, 0.0018
"""The CPU time of one Ray call in the caller, measured on two cores: among many others, and alone."""

OVERVIEWS = 11

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
}


def _models(count: int) -> dict[str, dict[str, object]]:
    """Return models that ask for four devices each on average, of which one in ten is pinned."""
    sizes = (1, 1, 2, 4, 8, 2, 4)
    return {
        f"model {index}": {
            "pinned": index % 10 == 0,
            "tensor_parallel_size": sizes[index % len(sizes)],
            "replicas": 2 if index % 3 == 0 else 1,
        }
        for index in range(count)
    }


async def _watch(world: World, name: str) -> None:
    """Follow a model's routes as its deployment does."""
    seen = None
    while True:
        seen = (await world.call("watch", name, world.fingerprints[name], seen)).summary


async def _traffic(world: World) -> None:
    """Change the usage of half of all groups every second, so that no heartbeat repeats the last."""
    while True:
        for replica in world.replicas():
            if world.random.random() < 0.5:
                replica.use(in_flight=world.random.choice((0, 0, 3)))
        await asyncio.sleep(1)


async def _scrape(world: World, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await world.call("overview")


async def _place(world: World, name: str, latencies: dict[bool, list[float]]) -> None:
    """Ask for a model, and note the time until a node has the order to start it, by whether it evicted."""
    asked_at = world.now()
    known = len(world.starts)
    await world.acquire(name)
    for started_at, spec in [start for start in world.starts[known:] if start[1].model == name][:1]:
        latencies[bool(spec.displaced)].append(started_at - asked_at)


def _cold_model(world: World, asked: set[str]) -> str:
    loaded = {replica.spec.model for replica in world.replicas()}
    return world.random.choice([name for name in world.fingerprints if name not in loaded and name not in asked])


async def _keep_loading(world: World, seconds: float, pause: float, latencies: dict[bool, list[float]]) -> None:
    until = world.now() + seconds
    loads: dict[str, asyncio.Task[None]] = {}
    while world.now() < until:
        name = _cold_model(world, asked={name for name, load in loads.items() if not load.done()})
        loads[name] = asyncio.create_task(_place(world, name, latencies))
        await asyncio.sleep(pause)
    await asyncio.gather(*loads.values())


async def _measure(world: World, title: str, work: asyncio.Future[None]) -> None:
    """Print the controller's share of a core during `work`. It is also charged for the event loop itself."""
    loop = world.loop
    cpu_before = loop.cpu.copy()
    calls_before = world.calls.copy()
    began = world.now()
    began_cpu = time.thread_time()
    await work
    seconds = world.now() - began
    others = sum(spent for process, spent in (loop.cpu - cpu_before).items() if process != CONTROLLER)
    share = (time.thread_time() - began_cpu - others) / seconds
    rate = (world.calls - calls_before).total() / seconds
    least, most = (share + rate * cost for cost in RAY_CALL_SECONDS)
    print(f"{title}: {share:.1%} of a core and {rate:.0f} calls/s; with Ray's cost, {least:.0%} to {most:.0%}")


async def _time_overview(world: World) -> None:
    times = []
    for _ in range(OVERVIEWS):
        await asyncio.sleep(1)
        before = world.loop.cpu[CONTROLLER]
        await world.call("overview")
        times.append(world.loop.cpu[CONTROLLER] - before)
    print(f"An overview: median {1000 * median(times):.0f} ms, worst {1000 * max(times):.0f} ms")


async def _run_idle(models: int, seconds: float) -> None:
    world = World({f"model {index}": {} for index in range(models)}, nodes=(8,), memory=80 * GIB, kind=DeviceKind.GPU)
    world.source = ModelSource("hub/model", "commit", describe(LLAMA_8B))
    world.settle_heap = RayRuntime.settle_heap
    await asyncio.sleep(60)
    await _measure(world, f"One node and {models} unloaded models", asyncio.ensure_future(asyncio.sleep(seconds)))
    await _time_overview(world)


async def _run(nodes: int, models: int, seconds: float, swap_pause: float) -> None:
    world = World(_models(models), nodes=(8,) * nodes, memory=80 * GIB, kind=DeviceKind.GPU)
    world.source = ModelSource("hub/model", "commit", describe(LLAMA_8B))
    world.fetch_seconds = 0.0
    world.load_seconds = 10.0
    world.settle_heap = RayRuntime.settle_heap
    world.loop.takes_time.add(CONTROLLER)
    others = [_traffic(world), _scrape(world, 15), *(_watch(world, name) for name in world.fingerprints)]
    tasks = [asyncio.create_task(work) for work in others]
    await asyncio.sleep(60)
    print(f"{nodes} nodes of 8 GPUs and {models} models; the start took {world.loop.cpu[CONTROLLER]:.1f} s of CPU")

    latencies: dict[bool, list[float]] = {False: [], True: []}
    while not latencies[True]:
        await _keep_loading(world, seconds=20, pause=0.5, latencies=latencies)
    print(f"The cluster is full, with {len(world.replicas())} groups")
    await _measure(world, "Traffic", asyncio.ensure_future(asyncio.sleep(seconds)))
    swaps = asyncio.ensure_future(_keep_loading(world, seconds, swap_pause, latencies))
    await _measure(world, f"Traffic and a load every {swap_pause:g} s", swaps)
    for evicts, times in latencies.items():
        times.sort()
        usual, high, worst = (1000 * each for each in (median(times), times[int(0.95 * len(times))], times[-1]))
        title = "Placing with eviction" if evicts else "Placing in free room"
        print(f"{title}, {len(times)} times: median {usual:.0f} ms, 95% {high:.0f} ms, worst {worst:.0f} ms")
    await _time_overview(world)
    assert not world.violations, world.violations
    assert not any(task.done() for task in tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--idle-models", type=int, default=100, help="for a first measurement, with none loaded")
    parser.add_argument("--seconds", type=float, default=120, help="of virtual time, for each measurement")
    parser.add_argument(
        "--swap-pause", type=float, default=3, help="seconds between two requests for an unloaded model"
    )
    arguments = parser.parse_args()
    logging.getLogger("muntin").setLevel(logging.ERROR)
    virtual_time.run(_run_idle(arguments.idle_models, arguments.seconds))
    virtual_time.run(_run(arguments.nodes, arguments.models, arguments.seconds, arguments.swap_pause))


if __name__ == "__main__":
    main()

"""The soak's course. In each scene the users turn to another model, which evicts the last, and something may be harmed.

Rebuilds go on throughout. The seed fixes every choice; how they interleave is up to the machine.
"""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, cycle
from pathlib import Path

import psutil

from benchmarks.soak.faults import FIRST_FAULTS, REPEATED_FAULTS, Fault
from benchmarks.soak.inspection import Inspector, processes
from benchmarks.soak.tally import Tally
from benchmarks.soak.users import LONGEST, Resizer, User
from cluster.identity import ON_DEMAND
from tests.support import oracle
from tests.support.client import wait_for
from tests.support.ray_cluster import RayCluster

PINNED = "steady"
MODELS = {
    PINNED: ("gemma3", {"tensor_parallel_size": 2, "pinned": True}),  # lives long, so that slow leaks show
    "wide": ("gpt_neo", {"tensor_parallel_size": 2}),
    "chat": ("llama", {"replicas": 2}),
    "windows": ("mistral", {}),
}
SCENES = ("wide", "chat", "wide", "windows")
SCENE_SECONDS = 16
MIN_SECONDS_LOADED = 3
HOLD_SECONDS = 15
USERS = 4
PAUSE_SECONDS = 2.0
REBUILD_SECONDS = 4.0
TIER_BYTES = 12 << 20
POOL_TOKENS = 2048
MEMORY_TOLERANCE = 0.05


def configuration(folder_of: Callable[[str], Path]) -> dict:
    keys = {"dtype": "float32", "max_model_len": LONGEST, "num_tokens": POOL_TOKENS, "host_cache": TIER_BYTES}
    keys |= {"max_running_requests": 4, "max_prefill_length": 128}
    models = [{"name": name, "model": str(folder_of(kind))} | keys | own for name, (kind, own) in MODELS.items()]
    return {"gateways": 2, "cpu_devices": 4, "cpu_device_memory": "1GiB", "models": models}


class Soak:
    """`cluster` must be serving `configuration`. Each scene takes the next of `faults`."""

    def __init__(
        self, cluster: RayCluster, folder_of: Callable[[str], Path], seed: int, faults: Iterable[Fault] = FIRST_FAULTS
    ) -> None:
        self.tally = Tally()
        self._cluster = cluster
        self._client = cluster.client
        folders = {name: folder_of(kind) for name, (kind, _) in MODELS.items()}
        for folder in folders.values():  # transformers cannot load on several threads at once
            oracle.logprobs(folder, [1], [1])
        self._users = [User(self._client, folders, self.tally, f"{seed} user {index}") for index in range(USERS)]
        self._resizers = [Resizer(self._client, self.tally, f"{seed} resizer {index}") for index in range(2)]
        self._inspector = Inspector(cluster, self.tally)
        self._luck = random.Random(f"{seed} faults")
        self._scenes = cycle(SCENES)
        self._faults = chain(faults, cycle(REPEATED_FAULTS))
        self._model = SCENES[0]
        self._harmed: set[str] = set()  # groups

    def run(self, seconds: float) -> None:
        start = time.monotonic()
        self.play(len(SCENES))  # every model has been used before memory is measured
        self._play_until(start + seconds / 6)
        early = self.rest()
        self._play_until(start + seconds)
        late = self.rest()
        self.tally.log("MiB: " + ", ".join(f"{kind} {early[kind] >> 20} to {late[kind] >> 20}" for kind in late))
        change = late.total() / early.total() - 1
        self.tally.log(f"memory went from {early.total() >> 20:,} to {late.total() >> 20:,} MiB, {change:+.1%}")
        if abs(change) > MEMORY_TOLERANCE:
            self.tally.problem("memory", f"{change:+.1%}")

    def play(self, scenes: int, seconds_each: float = SCENE_SECONDS, end: float = float("inf")) -> None:
        """Afterwards the traffic stops, to look for leaked pages in groups that will not last until a rest."""
        with self._traffic():
            for _ in range(scenes):
                if time.monotonic() < end:
                    self._play_scene(min(end, time.monotonic() + seconds_each))
        self._inspector.check_pages()

    def rest(self) -> Counter[str]:
        """Bring the cluster to the same state each time, look for leaks, and measure its memory."""
        self._client.unload(*set(SCENES))
        self._client.load(PINNED)
        self._client.resize(PINNED, num_tokens=POOL_TOKENS, swa_num_tokens=POOL_TOKENS)
        self._inspector.take_stock(self._harmed)
        self._inspector.check_holdings(spares=2, tiers=sum(own.get("replicas", 1) for _, own in MODELS.values()))
        return self._inspector.memory()

    def _play_until(self, end: float) -> None:
        while time.monotonic() < end:
            self.play(len(SCENES) + 1, end=end)  # so that each model is the last in its turn

    def _play_scene(self, end: float) -> None:
        self._model = next(self._scenes)
        self._await_replicas()
        if fault := next(self._faults):
            time.sleep(self._luck.uniform(0, 3))
            self._harm(fault)
            self._await_replicas()
        time.sleep(max(MIN_SECONDS_LOADED, end - time.monotonic()))
        self._inspector.take_stock(self._harmed)
        counts = (f"{self.tally.counts[what]} {what}" for what in ("replies", "swaps", "faults", "rebuilds ok"))
        self.tally.log(f"{self._model}: {', '.join(counts)}")

    def _await_replicas(self) -> list[dict]:
        def ready() -> list[dict]:
            replicas = self._client.model(self._model)["replicas"]
            return [each for each in replicas if each["state"] == "ready" and each["id"] not in self._harmed]

        return wait_for(ready, pause=1)

    def _harm(self, fault: Fault) -> None:
        """Strike while a stream that depends on the victim is held in mid-reply."""
        model = self._luck.choice([self._model, PINNED]) if fault.victim == "deployment" else self._model
        with self._cluster.holding_streams():
            with suppress(AssertionError):  # Every user may be waiting for a swap, which the held streams hold up.
                wait_for(partial(self._streams_under_way, model), seconds=HOLD_SECONDS)
            self._inspector.take_stock(self._harmed)
            victim = self._choose_victim(fault, model)
            streams = self._streams_under_way(model)
            fault.begin(victim)
        self.tally.count(fault.kind)
        self.tally.count("faults")
        self.tally.count(f"streams under way at {fault.kind}", streams)
        self.tally.log(f"{fault.kind}: process {victim.pid}, under {streams} streams of {model}")
        fault.end(victim)

    def _streams_under_way(self, model: str) -> int:
        return sum(user.streaming_from == model for user in self._users)

    def _choose_victim(self, fault: Fault, model: str) -> psutil.Process:
        """Also note the groups that may be lost with it."""
        report = self._client.get("/v1/cluster")
        if fault.victim == "controller":
            pid = report["controller"]["pid"]
        elif fault.victim == "deployment":
            pid, *_ = wait_for(partial(self._cluster.replica_pids, PINNED if model == PINNED else ON_DEMAND), pause=1)
        elif fault.victim == "agent":
            pid = next(process.pid for process, kind in processes(self._cluster).items() if kind == "NodeAgent")
            if fault.is_fatal:
                self._harmed |= {replica["id"] for each in report["models"] for replica in each["replicas"]}
        else:
            replica = self._luck.choice(self._await_replicas())
            pid = self._luck.choice(replica["pids"])
            self._harmed.add(replica["id"])
        return next(process for process in processes(self._cluster) if process.pid == pid)

    @contextmanager
    def _traffic(self) -> Iterator[None]:
        over = threading.Event()

        def repeat(act: Callable[[str], None], model: str | None, pause: float) -> None:
            while not over.wait(pause):
                try:
                    act(model or self._model)
                except Exception as error:
                    self.tally.problem("error", repr(error))

        threads = [
            threading.Thread(target=partial(repeat, actor.act, None if index else PINNED, pause))
            for actors, pause in ((self._users, PAUSE_SECONDS), (self._resizers, REBUILD_SECONDS))
            for index, actor in enumerate(actors)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            over.set()
            for thread in threads:
                thread.join()

"""What a cluster reports and what it holds, seen from outside it."""

import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.soak.tally import Tally
from tests.support.client import wait_for
from tests.support.ray_cluster import RayCluster, family_of

TIER = "/memfd:muntin-host-tier (deleted)"


def processes(cluster: RayCluster) -> dict[psutil.Process, str]:
    """All that the cluster has started, each with its kind: an actor's class, or else Ray's name for it."""
    kinds = {}
    for process in (process for node in cluster.nodes for process in family_of(node)):
        with suppress(psutil.NoSuchProcess, OSError, IndexError):
            title = process.cmdline()[0]
            if "libtorch" in Path(f"/proc/{process.pid}/maps").read_text():  # a rank bears its model's name
                kinds[process] = "Worker"
            elif title.startswith("ray::"):
                kinds[process] = title.split(":")[2].partition(".")[0]
            else:
                kinds[process] = process.name() if process.name() in ("gcs_server", "raylet") else "the rest of Ray"
    return kinds


class Inspector:
    def __init__(self, cluster: RayCluster, tally: Tally) -> None:
        self._cluster = cluster
        self._client = cluster.client
        self._tally = tally
        self._models = list(self._client.states())
        self._events_until = time.time()
        self._loaded = Counter[str]()
        self._sockets = _sockets()
        self._once_mapped: set[Path] = set()

    def take_stock(self, harmed: Collection[str]) -> None:
        """Count what has happened since the last call. Only the `harmed` groups may have been lost."""
        self._once_mapped |= self._mapped()
        for event in [each for each in self._client.get("/v1/cluster")["events"] if each["time"] > self._events_until]:
            kind = event["kind"]
            message = event["message"]
            self._events_until = event["time"]
            self._tally.count("swaps", kind == "placed" and ": evicts" in message)
            if kind == "failed" or (kind == "lost" and message.split()[0] not in harmed):
                self._tally.problem("unprovoked failure", f"{event['model']}: {message}")
        for model in self._models:
            host = self._client.cache(model)["host_cache"]
            loaded = sum(tier["loaded_bytes"] for tier in host["tiers"])
            self._tally.count("bytes loaded from host tiers", max(0, loaded - self._loaded[model]))
            self._loaded[model] = loaded
            if any(tier["failed_transfers"] or tier["used_bytes"] > host["bytes"] for tier in host["tiers"]):
                self._tally.problem("host tier", host)

    def check_pages(self) -> None:
        """With no traffic, every page is free or cached."""

        def is_idle(replica: dict) -> bool:
            fields = {"full": "num_pages", "swa": "num_swa_pages", "state": "num_state_slots"}
            sizes = {pool: replica["geometry"][field] for pool, field in fields.items()}
            whole = all(replica[pool]["free"] + replica[pool]["cached"] == size for pool, size in sizes.items())
            return whole and not replica["running"] and not replica["waiting"]

        def busy() -> list[dict]:
            return [
                each for model in self._models for each in self._client.cache(model)["replicas"] if not is_idle(each)
            ]

        self._expect_none("leaked pages", busy)

    def check_holdings(self, spares: int, tiers: int) -> None:
        """With nothing loading, the cluster holds no more than its groups, its spares and its tiers need."""
        ranks = sum(
            len(each["pids"]) for model in self._client.get("/v1/cluster")["models"] for each in model["replicas"]
        )

        def unexpected_processes() -> Counter[str] | None:
            kinds = Counter(processes(self._cluster).values())
            return (
                kinds
                if (kinds["Worker"], kinds["NodeAgent"], kinds["ControllerActor"]) != (ranks + spares, 1, 1)
                else None
            )

        self._expect_none("leaked or missing processes", unexpected_processes)
        self._expect_none("leaked claims", lambda: self._cluster.claims()[ranks:])
        self._expect_none("leaked tiers", lambda: list(self._tiers())[tiers:])
        self._expect_none("leaked shared memory", lambda: set(filter(Path.exists, self._once_mapped - self._mapped())))
        self._expect_none("leaked sockets", lambda: _sockets() - self._sockets)
        self._tally.log(f"at rest: {dict(Counter(processes(self._cluster).values()))}")

    def memory(self) -> Counter[str]:
        """Bytes by kind of process, once the spares have stopped growing.

        A page that several processes share counts once, and one that is backed by a file on disk not at all.
        """
        before = Counter[str]()
        sizes = self._memory()
        while abs(sizes["Worker"] - before["Worker"]) > 1 << 20:
            time.sleep(3)
            before = sizes
            sizes = self._memory()
        return sizes

    def _memory(self) -> Counter[str]:
        sizes = Counter({"host tiers": sum(self._tiers().values())})
        for process, kind in processes(self._cluster).items():
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                sizes[kind] += sum(
                    1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))
                )
        return sizes

    def _mapped(self) -> set[Path]:
        """The shared memory with a name that any process has mapped. It would outlive a process that is killed."""
        names = set()
        for process in processes(self._cluster):
            with suppress(OSError):
                names.update(re.findall(r"/dev/shm/\S+", Path(f"/proc/{process.pid}/maps").read_text()))
        return set(map(Path, names))

    def _tiers(self) -> dict[int, int]:
        """The bytes in each tier that any process has open, by inode."""
        sizes = {}
        for process in processes(self._cluster):
            for descriptor in Path(f"/proc/{process.pid}").glob("fd/*"):
                with suppress(OSError):
                    if os.readlink(descriptor) == TIER:
                        sizes[descriptor.stat().st_ino] = 512 * descriptor.stat().st_blocks
        return sizes

    def _expect_none(self, kind: str, find: Callable[[], object]) -> None:
        try:
            wait_for(lambda: not find(), seconds=90, pause=1)
        except AssertionError:
            self._tally.problem(kind, find())


def _sockets() -> set[Path]:
    """Those at which ranks meet."""
    return set(filter(Path.is_socket, Path(tempfile.gettempdir()).glob("muntin-*")))

"""Live rebuilds of two replicas with two ranks each."""

import json
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product

import pytest

from tests.support.api import raw_request
from tests.support.cases import sampled
from tests.support.client import wait_for
from tests.support.models import tokens

RUNNING, WINDOW_PAGES = 8, 3
FLOOR = (WINDOW_PAGES + 1) * (RUNNING + 1) + (WINDOW_PAGES + 2) * RUNNING + 1 + 2
SIZES = ("geometry", "requested_prefill_tokens", "pool_prefill_cap_tokens", "effective_prefill_tokens")
SIZES += ("swa_capacity_source", "prefill_limiting_reason")


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("gemma3")


@pytest.fixture(scope="module")
def args(folder, tiny):
    keys = {"model": str(folder), "dtype": "float32", "tensor_parallel_size": 2, "replicas": 2}
    keys |= {"max_running_requests": RUNNING, "max_prefill_length": 128, "num_tokens": 32_768}
    whole = {"name": "whole", "model": str(tiny("llama")), "tensor_parallel_size": 4}
    return {"cpu_devices": 4, "hang_timeout": 5, "drain_timeout": 8, "models": [{"name": "m"} | keys, whole]}


@pytest.fixture
def client(ray, args):
    return with_idle_replicas(ray.deploy(args))


def with_idle_replicas(client):
    client.load("m")
    wait_for(lambda: not any(replica["running"] or replica["waiting"] for replica in agreed(client)["replicas"]))
    return client


def agreed(client):
    """Return the report, once both replicas serve at the committed revision and geometry."""

    def both():
        report = client.cache("m")
        sizes = [(replica["revision"], replica["geometry"]) for replica in report["replicas"]]
        return report["state"] == "serving" and sizes == [(report["revision"], report["geometry"])] * 2 and report

    report = wait_for(both)
    for replica in report["replicas"]:
        assert sum(replica["full"].values()) == report["geometry"]["num_pages"]
        assert sum(replica["swa"].values()) == report["geometry"]["num_swa_pages"]
    return report


def sizes(report):
    return {key: report[key] for key in SIZES}


def pids(client):
    return [replica["pids"] for replica in client.model("m")["replicas"]]


class Traffic:
    """Streams that follow one another until the block ends, and must all match transformers."""

    def __init__(self, client, folder, concurrency, lengths=(20, 300)):
        self.client, self.folder, self.lengths = client, folder, lengths
        self.streams, self.enough, self.seeds = [], threading.Event(), count()
        self.threads = [threading.Thread(target=self.keep_streaming) for _ in range(concurrency)]

    def keep_streaming(self):
        while not self.enough.is_set():
            seed = next(self.seeds)
            prompt = tokens(50, seed % 3) + tokens(random.Random(seed).randrange(*self.lengths), seed)
            self.streams.append(stream := self.client.stream("m", prompt, 500, temperature=seed % 2, seed=seed))
            stream.join()

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        wait_for(lambda: sum(bool(stream.tokens) for stream in self.streams) >= len(self.threads))

    def __exit__(self, failure, *_):
        self.enough.set()
        for thread in self.threads:
            thread.join()
        for stream in [] if failure else self.streams:
            stream.check(self.folder)


def fail_to_allocate(ray, pid, *script):
    (ray.faults / f"{pid}.resize").write_text(json.dumps(script or ["no memory"]))


def test_a_rollback_restores_geometry_capacity_source_and_prefill_limit_on_every_replica(ray, args, folder):
    client = with_idle_replicas(ray.deploy_afresh(args))
    before, processes = agreed(client), pids(client)
    assert before["swa_capacity_source"] == "derived"
    with Traffic(client, folder, concurrency=2):
        for pid in (pid for group in processes for pid in group):
            fail_to_allocate(ray, pid)
            status, reply = client.rebuild("m", num_pages=4000, num_swa_pages=FLOOR + 300, max_prefill_length=16)
            assert (status, reply["status"]) == (503, "rolled_back")
            assert "could not allocate memory" in reply["error"]
            assert (sizes(reply), reply["revision"]) == (sizes(before), before["revision"])
            assert sizes(agreed(client)) == sizes(before)
    assert pids(client) == processes


@pytest.mark.slow
def test_fifty_rebuilds_under_sixteen_streams_change_no_token(client, folder):
    luck, changed, moved_locked = random.Random(0), 0, 0
    geometry = agreed(client)["geometry"]
    with Traffic(client, folder, concurrency=16):
        for turn in range(50):
            full = luck.randrange(256, 400) if turn % 2 else luck.randrange(600, 3000)
            window = luck.choice([{"num_swa_pages": luck.randrange(FLOOR, 256)}, {"swa_full_tokens_ratio": 0.5}])
            prefill, mode = luck.choice([16, 100, 512]), luck.choice(["wait", "preempt"])
            reply = client.resize("m", num_pages=full, max_prefill_length=prefill, mode=mode, **window)
            changed += reply["status"] == "ok" and reply["geometry"] != geometry
            moved_locked += reply["last_rebuild"]["moved_locked_pages"] > 0
            geometry = agreed(client)["geometry"]
            if turn % 2 == 0:  # newcomers take the added pages, which the next shrink must then move
                for seed in range(2):
                    client.complete("m", tokens(2000, 1000 * turn + seed), 1)
    assert changed >= 40
    assert moved_locked >= 10


def test_growing_keeps_every_prefix_and_shrinking_the_hottest_that_fit(client):
    client.resize("m", num_pages=256, num_swa_pages=256, max_prefill_length=512)
    client.resize("m", num_pages=1000, num_swa_pages=1000)

    def cached(chat):
        """One more token makes it a next turn, which goes to the replica that holds the chat."""
        chat.append(5)
        return client.cached("m", chat, 1, cache_salt="chats")

    chats = [tokens(1601, seed) for seed in range(8)]  # 100 pages each, and four to a replica
    assert [cached(chat) for chat in chats] == [0] * 8
    grown = client.resize("m", num_pages=3000)
    assert [cached(chat) for chat in chats] == [1600] * 8

    dry = client.resize("m", num_pages=301, num_swa_pages=301, dry_run=True)
    shrunk = client.resize("m", num_pages=301, num_swa_pages=301)
    before, after = (sum(replica["full"]["cached"] for replica in each["replicas"]) for each in (dry, shrunk))
    assert (after, dry["plan"]["evicted_tokens"]["full"]) == (2 * 301, 16 * (before - after))
    assert sizes(client.resize("m", num_pages=3000, num_swa_pages=1000)) == sizes(grown)
    assert [cached(chat) for chat in chats] == [16] * 2 + [1600] * 6


def test_a_window_shrink_is_not_held_up_by_a_request_that_locks_every_full_page(client, ray, folder):
    client.resize("m", num_pages=256, num_swa_pages=256, max_prefill_length=512)
    client.unload("m")
    client.load("m")
    prompt = tokens(2100, seed=0)
    with ray.holding_streams():
        stream = client.stream("m", prompt, 4096 - 2100).begun()
        reply = client.resize("m", num_swa_pages=FLOOR, mode="wait")
    (replica,) = (each for each in reply["replicas"] if each["id"] == stream.replica)
    assert (replica["running"], replica["full"]["cached"], replica["swa"]["free"]) == (1, 0, 0)
    assert replica["full"]["locked"] > 2100 // 16
    stream.check(folder)
    assert client.cached("m", [*prompt, 1]) == 2096  # its resume point was not part of the shortfall


def test_running_requests_defer_a_shrink_until_it_is_cancelled_times_out_or_preempts_them(client, ray, folder):
    before = client.resize("m", num_pages=3000, num_swa_pages=300, max_prefill_length=512)
    with ThreadPoolExecutor() as pool, ray.holding_streams():
        streams = [client.stream("m", tokens(1000, seed), 60).begun() for seed in range(12)]
        assert client.rebuild("m", num_pages=256, num_swa_pages=200, mode="if_idle")[1]["status"] == "busy"
        status, reply = client.rebuild("m", num_pages=256, num_swa_pages=200, timeout=0.3)
        assert (status, reply["status"], sizes(reply)) == (504, "timeout", sizes(before))

        agreed(client)
        waiting = pool.submit(client.rebuild, "m", num_pages=256, num_swa_pages=200)
        report = wait_for(lambda: (report := client.cache("m"))["state"] == "deferred" and report)
        assert any("full pages, and the target is 256" in (each["waits_for"] or "") for each in report["replicas"])
        assert client.rebuild("m", num_pages=4000)[0] == 409
        assert client.post("/v1/cache/rebuild/cancel", model="m")["status"] == "rolled_back"
        assert (waiting.result()[0], waiting.result()[1]["error"]) == (503, "it was cancelled")

        preempted = client.resize("m", num_pages=256, num_swa_pages=200, mode="preempt")
        assert sum(replica["waiting"] for replica in preempted["replicas"]) > 0
        client.resize("m", num_pages=3000)
    for stream in streams:
        stream.check(folder)


def test_a_caller_that_disconnects_changes_nothing(client, ray):
    revision = client.resize("m", num_pages=3000, num_swa_pages=300)["revision"]
    with ray.holding_streams():
        streams = [client.stream("m", tokens(1500, seed), 60).begun() for seed in range(8)]
        with socket.create_connection(("127.0.0.1", ray.port)) as caller:
            caller.sendall(raw_request("/v1/cache/rebuild", {"model": "m", "num_pages": 300}))
            wait_for(lambda: client.cache("m")["state"] == "deferred")
    for stream in streams:
        stream.finish()
    assert (agreed(client)["revision"], agreed(client)["geometry"]["num_pages"]) == (revision + 1, 300)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('"num_tokens": "many"', "num_tokens must be a multiple of the page size"),
        ('"num_pages": true', "num_pages must be a whole number"),
        ('"swa_full_tokens_ratio": NaN', "must be a number in (0, 1]"),
        ('"swa_full_tokens_ratio": 0', "must be a number in (0, 1]"),
        ('"num_swa_pages": 100, "swa_num_tokens": 1600', "only one of"),
        ('"swa_num_tokens": 1601', f"from {16 * FLOOR} (the floor)"),
        ('"num_tokens": 1000000000', "what fits in"),
        ('"mode": "now"', "wait, preempt or if_idle"),
        ('"num_token": 4096', "num_token is not supported"),
    ],
)
def test_a_wrong_request_is_a_422_with_the_valid_range_and_the_untouched_cache(client, content, message):
    before = agreed(client)
    response = client.http.post("/v1/cache/rebuild", content=f'{{"model": "m", {content}}}')
    reply = response.json()
    assert (response.status_code, reply.pop("status")) == (422, "rejected")
    assert message in reply.pop("error")
    assert reply == before


def test_a_dry_run_predicts_the_real_one_and_a_stale_revision_is_refused(client):
    before, fields = agreed(client), {"num_pages": 777, "num_swa_pages": FLOOR + 2, "max_prefill_length": 300}
    dry = client.resize("m", dry_run=True, **fields)
    assert (dry["status"], agreed(client)) == ("dry_run", before)
    real = client.resize("m", if_revision=before["revision"], **fields)
    assert sizes(dry["plan"]) == sizes(real)
    assert (real["effective_prefill_tokens"], real["prefill_limiting_reason"]) == (32, "swa_pool")
    assert real["config_drift"] == {
        "num_tokens": 777 * 16,
        "swa_num_tokens": (FLOOR + 2) * 16,
        "max_prefill_length": 32,
    }
    status, reply = client.rebuild("m", if_revision=before["revision"], **fields)
    assert (status, reply["status"]) == (409, "stale")
    assert "no window layers" in client.rebuild("whole", swa_full_tokens_ratio=0.5)[1]["error"]


def test_a_committed_geometry_outlives_eviction_and_the_controller(client):
    committed = client.resize("m", num_pages=555, swa_full_tokens_ratio=0.4)
    unloaded = client.resize("whole", num_pages=999)
    client.load("whole")
    assert (unloaded["state"], client.cache("whole")["replicas"][0]["geometry"]["num_pages"]) == ("unloaded", 999)
    assert client.cache("m")["state"] == "unloaded"
    os.kill(client.get("/v1/cluster")["controller"]["pid"], signal.SIGKILL)
    client.load("m")
    assert (sizes(agreed(client)), agreed(client)["revision"]) == (sizes(committed), committed["revision"])


STEPS = ["prepare", "apply", "commit", "roll_back"]
FAULTS = [
    *product(["kill", "stop"], STEPS, [0, 1], [0, 1]),
    *product(["kill controller", "stall"], STEPS, [0, 1], [0]),
    *product(["fail rollback"], ["apply"], [0, 1], [0, 1]),
]
ALWAYS = [("kill", "prepare", 0, 1), ("kill controller", "commit", 0, 0), ("fail rollback", "apply", 0, 1)]


@pytest.mark.parametrize(("fault", "step", "replica", "rank"), sampled(FAULTS, ALWAYS))
def test_after_a_fault_at_any_step_all_replicas_serve_at_one_revision(client, ray, folder, fault, step, replica, rank):
    before = client.resize("m", num_pages=1000, swa_full_tokens_ratio=0.5, max_prefill_length=128)
    fields = {"num_pages": 2000, "num_swa_pages": FLOOR + 4, "timeout": 4 if fault == "stall" else 60}
    target, groups = client.resize("m", dry_run=True, **fields)["plan"], pids(client)
    victim, controller = groups[replica][rank], client.get("/v1/cluster")["controller"]["pid"]
    actions = {
        "kill": [victim, signal.SIGKILL],
        "stop": [victim, signal.SIGSTOP],
        "kill controller": [controller, signal.SIGKILL],
        "stall": "stall",
    }
    if fault == "fail rollback":
        fail_to_allocate(ray, victim, "no memory", "no memory")
    else:
        (ray.faults / f"{groups[replica][0]}.{step}").write_text(json.dumps([actions[fault]]))
    if step == "roll_back":
        fail_to_allocate(ray, groups[1][1])

    with Traffic(client, folder, concurrency=2):
        status, _ = client.rebuild("m", **fields)
        if fault in ("kill", "stop", "fail rollback"):
            wait_for(lambda: groups[replica] not in pids(client))
        after = agreed(client)
    assert not list(ray.faults.iterdir())
    assert status in {"commit": [200], "roll_back": [503]}.get(step, [504] if fault == "stall" else [503])
    assert sizes(after) == sizes(target if status == 200 else before)
    assert after["revision"] == before["revision"] + (status == 200)

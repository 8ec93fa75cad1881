"""What the commands print: a server's state, the refusals of an older server, and colour."""

import io
import os
import pty
import sys
import time
from urllib.error import HTTPError

import pytest
from starlette.testclient import TestClient

from cluster.cli import colours
from cluster.cli.server import _command_error_for
from cluster.cli.views import cache, changes, status
from tests.support.gateway import Handle, gateway

NAME = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REPLICA = {"id": "g-01c43d6f", "state": "ready", "devices": ["1b251da5/cpu0"]}


def first_release_report(**model):
    """A cluster report with only the fields that every server gives, and those in `model`."""
    entry = {"name": NAME, "state": "ready", "pinned": False, "last_used": None, "error": None, "replicas": [REPLICA]}
    device = {"id": "1b251da5/cpu0", "used_bytes": 4 << 30, "memory_bytes": 24 << 30, "models": [NAME]}
    event = {"time": time.time() - 90, "kind": "ready", "model": NAME, "message": "g-01c43d6f is ready"}
    return {"nodes": [{"id": "1b251da5"}], "devices": [device], "models": [entry | model], "events": [event]}


def test_status_shows_queue_speed_and_shortfall_in_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    traffic = {"requests_in_flight": 15, "tokens_per_second": 1234.5}
    traffic |= {"time_to_first_token_seconds": 1.26, "time_per_output_token_seconds": 0.0243}
    traffic |= {"draft_acceptance_rate": 0.816, "drafted_output_share": 0.45}
    report = first_release_report(
        added=True,
        traffic=traffic,
        configured_replicas=2,
        shortfall="another replica would have to evict 'small'; pin the model, or add devices",
        replicas=[REPLICA | {"running": 3, "waiting": 12}],
    )
    idle = {"name": "small", "state": "unloaded", "added": False, "why_unloaded": "it had no request for 60 s"}
    idle |= {"replicas": [], "shortfall": None, "traffic": dict.fromkeys(traffic) | {"requests_in_flight": 0}}
    report["models"].append(report["models"][0] | idle)
    status.cluster(report)
    assert capsys.readouterr().out.splitlines() == [
        "device         memory               models",
        "1b251da5/cpu0  4.0 GiB of 24.0 GiB  HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct  ready, added, never used",
        "  requests    3 running, 12 waiting, 15 in flight",
        "  speed       1,234 tokens/s, first token in 1.3 s, 24 ms per output token",
        "  drafts      82% accepted, which made 45% of the output",
        "  replicas    1 of 2: another replica would have to evict 'small'; pin the",
        "              model, or add devices",
        "  g-01c43d6f  ready on 1b251da5/cpu0",
        "small                                unloaded, never used",
        "  why         it had no request for 60 s",
        "",
        "when       event",
        "1 min ago  HuggingFaceTB/SmolLM2-1.7B-Instruct ready: g-01c43d6f is ready",
    ]


def test_status_shows_what_follows_demand(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    report = first_release_report(elastic=True, configured_replicas=1, wanted_replicas=2, max_replicas=4)
    report["models"].append(report["models"][0] | {"replicas": []})
    report["devices"][0]["in_transit_bytes"] = 64 << 20
    status.cluster(report)
    printed = capsys.readouterr().out
    assert "4.0 GiB of 24.0 GiB, 64 MiB in transit" in printed
    assert "ready, elastic, never used\n  scaling     2 of at most 4 replicas wanted\n" in printed
    assert "  scaling     from 1 to 4 replicas\n" in printed


def test_cache_shows_each_pools_demand_and_only_the_sizes_that_would_save_more(capsys):
    def demand(*saved):
        steps = [{"more_bytes": mib << 20, "tokens": tokens} for mib, tokens in zip((8, 24, 56), saved, strict=True)]
        return {"hit_tokens": 1200, "evicted_pages": 30, "preemptions": 1, "would_save": steps}

    pages = {"locked": 0, "cached": 7, "free": 1}
    replica = {"id": "g-1", "running": 0, "waiting": 0, "waits_for": None, "full": pages, "swa": pages}
    replica["demand"] = {"prompt_tokens": 4000, "full": demand(0, 2500, 2500), "swa": demand(0, 0, 0), "state": None}
    report = {"model": NAME, "state": "serving", "revision": 0, "replicas": [replica]}
    cache.cache(report | dict.fromkeys(("geometry", "host_cache", "config_drift")))
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "  full pages    0 locked, 7 cached, 1 free",
        "    so far      1,200 of 4,000 prompt tokens hit, 30 evicted, 1 preemption",
        "    would save  2,500 tokens with 24 MiB more",
        "  window pages  0 locked, 7 cached, 1 free",
        "    so far      1,200 of 4,000 prompt tokens hit, 30 evicted, 1 preemption",
    ]


def test_status_does_without_the_fields_that_an_older_server_lacks(capsys):
    status.cluster(first_release_report())
    assert f"{NAME}  ready, never used\n  g-01c43d6f  ready on 1b251da5/cpu0\n\n" in capsys.readouterr().out


@pytest.mark.parametrize(("method", "path"), [("GET", "/v1/later"), ("DELETE", "/health")])
def test_a_route_that_the_server_lacks_is_put_down_to_its_age(method, path):
    reply = TestClient(gateway(Handle())).request(method, path)
    failure = _command_error_for(HTTPError(path, reply.status_code, "", {}, io.BytesIO(reply.content)))
    assert failure.code == 1 and f"{method} {path}" in str(failure) and "an older Muntin" in str(failure)


@pytest.mark.parametrize(("no_color", "shown"), [("", "\x1b[36mray\x1b[39m"), ("1", "ray")])
def test_colour_reaches_only_a_terminal_that_wants_it(monkeypatch, no_color, shown):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stdout, monkeypatch.context() as patch:
        patch.setenv("NO_COLOR", no_color)
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", log := io.StringIO())
        with colours.only_where_wanted():
            for stream in (sys.stdout, sys.stderr):
                print("\x1b[36mray\x1b[39m", end="", file=stream, flush=True)
        assert (os.read(screen, 100).decode(), log.getvalue()) == (shown, "ray")
    os.close(screen)


def test_a_file_that_only_takes_over_an_added_model_says_so(capsys):
    report = dict.fromkeys(("added", "changed", "removed", "keys", "kept"), ())
    changes.applied(report | {"summary": "'new' now belongs to the file"})
    assert capsys.readouterr().out == "'new' now belongs to the file.\n"


def test_a_file_that_changes_only_adapters_names_them(capsys):
    report = dict.fromkeys(("added", "changed", "removed", "keys", "kept"), ())
    changes.applied(report | {"adapters": {"added": ["sql"], "changed": [], "removed": ["old"], "kept": ["guest"]}})
    assert capsys.readouterr().out.splitlines() == [
        "added    adapter sql",
        "removed  adapter old",
        "kept     adapter guest, which was added at run time",
    ]

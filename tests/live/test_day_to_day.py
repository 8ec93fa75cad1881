"""`muntin serve` while its models and keys change, and when it is told to stop."""

import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from tests.support.client import Client, completion, wait_for
from tests.support.launcher import launched, wait_until_ready
from tests.support.models import tokens
from tests.support.ray_cluster import family_of, free_port, is_running, program, serve_config

ADMIN = {"MUNTIN_ADMIN_KEY": "admin-secret"}


def model(tiny, name, **keys):
    return {"name": name, "model": str(tiny("gemma3")), "dtype": "float32", "num_tokens": 8192} | keys


def status_of(client, name):
    return client.http.post("/v1/completions", json=completion(name, [1, 2, 3], 1)).status_code


def test_sixteen_streams_outlast_changes_of_the_models_a_rotated_key_and_sigterm(tiny, tmp_path):
    def muntin(*words):
        done = subprocess.run([program("muntin"), *words, "--url", admin.url], env=os.environ | ADMIN, **captured)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def write_file(*models, **keys):
        args = {"keys_file": str(keys_file), "drain_timeout": 600, "models": list(models)} | keys
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(serve_config(args, port)))
        return args

    def hang_up():
        """Send SIGHUP to the whole group, as a shell's `kill -HUP %1` does, and return what is logged of it."""
        before = log().count("SIGHUP")
        os.killpg(process.pid, signal.SIGHUP)
        wait_for(lambda: log().count("SIGHUP") > before)
        return log().rpartition("SIGHUP")[2]

    port, gate, keys_file = free_port(), tmp_path / "gate", tmp_path / "keys.yaml"
    captured = {"capture_output": True, "text": True}
    old, new, admin = (Client(port, authorization=f"Bearer {key}-secret") for key in ("old", "new", "admin"))
    keys_file.write_text("- {name: search team, key: old-secret}\n")
    kept = model(tiny, "kept", pinned=True)
    args = write_file(kept, model(tiny, "changed"), model(tiny, "removed"))
    with launched(tmp_path, args, port, TEST_GATE=str(gate), **ADMIN) as (process, log):
        wait_until_ready(process, log)
        (line,) = (line for line in log().splitlines() if line.startswith("  curl"))
        assert (
            '"choices"' in subprocess.run(line, shell=True, env=os.environ | {"KEY": "old-secret"}, **captured).stdout
        )
        gate.touch()
        streams = [old.stream("kept" if seed < 12 else "changed", tokens(20, seed), 24) for seed in range(16)]
        for stream in streams:
            stream.begun()
        assert status_of(old, "removed") == 200

        muntin("add", str(tiny("gpt2")), "--name", "added")
        write_file(kept, model(tiny, "changed", num_tokens=12_288), model(tiny, "removed"))
        assert "changed 'changed'" in hang_up()
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(serve_config(args, port) | {"logging_config": {}}))
        assert "Serve's own keys" in hang_up()
        write_file(kept | {"replicas": 0})
        assert "refused" in (said := hang_up()) and "model 'kept': replicas is 0" in said
        write_file(kept, model(tiny, "changed", num_tokens=12_288), model(tiny, "removed", idle_timeout=60))
        muntin("apply", tmp_path / "serve.yaml")
        muntin("remove", "removed")
        assert [status_of(old, name) for name in ("kept", "added", "removed")] == [200, 200, 404]
        live = yaml.safe_load(muntin("config"))
        assert [each["name"] for each in live["models"]] == ["kept", "changed", "added"] and live["port"] == port

        keys_file.write_text("- {name: search team, key: new-secret}\n")
        wait_for(lambda: status_of(old, "kept") == 401)
        assert status_of(new, "kept") == 200

        family = family_of(process)
        os.killpg(process.pid, signal.SIGTERM)
        wait_for(lambda: not admin.is_healthy())
        assert status_of(new, "kept") == 503
        assert admin.model("kept")["replicas"][0]["running"] == 12
        gate.unlink()
        for stream in streams:
            stream.check(tiny("gemma3"))
        assert process.wait(60) == 0
    assert not [member for member in family if is_running(member.pid)]
    assert log().count("completion_tokens=24") == 16 and "search team" in log() and "-secret" not in log()
    assert "'name': 'added'" in log().splitlines()[-1]


@contextmanager
def with_a_held_stream(tiny, tmp_path, stdin=None, **keys):
    port, gate = free_port(), tmp_path / "gate"
    args = {"models": [model(tiny, "m", pinned=True)]} | keys
    with launched(tmp_path, args, port, stdin=stdin, TEST_GATE=str(gate)) as (process, log):
        wait_until_ready(process, log)
        gate.touch()
        stream = Client(port).stream("m", [1, 2, 3], 24).begun()
        family = family_of(process)
        yield process, log, stream
        assert process.wait(60) == 0
        stream.join()
    assert not [member for member in family if is_running(member.pid)]


@pytest.mark.slow
def test_a_second_ctrl_c_ends_it_at_once(tiny, tmp_path):
    with with_a_held_stream(tiny, tmp_path, drain_timeout=600) as (process, log, stream):
        os.killpg(process.pid, signal.SIGINT)
        wait_for(lambda: "Stopping" in log())
        assert stream.is_alive() and stream.client.states() == {"m": "ready"}
        os.killpg(process.pid, signal.SIGINT)
    assert not stream.done and "Traceback" not in log()


@pytest.mark.slow
def test_a_stream_that_outlasts_drain_timeout_is_cut_off(tiny, tmp_path):
    with with_a_held_stream(tiny, tmp_path, drain_timeout=1, gateways=2) as (process, log, stream):
        process.terminate()
    assert not stream.done and "outlasted drain_timeout" in log()


@pytest.mark.slow
def test_the_sighup_of_a_closed_terminal_stops_it_gracefully(tiny, tmp_path):
    terminal, its_input = pty.openpty()
    with with_a_held_stream(tiny, tmp_path, stdin=its_input, gateways=2) as (process, log, stream):
        os.close(terminal)
        os.killpg(process.pid, signal.SIGHUP)
        wait_for(lambda: "Stopping" in log())
        (tmp_path / "gate").unlink()
    stream.finish()

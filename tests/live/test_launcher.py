"""`muntin serve`, which is what `make serve` runs."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import suppress

import grpc
import psutil
import pytest

from tests.support import dashboard
from tests.support.client import Client, wait_for
from tests.support.launcher import launched, wait_until_ready
from tests.support.ray_cluster import family_of, free_port, is_running


@pytest.mark.slow
def test_it_prints_a_working_curl_line_guards_its_routes_and_leaves_nothing_behind(tiny, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "tiny").symlink_to(tiny("gemma3"))
    name, port, shared_memory = "it's <mine>", free_port(), set(os.listdir("/dev/shm"))
    pinned = {"name": name, "model": "~/tiny", "pinned": True, "tensor_parallel_size": 2}
    args = dashboard.crowded(tiny, cpu_devices=3, beside=[pinned])
    keys = {"MUNTIN_API_KEYS": "one,two", "MUNTIN_ADMIN_KEY": "admin"}
    with launched(tmp_path, args, port, **keys) as (process, log):
        wait_until_ready(process, log)
        (line,) = (line for line in log().splitlines() if line.startswith("  curl"))
        assert json.loads(subprocess.check_output(line, shell=True, env=os.environ | keys))["model"] == name
        assert "effective_prefill_tokens=128 prefill_may_grow=True swa_capacity_source=derived prefill_" in log()

        one, two, admin, nobody = (Client(port, authorization=f"Bearer {key}") for key in ("one", "two", "admin", "x"))
        assert [user.cached(name, [5] * 40) for user in (one, two, one)] == [0, 0, 32]
        assert [user.http.get("/v1/models").status_code for user in (one, admin, nobody)] == [200, 401, 401]
        assert [user.http.get("/v1/cluster").status_code for user in (one, admin, nobody)] == [401, 200, 401]
        assert nobody.is_healthy() and nobody.http.get("/dashboard/data").status_code == 401
        reply = one.complete(name, "a secret question")
        (entry,) = wait_for(lambda: [line for line in log().splitlines() if reply["id"] in line])
        assert "outcome=length" in entry and "prompt_tokens=17" in entry and "secret" not in log()
        if dashboard.BROWSER:
            dashboard.operate(one.url, admin_key="admin", api_key="two")

        family = family_of(process)
        assert set(admin.model(name)["replicas"][0]["pids"]) <= {member.pid for member in family}
        assert all(is_loopback(address) for member in family for address in peers_of(member))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(60) == 0
    assert not [member for member in family if is_running(member.pid)]
    assert set(os.listdir("/dev/shm")) <= shared_memory
    assert set((tmp_path / "hosts").read_text().split()) <= {"localhost", "127.0.0.1", "::1", os.uname().nodename}
    assert not (tmp_path / "home" / "ray_bootstrap_config.yaml").exists()


@pytest.mark.parametrize("mode", ["disabled", pytest.param("", marks=pytest.mark.slow)], ids=["disabled", "empty"])
def test_rays_ports_refuse_a_call_without_the_token_whatever_the_environment_says(tiny, tmp_path, mode):
    args = {"models": [{"model": str(tiny("gpt2"))}]}
    with launched(tmp_path, args, free_port(), RAY_AUTH_MODE=mode) as (process, log):
        wait_until_ready(process, log)
        own_words = ("Starting Ray", "Loading.", "Muntin is ready", "  curl")
        assert [line for line in log().splitlines() if line and not line.startswith(own_words)] == []
        own_words = ("Starting Ray", "Loading.", "Muntin is ready", "  curl")
        assert [line for line in log().splitlines() if line and not line.startswith(own_words)] == []
        titles = {member: title_of(member) for member in family_of(process)}
        replicas = [member for member, title in titles.items() if title.startswith("ray::ServeReplica")]
        assert replicas
        for replica in replicas:
            (port,) = {address.port for address in listening_at(replica) if not is_loopback(address.ip)}
            assert grpc_status(port, "/ray.serve.ASGIService/HandleRequest") == grpc.StatusCode.UNAUTHENTICATED

        (gcs,) = (member for member, title in titles.items() if title.endswith("gcs_server"))
        (port,) = {address.port for address in listening_at(gcs)}
        method = "/ray.rpc.NodeInfoGcsService/GetClusterId"
        token = (tmp_path / "home/.ray/auth_token").read_text()
        assert grpc_status(port, method) == grpc.StatusCode.UNAUTHENTICATED
        assert grpc_status(port, method, authorization=f"Bearer {token}") == grpc.StatusCode.OK


def title_of(process):
    with suppress(psutil.NoSuchProcess):
        return "".join(process.cmdline()[:1])
    return ""


def listening_at(process):
    return [connection.laddr for connection in process.net_connections() if connection.status == psutil.CONN_LISTEN]


def grpc_status(port, method, **metadata):
    """Call a method on this machine with an empty message."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(method)(b"", metadata=tuple(metadata.items()), timeout=60)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def peers_of(process):
    with suppress(psutil.NoSuchProcess):
        return [connection.raddr.ip for connection in process.net_connections() if connection.raddr]
    return []


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.mark.slow
def test_a_size_that_the_model_cannot_have_ends_it_with_the_valid_range(tiny, tmp_path):
    keys = {
        "pinned": True,
        "max_running_requests": 4,
        "max_prefill_length": 64,
        "num_tokens": 8192,
        "swa_num_tokens": 160,
    }
    with launched(tmp_path, {"models": [{"name": "m", "model": str(tiny("gemma3")), **keys}]}, free_port()) as (
        process,
        log,
    ):
        assert process.wait(180) == 1
    assert "model 'm': swa_num_tokens is 160; it must be a multiple of the page size 16 from 784" in log()


@pytest.mark.slow
def test_a_pinned_model_with_an_unreadable_tokenizer_ends_it_before_ray_starts(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    (folder / "tokenizer.json").write_text("{}")
    with launched(tmp_path, {"models": [{"model": str(folder), "pinned": True}]}, free_port()) as (process, log):
        assert process.wait(60) == 1
    assert "the tokenizer in" in log() and "Starting Ray" not in log()


def test_a_wrong_key_is_one_message_before_ray_starts(tmp_path):
    with launched(tmp_path, {"models": [{"model": "a/b", "pined": True}]}, free_port()) as (process, log):
        assert process.wait(60) == 2
    (message,) = log().splitlines()
    assert message.startswith("model 'a/b': unknown key 'pined' (did you mean pinned?)")


def test_a_port_in_use_is_refused(tmp_path):
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, launched(tmp_path, {"models": [{"model": "a/b"}]}, taken.getsockname()[1]) as (process, log):
        assert process.wait(60) == 2
    assert "Address already in use" in log()

"""The commands that change a running server, and what `muntin serve` prints."""

import json
import signal

import pytest
import yaml
from pydantic import TypeAdapter
from typer.testing import CliRunner

from cluster import serve_file
from cluster.cli.main import app
from cluster.http.report_shapes import CacheReport, ClusterReport
from tests.support import dashboard
from tests.support.adapters import write_adapter
from tests.support.client import Client, wait_for
from tests.support.launcher import launched, wait_until_ready
from tests.support.models import tokens
from tests.support.ray_cluster import family_of, free_port

ODD_NAME = "a/b c?d#e%2F: é"


def muntin(*arguments, input=None, **env):
    unset = dict.fromkeys(["MUNTIN_URL", "MUNTIN_ADMIN_KEY", "MUNTIN_API_KEYS"])
    return CliRunner().invoke(app, list(map(str, arguments)), env=unset | env, input=input, catch_exceptions=False)


def test_a_model_is_added_printed_kept_by_a_file_and_removed(ray, tiny, tmp_path, monkeypatch):
    args = dashboard.crowded(tiny)
    client = ray.deploy(args)
    url = "--url", client.url
    monkeypatch.chdir(tiny("gpt2").parent)
    added = muntin("add", "--served-model-name", ODD_NAME, "./gpt2", "--num-tokens", "1K", *url)
    try:
        assert (added.stderr, added.stdout) == (f"Checking {ODD_NAME}\n", f"Added {ODD_NAME}. It loads on first use.\n")
        assert "unloaded, added" in muntin("status", *url).stdout
        assert muntin("add", "./gpt2", "--name", ODD_NAME, *url).exit_code == 4

        printed = muntin("config", *url).stdout
        (tmp_path / "live.yaml").write_text(printed)
        live = serve_file.read(tmp_path / "live.yaml")
        assert live.url == client.url and "host:" not in printed
        assert live.config.models[-1].as_written() == {"model": str(tiny("gpt2")), "name": ODD_NAME, "num_tokens": 1024}

        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(args | {"port": ray.port}))
        applied = muntin("apply", tmp_path / "serve.yaml").stdout
        assert applied == f"Nothing has changed.\nkept  {ODD_NAME}, which was added at run time\n"
    finally:
        removed = muntin("remove", ODD_NAME, "--json", *url)
    assert json.loads(removed.stdout) == {"id": ODD_NAME, "object": "model", "deleted": True}
    assert muntin("remove", ODD_NAME, *url).exit_code == 2


def test_an_adapter_is_added_used_printed_and_removed(ray, tiny, tmp_path, monkeypatch):
    client = ray.deploy(dashboard.crowded(tiny))
    url = "--url", client.url
    folder = write_adapter(tiny("llama"), tmp_path / "sql")
    monkeypatch.chdir(tmp_path)
    added = muntin("add", "./sql", "--base-model", dashboard.CHAT, "--name", ODD_NAME, *url)
    try:
        assert added.stdout == f"Added {ODD_NAME} to chat. Clients send its name as the model.\n", added.stderr
        again = "add", folder, "--base-model", dashboard.CHAT, "--name", ODD_NAME, *url
        assert (muntin(*again).exit_code, muntin(*again, "--replace").exit_code) == (4, 0)
        reply = muntin("chat", ODD_NAME, "-m", "Hi", "--max-tokens", 1, "--json", *url)
        assert json.loads(reply.stdout)["model"] == ODD_NAME
        assert f"  adapter     {ODD_NAME}: ready, added, rank 8, " in muntin("status", *url).stdout
        assert "\nadapters  " in muntin("cache", dashboard.CHAT, *url).stdout
        printed = yaml.safe_load(muntin("config", *url).stdout)
        assert printed["models"][-1]["adapters"] == [{"model": str(folder), "name": ODD_NAME}]
    finally:
        removed = muntin("remove", ODD_NAME, *url)
    assert removed.stdout == f"Removed {ODD_NAME}.\n"
    assert client.model(dashboard.CHAT)["adapters"] == []


def test_a_cache_is_handed_to_the_policy_and_fixed_again_and_its_demand_is_shown(ray, tiny):
    client = ray.deploy(dashboard.crowded(tiny))
    chat = dashboard.CHAT, "--url", client.url

    def metric(name, **labels):
        pairs = ",".join(f'{key}="{value}"' for key, value in sorted({"model": dashboard.CHAT, **labels}.items()))
        return client.metric(f"muntin_{name}{{{pairs}}}")

    client.unload(dashboard.HYBRID, dashboard.CHAT)  # The totals are then those of a new replica, alone on its device.
    assert [client.cached(dashboard.CHAT, tokens(40, seed=23)) for _ in range(2)] == [0, 32]
    assert "32 of 80 prompt tokens hit, 0 evicted, 0 preemptions" in muntin("cache", *chat).stdout
    (replica,) = TypeAdapter(CacheReport).validate_python(client.cache(dashboard.CHAT))["replicas"]
    full = {"replica": replica["id"], "pool": "full"}
    assert (metric("cache_prompt_tokens_total", replica=replica["id"]), metric("cache_hit_tokens_total", **full)) == (
        80,
        32,
    )
    assert metric("cache_would_save_tokens", factor=8, **full) == 0
    assert metric("cache_hit_tokens_total", replica=replica["id"], pool="swa") is None
    (device,) = TypeAdapter(ClusterReport).validate_python(client.get("/v1/cluster"))["devices"]
    assert metric("device_model_bytes", device=device["id"], kind="cpu") == device["used_bytes"]
    assert [metric(f"replicas_{name}") for name in ("wanted", "max")] == [1, 1]

    assert muntin("rebuild", *chat, "--elastic", "--num-tokens", "4K").exit_code == 2
    assert "yes: the sizes follow demand" in muntin("rebuild", *chat, "--elastic").stdout
    assert metric("cache_elastic") == 1
    assert "no: the sizes are fixed" in muntin("rebuild", *chat, "--no-elastic").stdout
    assert metric("cache_elastic") == 0


def test_bye_ends_a_chat(ray, tiny):
    url = ray.deploy(dashboard.crowded(tiny)).url
    result = muntin("chat", dashboard.CHAT, "--json", "--max-tokens", 1, input="Hi\n /bye\r\nAgain\n", MUNTIN_URL=url)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 1)


@pytest.mark.slow
def test_a_launched_server_is_quiet_until_something_fails_and_names_the_keys_that_it_needs(tiny, tmp_path):
    port, folder = free_port(), tiny("gpt2")
    chat = {"name": "chat", "model": str(tiny("llama")), "pinned": True, "num_tokens": 8192}
    keys = {"MUNTIN_API_KEYS": "user-secret", "MUNTIN_ADMIN_KEY": "admin-secret"}
    with launched(tmp_path, {"models": [chat]}, port, **keys) as (process, log):
        wait_until_ready(process, log)
        own_words = ("Fetching", "Starting Ray", "Loading.", "Muntin is ready", "  curl")
        foreign = [line for line in log().splitlines() if line and not line.startswith(own_words)]
        assert [line for line in foreign if " INFO " not in line or " muntin -- " not in line] == []

        url = "--url", f"127.0.0.1:{port}"
        hello = "chat", "-m", "Hi", "--max-tokens", 1, *url
        assert "needs its admin key: set MUNTIN_ADMIN_KEY" in muntin("status", *url).stderr
        assert "refused the key from MUNTIN_ADMIN_KEY" in muntin("config", *url, MUNTIN_ADMIN_KEY="x").stderr
        assert "needs an API key: set MUNTIN_API_KEYS" in muntin(*hello).stderr
        assert "refused the key from --api-key" in muntin(*hello, "--api-key", "x", **keys).stderr
        assert muntin(*hello, "--api-key", "user-secret").exit_code == 0

        edited = {"drain_timeout": 60, "models": [chat, {"name": "other", "model": str(folder), "num_tokens": 1024}]}
        (tmp_path / "edited.yaml").write_text(yaml.safe_dump(edited | {"port": port}))
        applied = muntin("apply", tmp_path / "edited.yaml", "--admin-key", "admin-secret")
        assert applied.stdout == "added  other\nset    drain_timeout\n"
        (tmp_path / "live.yaml").write_text(muntin("config", *url, **keys).stdout)
        assert muntin("apply", tmp_path / "live.yaml", **keys).stdout == "Nothing has changed.\n"

        admin = Client(port, authorization="Bearer admin-secret")
        gateway = next(each for each in family_of(process) if "muntin:gateway" in " ".join(each.cmdline()))
        gateway.kill()
        wait_for(lambda: "ServeController" in log())  # Serve warns of the replica that it has lost.
        wait_for(admin.is_healthy)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert "\x1b" not in log() and "secret" not in log()

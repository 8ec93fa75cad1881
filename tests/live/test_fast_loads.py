"""The weight cache and a load's progress, through a real server."""

import json
import os
import pty
import re
import shutil
import subprocess
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import torch
from playwright.sync_api import expect

from tests.support import dashboard, oracle
from tests.support.client import Client, wait_for
from tests.support.folders import edit_weights
from tests.support.launcher import launched, wait_until_ready
from tests.support.mock_hub import mock_hub
from tests.support.models import tokens
from tests.support.ray_cluster import free_port, program
from workers import cpu_info

pytestmark = pytest.mark.skipif(not cpu_info.has_tuned_kernels(), reason="no tuned CPU kernels here")


def mapped_entries(replica):
    maps = psutil.Process(replica["pids"][0]).memory_maps()
    return [Path(each.path) for each in maps if each.path.endswith(".weights")]


def test_replicas_share_an_entry_that_outlasts_them_and_whose_damage_changes_no_reply(ray, tiny):
    folder, prompt = tiny("llama"), tokens(20, seed=1)
    args = {"cpu_devices": 2, "models": [{"name": "m", "model": str(folder), "dtype": "float32", "replicas": 2}]}
    client = ray.deploy_afresh(args)
    first, second = client.load("m")[0]["replicas"]
    (entry,) = mapped_entries(first)
    assert mapped_entries(second) == [entry]

    entry.write_bytes(b"\x55" * entry.stat().st_size)
    oracle.check(folder, prompt, client.complete("m", prompt)["choices"][0]["token_ids"])

    client.unload("m")
    replicas = client.load("m")[0]["replicas"]
    assert [replica["weight_cache"] for replica in replicas] == ["hit", "hit"]
    series = f'muntin_replica_load_seconds{{model="m",replica="{replicas[0]["id"]}",weight_cache="hit"}}'
    assert client.metric(series) == replicas[0]["load_seconds"] > 0

    ray.deploy(args | {"weight_cache": "off"})
    assert client.load("m")[0]["replicas"] == replicas
    client.unload("m")
    assert [(each["weight_cache"], mapped_entries(each)) for each in client.load("m")[0]["replicas"]] == [
        ("off", [])
    ] * 2


def read_until(descriptor, pattern):
    text = ""
    with suppress(OSError):  # the terminal has closed
        while not re.search(pattern, text) and (more := os.read(descriptor, 4096)):
            text += more.decode(errors="replace")
    assert re.search(pattern, text), text


@pytest.mark.slow
def test_a_download_shows_in_the_report_the_commands_the_metrics_and_the_dashboard(tiny, tmp_path):
    folder, port = large_folder(tiny, tmp_path), free_port()
    size = (folder / "model.safetensors").stat().st_size
    client = Client(port)
    halfway = r"downloading, \d+ MiB of \d+ MiB"

    def muntin(*arguments, stderr=subprocess.PIPE):
        command = [program("muntin"), *arguments, "--url", client.url]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=os.environ | {"TERM": "xterm"}
        )

    with mock_hub() as hub:
        repository = hub.add("hub/m", folder)
        repository.flowing.clear()
        args = {"models": [{"name": "m", "model": "hub/m"}]}
        with launched(tmp_path, args, port, HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path / "hub")) as (process, log):
            wait_until_ready(process, log)
            screen, terminal = pty.openpty()
            loads = [muntin("load", "m"), muntin("load", "m", stderr=terminal), muntin("load", "m", "--json")]
            os.close(terminal)
            progress = wait_for(lambda: (now := client.model("m")["progress"]) and now["done_bytes"] and now)
            assert (progress["phase"], progress["total_bytes"]) == ("downloading", size)
            assert progress["done_bytes"] <= size / 2
            assert client.metric('muntin_model_progress_total_bytes{model="m",phase="downloading"}') == size
            assert re.search(halfway, muntin("status").communicate()[0])
            read_until(loads[0].stderr.fileno(), f"(?m)^{halfway}")
            read_until(screen, f"━.*{halfway}")
            with dashboard.opened(client.url) if dashboard.BROWSER else nullcontext() as page:
                if page:
                    expect(page.get_by_role("progressbar", name=re.compile(halfway))).to_be_visible()
                repository.flowing.set()
                read_until(screen, re.escape("\x1b[?25h"))  # The cursor is shown again.
                plain, on_terminal, as_json = (load.communicate() for load in loads)
                if page:
                    expect(page.locator(".facts")).to_contain_text("(weight cache miss)")
                    expect(page.get_by_role("progressbar")).to_be_hidden()
            os.close(screen)
            assert "(weight cache miss)" in plain[0] and "downloading" not in plain[0] + on_terminal[0]
            assert (json.loads(as_json[0])["progress"], as_json[1]) == (None, "")


def large_folder(tiny, root):
    """A tiny model with a tensor that it does not use, since the hub's client writes a file in pieces of 10 MiB."""
    folder = shutil.copytree(tiny("gpt2"), root / "model")
    edit_weights(folder, lambda weights: weights | {"transformer.h.0.attn.bias": torch.zeros(12 << 20)})
    return folder

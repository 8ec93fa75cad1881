"""The dashboard, the command line and the metrics of a running cluster."""

import json
import re
import shutil
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from cluster.cli.main import app
from tests.support import dashboard
from tests.support.client import wait_for
from tests.support.dashboard import CHAT, HYBRID
from tests.support.ray_cluster import ROOT, free_port


@pytest.fixture
def client(ray, tiny):
    return ray.deploy(dashboard.crowded(tiny))


@pytest.fixture
def muntin(client):
    return lambda *arguments, **options: CliRunner().invoke(app, arguments, env={"MUNTIN_URL": client.url}, **options)


@pytest.mark.skipif(not dashboard.BROWSER, reason="chromium is not on PATH")
def test_an_operator_loads_rebuilds_chats_and_sees_an_eviction(ray, tiny):
    client = ray.deploy_afresh(dashboard.crowded(tiny))
    dashboard.operate(client.url)
    assert client.states() == {HYBRID: "unloaded", CHAT: "ready"}


def test_the_command_line_loads_rebuilds_and_reports_by_exit_code(muntin, client):
    assert json.loads(muntin("load", HYBRID, "--json").stdout)["state"] == "ready"
    assert re.search(f"{re.escape(HYBRID)} +ready", muntin("status").stdout)
    revision = client.cache(HYBRID)["revision"]
    assert "nothing has changed" in muntin("rebuild", HYBRID, "--num-swa-pages", "300", "--dry-run").stdout
    assert muntin("rebuild", HYBRID, "--num-swa-pages", "300", "--if-revision", str(revision)).exit_code == 0
    assert re.search(r"window pool +4,800 tokens.*the window pool lowers it", muntin("cache", HYBRID).stdout, re.DOTALL)

    rejected = muntin("rebuild", HYBRID, "--num-tokens", "17", "--json")
    assert (rejected.exit_code, json.loads(rejected.stdout)["status"]) == (2, "rejected")
    assert "multiple of the page size" in rejected.stderr
    assert muntin("rebuild", HYBRID, "--if-revision", str(revision)).exit_code == 4
    assert muntin("rebuild", HYBRID, "--cancel").exit_code == 4
    assert muntin("load", "nothing").exit_code == 2
    assert muntin("status", "--url", f"127.0.0.1:{free_port()}").exit_code == 3
    assert "unloaded" in muntin("unload", HYBRID).stdout


def test_the_command_line_chats_over_several_turns(muntin):
    options = CHAT, "--temperature", "0", "--max-tokens", "30"
    first, second = map(json.loads, muntin("chat", *options, "--json", input="Hello\n\nAgain\n").stdout.splitlines())
    assert second["usage"]["prompt_tokens"] > first["usage"]["prompt_tokens"] + len("Again")
    printed = muntin("chat", *options, "-m", "Hello").stdout
    text = first["choices"][0]["message"]["content"]
    assert printed == re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text) + "\n"


def test_workers_carry_their_names_in_rays_dashboard(client, ray):
    (replica,) = client.load(CHAT)[0]["replicas"]
    name = f"{CHAT} {replica['id']} rank 0"
    task = wait_for(lambda: ray.running_tasks().get(name), pause=0.5)
    assert task["worker_pid"] == replica["pids"][0]


def samples(client):
    families = text_string_to_metric_families(client.http.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_metrics_count_what_clients_saw(client):
    client.load(HYBRID)
    before = samples(client)
    client.complete(HYBRID, [9] * 40, 7)
    client.stream(HYBRID, [9] * 40, 11).finish()
    assert client.http.post("/v1/completions", json={"model": HYBRID, "prompt": []}).status_code == 400
    abandoned = client.stream(HYBRID, [8], 4000).begun()
    abandoned.hang_up = True
    after = wait_for(lambda: (now := samples(client))["muntin_requests_in_flight", HYBRID] == 0 and now)

    def rise(name, *labels):
        return after[f"muntin_{name}", HYBRID, *labels] - before[f"muntin_{name}", HYBRID, *labels]

    assert [rise("requests_total", outcome) for outcome in ("length", "refused", "cancelled", "failed")] == [2, 1, 1, 0]
    assert (rise("prompt_tokens_total"), rise("cached_tokens_total")) == (81, 32)
    assert (rise("time_to_first_token_seconds_count"), rise("request_duration_seconds_count")) == (3, 2)
    assert 7 + 11 + len(abandoned.tokens) <= rise("generated_tokens_total") < 4000
    phases = [f"request_{phase}_time_seconds" for phase in ("load", "queue", "prefill", "decode")]
    assert [rise(f"{name}_count") for name in (*phases, "request_time_per_output_token_seconds")] == [2] * 5
    assert all(rise(f"{name}_sum") > 0 for name in phases)
    assert sum(rise(f"{name}_sum") for name in phases) <= rise("request_duration_seconds_sum") + 1e-6
    in_flight, *speeds, _, _ = client.model(HYBRID)["traffic"].values()
    assert in_flight == 0 and len(speeds) == 3 and min(speeds) > 0
    history = client.get("/dashboard/data")["history"][HYBRID]
    assert sum(bucket.get("decode_tokens", 0) for bucket in history) >= 6 + 10
    pages = sum(value for key, value in after.items() if key[0] == "muntin_cache_pages" and "swa" in key)
    assert pages == client.cache(HYBRID)["geometry"]["num_swa_pages"]


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on PATH")
def test_prometheus_knows_every_metric_of_the_board_and_the_alerts(client, ray, tmp_path):
    client.complete(HYBRID, [1])
    board, alerts = (
        (ROOT / "deploy/grafana.json").read_text(),
        yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text()),
    )
    queries = [json.loads(text) for text in re.findall(r'"expr": ("(?:[^"\\]|\\.)*")', board)]
    queries += [rule["expr"] for group in alerts["groups"] for rule in group["rules"]]
    job = {"job_name": "muntin", "static_configs": [{"targets": [f"127.0.0.1:{ray.port}"]}]}
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump(
            {
                "global": {"scrape_interval": "2s"},
                "scrape_configs": [job],
                "rule_files": [str(ROOT / "deploy/alerts.yaml")],
            }
        )
    )
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=config.yaml", f"--web.listen-address={address}"]
    prometheus = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)

    def known():
        try:
            names = httpx.get(f"http://{address}/api/v1/label/__name__/values").json()["data"]
        except (httpx.TransportError, ValueError):
            assert prometheus.poll() is None, "Prometheus refuses its configuration or the rules"
            return None
        return "muntin_cache_pages" in names and set(names)

    try:
        names = wait_for(known, pause=0.25)
        assert len(queries) > 10
        for query in queries:
            # No model here offloads, so `test_offload_views.py` checks those names.
            assert set(re.findall(r"muntin_(?!moe_cache|hisparse)\w+", query)) <= names, query
            plain = re.sub(r"\$\{?\w+\}?", ".*", re.sub(r"\[\$\w+\]", "[1m]", query))  # Grafana's variables
            assert httpx.get(f"http://{address}/api/v1/query", params={"query": plain}).json()["status"] == "success"
    finally:
        prometheus.kill()
        prometheus.wait()

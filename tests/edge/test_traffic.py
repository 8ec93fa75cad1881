"""The gateways' metrics: their text, and their sums across gateways."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from starlette.testclient import TestClient

from cluster.config import parse
from cluster.errors import ApiError
from cluster.http import metrics, traffic_view
from cluster.http.application import GatewayApplication
from cluster.http.traffic import LATENCY_BOUNDS_SECONDS, TrafficMonitor
from cluster.http.traffic_view import TrafficView
from cluster.tallies import ABSENT_SECONDS, ClusterTraffic, GatewayRoster
from tests.support.gateway import Handle

AWKWARD = 'a "model", \\n {é}\\'


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *sorted(each.labels.items())): each.value for family in families for each in family.samples}


def test_a_histogram_is_written_as_prometheus_client_writes_it():
    monitor, registry = TrafficMonitor(), prometheus_client.CollectorRegistry()
    name = "request_duration_seconds"
    oracle = prometheus_client.Histogram(
        f"muntin_{name}", "", ["model"], registry=registry, buckets=LATENCY_BOUNDS_SECONDS
    )
    for seconds in (0, 0.01, 0.011, 1, 7, 600, 601):
        monitor._record_latency(AWKWARD, name, seconds)
        oracle.labels(AWKWARD).observe(seconds)
    text = metrics.write([AWKWARD], gateways=1, traffic=ClusterTraffic(monitor.tallies, []), overview=None)
    expected = [
        line for line in prometheus_client.generate_latest(registry).decode().splitlines() if "_created" not in line
    ]
    assert len(expected) == 20 and set(expected[1:]) <= set(text.splitlines())


class Controller:
    """The controller's part in the gateways' figures, under a clock that the test sets."""

    def __init__(self):
        self.roster, self.now, self.is_up = GatewayRoster(), 0, True

    async def call(self, method, *arguments):
        if not self.is_up:
            raise ApiError(503, "controller_unavailable", "There is none.")
        if method == "report_traffic":
            return self.roster.report(*arguments, now=self.now)
        if method == "traffic":
            return self.roster.traffic(self.now, *arguments)
        return {"nodes": [], "devices": [], "models": [], "event_counts": {}}


def test_every_gateway_reports_the_sums_of_all_and_they_do_not_fall_when_one_dies(monkeypatch):
    monkeypatch.setenv("MUNTIN_ADMIN_KEY", "admin")
    config, controller = parse({"models": [{"model": "m"}], "gateways": 2}), Controller()
    one, two = (
        TestClient(GatewayApplication(config, {"m": Handle()}, controller, TrafficView(2, controller)).asgi)
        for _ in "12"
    )

    def scrape(gateway):
        found = samples(gateway.get("/metrics").text)
        requests = found.get(("muntin_requests_total", ("model", "m"), ("outcome", "stop")))
        return SimpleNamespace(requests=requests, ready=found.get(("muntin_gateways_ready",)))

    for gateway in (one, two, two):
        gateway.post("/v1/completions", json={"model": "m", "prompt": "Hi"})
    scrape(one)
    assert scrape(two) == scrape(one) == SimpleNamespace(requests=3, ready=2)

    controller.now += ABSENT_SECONDS
    assert scrape(one) == SimpleNamespace(requests=3, ready=1)
    data = one.get("/dashboard/data", headers={"x-api-key": "admin"}).json()
    assert data["gateways"] == {"ready": 1, "configured": 2}
    assert sum(map(Counter, data["history"]["m"]), Counter())["generated_tokens"] == 3

    controller.is_up = False  # One gateway's own count would read as a reset.
    assert scrape(one) == SimpleNamespace(requests=None, ready=None)


def test_a_gateway_goes_on_reporting_after_any_failure_of_a_call(monkeypatch):
    async def scenario():
        failures, reported = [RayError(), ApiError(503, "controller_unavailable", "There is none.")], asyncio.Event()

        async def call(*_):
            if failures:
                raise failures.pop()
            reported.set()

        reporting = asyncio.create_task(TrafficView(2, SimpleNamespace(call=call))._keep_reporting())
        await asyncio.wait_for(reported.wait(), 30)
        assert not reporting.done()

    monkeypatch.setattr(traffic_view, "REPORT_SECONDS", 0)
    asyncio.run(scenario())

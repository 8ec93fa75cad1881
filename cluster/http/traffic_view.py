"""Gives any gateway the traffic of them all. Where there are several, the controller adds up their tallies."""

import asyncio
import secrets
from contextlib import suppress

from ray.exceptions import RayError

from cluster.controller_link import ControllerLink
from cluster.errors import ApiError
from cluster.http.traffic import TrafficMonitor
from cluster.quota import Quota
from cluster.serving import limits
from cluster.signals import background
from cluster.tallies import REPORT_SECONDS, ClusterTraffic, GatewayLoad, Tallies

LAST_REPORT_SECONDS = 5.0


class TrafficView:
    """Owns this gateway's `monitor` and `body_budget`, and reports on both."""

    def __init__(self, gateways: int, controller: ControllerLink) -> None:
        self.gateways = gateways
        self.is_ready = True
        self.monitor = TrafficMonitor()
        self.body_budget = Quota(limits.BODY_BYTES_IN_FLIGHT)
        self._controller = controller
        self._id = secrets.token_hex(8)
        self._reporting: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self.gateways > 1:
            self._reporting = background(self._keep_reporting())

    async def stop(self) -> None:
        """Send the last report, so that no request goes uncounted."""
        if self._reporting:
            self._reporting.cancel()
            with suppress(TimeoutError, ApiError):
                await asyncio.wait_for(self._report(), LAST_REPORT_SECONDS)

    async def read(self, with_history: bool) -> ClusterTraffic:
        """Return the cluster's traffic. That of the other gateways is up to `REPORT_SECONDS` old."""
        if self.gateways == 1:
            return ClusterTraffic(self.monitor.tallies, loads=[self._load()])
        await self._report()
        traffic: ClusterTraffic = await self._controller.call("traffic", with_history)
        return traffic

    def count_gateways(self, traffic: ClusterTraffic) -> dict[str, int]:
        """Return the `gateways` field of a cluster report."""
        return {"ready": traffic.gateways_ready, "configured": self.gateways}

    def _load(self) -> GatewayLoad:
        return GatewayLoad(
            requests=+self.monitor.in_flight,
            body_bytes=self.body_budget.taken,
            is_ready=self.is_ready,
            keys_file_ok=self.monitor.keys_file_ok,
        )

    async def _keep_reporting(self) -> None:
        while True:
            with suppress(ApiError, RayError):
                await self._report()
            await asyncio.sleep(REPORT_SECONDS)

    async def _report(self) -> None:
        """Send what has been counted since the last report. It is lost only with a controller, as the totals are."""
        increase = self.monitor.tallies
        self.monitor.tallies = Tallies()
        await asyncio.shield(background(self._controller.call("report_traffic", self._id, increase, self._load())))

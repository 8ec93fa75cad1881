"""Keeps one agent on every node with a device, enters its reports and orders in the fleet, and fences a silent one.

No caller waits for an order. Each node has its own queue, so a stuck agent holds up only itself.
"""

import asyncio
import logging
from collections.abc import Callable, Collection
from itertools import count

from cluster.adapter_state import OrderNumber
from cluster.config import ClusterConfig
from cluster.control.agent_link import CHECK_SECONDS, GREETING_CHECKS, AgentLink
from cluster.control.fleet import Fleet
from cluster.control.orders import NodeOrder, StartOrder, StopOrder, as_ordered
from cluster.control.runtime import ActorGone, Census, ClusterRuntime
from cluster.errors import cause_of
from cluster.hub import ModelSource
from cluster.node.devices import DeviceSettings
from cluster.state import AgentSettings, GroupSpec, GroupState, Heartbeat, NodeReport, NodeState, Timeouts

logger = logging.getLogger("muntin")

NEW_STRAGGLER_CHECKS = 10
ADOPTED_STRAGGLER_CHECKS = 2
"""When all agents start together, or a restarted controller adopts them, this long is left for the last to report."""


class NodeLost(Exception):
    """A node's agent has gone."""


class Nodes:
    """The links to all node agents. It is each link's `LinkListener`."""

    def __init__(
        self,
        fleet: Fleet,
        runtime: ClusterRuntime,
        epoch: int,
        changed: Callable[[], None],
        started: Callable[[GroupSpec], None],
    ) -> None:
        """`changed` is called after any change that a plan could depend on, and `started` when a node takes a group."""
        self._fleet = fleet
        self._runtime = runtime
        self._epoch = epoch
        self._serials = count(1)
        self._changed = changed
        self._started = started
        self._links: dict[str, AgentLink] = {}
        self._settings = _agent_settings(fleet.config)
        self._devices: DeviceSettings | None = None  # as of the last survey
        self._demand: list[dict[str, float]] | None = None
        self._expected_for: dict[str, int] = {}  # the checks that are left for each of the fleet's `expected`
        self._stragglers: set[str] = set()  # nodes that began together with all others, and have not reported
        self._straggler_checks = 0
        self._confirmed: set[StartOrder] = set()  # unanswered starts that a report has shown already
        self._refreshed_at: dict[str, float] = {}

    @property
    def settled(self) -> bool:
        """Whether the nodes that were there at the start have had their time to report. No later node unsettles it."""
        return self._devices == _device_settings(self._fleet.config) and not self._stragglers

    def configure(self) -> None:
        """Pass the fleet's new configuration on to the agents. New device settings take effect at the next survey."""
        former = self._settings
        self._settings = _agent_settings(self._fleet.config)
        if former != self._settings:
            for link in self._links.values():
                link.reconfigure()

    async def survey(self) -> None:
        """Start and drop agents to match Ray's list of nodes and the configuration."""
        census = await self._runtime.census()
        devices = _device_settings(self._fleet.config)
        is_fresh_start = devices != self._devices
        gone = (self._links.keys() | self._fleet.unheard) - census.has_gpus.keys()
        due = [node for node in census.has_gpus if is_fresh_start or node not in self._links]
        self._devices = devices
        for node in gone:
            self._drop(node, "its node is gone")
            self._runtime.forget_node(node)
        for node in due:
            if node in self._links:
                self._drop(node, "its node's devices were reconfigured")
            self._connect(node, NodeState.JOINING)
        if is_fresh_start:
            self._stragglers = set(due)
            self._straggler_checks = 0
        if self._note_gpus(census) or is_fresh_start or gone or due:
            self._changed()

    def check(self) -> None:
        """Count one check against every agent, and fence those that have been silent for too long."""
        fleet = self._fleet
        for node, link in list(self._links.items()):
            if fault := link.check():
                self._fence(node, fault)
            elif link.is_lagging and node not in fleet.troubled:
                fleet.troubled[node] = NodeState.LAGGING
                self._changed()
        for node in list(self._expected_for):
            self._expected_for[node] -= 1
            if not self._expected_for[node]:
                self._stop_expecting(node)
                self._changed()
        if self._stragglers and fleet.nodes:
            self._straggler_checks += 1
            are_adopted = all(self._links[node].is_adopted for node in self._stragglers)
            if self._straggler_checks > (ADOPTED_STRAGGLER_CHECKS if are_adopted else NEW_STRAGGLER_CHECKS):
                self._stragglers.clear()
                self._changed()

    def order(self, order: NodeOrder) -> None:
        """Queue an order for its node, and enter it in the ledger at once. A stop that is queued already is dropped."""
        link = self._links[order.spec.node]
        stops = [(each.spec.id, each.leave) for each in link.orders if isinstance(each, StopOrder)]
        if isinstance(order, StopOrder) and (order.spec.id, order.leave) in stops:
            return
        if isinstance(order, StartOrder) and order.victims:
            self._fleet.contested |= {(link.node, device) for device in order.spec.devices}
        link.send(order)
        self._enter(link)

    def next_number(self) -> OrderNumber:
        return OrderNumber(epoch=self._epoch, serial=next(self._serials))

    async def refresh(self, nodes: Collection[str], seconds: float) -> None:
        """Have these nodes report their usage of this moment. None is waited for beyond `seconds`, or twice."""
        now = self._runtime.now()
        links = [self._links[node] for node in nodes if node in self._links]
        self._refreshed_at |= {link.node: now for link in links}
        if calls := [call for link in links if (call := link.refresh(seconds))]:
            await asyncio.wait(calls, timeout=seconds)

    def least_refreshed(self, most: int, among: Collection[str] | None = None) -> list[str]:
        """List the nodes that were refreshed longest ago: `among` some, or of all in use, any with a load first."""
        if among is not None:
            return sorted(among, key=lambda node: (self._refreshed_at.get(node, 0.0), node))[:most]
        fleet = self._fleet
        loading = {model.download.node for model in fleet.models.values() if model.download}
        loading |= {group.spec.node for group in fleet.all_groups() if group.state is GroupState.LOADING}
        in_use = [report.node for report in fleet.nodes.values() if report.groups or report.node in loading]
        return sorted(in_use, key=lambda node: (node not in loading, self._refreshed_at.get(node, 0.0)))[:most]

    async def fetch(self, node: str, source: ModelSource) -> ModelSource:
        """Have a node download a model. Its agent detects a stall, and the wait ends if the agent is fenced."""
        if node not in self._fleet.nodes:
            raise NodeLost
        call = self._links[node].call("fetch", source)
        try:
            await asyncio.wait([call])
            if call.cancelled():
                raise NodeLost
            fetched: ModelSource = call.result()
        except ActorGone as error:
            raise NodeLost from error
        finally:
            call.cancel()
        return fetched

    def demand(self, bundles: list[dict[str, float]]) -> None:
        """Ask Ray's autoscaler for a cluster that could hold all of `bundles` at once."""
        if bundles != self._demand and (bundles or self._demand):
            self._runtime.request_resources(bundles)
        self._demand = bundles

    def dismiss(self) -> None:
        self.demand([])
        for node in list(self._links):
            self._drop(node, "the application was deleted")

    def reported(self, link: AgentLink, news: NodeReport | Heartbeat) -> None:
        """Take in what an agent has sent, unless it is out of date. Usage alone causes no plan and wakes nobody."""
        fleet = self._fleet
        before = fleet.nodes.version, fleet.events_recorded
        was = fleet.troubled.pop(link.node, None)
        if was is NodeState.SILENT:
            fleet.record(self._runtime.now(), "rejoined", None, f"node {link.node[:8]} has a new agent")
        self._stop_expecting(link.node)
        if link.report is None or news.serial > link.report.serial:
            if isinstance(news, Heartbeat):
                assert link.report
                news = news.applied_to(link.report)
            link.report = news
            self._enter(link)
        if was or (fleet.nodes.version, fleet.events_recorded) != before:
            self._changed()

    def answered(self, link: AgentLink, order: NodeOrder, error: Exception | None) -> None:
        """Retire an order. A start that no report has shown by now was refused."""
        link.orders.remove(order)
        if isinstance(order, StartOrder):
            self._retire(order)
            if error and (model := self._fleet.models.get(order.spec.model)):
                self._enter(link)
                self._fleet.fail(model, cause_of(error), self._runtime.now())
        elif error:
            deed = "stop" if isinstance(order, StopOrder) else "change the adapters of"
            self._fence(link.node, f"could not {deed} {order.spec.id}: {cause_of(error)}")
            return
        self._enter(link)
        self._changed()

    def died(self, link: AgentLink, cause: str) -> None:
        if self._links.get(link.node) is link:
            if link.report is None:
                logger.warning("The agent of node %s could not start: %s", link.node[:8], cause)
            is_silent = self._fleet.troubled.get(link.node) is NodeState.SILENT
            self._replace(link.node, "its node agent died", NodeState.SILENT if is_silent else NodeState.JOINING)

    def _enter(self, link: AgentLink) -> None:
        """Put a node's report into the fleet, as it will be once the node has taken its orders."""
        report = link.report
        assert report
        now = self._runtime.now()
        starts = [order for order in link.orders if isinstance(order, StartOrder) and order not in self._confirmed]
        shown = {group.spec.id for group in (*report.groups, *(ending.group for ending in report.endings))}
        taken = [order for order in starts if order.spec.id in shown]
        for order in taken:
            self._confirmed.add(order)
            self._fleet.placed(order.spec, order.victims, order.why, now)
        self._fleet.update_node(as_ordered(report, [each for each in link.orders if each not in self._confirmed]), now)
        for order in taken:
            self._started(order.spec)

    def _retire(self, order: StartOrder) -> None:
        self._confirmed.discard(order)
        if order.victims:
            self._fleet.contested -= {(order.spec.node, device) for device in order.spec.devices}

    def _fence(self, node: str, fault: str) -> None:
        """Name a silent agent and replace it. Its devices come back once the new agent has ended all its processes."""
        if self._fleet.troubled.get(node) is not NodeState.SILENT:
            message = f"the agent of node {node[:8]} {fault}, and is being replaced"
            self._fleet.record(self._runtime.now(), "silent", None, message)
        self._replace(node, "its node agent stopped answering", NodeState.SILENT)

    def _replace(self, node: str, cause: str, state: NodeState) -> None:
        has_reported = self._links[node].report is not None or self._links[node].is_adopted
        checks_left = GREETING_CHECKS if has_reported else self._expected_for.get(node, 0)
        is_straggler = node in self._stragglers and state is NodeState.JOINING and checks_left > 0
        self._drop(node, cause)
        self._connect(node, state, expected_for=checks_left, delay=0.0 if has_reported else 2 * CHECK_SECONDS)
        if is_straggler:
            self._stragglers.add(node)
        self._changed()

    def _connect(self, node: str, state: NodeState, expected_for: int = GREETING_CHECKS, delay: float = 0.0) -> None:
        assert self._devices
        self._links[node] = AgentLink(
            node=node,
            devices=self._devices,
            settings=lambda: self._settings,
            epoch=self._epoch,
            runtime=self._runtime,
            listener=self,
            delay=delay,
        )
        self._fleet.troubled[node] = state
        if expected_for:
            self._expected_for[node] = expected_for
            self._fleet.expected.add(node)

    def _drop(self, node: str, cause: str) -> None:
        if link := self._links.pop(node, None):
            link.close()
            for order in link.orders:
                if isinstance(order, StartOrder):
                    self._retire(order)
        self._stop_expecting(node)
        self._refreshed_at.pop(node, None)
        self._fleet.troubled.pop(node, None)
        self._fleet.lose_node(node, cause, self._runtime.now())

    def _stop_expecting(self, node: str) -> None:
        self._expected_for.pop(node, None)
        self._fleet.expected.discard(node)
        self._stragglers.discard(node)

    def _note_gpus(self, census: Census) -> bool:
        """Keep `device: auto` on GPUs even while their agents are away. Return whether anything has changed."""
        fleet = self._fleet
        gpu_nodes = {node for node, has_gpus in census.has_gpus.items() if has_gpus}
        if (gpu_nodes, census.can_grow_gpus) == (fleet.gpu_nodes, fleet.can_grow_gpus):
            return False
        fleet.gpu_nodes = gpu_nodes
        fleet.can_grow_gpus = census.can_grow_gpus
        fleet.resized()
        return True


def _device_settings(config: ClusterConfig) -> DeviceSettings:
    return DeviceSettings(cpu_devices=config.cpu_devices, cpu_device_memory=config.cpu_device_memory)


def _agent_settings(config: ClusterConfig) -> AgentSettings:
    spares = max(model.tensor_parallel_size for model in config.models)
    tiers = {model.fingerprint: model.most_replicas for model in config.models if model.host_cache}
    timeouts = Timeouts(load=config.load_timeout, drain=config.drain_timeout, hang=config.hang_timeout)
    return AgentSettings(timeouts=timeouts, spares=spares, tiers=tiers, weight_cache_bytes=config.weight_cache or 0)

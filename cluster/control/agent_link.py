"""The controller's line to one node agent: it takes its reports, sends its orders in turn, and notices silence."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from cluster.control.orders import AdapterOrder, NodeOrder, StartOrder
from cluster.control.runtime import ActorGone, ClusterRuntime, NoAnswer
from cluster.node.devices import DeviceSettings
from cluster.signals import background
from cluster.state import AgentSettings, Heartbeat, NodeReport

CHECK_SECONDS = 1.0
"""Silence is counted in checks and not by the clock, so that a pause of the controller is held against nobody."""

LAGGING_CHECKS = 2
LEAST_PATIENCE_CHECKS = 5
"""A busy machine can hold up an agent for a few seconds, so a shorter `hang_timeout` does not apply to it."""

GREETING_CHECKS = 60
"""The extra time that a new agent has to start, to end what its predecessor left, and to report."""

ORDER_CHECKS = 120
"""The time that an agent has to take one order, even if it answers other calls."""

LONGEST_HEARTBEAT_SECONDS = 5.0
RESEND_SECONDS = 10.0


class LinkListener(Protocol):
    def reported(self, link: "AgentLink", news: NodeReport | Heartbeat) -> None: ...

    def answered(self, link: "AgentLink", order: NodeOrder, error: Exception | None) -> None: ...

    def died(self, link: "AgentLink", cause: str) -> None: ...


class AgentLink:
    """Each order is repeated until it is answered or the link is closed, so that its outcome is never in doubt."""

    def __init__(
        self,
        node: str,
        devices: DeviceSettings,
        settings: Callable[[], AgentSettings],
        epoch: int,
        runtime: ClusterRuntime,
        listener: LinkListener,
        delay: float = 0.0,
    ) -> None:
        self.node = node
        self._devices = devices
        self.report: NodeReport | None = None  # the latest, without the orders that are under way
        self.orders: list[NodeOrder] = []  # oldest first
        self.is_adopted = False  # the agent was running already
        self._settings = settings
        self._epoch = epoch
        self._runtime = runtime
        self._listener = listener
        self._agent: Any = None
        self._has_orders = asyncio.Event()
        self._overdue = -GREETING_CHECKS  # checks since an answer was due
        self._order_checks = 0
        self._is_alive = False  # it has answered some call
        self._asked_at: float | None = None  # of the first refresh since the last answer
        self._tasks: set[asyncio.Task[Any]] = set()
        self._spawn(self._listen(delay))

    @property
    def is_lagging(self) -> bool:
        return self._overdue >= LAGGING_CHECKS

    def check(self) -> str | None:
        """Count one check, and say how the agent has failed if it must now be fenced."""
        self._overdue += 1
        self._order_checks += bool(self.orders)
        if self._overdue > self._patience:
            return f"has not answered for {self._patience * CHECK_SECONDS:g} s" if self.report else "has not reported"
        if self._order_checks > ORDER_CHECKS + self._patience:
            return f"has not taken an order for {(ORDER_CHECKS + self._patience) * CHECK_SECONDS:g} s"
        if self.is_lagging:  # One lost answer must not pass for silence.
            if self.report:
                self._spawn(self._refresh(self.report.serial))
            elif self.is_adopted and not self._is_alive:
                self._spawn(self._ping())
        return None

    def send(self, order: NodeOrder) -> None:
        self.orders.append(order)
        self._has_orders.set()
        self._expect_answer()

    def reconfigure(self) -> None:
        """Tell the agent that its settings have changed."""
        if self.report:  # Otherwise the greeting tells it.
            self._spawn(self._reconfigure())

    def refresh(self, seconds: float) -> asyncio.Task[None] | None:
        """Ask for the usage of this moment, unless the agent has been keeping others waiting for `seconds` already."""
        now = asyncio.get_running_loop().time()
        if self.report is None or self.is_lagging or (self._asked_at is not None and now >= self._asked_at + seconds):
            return None
        self._asked_at = now if self._asked_at is None else self._asked_at
        self._expect_answer()
        return self._spawn(self._refresh(self.report.serial))

    def call(self, method: str, *arguments: object) -> asyncio.Task[Any]:
        """Start a call that may take any time. It is repeated until it is answered, or the link closes."""
        self.refresh(CHECK_SECONDS)  # Otherwise it could take a heartbeat to notice that the agent is stuck.
        task = asyncio.ensure_future(self._insist(method, *arguments))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        """Stop all calls, and have the agent ended."""
        for task in self._tasks:
            task.cancel()
        if self._agent is not None:
            self._runtime.kill(self._agent)

    @property
    def _patience(self) -> int:
        return max(LEAST_PATIENCE_CHECKS, math.ceil(self._settings().timeouts.hang / CHECK_SECONDS))

    @property
    def _heartbeat_seconds(self) -> float:
        return min(self._patience * CHECK_SECONDS / 2, LONGEST_HEARTBEAT_SECONDS)

    @property
    def _resend_seconds(self) -> float:
        return max(RESEND_SECONDS, self._patience * CHECK_SECONDS)

    def _expect_answer(self) -> None:
        self._overdue = max(self._overdue, 0)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = background(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _listen(self, delay: float) -> None:
        """Reach the agent, and take its reports as they come until it dies."""
        await asyncio.sleep(delay)
        try:
            await self._greet()
            self._spawn(self._deliver())
            await self._configure()
            while self.report:
                self._accept(await self._insist("watch", self.report.serial, self._heartbeat_seconds))
        except ActorGone as error:
            self._listener.died(self, str(error))

    async def _greet(self) -> None:
        while self._agent is None:
            try:
                self._agent, is_new = await self._runtime.agent(self.node, self._settings(), self._devices)
                self.is_adopted = not is_new
            except TimeoutError:
                continue
        if self.is_adopted:
            self._expect_answer()

    async def _ping(self) -> None:
        """Find out whether an adopted agent runs. Its first report may be slow, as it waits for any claim."""
        with suppress(ActorGone, NoAnswer, TimeoutError):
            async with asyncio.timeout(self._resend_seconds):
                await self._runtime.call(self._agent, "ping")
            if not self._is_alive:
                self._is_alive = True
                self._overdue = -GREETING_CHECKS

    async def _configure(self) -> None:
        """Send the settings, and send them again if they have changed in the meantime."""
        told = None
        while told != self._settings():
            told = self._settings()
            self._accept(await self._insist("configure", told, self._epoch))

    async def _reconfigure(self) -> None:
        with suppress(ActorGone):  # `_listen` finds that out too.
            await self._configure()

    async def _deliver(self) -> None:
        while True:
            while not self.orders:
                self._has_orders.clear()
                await self._has_orders.wait()
            order = self.orders[0]
            arguments: tuple[Any, ...]
            if isinstance(order, StartOrder):
                arguments = ("start", order.spec, tuple(victim.group for victim in order.victims), self._epoch)
            elif isinstance(order, AdapterOrder):
                arguments = ("set_adapters", order.spec.id, order.load, order.number)
            else:
                arguments = ("stop", order.spec.id, order.leave)
            error = None
            try:
                self._accept(await self._insist(*arguments))
            except ActorGone as gone:
                self._listener.died(self, str(gone))
                return
            except Exception as raised:
                error = raised
            self._order_checks = 0
            self._listener.answered(self, order, error)

    async def _refresh(self, seen: int) -> None:
        with suppress(ActorGone, NoAnswer, TimeoutError):
            async with asyncio.timeout(self._resend_seconds):
                self._accept(await self._runtime.call(self._agent, "refresh", seen))

    async def _insist(self, method: str, *arguments: object) -> Any:
        """Repeat a call until it is answered. `check` sets the limit: an agent that never answers is fenced."""
        while True:
            try:
                async with asyncio.timeout(self._resend_seconds) as limit:
                    return await self._runtime.call(self._agent, method, *arguments)
            except NoAnswer:
                await asyncio.sleep(CHECK_SECONDS / 4)
            except TimeoutError:
                if not limit.expired():  # The agent raised it.
                    raise

    def _accept(self, news: NodeReport | Heartbeat) -> None:
        self._overdue = -math.ceil(self._heartbeat_seconds / CHECK_SECONDS)
        self._asked_at = None
        self._is_alive = True
        self._listener.reported(self, news)

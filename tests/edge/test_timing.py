"""Where a request's time goes, from scripted groups through the real deployment and gateway, in virtual time."""

import asyncio
import logging
import re
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from cluster.config import ModelConfig, parse
from cluster.http import traffic
from cluster.http.models import CallTarget, ModelHandles
from cluster.http.timeline import RequestTimeline
from cluster.http.traffic import TrafficMonitor
from cluster.http.traffic_reports import model_traffic
from cluster.serving import reply as replies
from cluster.serving import timing
from cluster.serving.calls import Sender
from cluster.serving.connection import GroupConnection, GroupLost
from cluster.serving.messages import Delta, Generation, KeepAlive
from cluster.serving.model import ServedModel
from cluster.serving.replicas import Replicas
from cluster.serving.reply import Reply
from cluster.serving.timing import ReplyTiming, RequestPhase, no_seconds
from cluster.state import Route, Routes
from cluster.tallies import ClusterTraffic, GatewayLoad, Tallies
from tests.support import virtual_time
from tests.support.parsers import write_tokenizer
from workers.messages import FinishReason, PastEvent, RequestOutput, SchedulerEvent
from workers.model.weights_identity import WeightsIdentity
from workers.rpc.client import PeerLost

WEIGHTS = WeightsIdentity("same", "here", "v")
PHASES = ("load", "queue", "prefill", "decode")

streamed_or_not = pytest.mark.parametrize("stream", [True, False])


def now():
    return asyncio.get_running_loop().time()


def output(tokens=(), finish=None, events=()):
    return RequestOutput("", list(tokens), [], 0, finish, events=events)


def stay(queue=0, prefill=1, per_token=0.5, preempted_for=0, dies_after=None):
    """Script a choice's stay on one group. A group that dies is silent for 10 s first."""

    async def outputs(request):
        await asyncio.sleep(queue + prefill / 2)  # The news leaves after the first of two chunks.
        yield output(events=(PastEvent(SchedulerEvent.SCHEDULED, prefill / 2),))
        await asyncio.sleep(prefill / 2)
        for count in range(len(request.generated) + 1, request.max_tokens + 1):
            yield output([5], FinishReason.LENGTH if count == request.max_tokens else None)
            if count == dies_after:
                await asyncio.sleep(10)
                raise GroupLost
            if count == 2 and preempted_for:
                yield output(events=(PastEvent(SchedulerEvent.PREEMPTED, 0),))
                await asyncio.sleep(preempted_for)
            if count < request.max_tokens:
                await asyncio.sleep(per_token)

    return outputs


class Server:
    """Stands in for the controller, the groups and the connections between the real parts."""

    def __init__(self, model, caplog):
        self.model, self.caplog = model, caplog
        self.stays = []
        self.load_seconds = self.tokenizer_seconds = self.groups = self.deployments_back_at = 0
        self.deployment_lives = []  # in seconds; each takes 25 s to replace
        self.monitor = TrafficMonitor()
        self.replicas = None

    async def call(self, method, *arguments):
        if method == "watch":
            await asyncio.Event().wait()
        await asyncio.sleep(self.load_seconds)
        self.groups += 1
        return Routes((Route(f"g{self.groups}", None, 8),))

    async def connect(self, seconds):
        await asyncio.sleep(min(seconds, max(0, self.deployments_back_at - now())))
        return now() >= self.deployments_back_at

    async def stream(self, message):
        generation, progress = message.call
        dies_at = now() + self.deployment_lives.pop(0) if self.deployment_lives else None
        await asyncio.sleep(self.tokenizer_seconds)
        self.replicas = self.replicas or Replicas(ModelConfig(model="m"), self)
        reply = Reply(self.model, generation, self.model._build_tasks(generation))
        if progress:
            reply.catch_up(progress)
        async with aclosing(reply.run(self.replicas)) as items:
            while True:
                try:
                    async with asyncio.timeout_at(dies_at):
                        item = await anext(items)
                except TimeoutError:
                    self.deployments_back_at = now() + 25
                    raise PeerLost from None
                yield item

    async def ask(self, monitor=None, prompts=([1, 2],), max_tokens=11, **fields):
        """Return the items that the client gets."""
        generation = Generation(prompts, max_tokens=max_tokens, ignore_eos=True, **fields)
        handles = ModelHandles(parse({"models": [{"model": "m"}]}), {"m": self}, on_resume=lambda model: None)
        items = (monitor or self.monitor).observe(
            handles.generate(CallTarget("m"), generation, Sender()), "id", CallTarget("m"), ignored=()
        )
        return [item async for item in items]

    def run(self, patience=None, **fields):
        """Make one request, and return the figures of its log line. Its parts must add up to the whole."""

        async def scenario():
            asking = asyncio.create_task(self.ask(**fields))
            await asyncio.wait([asking], timeout=patience)
            self.items = asking.result() if asking.done() else None

        virtual_time.run(scenario())
        line = self.caplog.messages[-1]
        figures = {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", line)}
        assert sum(figures[phase] for phase in PHASES) == pytest.approx(figures["seconds"], abs=0.003)
        return SimpleNamespace(**figures, parts=pytest.approx([figures[phase] for phase in PHASES], abs=0.003))

    def speed(self, *monitors):
        tallies = Tallies()
        for monitor in monitors:
            tallies.add(monitor.tallies)
        loads = [GatewayLoad(monitor.in_flight, 0) for monitor in monitors]
        return model_traffic(ClusterTraffic(tallies, loads), ["m"], traffic.time.time())["m"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tokenizer(folder, None)
    return ServedModel(folder, 300, 1000)


@pytest.fixture
def server(model, monkeypatch, caplog):
    async def weights(connection):
        return WEIGHTS

    server = Server(model, caplog)
    caplog.set_level(logging.INFO, "muntin")
    monkeypatch.setattr(GroupConnection, "start_connecting", lambda connection: None)
    monkeypatch.setattr(GroupConnection, "open", weights)
    monkeypatch.setattr(GroupConnection, "stream", lambda connection, request: server.stays.pop(0)(request))
    # No two clocks agree.
    monkeypatch.setattr(timing, "monotonic", lambda: now() + 70_000)
    monkeypatch.setattr(traffic, "monotonic", lambda: now() + 300)
    monkeypatch.setattr(traffic, "time", SimpleNamespace(time=lambda: now() + 1e9))
    return server


@streamed_or_not
def test_each_wait_goes_to_its_own_part_in_the_log_and_the_histograms(server, stream):
    server.tokenizer_seconds, server.load_seconds = 0.25, 7
    server.stays = [stay(queue=3, prefill=2)]
    logged = server.run(stream=stream)
    assert logged.parts == [7.25, 3, 2, 5]
    assert (logged.per_token, logged.preemptions) == (0.5, 0)
    names = [*(f"request_{phase}_time" for phase in PHASES), "request_time_per_output_token", "time_to_first_token"]
    sums = [server.monitor.tallies.totals["m", f"{name}_seconds:sum"] for name in names]
    assert sums == pytest.approx([7.25, 3, 2, 5, 0.5, 12.25], abs=0.003)


@streamed_or_not
def test_a_preemption_is_counted_and_lengthens_the_decode(server, stream):
    server.stays = [stay(preempted_for=20)]
    logged = server.run(stream=stream)
    assert (logged.parts, logged.preemptions) == ([0, 0, 1, 25], 1)
    assert server.monitor.tallies.totals["m", "preemptions"] == 1


def test_a_reply_of_one_token_has_no_time_per_token(server):
    server.stays = [stay()]
    assert not hasattr(server.run(max_tokens=1), "per_token")
    assert ("m", "request_time_per_output_token_seconds:sum") not in server.monitor.tallies.totals


@streamed_or_not
@pytest.mark.parametrize("several", [{"n": 3}, {"prompts": [[1], [2], [3]]}], ids=["choices", "prompts"])
def test_of_several_choices_the_one_that_ends_last_gives_the_parts(server, stream, several):
    server.stays = [stay(per_token=0.1), stay(queue=30, prefill=2, per_token=0.4), stay(queue=2, per_token=0.1)]
    logged = server.run(stream=stream, **several)
    assert (logged.parts, logged.per_token) == ([0, 30, 2, 4], 0.2)


@streamed_or_not
def test_a_reply_that_moves_to_another_group_goes_through_the_phases_again(server, stream):
    server.load_seconds = 4
    server.stays = [stay(queue=1, dies_after=5), stay(queue=2, prefill=3)]
    logged = server.run(stream=stream)
    assert (logged.parts, logged.per_token) == ([4 + 10 + 4, 1 + 2, 1 + 3, 4.5], 0.5)


@streamed_or_not
def test_a_request_whose_deployment_is_lost_keeps_the_time_that_it_queued_there(server, stream):
    server.deployment_lives = [8]
    server.stays = [stay(queue=100), stay(queue=2)]
    assert server.run(stream=stream).parts == [25, 8 + 2, 1, 5]
    if not stream:  # A keep-alive would turn it into a stream.
        assert [type(item) for item in server.items] == [Delta]


def test_a_stream_that_moves_to_another_deployment_keeps_its_decode(server):
    server.deployment_lives = [6.5]
    server.stays = [stay(per_token=2, preempted_for=2), stay(per_token=2, prefill=3)]
    logged = server.run(stream=True)
    assert (logged.parts, logged.preemptions) == ([3.5 + 25, 0, 1 + 3, 2 + 16], 1)


@streamed_or_not
@pytest.mark.parametrize(
    ("patience", "parts"), [(3, [3, 0, 0, 0]), (25, [5, 20, 0, 0]), (38, [5, 30, 3, 0]), (41, [5, 30, 4, 2])]
)
def test_a_cancelled_request_says_where_it_waited(server, stream, patience, parts):
    server.load_seconds = 5
    server.stays = [stay(queue=30, prefill=4)]
    assert server.run(stream=stream, patience=patience).parts == parts
    assert "outcome=cancelled" in server.caplog.text
    assert ("m", "request_queue_time_seconds:sum") not in server.monitor.tallies.totals


@streamed_or_not
def test_the_tokens_of_a_cancelled_request_are_counted(server, stream):
    server.stays = [stay(prefill=1, per_token=2)]
    server.run(stream=stream, patience=8)
    assert server.monitor.tallies.totals["m", "generated_tokens"] == 4


def test_a_large_unstreamed_reply_reports_between_its_pieces(server, monkeypatch):
    monkeypatch.setattr(replies, "DELTA_ENTRIES", 1)
    server.stays = [stay()]
    logged = server.run(patience=4)
    assert (logged.parts, logged.per_token) == ([0, 0, 1, 3], 0.5)


def test_a_timing_that_is_delayed_on_its_way_is_not_taken_for_load():
    timeline = RequestTimeline(arrived_at=0)
    for queued, delay in ((1, 3), (5, 0), (7, 2)):
        timeline.add(ReplyTiming(RequestPhase.QUEUE, no_seconds() | {RequestPhase.QUEUE: queued}), 0.5 + queued + delay)
    assert list(timeline.seconds(now=9.5).values()) == [0.5, 7, 0, 0]


def test_news_of_the_timing_does_not_put_off_a_streams_keep_alive(server):
    server.load_seconds = 6
    server.stays = [stay(queue=2, prefill=8)]
    server.run(stream=True, max_tokens=1)
    assert [type(item) for item in server.items] == [KeepAlive, Delta]


@streamed_or_not
def test_the_time_per_output_token_counts_every_token_of_a_step(server, stream):
    async def five_tokens_a_second(request):
        yield output([5], events=(PastEvent(SchedulerEvent.SCHEDULED, 0),))
        for finish in (None, FinishReason.LENGTH):
            await asyncio.sleep(1)
            yield output([5] * 5, finish)

    server.stays = [five_tokens_a_second]
    line = server.run(stream=stream)
    assert (line.completion_tokens, line.decode, line.per_token) == (11, 2, 0.2)


@streamed_or_not
def test_the_speed_is_that_of_the_busy_seconds_whichever_gateways_the_requests_take(server, stream):
    async def scenario():
        assert set(server.speed(one).values()) == {0, None}
        for _ in range(2):
            server.stays = [stay(prefill=0.2, per_token=0.1)] * 3
            await asyncio.gather(*(server.ask(monitor, stream=stream) for monitor in (one, two, two)))
            await asyncio.sleep(20)
        speed = server.speed(one, two)
        await asyncio.sleep(45)
        assert set(server.speed(one, two).values()) == {0, None}
        return speed

    one, two = TrafficMonitor(), TrafficMonitor()
    expected = {"requests_in_flight": 0, "tokens_per_second": 3 * 11 / 1.2}
    expected |= {"time_to_first_token_seconds": 0.2, "time_per_output_token_seconds": 0.1}
    speed = virtual_time.run(scenario())
    assert speed.pop("draft_acceptance_rate") is speed.pop("drafted_output_share") is None
    assert speed == pytest.approx(expected, rel=0.01)


@streamed_or_not
def test_a_long_reply_shows_its_speed_while_it_runs_and_those_that_queue_do_not_change_it(server, stream):
    async def scenario():
        server.stays = [stay(per_token=0.25), stay(queue=1000)]
        asking = [asyncio.create_task(server.ask(stream=stream, max_tokens=900)) for _ in range(2)]
        await asyncio.sleep(100)
        return server.speed(server.monitor), asking

    speed, _ = virtual_time.run(scenario())
    assert speed["requests_in_flight"] == 2
    assert (speed["tokens_per_second"], speed["time_per_output_token_seconds"]) == pytest.approx((4, 0.25), rel=0.01)

"""Times what the scheduler does to requests, and sends that along with their outputs."""

import time

from workers.messages import PastEvent, RequestOutput, SchedulerEvent


class SchedulerEventLog:
    """Holds the events of one step. It reads the clock, so that the scheduler need not."""

    def __init__(self) -> None:
        self._events: list[tuple[str, SchedulerEvent, float]] = []

    def record(self, request_id: str, event: SchedulerEvent) -> None:
        self._events.append((request_id, event, time.monotonic()))

    def attach(self, outputs: list[RequestOutput]) -> list[RequestOutput]:
        """Return the outputs that are about to leave, with the events. A request that has none gets an empty one."""
        if not self._events:
            return outputs
        now = time.monotonic()
        by_request = {output.request_id: output for output in outputs}
        for request_id, event, moment in self._events:
            output = RequestOutput(request_id, tokens=[], logprobs=[], cached_tokens=0, finish=None)
            by_request.setdefault(request_id, output).events += (PastEvent(event, seconds_ago=now - moment),)
        self._events.clear()
        return list(by_request.values())

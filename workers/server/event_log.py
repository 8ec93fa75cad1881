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
        """Return the outputs that are about to leave, with each request's events on the first of its own.

        A request that has no output gets an empty one. It may also have several, as when one step scores its prompt
        and ends it.
        """
        if not self._events:
            return outputs
        now = time.monotonic()
        leaving = list(outputs)
        first_of = {output.request_id: output for output in reversed(outputs)}
        for request_id, event, moment in self._events:
            if request_id not in first_of:
                first_of[request_id] = RequestOutput(request_id, tokens=[], logprobs=[], cached_tokens=0, finish=None)
                leaving.append(first_of[request_id])
            first_of[request_id].events += (PastEvent(event, seconds_ago=now - moment),)
        self._events.clear()
        return leaving

"""An event loop whose clock jumps to the next timer, and whose tasks belong to simulated processes."""

import asyncio
import selectors
import time
from collections import Counter
from collections.abc import Coroutine


class _Jumping(selectors.DefaultSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for something that will never happen"
        self._loop.clock += timeout + 1e-7  # Each turn takes some time, so that a spinning task meets its deadline.
        return []


class _Owned(Coroutine):
    """Runs a coroutine as part of a process, and charges that process for the CPU time."""

    def __init__(self, loop, process, coroutine):
        self._loop = loop
        self._coroutine = coroutine
        self.process = process

    def send(self, value):
        return self._step(self._coroutine.send, value)

    def throw(self, *error):
        return self._step(self._coroutine.throw, *error)

    def __await__(self):
        raise NotImplementedError("only a task runs this")

    def _step(self, resume, *arguments):
        loop = self._loop
        loop.process = self.process
        started = time.thread_time()
        try:
            return resume(*arguments)
        finally:
            spent = time.thread_time() - started
            loop.cpu[self.process] += spent
            loop.clock += spent if self.process in loop.takes_time else 0


class VirtualLoop(asyncio.SelectorEventLoop):
    """A task belongs to the process of the task that made it, unless `spawn` names another."""

    def __init__(self):
        self.clock = 0.0
        self.process = None
        self.cpu = Counter()  # real seconds, by process
        self.takes_time = set()  # the processes whose CPU time also passes on the clock
        super().__init__(_Jumping(self))
        self.set_task_factory(
            lambda loop, coroutine, **options: asyncio.Task(_Owned(self, self.process, coroutine), loop=self, **options)
        )

    def time(self):
        return self.clock

    def spawn(self, process, coroutine):
        return asyncio.Task(_Owned(self, process, coroutine), loop=self)

    def end(self, process):
        for task in asyncio.all_tasks(self):
            if task.get_coro().process == process:
                task.cancel()


def run(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)

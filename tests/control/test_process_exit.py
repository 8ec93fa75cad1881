"""When a process counts as having given back its memory. These are real processes."""

import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from cluster.node import fence
from cluster.node.fence import Fence, holds_memory
from cluster.node.group import RunningGroup
from cluster.state import Leave
from tests.support.client import wait_for
from tests.support.fleet import Stage

LINGERING = """
import ctypes, os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.fixture
def lingering():
    """Yield a process whose main thread has exited, and a function that lets its other thread exit too."""
    with subprocess.Popen([sys.executable, "-c", LINGERING], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)
        yield process, child.stdin.close


def test_a_zombie_holds_memory_until_its_last_thread_exits_whether_or_not_it_is_reaped(lingering):
    process, release = lingering
    assert holds_memory(process)
    release()
    wait_for(lambda: not holds_memory(process), seconds=30)
    assert process.status() == psutil.STATUS_ZOMBIE
    process.wait()
    assert not holds_memory(process)


def test_a_group_is_gone_only_once_every_thread_of_its_ranks_is(lingering):
    process, _ = lingering
    stage = Stage({"m": {}})
    stage.load("m")
    group = RunningGroup(stage.groups("m")[0].spec, timeouts=None, changed=lambda: None, enrol=None, fetch_adapter=None)
    group.processes.append(process)
    assert group.has_processes
    group.stop(Leave.AT_ONCE)
    asyncio.run(group.live(prepare=asyncio.Event().wait, spares=None))
    assert (len(process.threads()), group.has_processes) == (1, False)


def test_a_new_agent_waits_for_every_thread_of_what_the_former_one_left(lingering, monkeypatch):
    process, release = lingering
    listed = json.dumps([(process.pid, process.create_time() - psutil.boot_time())])
    monkeypatch.setattr(fence, "ControllerRecord", lambda key: SimpleNamespace(read=lambda: listed))
    monkeypatch.setattr(psutil.Process, "kill", lambda _: None)  # A thread that is closing the driver outlasts it.
    monkeypatch.setattr(fence, "EXIT_SECONDS", 0)
    with pytest.raises(TimeoutError, match=str(process.pid)):
        Fence("key").end_predecessors()
    release()
    monkeypatch.setattr(fence, "EXIT_SECONDS", 30)
    Fence("key").end_predecessors()
    assert len(process.threads()) == 1

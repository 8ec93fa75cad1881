"""Faults for the test cluster's workers. Python runs this in every process of that cluster; the product knows nothing.

A file named `PID.POINT` in the folder `TEST_FAULTS` arms one fault, which fires when that process reaches that point.
The points are a rebuild's steps on rank 0, and `resize`, where any rank allocates.
"""

import gc
import os
import sys

gc.set_threshold(100_000)  # collecting during the imports takes a sixth of each process's start


def reach(point):
    import json
    import threading
    from pathlib import Path

    file = Path(os.environ["TEST_FAULTS"], f"{os.getpid()}.{point}")
    if not file.exists():
        return
    fault, *later = json.loads(file.read_text())
    file.write_text(json.dumps(later)) if later else file.unlink()
    if fault == "no memory":
        raise MemoryError("injected")
    if fault == "stall":
        threading.Event().wait()
    if fault:
        os.kill(*fault)


def before(owner, name, point):
    original = getattr(owner, name)

    def wrapped(self, argument):
        reach(point(argument))
        return original(self, argument)

    setattr(owner, name, wrapped)


class Arm:
    """A worker imports its outbox after the engine, so both classes exist by then."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "workers.server.outbox":
            before(
                sys.modules["workers.engine.rebuild_participant"].RebuildParticipant,
                "obey",
                lambda order: order.step.value,
            )
            before(sys.modules["kvcache.slabs"].KVStorage, "resize", lambda _: "resize")


sys.meta_path.insert(0, Arm)

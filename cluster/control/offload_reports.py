"""The parts of a cache report that tell of expert slots and HiSparse. A model that has neither gets nulls."""

from typing import Any

from cluster.memory_plan import MemoryPlan
from workers.status import EngineStatus, SlotTraffic

Json = dict[str, Any]


def sizes(plan: MemoryPlan | None) -> Json:
    """Say what each takes of a device, and of the host's memory for each rank."""
    report: Json = {"moe_cache": None, "hisparse": None}
    if plan and (experts := plan.geometry.experts):
        report["moe_cache"] = {
            "slots": experts.count,
            "min_slots": experts.least,
            "experts": experts.most,
            "slot_bytes": experts.slot_bytes,
            "bytes": experts.bytes,
            "host_bytes": experts.host_bytes,
        }
    if plan and plan.hisparse:
        report["hisparse"] = {
            "device_buffer_size": plan.hisparse.device_buffer_size,
            "bytes": plan.hisparse.buffer_bytes,
            "host_bytes": plan.geometry.full_pages * plan.geometry.cost.host_bytes,
        }
    return report


def traffic(engine: EngineStatus) -> Json:
    """Give a replica's totals since it started."""
    return {"moe_cache": _traffic(engine.expert_traffic), "hisparse": _traffic(engine.hisparse_traffic)}


def _traffic(totals: SlotTraffic | None) -> Json | None:
    if totals is None:
        return None
    uses = totals.hits + totals.misses
    return vars(totals) | {"hit_rate": totals.hits / uses if uses else None}

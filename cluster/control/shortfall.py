"""Explains to an operator why a model has fewer replicas than its `replicas` key asks for."""

from cluster.control.fleet import Fleet
from cluster.control.ledger import Ledger
from cluster.control.model_record import ModelRecord
from cluster.control.occupancy import Displace
from cluster.state import GroupState


def shortfall(fleet: Fleet, model: ModelRecord, now: float) -> str | None:
    """Return the reason, or None if the model has all its replicas, has them on their way, or is not wanted."""
    groups = fleet.groups(model, GroupState.LOADING, GroupState.READY)
    if not model.wanted or len(groups) >= model.config.replicas:
        return None
    if now < model.crashes.restart_at:
        return f"its replicas keep crashing, and the next starts in {model.crashes.restart_at - now:.0f} s"
    if model.failure:
        return model.failure.cause if model.lacks_room else f"a load has failed: {model.failure.cause}"
    if model.is_rebuilding:
        return "the next replica starts when the rebuild has ended"
    if not groups or not model.source or model.preparing:
        return None
    memo = model.memo
    state = fleet.capacity, fleet.nodes.version
    if memo.shortfall is None or memo.shortfall[0] != state:  # Each report would otherwise search every node.
        memo.shortfall = state, _lack_of_room(fleet, model)
    return memo.shortfall[1]


def _lack_of_room(fleet: Fleet, model: ModelRecord) -> str | None:
    ledger = Ledger(fleet, model)
    if ledger.place(Displace.SHRINKING):
        return None
    if not (placement := ledger.place(Displace.ANY)):
        return ledger.obstacle()
    if model.config.pinned:
        return None
    victims = ", ".join(sorted({repr(victim.model) for victim in placement.victims}))
    return f"another replica would have to evict {victims}; pin the model, or add devices"

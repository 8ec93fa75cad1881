"""Works out what to ask of Ray's autoscaler. It counts in totals, so a request names all that the cluster must hold."""

from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.state import GroupState
from workers.spec import DeviceKind

Bundle = dict[str, float]


def unmet_demand(fleet: Fleet) -> list[Bundle]:
    """Return the bundles that the cluster should be able to hold at once, or none if it has room enough."""
    bundles = max(_demand_of_pins(fleet), _demand_of_queues(fleet), key=len)
    return bundles if any("GPU" in bundle for bundle in bundles) else bundles + _demand_for_a_first_gpu(fleet)


def queueing_without_room(fleet: Fleet) -> list[ModelRecord]:
    """List the models whose requests queue while a replica of theirs finds no room."""
    queueing = (model for model in fleet.models.values() if model.scaling.is_queueing)
    return [model for model in queueing if model.memo.no_room and _missing(fleet, model)]


def _demand_for_a_first_gpu(fleet: Fleet) -> list[Bundle]:
    """Ask for one node if a model was refused because the cluster has no GPU at all.

    Unpinned models make room by evicting each other, so a load asks for nothing once there is a node to share.
    """
    if fleet.gpu_nodes:
        return []
    refused = (model for model in fleet.models.values() if model.lacks_room and not model.unloaded)
    tp_sizes = [model.config.tensor_parallel_size for model in refused if fleet.kind_for(model) is DeviceKind.GPU]
    return [{"GPU": max(tp_sizes)}] if tp_sizes else []


def _demand_of_pins(fleet: Fleet) -> list[Bundle]:
    """Ask for a block for every pinned group, while one has no room."""
    pinned = [model for model in fleet.models.values() if model.config.pinned]
    if not any(model.lacks_room for model in pinned):
        return []
    return [_bundle_for(fleet, model) for model in pinned for _ in range(model.config.replicas)]


def _demand_of_queues(fleet: Fleet) -> list[Bundle]:
    """Ask for the blocks that are in use and one for each replica without room, while requests queue for one."""
    if not (short := queueing_without_room(fleet)):
        return []
    short += [
        model for model in fleet.models.values() if model.config.pinned and model.lacks_room and model not in short
    ]
    blocks = {group.spec.block for group in fleet.all_groups() if group.state is not GroupState.DRAINING}
    in_use = [_bundle(fleet, block[0][1].kind, tp_size=len(block)) for block in sorted(blocks, key=len)]
    return in_use + [_bundle_for(fleet, model) for model in short for _ in range(_missing(fleet, model))]


def _missing(fleet: Fleet, model: ModelRecord) -> int:
    return max(0, model.replicas - len(fleet.groups(model, GroupState.LOADING, GroupState.READY)))


def _bundle_for(fleet: Fleet, model: ModelRecord) -> Bundle:
    return _bundle(fleet, fleet.kind_for(model), tp_size=model.config.tensor_parallel_size)


def _bundle(fleet: Fleet, kind: DeviceKind, tp_size: int) -> Bundle:
    if kind is DeviceKind.GPU:
        return {"GPU": tp_size}
    cpus_per_device = max((node.cpus_per_device for node in fleet.nodes.values()), default=1)
    return {"CPU": max(1, int(tp_size * cpus_per_device))}

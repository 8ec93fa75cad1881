"""Reads the ledger for the policy: which caches are elastic, how far each can shrink, and what a device has free."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from cluster.control.elastic import policy
from cluster.control.elastic.moves import ElasticCache, Move, Urgency
from cluster.control.elastic.sizes import ElasticSizes
from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.memory_plan import MemoryPlan
from cluster.state import Group, GroupState, NodeDevice, NodeReport
from workers.spec import DeviceKind
from workers.status import CacheDemand, CacheOutcome

DEVICE_SHARE = 0.9
"""The share of a device that the policy fills, unless a `memory_ratio` there is higher."""

HOST_RESERVE = 0.1
"""The share of a node's memory that must stay really free when a CPU cache grows. Below half of it, caches shrink."""

TRIAL_FILLS = 2
"""A cache has been tried once its prompts would have filled its first size this many times."""


def is_elastic(fleet: Fleet, model: ModelRecord) -> bool:
    """Say whether the model has a KV cache that follows demand."""
    return fleet.config.elastic_cache and model.has_default_cache


def sizes_of(model: ModelRecord, plan: MemoryPlan, running_pages: int = 0) -> ElasticSizes:
    assert model.facts
    sizes = ElasticSizes(plan, keys=model.keys, max_model_len=model.facts.max_model_len, running_pages=running_pages)
    if plan.hisparse:  # Its node's memory has been checked for no more pages than it was loaded or rebuilt with.
        checked = model.rebuilt.memory_plan if model.rebuilt else model.first_plan or plan
        return replace(sizes, most_full_pages=checked.geometry.full_pages)
    return sizes


def least_bytes(fleet: Fleet, group: Group) -> int:
    """Return what a group must keep of each of its devices if another model needs room."""
    model = fleet.model_of(group)
    if model and group.state is not GroupState.DRAINING and (sizes := _resizable(fleet, model, for_a_load=True)):
        return min(fleet.bytes_of(group), sizes.least.bytes_with(group.adapters.bytes))
    return fleet.bytes_of(group)


def cache_of(fleet: Fleet, model: ModelRecord, for_a_load: bool = False) -> ElasticCache | None:
    """Describe a model's cache for the policy, or return None if it may not be resized now."""
    if not (sizes := _resizable(fleet, model, for_a_load)):
        return None
    groups = fleet.groups(model, GroupState.LOADING, GroupState.READY)
    devices = frozenset(device for group in groups for device in group.spec.block)
    first, totals = (model.first_plan or sizes.plan).geometry, model.demand.totals
    is_new = totals is None or totals.prompt_tokens < TRIAL_FILLS * first.full_pages * first.page_size
    return ElasticCache(
        model=model.name,
        devices=devices,
        sizes=sizes,
        most_bytes=int(min(device.memory for _, device in devices) * model.config.memory_ratio),
        first_geometry=first,
        history=model.demand,
        is_untried=is_new and sizes.plan.geometry.bytes < first.bytes,
        longest_pages=max((demand.longest_pages for demand in _demands(groups)), default=0),
        resized_at=max(model.resized_at, *(group.loaded_at for group in groups)),
    )


def models_on(fleet: Fleet, devices: Iterable[NodeDevice]) -> list[ModelRecord]:
    groups = (group for device in devices for group in fleet.groups_on(device))
    staying = (fleet.model_of(group) for group in groups if group.state is not GroupState.DRAINING)
    return list({model.name: model for model in staying if model}.values())


def unheld_bytes(fleet: Fleet, device: NodeDevice, leaving: Collection[str] = (), share: float = 1.0) -> int:
    """Return what is left of that share of a device once the `leaving` groups have gone. It may be negative."""
    node, card = device
    held = sum(fleet.bytes_of(group) for group in fleet.groups_on(device) if group.spec.id not in leaving)
    return int(card.memory * share) - fleet.set_aside(fleet.nodes[node], card) - held


def filled_share(models: Iterable[ModelRecord]) -> float:
    return max([DEVICE_SHARE, *(model.config.memory_ratio for model in models)])


def free_for_growth(fleet: Fleet, devices: Collection[NodeDevice]) -> dict[NodeDevice, int]:
    """Return the bytes that one cache may take of each of its devices without shrinking another."""
    free = {}
    for device in devices:
        node, card = device
        most = unheld_bytes(fleet, device, share=filled_share(models_on(fleet, [device])))
        if card.kind is DeviceKind.CPU and (spare := host_spare(fleet, fleet.nodes[node])) is not None:
            most = min(most, spare // sum(name == node for name, _ in devices))
        free[device] = max(0, most)
    return free


def host_spare(fleet: Fleet, node: NodeReport) -> int | None:
    """Return the host memory that would be free beyond the reserve, if the groups used all that they have been given.

    A CPU device shares that memory with every other program, of which the ledger knows nothing.
    """
    if node.free_memory is None:
        return None
    untouched = fleet.host_bytes(node) - sum(tier.usage.used_bytes for tier in node.tiers)
    for group in node.groups:
        if group.spec.devices[0].kind is DeviceKind.CPU:
            untouched += len(group.spec.devices) * (fleet.bytes_of(group) - _touched_bytes(group))
    return node.free_memory - untouched - int(HOST_RESERVE * node.memory)


def give_back_to_host(fleet: Fleet, node: NodeReport, now: float) -> Move | None:
    """Give back what a CPU cache has grown by, if other programs have left its node short of memory."""
    spare = host_spare(fleet, node)
    if spare is None or spare > -HOST_RESERVE / 2 * node.memory:
        return None
    grown = {}
    for group in node.groups:
        model = fleet.model_of(group)
        if model and group.spec.devices[0].kind is DeviceKind.CPU and (cache := cache_of(fleet, model)):
            beyond_its_start = cache.sizes.plan.resizable_bytes - (model.first_plan or cache.sizes.plan).resizable_bytes
            grown[cache] = min(beyond_its_start, cache.spare_bytes)
    cache = max(grown, key=grown.__getitem__, default=None)
    if cache is None or grown[cache] < cache.sizes.plan.resizable_bytes // 16 or fleet.is_in_transit(cache.devices):
        return None
    why = f"for other programs, as node {node.node[:8]} has only {node.free_memory:,} bytes free"
    shortage = dict.fromkeys(cache.devices, min(-spare, grown[cache]))
    return Move(resizes=policy.make_room([cache], shortage, why, now), reserved={})


def room_for(
    fleet: Fleet,
    model: ModelRecord,
    shortage: Mapping[NodeDevice, int],
    why: str,
    now: float,
    spared: Collection[str] = (),
) -> Move:
    """Return the move that shrinks a model's neighbours by the `shortage` of each device, or as far as they go."""
    others = (other for other in models_on(fleet, shortage) if other is not model and other.name not in spared)
    donors = [cache for other in others if (cache := cache_of(fleet, other, for_a_load=True))]
    reserved = {device: max(0, unheld_bytes(fleet, device)) + lacking for device, lacking in shortage.items()}
    return Move(resizes=policy.make_room(donors, shortage, why, now), reserved=reserved, urgency=Urgency.ROOM)


def _resizable(fleet: Fleet, model: ModelRecord, for_a_load: bool) -> ElasticSizes | None:
    """Return the sizes that a loaded model may be given now, if any.

    A pinned model cannot be evicted. So for a load it gives back all that it has grown by, whatever it is running.
    """
    if not is_elastic(fleet, model) or model.is_off_limits or not fleet.knows(model):
        return None
    groups = fleet.groups(model, GroupState.LOADING, GroupState.READY)
    if not groups or not (plan := fleet.plan_of(model)):
        return None
    running_pages = max([model.demand.running_pages, *(demand.running_pages for demand in _demands(groups))])
    if for_a_load and model.config.pinned:
        running_pages = min(running_pages, (model.first_plan or plan).geometry.full_pages)
    adapter_bytes = max(group.adapters.bytes for group in groups)
    memo = model.memo
    basis = plan, model.keys, running_pages, adapter_bytes
    if memo.sizes_basis != basis:
        memo.sizes = sizes_of(model, replace(plan, adapter_bytes=adapter_bytes), running_pages)
        memo.sizes_basis = basis
    return memo.sizes


def _demands(groups: Iterable[Group]) -> list[CacheDemand]:
    return [group.engine.demand for group in groups if group.engine and group.engine.demand]


def _touched_bytes(group: Group) -> int:
    """Return what a rank has taken of the free memory. Mapped weights count as free, since they could be dropped."""
    if not group.engine:
        return 0
    geometry = group.engine.geometry
    is_mapped = group.weight_cache in (CacheOutcome.HIT, CacheOutcome.MISS)
    weights = 0 if is_mapped or geometry.offloads_experts else group.spec.memory_plan.weight_bytes
    return weights + geometry.cost.bytes([pool.cached + pool.locked for pool in group.engine.usage])

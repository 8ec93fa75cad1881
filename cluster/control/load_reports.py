"""The parts of the reports that tell of weights: how far a load has come, and what it has loaded."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from cluster.control.fleet import Fleet
from cluster.control.model_record import ModelRecord
from cluster.control.speculation_planner import configured_speculation
from cluster.memory_plan import MemoryPlan, SpeculationPlan
from cluster.state import Group, GroupState, LoadPhase, ModelState, download_key
from kvcache.dtype import DType
from kvcache.layout import FULL_POOL
from workers.model.pooling import ModelTask
from workers.model.sharding import Shard
from workers.model.tensors import ExpertMatrices, Linear
from workers.status import ByteCount

Json = dict[str, Any]


def progress(fleet: Fleet, model: ModelRecord) -> Json | None:
    """Say what a model's load is doing, or return None if no replica is on its way. Bytes count over all of those."""
    loading = fleet.groups(model, GroupState.LOADING)
    nodes = {group.spec.node for group in loading} | ({model.download.node} if model.download else set())
    if model.source and nodes:
        key = download_key(model.source)
        reports = [fleet.nodes[node] for node in nodes if node in fleet.nodes]
        if downloads := [report.downloads[key] for report in reports if key in report.downloads]:
            return _progress(LoadPhase.DOWNLOADING, downloads)
    if loads := [group.loaded for group in loading if group.loaded]:
        are_in = all(load.done == load.total for load in loads)
        return _progress(LoadPhase.WARMING_UP if are_in else LoadPhase.LOADING, loads)
    if loading or fleet.state(model) is ModelState.LOADING:
        return _progress(LoadPhase.WAITING, [])
    return None


def last_load(group: Group) -> Json:
    """Say how long a replica took to load, and what the weight cache did for it. Both are null until it is ready."""
    return {
        "load_seconds": round(group.load_seconds, 3) if group.loaded_at else None,
        "weight_cache": group.weight_cache if group.loaded_at else None,
    }


def purpose(model: ModelRecord) -> Json:
    """Say what a model is served for, its longest input, and an embedder's dimensions. Null until it is described."""
    if not (model.source and model.facts):
        return {"task": None, "max_model_len": None, "dimensions": None}
    description = model.source.description
    pooler = description.pooler
    return {
        "task": model.facts.task,
        "max_model_len": model.facts.max_model_len,
        "dimensions": pooler.dimensions(description.hidden) if pooler and pooler.task is ModelTask.EMBED else None,
    }


def weights(model: ModelRecord, memory_plan: MemoryPlan | None) -> Json:
    """Describe what a model's weights and adapters take of each device, their formats, and its KV cache's type."""
    if not (model.source and memory_plan):
        return {"weight_bytes": None, "adapter_bytes": None, "weight_formats": None, "kv_cache_dtype": None}
    pools = memory_plan.geometry.cost.pools
    kv_cache_dtype = pools[FULL_POOL].dtype if pools else None
    return {
        "weight_bytes": memory_plan.resident_weight_bytes,
        "adapter_bytes": memory_plan.adapter_bytes,
        "weight_formats": [name or memory_plan.dtype for name in _formats(model)],
        "kv_cache_dtype": "fp8" if kv_cache_dtype is DType.FLOAT8 else kv_cache_dtype,
    }


def speculation(model: ModelRecord, plan: SpeculationPlan | None) -> Json | None:
    """Say how a model speculates: as in its memory plan, or without one as its keys ask. A pooling model does not."""
    if not model.source or model.source.description.pooler:
        return None
    plan = plan or configured_speculation(model.config, model.source.description)
    return {
        "method": plan.method,
        "model": model.config.speculation.model if model.source.drafter else None,
        "num_speculative_tokens": plan.max_tokens,
    }


def notes(model: ModelRecord, memory_plan: MemoryPlan | None) -> list[str]:
    """List the ways in which a model runs otherwise than its checkpoint or its keys would lead one to expect."""
    notes = []
    experts = memory_plan.geometry.experts if memory_plan else None
    if experts and experts.is_partial and model.keys.moe_cache_size is None:
        notes.append(
            f"its experts do not all fit, so moe_cache_size is {experts.count:,} of {experts.most:,}, and the others "
            f"are fetched from {'a mapped file' if experts.is_file_backed else 'host memory'} as they are needed"
        )
    if model.source and model.source.has_dspark:
        notes.append("the checkpoint has DSpark tensors, which Muntin does not run, so it is served without them")
    if model.source and memory_plan and not memory_plan.speculation.max_tokens:
        if configured_speculation(model.config, model.source.description).max_tokens:
            notes.append("it runs without speculation, whose working memory does not fit beside its KV cache")
    return notes


def drafter(memory_plan: MemoryPlan | None) -> Json | None:
    """Say what a drafter takes of each device, if the model has one in a second checkpoint."""
    if not (memory_plan and (plan := memory_plan.speculation).weight_bytes):
        return None
    cache_bytes = plan.cache_bytes(memory_plan.geometry)
    return {
        "weight_bytes": plan.weight_bytes,
        "working_bytes": plan.working_bytes,
        "cache_bytes": cache_bytes,
        "bytes": plan.weight_bytes + plan.working_bytes + cache_bytes,
    }


def _progress(phase: LoadPhase, counts: Sequence[ByteCount]) -> Json:
    return {
        "phase": phase,
        "done_bytes": sum(count.done for count in counts),
        "total_bytes": sum(count.total for count in counts),
    }


def _formats(model: ModelRecord) -> list[str | None]:
    """List the formats in which rank 0 holds its matrices, with the most weights first. None is the model's dtype."""
    assert model.source
    memo = model.memo
    if memo.formats is None:
        counts = Counter[str | None]()
        for part in Shard(rank=0, tp_size=model.config.tensor_parallel_size).part_of(model.source.description).parts():
            if isinstance(part, Linear | ExpertMatrices):
                columns = len(part.columns) if isinstance(part, Linear) else part.inputs * len(part.experts)
                counts[part.held_packing.name if part.held_packing else None] += len(part.rows) * columns
        memo.formats = [name for name, _ in counts.most_common()]
    return memo.formats

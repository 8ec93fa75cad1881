"""Plans what a model keeps off its devices: the experts that have no slot, and HiSparse's compressed entries."""

from dataclasses import replace

from cluster.config import ModelConfig
from cluster.state import Device
from kvcache.dtype import DType
from kvcache.expert_slots import ExpertSlots
from kvcache.geometry import Geometry, PageCost, pages_for
from kvcache.sizing import SizingError
from workers.model.description import Indexer, ModelDescription, find
from workers.model.sharding import expert_slots
from workers.spec import DeviceKind

KV_CACHE_SHARE = 0.1
"""Where experts lack room, a defaulted KV cache gets this share of what the two compete for, or else its least size."""

CPU_PROCESS_BYTES = 448 << 20
"""A worker's own code and libraries. Slots that take what is left of a CPU device leave this, or a third of it."""

HOST_SHARE = 0.5
"""A defaulted KV cache with HiSparse takes at most this much of its device's share of the host's memory."""

DEFAULT_BUFFER_RATIO = 4
"""A defaulted hot buffer holds this many times the entries that one query selects."""


def with_hisparse(config: ModelConfig, model: ModelDescription) -> ModelDescription:
    """Return the model as `hisparse_config` has it served."""
    if config.hisparse_config is None:
        return model
    top_k = max((indexer.top_k for indexer in find(model, Indexer)), default=0)
    if not top_k:
        raise SizingError(
            "hisparse_config is set, but this model has no compressed sparse attention, as DeepSeek-V4 has; remove it"
        )
    size = config.hisparse_config.device_buffer_size or DEFAULT_BUFFER_RATIO * top_k
    if size < top_k:
        raise SizingError(
            f"hisparse_config's device_buffer_size is {size}; it must be at least {top_k} (the model's index_topk), "
            f"and gains nothing beyond {max(top_k, model.max_length // 4)} (all entries of max_model_len)"
        )
    return model.with_hot_buffers(size)


def configured_slots(config: ModelConfig, model: ModelDescription, dtype: DType, device: Device) -> ExpertSlots | None:
    """Return the slots that `moe_cache_size` asks for, unchecked, or else one for every expert."""
    is_file_backed = device.kind is DeviceKind.CPU
    slots = None if model.pooler else expert_slots(model, config.tensor_parallel_size, dtype, is_file_backed)
    if config.moe_cache_size is None:
        return slots
    if slots is None:
        lack = f"its task is {model.task}" if model.pooler else "this model has no MoE layers"
        raise SizingError(f"moe_cache_size is set, but {lack}; remove it")
    return replace(slots, count=config.moe_cache_size)


def slots_in_what_is_left(least: ExpertSlots, left: int, room: int) -> ExpertSlots:
    """Add as many slots as fit in the bytes that a plan with the `least` has `left` of its `room`."""
    for_the_process = min(CPU_PROCESS_BYTES, room // 3) if least.is_file_backed else 0
    return least.within(least.bytes + max(0, left - for_the_process))


def check_slot_count(slots: ExpertSlots, budget: int) -> None:
    """Check a given `moe_cache_size` against the `budget` that the smallest KV cache leaves.

    If no number would do, another key is to blame, and only the model's own bounds are checked.
    """
    fitting = slots.within(budget).count
    most = fitting if fitting >= slots.least else slots.most
    if not slots.least <= slots.count <= most:
        highest = "all the experts" if most == slots.most else f"what fits in the {budget:,} bytes beside the KV cache"
        raise SizingError(
            f"moe_cache_size is {slots.count}; it must be from {slots.least} (the experts of one layer) to {most} "
            f"({highest})"
        )


class HostRoom:
    """What the ranks of one replica may keep in their node's memory."""

    def __init__(self, config: ModelConfig, device: Device, cost: PageCost, max_model_len: int) -> None:
        self._ranks = config.tensor_parallel_size
        self._device = device
        self._cost = cost
        self._least_pages = pages_for(max_model_len, cost.page_size)

    def default_tokens(self, geometry: Geometry) -> int | None:
        """Return fewer tokens for a defaulted KV cache, if its entries in host memory would pass their share."""
        if not (self._cost.host_bytes and self._device.host_memory):
            return None
        spare = self._device.host_memory - self._ranks * _expert_bytes(geometry)
        pages = int(HOST_SHARE * spare / max(self._ranks, self._device.host_sharers)) // self._cost.host_bytes
        pages = max(pages, self._least_pages)
        return pages * self._cost.page_size if pages < geometry.full_pages else None

    def check(self, geometry: Geometry) -> None:
        memory = self._device.host_memory
        if memory is None or self._ranks * geometry.host_bytes <= memory:
            return
        if (experts := self._ranks * _expert_bytes(geometry)) > memory:
            assert geometry.experts
            raise SizingError(
                f"with {geometry.experts.count} expert slots, its experts take {experts:,} bytes of host memory, where "
                f"it may have {memory:,}; only moe_cache_size {geometry.experts.most} (all the experts) takes none, so "
                "give them room with a higher tensor_parallel_size, or use a node with more memory"
            )
        page_size = self._cost.page_size
        page_bytes = self._ranks * self._cost.host_bytes
        most = (memory - experts) // page_bytes
        if most < self._least_pages:
            raise SizingError(
                f"with hisparse_config, one request of max_model_len takes {self._least_pages * page_bytes:,} bytes of "
                f"host memory, where it may have {memory - experts:,}; max_model_len must be at most {most * page_size}"
            )
        raise SizingError(
            f"num_tokens is {geometry.full_pages * page_size}; with hisparse_config it must be from "
            f"{self._least_pages * page_size} (one request of max_model_len) to {most * page_size} "
            f"(what fits in {memory - experts:,} bytes of host memory)"
        )


def _expert_bytes(geometry: Geometry) -> int:
    return geometry.experts.host_bytes if geometry.experts else 0

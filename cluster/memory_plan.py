"""The memory plan: all that one model takes of each device of its block."""

from dataclasses import dataclass
from functools import cached_property

from kvcache.drafter import size_drafter_for
from kvcache.dtype import DType
from kvcache.geometry import Geometry, PageCost
from workers.speculation import SpeculationMethod


@dataclass(frozen=True)
class SpeculationPlan:
    """How a model speculates, and what its drafter takes if that is a second checkpoint.

    A draft model lies on rank 0 alone. It is still counted on every device, since a block's devices share one plan.
    """

    method: SpeculationMethod = SpeculationMethod.OFF
    max_tokens: int = 0  # of one request's draft
    weight_bytes: int = 0
    working_bytes: int = 0
    cache_cost: PageCost | None = None  # of a draft model's KV cache

    def cache_bytes(self, target: Geometry) -> int:
        return size_drafter_for(self.cache_cost, target).bytes if self.cache_cost else 0


@dataclass(frozen=True)
class HiSparsePlan:
    device_buffer_size: int
    buffer_bytes: int  # the part of the model's `working_bytes` that the hot buffers take


@dataclass(frozen=True)
class MemoryPlan:
    """The one account of a model's bytes, which placement, `muntin check` and rebuilds all read.

    `cluster.control.memory_planner` makes it, and every replica of a model has the same. Whatever else comes to take
    device memory is added here, as a fixed part or as a resizable one.
    """

    dtype: DType
    weight_bytes: int  # with every expert
    working_bytes: int  # an estimate of one step's activations, logits and scratch space
    geometry: Geometry  # of the KV cache and the expert slots
    graph_bytes: int = 0  # the part of `working_bytes` that CUDA graphs keep for as long as a replica lives
    adapter_bytes: int = 0  # its LoRA adapters' matrices, and the working memory that they add
    speculation: SpeculationPlan = SpeculationPlan()
    hisparse: HiSparsePlan | None = None

    @property
    def resident_weight_bytes(self) -> int:
        """The weights on the device, of which the experts are only those in slots."""
        experts = self.geometry.experts
        return self.weight_bytes - (experts.all_bytes - experts.bytes if experts else 0)

    @cached_property
    def resizable_bytes(self) -> int:
        """What every pool of its KV cache takes, with those of its drafter's."""
        return self.geometry.bytes + self.speculation.cache_bytes(self.geometry)

    @property
    def bytes(self) -> int:
        return self.bytes_with(self.adapter_bytes)

    def bytes_with(self, adapter_bytes: int) -> int:
        """Return what a replica takes with other adapters than the plan's, since those change while it runs."""
        drafter = self.speculation.weight_bytes + self.speculation.working_bytes
        return self.resident_weight_bytes + adapter_bytes + self.working_bytes + drafter + self.resizable_bytes

    def describe_resize(self, target: "MemoryPlan") -> str:
        """Name the old and the new size of each pool that changes, and of the whole cache, for the event log."""
        before, after = _amounts(self.geometry), _amounts(target.geometry)
        changes = [f"from {before[unit]:,} to {after[unit]:,} {unit}" for unit in before if before[unit] != after[unit]]
        return f"{' and '.join(changes)} ({self.resizable_bytes >> 20:,} to {target.resizable_bytes >> 20:,} MiB)"


def _amounts(geometry: Geometry) -> dict[str, int]:
    return {
        "full tokens": geometry.full_pages * geometry.page_size,
        "window tokens": geometry.window_pages * geometry.page_size,
        "state slots": geometry.state_slots,
        "expert slots": geometry.expert_slots,
    }

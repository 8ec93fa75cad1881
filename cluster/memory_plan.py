"""The memory plan: all that one model takes of each device of its block."""

from dataclasses import dataclass

from kvcache.dtype import DType
from kvcache.geometry import Geometry


@dataclass(frozen=True)
class MemoryPlan:
    """The one account of a model's bytes, which placement, `muntin check` and rebuilds all read.

    `cluster.control.memory_planner` makes it, and every replica of a model has the same. Whatever else comes to take
    device memory is added here, as a fixed part or as a resizable one.
    """

    dtype: DType
    weight_bytes: int
    working_bytes: int  # an estimate of one step's activations, logits and scratch space
    geometry: Geometry  # of the KV cache
    graph_bytes: int = 0  # the part of `working_bytes` that CUDA graphs keep for as long as a replica lives
    adapter_bytes: int = 0  # its LoRA adapters' matrices, and the working memory that they add

    @property
    def resizable_bytes(self) -> int:
        """What a rebuild can change without reloading the model: every pool of the KV cache."""
        return self.geometry.bytes

    @property
    def bytes(self) -> int:
        return self.bytes_with(self.adapter_bytes)

    def bytes_with(self, adapter_bytes: int) -> int:
        """Return what a replica takes with other adapters than the plan's, since those change while it runs."""
        return self.weight_bytes + adapter_bytes + self.working_bytes + self.resizable_bytes

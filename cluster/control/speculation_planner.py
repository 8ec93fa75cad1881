"""Works out how a model speculates on one sort of device, and what its drafter takes of that device."""

from dataclasses import replace

from cluster.config import ModelConfig
from cluster.memory_plan import SpeculationPlan
from cluster.speculative_config import SpeculativeConfig
from cluster.state import Device
from kvcache.drafter import drafter_limits, size_drafter
from kvcache.dtype import DType
from kvcache.sizing import Defaults
from workers.kernels.working_memory import CONTEXT_BYTES, CpuWorkingMemory, GpuWorkingMemory
from workers.model.description import ModelDescription
from workers.model.sharding import Shard
from workers.spec import DeviceKind
from workers.speculation import SpeculationMethod, default_draft_tokens, drafter_page_cost


def configured_speculation(config: ModelConfig, model: ModelDescription) -> SpeculationPlan:
    """Return the method and the longest draft that a model's keys ask for, without any bytes."""
    keys = config.speculation
    if model.pooler or keys.method is SpeculationMethod.OFF:
        return SpeculationPlan()
    return SpeculationPlan(keys.method, max_tokens=keys.num_speculative_tokens or default_draft_tokens(model))


def with_speculation_of(config: ModelConfig, plan: SpeculationPlan) -> ModelConfig:
    """Return keys that ask for the speculation of `plan` and no other, whatever room there is."""
    keys = {"method": plan.method, "num_speculative_tokens": plan.max_tokens or None}
    return config.model_copy(update={"speculative_config": SpeculativeConfig.model_construct(**keys)})


class SpeculationPlanner:
    """Plans the speculation of a `model` that is already limited to its `max_model_len`."""

    def __init__(
        self,
        config: ModelConfig,
        model: ModelDescription,
        drafter: ModelDescription | None,
        device: Device,
        dtype: DType,
    ) -> None:
        self.fixed = configured_speculation(config, model)
        """All that does not depend on the batch limits."""
        self._working_memory: CpuWorkingMemory | GpuWorkingMemory | None = None
        if drafter and self.fixed.method is SpeculationMethod.DRAFT_MODEL:
            drafter = drafter.limited_to(min(drafter.max_length, model.max_length))
            cost = drafter_page_cost(drafter, dtype)
            self.fixed = replace(self.fixed, weight_bytes=Shard().weight_bytes(drafter, dtype), cache_cost=cost)
            self._working_memory = (
                GpuWorkingMemory(drafter, tp_size=1, dtype=dtype, cost=cost, card=device.memory)
                if device.kind is DeviceKind.GPU
                else CpuWorkingMemory(drafter, tp_size=1)
            )

    def plan(self, limits: Defaults) -> SpeculationPlan:
        return replace(self.fixed, working_bytes=self.working_bytes(limits))

    def working_bytes(self, limits: Defaults) -> int:
        """Count the drafter's working memory under the target's batch limits."""
        if not (memory := self._working_memory):
            return 0
        running, prefill = drafter_limits(limits.max_running_requests, limits.max_prefill_length)
        shared = CONTEXT_BYTES if isinstance(memory, GpuWorkingMemory) else 0  # It runs in the target's process.
        return memory.eager_bytes(running, prefill) + memory.graph_bytes(running, prefill) - shared

    def batch_bytes(self, limits: Defaults) -> int:
        """Count what the target's batch limits cost in the drafter: working memory and state slots."""
        cost = self.fixed.cache_cost
        slots = size_drafter(cost, tokens=0, running=limits.max_running_requests, prefill=1).bytes if cost else 0
        return self.working_bytes(limits) + slots

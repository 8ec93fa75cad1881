"""Works out how a model speculates on one sort of device, and what its drafter takes of that device."""

from dataclasses import replace

from cluster.config import ModelConfig
from cluster.memory_plan import SpeculationPlan
from cluster.state import Device
from kvcache.drafter import drafter_limits, size_drafter
from kvcache.dtype import DType
from kvcache.sizing import Defaults
from workers.kernels.drafter_memory import mtp_working_bytes
from workers.kernels.working_memory import CONTEXT_BYTES, CpuWorkingMemory, GpuWorkingMemory
from workers.model.description import ModelDescription
from workers.model.drafters import check_assistant_shards
from workers.model.sharding import shards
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
    return config.model_copy(update={"speculative_config": config.speculation.model_copy(update=keys)})


def drafter_weight_bytes(config: ModelConfig, drafter: ModelDescription | None, dtype: DType) -> int:
    """Return a drafter's weights on the fullest device. An assistant is sharded, and a draft model is not."""
    if drafter is None:
        return 0
    ranks = shards(config.tensor_parallel_size if drafter.assistant else 1)
    return max(shard.weight_bytes(drafter, dtype) for shard in ranks)


class SpeculationPlanner:
    """Plans the speculation of a `model` that is already limited to its `max_model_len`.

    An MTP layer is part of its model's description, so its weights and its pages are counted with the model's own.
    """

    def __init__(
        self,
        config: ModelConfig,
        model: ModelDescription,
        drafter: ModelDescription | None,
        device: Device,
        dtype: DType,
    ) -> None:
        self._model = model
        self._drafter = drafter and drafter.limited_to(min(drafter.max_length, model.max_length))
        self._is_on_gpu = device.kind is DeviceKind.GPU
        self._draft_model_memory: CpuWorkingMemory | GpuWorkingMemory | None = None
        cost = None
        if self._drafter and self._drafter.assistant:
            check_assistant_shards(self._drafter, model, config.tensor_parallel_size)
        elif self._drafter:
            cost = drafter_page_cost(self._drafter, dtype)
            self._draft_model_memory = (
                GpuWorkingMemory(self._drafter, tp_size=1, dtype=dtype, cost=cost, card=device.memory)
                if self._is_on_gpu
                else CpuWorkingMemory(self._drafter, tp_size=1)
            )
        weights = drafter_weight_bytes(config, self._drafter, dtype)
        self.fixed = replace(configured_speculation(config, model), weight_bytes=weights, cache_cost=cost)
        """All of the plan that does not depend on the batch limits."""

    def plan(self, limits: Defaults) -> SpeculationPlan:
        return replace(self.fixed, working_bytes=self.working_bytes(limits))

    def working_bytes(self, limits: Defaults) -> int:
        """Count the drafter's working memory under the target's batch limits."""
        running, prefill = limits.max_running_requests, limits.max_prefill_length
        if self.fixed.method is SpeculationMethod.MTP:
            return mtp_working_bytes(
                self._model, self._drafter, running=running, prefill=prefill, has_graphs=self._is_on_gpu
            )
        if memory := self._draft_model_memory:
            running, prefill = drafter_limits(running, prefill)
            shared = CONTEXT_BYTES if self._is_on_gpu else 0  # It runs in the target's process.
            return memory.eager_bytes(running, prefill) + memory.graph_bytes(running, prefill) - shared
        return 0

    def batch_bytes(self, limits: Defaults) -> int:
        """Count what the target's batch limits cost in the drafter: working memory and state slots."""
        cost = self.fixed.cache_cost
        slots = size_drafter(cost, tokens=0, running=limits.max_running_requests, prefill=1).bytes if cost else 0
        return self.working_bytes(limits) + slots

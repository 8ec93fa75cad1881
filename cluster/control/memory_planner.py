"""Makes a model's memory plan for a device: its dtype, its weights, its working memory and its KV cache."""

from collections.abc import Sequence
from dataclasses import replace

from cluster.config import ModelConfig
from cluster.memory_plan import MemoryPlan
from cluster.state import Device
from kvcache import sizing
from kvcache.dtype import DType
from kvcache.sizing import Defaults, Sizing, SizingError
from workers.kernels.working_memory import working_bytes
from workers.model.description import ModelDescription
from workers.model.sharding import page_cost, shards
from workers.spec import DeviceKind

DEFAULTS = {
    DeviceKind.CPU: Defaults(
        max_running_requests=32, max_prefill_length=128, cache_bytes=1 << 30, prefill_may_grow=True
    ),
    DeviceKind.GPU: Defaults(max_running_requests=256, max_prefill_length=8192),
}


def weight_bytes(config: ModelConfig, model: ModelDescription, dtype: DType) -> int:
    """Return the bytes of weights on the fullest of the model's devices."""
    return max(shard.weight_bytes(model, dtype) for shard in shards(config.tensor_parallel_size))


class MemoryPlanner:
    """Plans one model on one sort of device. It raises a `ValueError` that names the key if that cannot work."""

    def __init__(
        self, config: ModelConfig, model: ModelDescription, device: Device, down_to_floor: bool = False
    ) -> None:
        self._config = config
        self._device = device
        self._defaults = DEFAULTS[device.kind]
        model = model.limited_to(config.max_model_len)
        if model.compressed_tokens > 1:  # A window page then costs many times a full one, so the minimum decides.
            self._defaults = replace(self._defaults, ratio=0)
        self._dtype = _fastest_dtype(model, device) if config.dtype == "auto" else DType(config.dtype)
        self._cost = page_cost(model, config.tensor_parallel_size, config.page_size or model.page_size, self._dtype)
        self._sizing = Sizing(
            max_model_len=model.max_length,
            max_running_requests=config.max_running_requests,
            max_prefill_length=config.max_prefill_length,
            num_tokens=config.num_tokens,
            swa_num_tokens=config.swa_num_tokens,
            swa_full_tokens_ratio=config.swa_full_tokens_ratio,
            down_to_floor=down_to_floor,
        )
        self._weights = weight_bytes(config, model, self._dtype)
        self._working = working_bytes(
            model,
            kind=device.kind,
            memory=device.memory,
            dtype=self._dtype,
            cost=self._cost,
            tp_size=config.tensor_parallel_size,
            running=config.max_running_requests or self._defaults.max_running_requests,
            prefill=config.max_prefill_length or self._defaults.max_prefill_length,
        )
        self._fixed = self._weights + self._working
        self._plans: dict[int, MemoryPlan] = {}  # by room

    @property
    def allowance(self) -> int:
        """The most that `memory_ratio` lets the model take of the device."""
        return int(self._device.memory * self._config.memory_ratio)

    @property
    def least_bytes(self) -> int:
        """The smallest plan in which the model can run."""
        return self._fixed + sizing.least_bytes(self._sizing, self._cost, self._defaults)

    def plan(self, room: int) -> MemoryPlan:
        """Return the plan that fits in `room` bytes, and within `memory_ratio` of the device."""
        room = min(room, self.allowance)
        if room in self._plans:
            return self._plans[room]
        if room <= self._fixed:
            raise SizingError(
                f"its weights and working memory take {self._fixed:,} bytes of each device, where it may have "
                f"{max(room, 0):,}; raise tensor_parallel_size or memory_ratio, or lower max_prefill_length or "
                "max_running_requests"
            )
        geometry = sizing.solve(self._sizing, self._cost, room - self._fixed, self._defaults)
        plan = MemoryPlan(dtype=self._dtype, weight_bytes=self._weights, working_bytes=self._working, geometry=geometry)
        self._plans[room] = plan
        return plan

    def fair_share(self, pinned: Sequence["MemoryPlanner"], unpinned: Sequence["MemoryPlanner"]) -> int:
        """Return this pinned model's part of a device that the other `pinned` ones and one of `unpinned` also need.

        Each gets the least that it can run in, and an even part of what is left.
        """
        spare = self.allowance - sum(planner.least_bytes for planner in (self, *pinned))
        guests = [planner.least_bytes for planner in unpinned if planner.least_bytes <= spare]
        left_over = max(0, spare - max(guests, default=0))
        sharers = 1 + len(pinned) + bool(guests)
        return self.least_bytes + left_over // sharers


def _fastest_dtype(model: ModelDescription, device: Device) -> DType:
    return DType.FLOAT32 if device.fastest_dtype is DType.FLOAT16 and model.overflows_float16 else device.fastest_dtype

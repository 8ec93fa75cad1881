"""Makes a model's memory plan for a device: its dtype, its weights, its working memory and its KV cache."""

from collections.abc import Sequence
from dataclasses import replace

from cluster.config import ModelConfig
from cluster.memory_plan import MemoryPlan
from cluster.state import Device
from kvcache import sizing
from kvcache.dtype import DType
from kvcache.sizing import Defaults, Sizing, SizingError
from workers.kernels.gpu import needs as gpu_needs
from workers.model.description import MAX_TILE_FLOATS, CompressedAttention, DenseMLP, ModelDescription, MoE, RoPE, find
from workers.model.sharding import page_cost, shards
from workers.spec import DeviceKind

_FLOAT_BYTES = 4

DEFAULTS = {
    DeviceKind.CPU: Defaults(max_running_requests=32, max_prefill_length=128, cache_bytes=1 << 30),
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
        self._working = self._working_bytes(model)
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

    def _working_bytes(self, model: ModelDescription) -> int:
        """Estimate one step's activations and logits, and the RoPE tables, all in float32."""
        running = self._config.max_running_requests or self._defaults.max_running_requests
        rows = running + (self._config.max_prefill_length or self._defaults.max_prefill_length)
        tp_size = self._config.tensor_parallel_size
        row_bytes = _FLOAT_BYTES * _floats_per_row(model, tp_size)
        logit_bytes = _FLOAT_BYTES * 2 * running * model.vocabulary
        # Where queries are scaled by their position, they have a table of their own.
        rope_columns = sum(rope.rotary_dim * (2 if rope.query_growth else 1) for rope in set(find(model, RoPE)))
        common = rows * row_bytes + logit_bytes + _FLOAT_BYTES * model.max_length * rope_columns
        if self._device.kind is DeviceKind.GPU:
            return common + gpu_needs.extra_bytes(model, tp_size, running, row_bytes, self._cost, self._device.memory)
        if any(find(model, CompressedAttention)):
            return common + _FLOAT_BYTES * 8 * MAX_TILE_FLOATS
        return common


def _floats_per_row(model: ModelDescription, tp_size: int) -> int:
    """Count one token's activations: the hidden states with their copies, and the widest block."""
    streams = model.merge.streams if model.merge else 1
    embeddings = model.layer_embeddings.table.inputs if model.layer_embeddings else 0
    widest = max(
        *(4 * layer.attention.heads * layer.attention.head_dim // tp_size for layer in model.layers),
        *(4 * block.up.outputs // tp_size for block in find(model, DenseMLP)),
        *(2 * block.router.top_k * (model.hidden + block.downs.inputs) for block in find(model, MoE)),
    )
    return (4 + 4 * streams) * model.hidden + 4 * embeddings + widest


def _fastest_dtype(model: ModelDescription, device: Device) -> DType:
    return DType.FLOAT32 if device.fastest_dtype is DType.FLOAT16 and model.overflows_float16 else device.fastest_dtype

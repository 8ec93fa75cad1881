"""What a model takes of a device: its type, its weights, its working memory and its cache."""

from collections.abc import Sequence
from dataclasses import replace

from cluster.config import ModelConfig
from cluster.state import Device, Fit
from kvcache import sizing
from kvcache.sizing import Defaults, Sizing, SizingError
from workers.description import (
    TILE_FLOATS,
    CompressedAttention,
    DType,
    FeedForward,
    Mixture,
    ModelDescription,
    Rotary,
    find,
)
from workers.kernels.gpu import needs as gpu_needs
from workers.sharding import page_cost, shards
from workers.spec import DeviceKind

DEFAULTS = {
    DeviceKind.CPU: Defaults(max_running_requests=32, max_prefill_length=128, cache_bytes=1 << 30),
    DeviceKind.GPU: Defaults(max_running_requests=256, max_prefill_length=8192),
}


def max_length(config: ModelConfig, model: ModelDescription) -> int:
    if (config.max_model_len or 0) > model.max_length:
        raise SizingError(
            f"max_model_len is {config.max_model_len}; it must be from 1 to the model's {model.max_length}"
        )
    return config.max_model_len or model.max_length


def served(config: ModelConfig, model: ModelDescription) -> ModelDescription:
    """Cut to `max_model_len`, which spares the rotary tables for the positions beyond."""
    return replace(model, max_length=max_length(config, model))


def weight_bytes(config: ModelConfig, model: ModelDescription, dtype: DType) -> int:
    """On the fullest of the model's devices."""
    return max(shard.weight_bytes(model, dtype) for shard in shards(config.tensor_parallel_size))


class Fitter:
    """One model on one sort of device. Raises a `ValueError` that names the key if the configuration cannot work."""

    def __init__(
        self, config: ModelConfig, model: ModelDescription, device: Device, down_to_floor: bool = False
    ) -> None:
        self._config, self._device, self._defaults = config, device, DEFAULTS[device.kind]
        model = served(config, model)
        if model.compressed_tokens > 1:  # a window page then costs many times a full one, so the minimum decides
            self._defaults = replace(self._defaults, ratio=0)
        self._dtype = _fastest_dtype(model, device) if config.dtype == "auto" else DType(config.dtype)
        self._cost = page_cost(model, config.tensor_parallel_size, config.page_size or model.page_size, self._dtype)
        self._sizing = Sizing(
            model.max_length,
            config.max_running_requests,
            config.max_prefill_length,
            config.num_tokens,
            config.swa_num_tokens,
            config.swa_full_tokens_ratio,
            down_to_floor,
        )
        self._fixed = weight_bytes(config, model, self._dtype) + self._working_bytes(model)

    @property
    def allowance(self) -> int:
        return int(self._device.memory * self._config.memory_ratio)

    @property
    def least_bytes(self) -> int:
        return self._fixed + sizing.least_bytes(self._sizing, self._cost, self._defaults)

    def fit(self, room: int) -> Fit:
        """Within `room` bytes, and within `memory_ratio` of the device."""
        room = min(room, self.allowance)
        if room <= self._fixed:
            raise SizingError(
                f"its weights and working memory take {self._fixed:,} bytes of each device, where it may have "
                f"{max(room, 0):,}; raise tensor_parallel_size or memory_ratio, or lower max_prefill_length or "
                "max_running_requests"
            )
        return Fit(self._dtype, sizing.solve(self._sizing, self._cost, room - self._fixed, self._defaults), self._fixed)

    def fair_share(self, pinned: Sequence["Fitter"], unpinned: Sequence["Fitter"]) -> int:
        """Room for this pinned model on a device that the other `pinned` ones, and any one of `unpinned`, also need.

        Each gets the least that it can run in, and an even part of what is left.
        """
        spare = self.allowance - sum(fitter.least_bytes for fitter in (self, *pinned))
        guests = [fitter.least_bytes for fitter in unpinned if fitter.least_bytes <= spare]
        return self.least_bytes + max(0, spare - max(guests, default=0)) // (1 + len(pinned) + bool(guests))

    def _working_bytes(self, model: ModelDescription) -> int:
        """An estimate: one step's activations and logits, and the rotary tables, all in float32."""
        running = self._config.max_running_requests or self._defaults.max_running_requests
        rows = running + (self._config.max_prefill_length or self._defaults.max_prefill_length)
        ranks = self._config.tensor_parallel_size
        floats = rows * _floats_per_row(model, ranks) + 2 * running * model.vocabulary
        floats += sum(model.max_length * r.width * (1 + bool(r.query_growth)) for r in set(find(model, Rotary)))
        if self._device.kind is DeviceKind.CPU:
            return 4 * (floats + 8 * TILE_FLOATS * any(find(model, CompressedAttention)))
        row_bytes = 4 * _floats_per_row(model, ranks)
        return 4 * floats + gpu_needs.extra_bytes(model, ranks, running, row_bytes, self._cost, self._device.memory)


def _floats_per_row(model: ModelDescription, width: int) -> int:
    """The streams and their copies, and the widest block."""
    streams = model.merge.streams if model.merge else 1
    embeddings = model.layer_embeddings.table.inputs if model.layer_embeddings else 0
    widest = max(
        *(4 * layer.attention.heads * layer.attention.head_width // width for layer in model.layers),
        *(4 * block.up.outputs // width for block in find(model, FeedForward)),
        *(2 * block.router.chosen * (model.hidden + block.downs.inputs) for block in find(model, Mixture)),
    )
    return (4 + 4 * streams) * model.hidden + 4 * embeddings + widest


def _fastest_dtype(model: ModelDescription, device: Device) -> DType:
    return DType.FLOAT32 if device.fastest_dtype is DType.FLOAT16 and model.overflows_float16 else device.fastest_dtype

"""Checks the files of a configuration before a running server adopts it. No model's weights are downloaded."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from cluster import hub
from cluster.adapter_state import CheckedAdapter
from cluster.config import AdapterConfig, ConfigError, ModelConfig
from cluster.drafters import with_drafter
from cluster.errors import ApiError, HubUnavailable, cause_of, rejected
from cluster.hub_client import unless_stalled
from cluster.keys_file import read_keys
from kvcache.dtype import DType
from workers.model.description import ModelDescription
from workers.model.lora import adapter_bytes
from workers.model.sharding import shards

T = TypeVar("T")


def resolve(model: ModelConfig) -> hub.ModelSource:
    source = hub.resolve(model.location, model.model_revision, model.tokenizer_location, model.task)
    return with_drafter(source, model.speculative_config)


def unless_files_stall(model: ModelConfig, seconds: float, work: Callable[[], T]) -> T:
    """Run `work` for as long as files of the model or of its drafter keep arriving."""
    return unless_stalled(model.location, seconds, work, drafter=model.speculation.location)


def check_adapter(
    adapter: AdapterConfig, model: ModelConfig, description: ModelDescription, seconds: float
) -> CheckedAdapter:
    """Check an adapter against its base model, or raise a `ModelError`. Unlike a model, it is downloaded for that."""
    work = partial(hub.resolve_adapter, adapter.location, adapter.model_revision, description)
    source = unless_stalled(adapter.location, seconds, work)
    ranks = shards(model.tensor_parallel_size)
    return CheckedAdapter(
        location=adapter.location,
        source=source,
        key=source.key,
        rank=max(update.rank for update in source.updates),
        bytes={
            dtype: max(adapter_bytes(source.updates, description, shard, dtype) for shard in ranks)
            for dtype in (DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32)
        },
    )


def check(
    models: Sequence[ModelConfig], keys_file: Path | None, seconds: float
) -> dict[str, hub.ModelSource] | ApiError:
    """Return the source of each of `models`, or else the refusal, which Ray would log as a crash if it were raised."""
    from cluster.serving.text_files import check_text_files  # The controller's own process needs no tokenizer.

    try:
        if keys_file:
            read_keys(keys_file)
    except ConfigError as error:
        return ApiError(422, "keys_rejected", cause_of(error), field="keys_file")

    sources = {}
    faults = {}
    for model in models:
        bounded = partial(unless_files_stall, model, seconds)
        try:
            source = bounded(partial(resolve, model))
            sources[model.name] = bounded(source.check_weights)
            bounded(source.fetch_text_files)
            check_text_files(source, model.max_model_len)
        except HubUnavailable as error:
            message = f"model {model.name!r}: {cause_of(error)}"
            return ApiError(503, "hub_unavailable", message, field="model", retry_after=5)
        except (OSError, ValueError) as error:
            faults[model.name] = cause_of(error)
    return rejected(faults) if faults else sources

"""Describes and checks the drafters of `method: mtp`, from a checkpoint's folder. Needs no torch.

As with `describe`, `config.json` is enough. Whatever else is in the folder already is checked too.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from workers.model import folder as files
from workers.model.description import Attention, ModelDescription, ModelError
from workers.model.families import deepseek_v4, gemma4_assistant
from workers.model.families.config import Config, reading_config
from workers.model.families.quantised import with_quantisation
from workers.model.file_layouts import NAME_PREFIX
from workers.model.json_files import read_json
from workers.model.sharding import shards


def with_mtp_layer(folder: Path, model: ModelDescription) -> ModelDescription:
    """Add its MTP layer to the description of the model in `folder`. Raise `ModelError` if it has none that we run."""
    if files.gguf_file(folder):
        raise ModelError("method mtp needs safetensors weights, since no MTP layer is read from a GGUF file")
    config = _config(folder)
    if (family := config.get("model_type")) != "deepseek_v4":
        raise ModelError(
            f"method mtp runs the MTP layer of DeepSeek-V4, and this is a {family} model. For Gemma 4, give its "
            "assistant as the `model` of speculative_config"
        )
    if has_dspark(folder):
        raise ModelError("method mtp needs an MTP layer, and this checkpoint holds DSpark instead, which is not run")
    if config.get("num_nextn_predict_layers") == 0:
        raise ModelError("method mtp needs an MTP layer, and num_nextn_predict_layers in config.json is 0")
    names = _tensor_names(folder)
    if names and not any(name.startswith("mtp.") for name in names):
        raise ModelError("method mtp needs an MTP layer, and this checkpoint was saved without its mtp.* tensors")
    with reading_config(family):
        mtp = with_quantisation(replace(model, layers=(), mtp=deepseek_v4.describe_mtp(config)), config).mtp
    return _as_stored(folder, replace(model, mtp=mtp))


def describe_assistant(folder: Path, target: ModelDescription) -> ModelDescription:
    """Describe the Gemma 4 assistant in `folder`. Raise `ModelError` unless it was made for a model like `target`."""
    if files.gguf_file(folder):
        raise ModelError("method mtp needs an assistant with safetensors weights, and this one is a GGUF file")
    values = read_json(folder, files.config_file(folder), required=True)
    if (family := str(values.get("model_type"))) not in gemma4_assistant.TARGET_SIZES:
        raise ModelError(
            f"the drafter of method mtp must be a {' or '.join(gemma4_assistant.TARGET_SIZES)}, and this is a "
            f"{family} model. An ordinary model drafts with method draft_model"
        )
    with reading_config(family):
        assistant = gemma4_assistant.describe(values, target)
    return _as_stored(folder, assistant)


def check_assistant_shards(assistant: ModelDescription, target: ModelDescription, tp_size: int) -> None:
    """Raise `ModelError` unless each rank holds just those KV heads of the target that its assistant's heads read."""
    for attention in assistant.attentions:
        assert isinstance(attention, Attention)
        source = target.attentions[attention.kv_source_layer or 0]
        if tp_size > attention.heads or any(
            shard.heads(attention).kv_heads != shard.heads(source).kv_heads for shard in shards(tp_size)
        ):
            raise ModelError(
                f"tensor_parallel_size is {tp_size}, which cannot split the assistant's {attention.heads} attention "
                "heads as it splits the model's KV cache"
            )


def has_dspark(folder: Path) -> bool:
    """Say whether a DeepSeek-V4 checkpoint holds DSpark, another kind of drafter, in the place of an MTP layer."""
    if files.gguf_file(folder) or (config := _config(folder)).get("model_type") != "deepseek_v4":
        return False
    return bool(config.get("dspark_block_size")) or any(
        name.startswith("mtp.0.main_proj.") for name in _tensor_names(folder)
    )


def _config(folder: Path) -> Config:
    return Config(read_json(folder, files.config_file(folder), required=True))


def _tensor_names(folder: Path) -> Collection[str]:
    """Name the checkpoint's tensors, by its weights or else by their index. With neither here, there are none."""
    if files.has_weights(folder):
        names = [tensor.name for tensor in files.stored_tensors(folder)]
    else:
        names = list(read_json(folder, files.WEIGHTS_INDEX).get("weight_map", ()))
    return [NAME_PREFIX.sub("", name) for name in names]


def _as_stored(folder: Path, model: ModelDescription) -> ModelDescription:
    """Correct a description by the weights' headers, and check every tensor, if the weights are there."""
    if files.has_weights(folder):
        model = files.with_stored_weights(folder, model)
        files.locate_tensors(folder, model)
    return model

"""Reads a LoRA adapter that PEFT saved, and checks it against a base model. Needs no torch."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from workers.model import sentence_transformers
from workers.model.description import Attention, ModelDescription, ModelError, find
from workers.model.file_layouts import NAME_PREFIX, StoredAs
from workers.model.json_files import read_json
from workers.model.linear_attention import GatedDeltaNet
from workers.model.lora import TIED_HEAD, AdapterSpec, LoRAUpdate, adaptable_layers
from workers.model.peft_config import ADAPTER_CONFIG, PeftLoRAConfig, layer_of
from workers.model.pooling import ModelTask
from workers.model.tensor_files import StoredTensor, is_finite, read_header
from workers.model.tensor_matching import described_name
from workers.model.tensors import Linear

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<part>lora_A|lora_B|base_layer)\.(?:weight|bias)"
)
_EXPERT = re.compile(r"\.experts(\.|$)")
_OTHER_MODALITY = re.compile(r"(vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|visual)\.")
"""The parts of a multimodal model that are not served. Targets such as `q_proj` match their layers too."""


def check_adapter_files(exists: Callable[[str], bool], where: str) -> None:
    """Raise unless both of an adapter's files are there."""
    if not exists(ADAPTER_CONFIG):
        if exists("config.json") or exists(sentence_transformers.MODULES):
            raise ModelError(f"{where} is a whole model, not an adapter. List it under `models`, as a model of its own")
        raise ModelError(f"{where} has no {ADAPTER_CONFIG}, so it is not an adapter that PEFT saved")
    if not exists(ADAPTER_WEIGHTS):
        raise ModelError(
            f"{where} has no {ADAPTER_WEIGHTS}. Only safetensors weights are read, since an adapter_model.bin can run "
            "code; load the adapter with PEFT, and save it again"
        )


def read_adapter(folder: Path, base: ModelDescription) -> AdapterSpec:
    """Describe the adapter in `folder`. Raise `ModelError` unless it computes on `base` just what PEFT would."""
    check_adapter_files(lambda name: (folder / name).is_file(), where=str(folder))
    config = PeftLoRAConfig(read_json(folder, ADAPTER_CONFIG, required=True))
    _check_pooling(folder, base)
    file = folder / ADAPTER_WEIGHTS
    tensors = read_header(file)
    updates = _AdapterMatcher(config, base).updates(tensors)
    factors = {name for update in updates for name in (update.a, update.b)}
    for tensor in tensors:
        if tensor.name in factors and not is_finite(tensor):
            raise ModelError(f"the tensor {tensor.name} in {file} holds NaN or infinity")
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256").hexdigest()
    return AdapterSpec(file=file, digest=digest, updates=updates)


def _check_pooling(folder: Path, base: ModelDescription) -> None:
    """Refuse an adapter that sentence-transformers saved with other pooling than that of its base."""
    if not (base.pooler and sentence_transformers.read_modules(folder)):
        return
    if dense_files := sentence_transformers.dense_weight_files(folder):
        raise ModelError(f"the adapter has a dense layer of its own, {dense_files[0]}, and that is not supported")
    pooler = sentence_transformers.read_pooler(folder, base.task, base.hidden, exists=lambda _: False)
    if pooler and pooler != base.pooler:
        raise ModelError("the adapter's modules.json pools or normalises otherwise than its base model does")


class _AdapterMatcher:
    """Finds the base model's matrix for each module that an adapter's file has tensors for."""

    def __init__(self, config: PeftLoRAConfig, base: ModelDescription) -> None:
        self._config = config
        self._base = base
        self._layers = {NAME_PREFIX.sub("", layer.name): layer for layer in adaptable_layers(base)}

    def updates(self, tensors: list[StoredTensor]) -> tuple[LoRAUpdate, ...]:
        """Return the updates in an order that the file's layout does not affect."""
        modules = {name: parts for name, parts in _by_module(tensors).items() if not self._is_never_run(name)}
        if not modules:
            raise ModelError(f"{ADAPTER_WEIGHTS} updates none of the layers that the model runs")
        updates = tuple(self._update(module, modules[module]) for module in sorted(modules))
        if len({update.target for update in updates}) < len(updates):
            raise ModelError(f"{ADAPTER_WEIGHTS} updates one matrix twice, under different names")
        self._check_depth(list(modules))
        return updates

    def _update(self, module: str, parts: dict[str, StoredTensor]) -> LoRAUpdate:
        self._refuse_unserved_target(module)
        layer = self._layer(module)
        if layer is None:
            raise self._other_base(f"it updates {module}, and this model has no such linear layer that can be adapted")
        if not self._config.targets(module):
            raise ModelError(f"{ADAPTER_WEIGHTS} has tensors for {module}, which {ADAPTER_CONFIG} does not target")
        if not {"lora_A", "lora_B"} <= parts.keys():
            raise ModelError(f"{ADAPTER_WEIGHTS} must have both lora_A and lora_B for {module}")
        a, b = parts["lora_A"], parts["lora_B"]
        rank = self._config.rank(module)
        for tensor in (a, b):
            if tensor.dtype not in StoredAs.FLOATS.value or len(tensor.shape) != 2:
                raise ModelError(f"the tensor {tensor.name} is {tensor.dtype} {list(tensor.shape)}, not a float matrix")
        if (b.shape[0], a.shape[1]) != (layer.outputs, layer.inputs):
            raise self._other_base(
                f"its {module} has {a.shape[1]} inputs and {b.shape[0]} outputs, and this model's has {layer.inputs} "
                f"and {layer.outputs}"
            )
        if (a.shape[0], b.shape[1]) != (rank, rank):
            raise ModelError(
                f"{ADAPTER_CONFIG} gives {module} the rank {rank}, but its tensors have the shapes {list(a.shape)} "
                f"and {list(b.shape)}"
            )
        return LoRAUpdate(target=layer.name, a=a.name, b=b.name, rank=rank, scale=self._config.scale(module))

    def _refuse_unserved_target(self, module: str) -> None:
        if _EXPERT.search(module):
            raise ModelError(f"{ADAPTER_WEIGHTS} updates {module}; LoRA on an MoE's experts is not supported")
        if ".linear_attn." in module and any(net.is_rearranged for net in find(self._base, GatedDeltaNet)):
            raise ModelError(
                f"{ADAPTER_WEIGHTS} updates {module}; LoRA on a Gated DeltaNet layer is not supported on a GGUF base, "
                "which orders its weights otherwise. Use the base's safetensors checkpoint"
            )

    def _layer(self, module: str) -> Linear | None:
        if self._base.head and NAME_PREFIX.sub("", module) == TIED_HEAD:
            return self._base.head
        return self._layers.get(described_name(f"{module}.weight", self._base).removesuffix(".weight"))

    def _is_never_run(self, module: str) -> bool:
        """Say whether a module of the trained model plays no part in what the served one returns."""
        name = described_name(module, self._base)
        if _OTHER_MODALITY.match(name):
            return True
        if self._base.pooler:
            return name == TIED_HEAD or (name == "pooler.dense" and self._base.task is ModelTask.EMBED)
        index = layer_of(name)
        if index is None or index >= len(self._base.layers) or not name.endswith((".k_proj", ".v_proj")):
            return False
        attention = self._base.layers[index].attention
        return isinstance(attention, Attention) and attention.kv_source_layer is not None

    def _check_depth(self, modules: list[str]) -> None:
        """Refuse an adapter for a model of the same width with fewer layers, all of whose tensors would fit."""
        depth = 1 + max((index for index in map(layer_of, modules) if index is not None), default=-1)
        for module in modules:
            if layer_of(module) == depth - 1:
                following = module.replace(f".{depth - 1}.", f".{depth}.", 1)
                if self._layer(following) and self._config.targets(following):
                    layers = len(self._base.layers)
                    raise self._other_base(f"it was made for {depth} layers, and this model has {layers}")

    def _other_base(self, evidence: str) -> ModelError:
        trained_on = f" It was trained on {self._config.base_name}" if self._config.base_name else ""
        return ModelError(f"the adapter does not fit this base model: {evidence}.{trained_on}".removesuffix("."))


def _by_module(tensors: list[StoredTensor]) -> dict[str, dict[str, StoredTensor]]:
    """Sort the tensors by module and part, and refuse any that is no part of a linear layer's update.

    With a targeted LM head, PEFT also saves the head's own weights as `base_layer`. They were frozen, and go unused.
    """
    modules: dict[str, dict[str, StoredTensor]] = {}
    if embeddings := [tensor.name for tensor in tensors if ".lora_embedding_" in tensor.name]:
        raise ModelError(f"{ADAPTER_WEIGHTS} has the tensor {embeddings[0]}; LoRA on an embedding is not supported")
    for tensor in tensors:
        match = _TENSOR_NAME.fullmatch(tensor.name)
        is_frozen_head = match and match["part"] == "base_layer" and match["module"].endswith(TIED_HEAD)
        is_factor = match and match["part"] != "base_layer" and tensor.name.endswith(".weight")
        if not (match and (is_factor or is_frozen_head)):
            raise ModelError(
                f"{ADAPTER_WEIGHTS} has the tensor {tensor.name}, which is not supported: an adapter may hold only "
                "lora_A and lora_B of linear layers"
            )
        modules.setdefault(match["module"], {})[match["part"]] = tensor
    return modules

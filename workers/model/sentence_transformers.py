"""Reads the files that sentence-transformers keeps beside a checkpoint, in its present format and the older ones.

`modules.json` lists what an input passes through: a transformer, and then pooling, dense layers and normalisation.
Each of these modules has a folder for its settings and weights. The transformer's is nearly always the model's own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workers.model.description import ModelError
from workers.model.json_files import read_any_json, read_json
from workers.model.pooling import HeadActivation, HeadDense, HeadNormalise, ModelTask, Pooler, PoolingMode
from workers.model.tensors import Table

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")
)
"""The first releases named this file after the model's family. The first that exists counts."""

_DENSE_WEIGHTS = "model.safetensors"

_MODE_FLAGS = {
    "pooling_mode_cls_token": PoolingMode.FIRST_TOKEN,
    "pooling_mode_max_tokens": PoolingMode.MAX,
    "pooling_mode_mean_tokens": PoolingMode.MEAN,
    "pooling_mode_mean_sqrt_len_tokens": PoolingMode.MEAN_SQRT_LENGTH,
    "pooling_mode_weightedmean_tokens": PoolingMode.WEIGHTED_MEAN,
    "pooling_mode_lasttoken": PoolingMode.LAST_TOKEN,
}
"""The older format has a flag for each mode. This is the order in which their vectors are joined."""

_TASKS = {"SentenceTransformer": ModelTask.EMBED, "CrossEncoder": ModelTask.RERANK}

_UNSERVED_TRANSFORMER_KEYS = (
    *("config_args", "config_kwargs", "processing_kwargs", "tokenizer_name_or_path"),
    *("query_length", "document_length", "query_expansion"),
)
_SERVED_TOKENIZER_OPTIONS = {"model_max_length", "padding_side", "trust_remote_code", "use_fast"}
_SERVED_OUTPUTS = (None, "last_hidden_state", "logits")


@dataclass(frozen=True)
class TextSettings:
    """What is done to a pooling model's input before it is tokenised."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt: str | None = None  # one of those names
    lower_case: bool = False
    pools_prompt: bool = True  # if not, the prompt's tokens are attended to, but left out of the pooling


@dataclass(frozen=True)
class ListedModule:
    """An entry of `modules.json`."""

    kind: str  # the name of a class of sentence-transformers, such as Pooling, or the full name of any other class
    path: str  # its folder within the model's; empty for the model's own

    def file(self, name: str) -> str:
        """Name one of the module's files, from the model's folder."""
        return Path(self.path, name).as_posix()


def read_modules(folder: Path) -> list[ListedModule]:
    """List the modules in their order. There are none if sentence-transformers did not save the checkpoint."""
    entries = read_any_json(folder, MODULES, default=[])
    if not isinstance(entries, list) or not all(map(_is_module, entries)):
        raise ModelError(f"{folder / MODULES} must list modules, each with a type and a path")
    modules = []
    for entry in entries:
        path = Path(entry["path"])
        if path.is_absolute() or len(path.parts) > 1 or ".." in path.parts:
            raise ModelError(f"{MODULES} names the folder {entry['path']}, which is not directly within the model's")
        kind = entry["type"].rpartition(".")[2] if entry["type"].startswith("sentence_transformers.") else entry["type"]
        modules.append(ListedModule(kind=kind, path=path.name))
    return modules


def transformer_module(folder: Path) -> ListedModule:
    """Return the module whose folder has `config.json`, the tokenizer and the transformer's weights."""
    transformers = (module for module in read_modules(folder) if module.kind == "Transformer")
    return next(transformers, ListedModule(kind="Transformer", path=""))


def transformer_folder(folder: Path) -> Path:
    return folder / transformer_module(folder).path


def dense_weight_files(folder: Path) -> list[str]:
    """Name the safetensors files that the checkpoint's dense layers should have."""
    return [module.file(_DENSE_WEIGHTS) for module in read_modules(folder) if module.kind == "Dense"]


def saved_task(folder: Path) -> ModelTask | None:
    """Return the task that the modules were saved for, or None if there are none."""
    if not read_modules(folder):
        return None
    kind = read_json(folder, MODEL_SETTINGS).get("model_type") or "SentenceTransformer"
    if str(kind) not in _TASKS:
        raise ModelError(
            f"{MODEL_SETTINGS}: model_type {kind!r} is not supported. Sparse and multi-vector models are not served; "
            f"these are: {', '.join(_TASKS)}"
        )
    return _TASKS[kind]


def read_pooler(folder: Path, task: ModelTask, hidden: int, exists: Callable[[str], bool]) -> Pooler | None:
    """Describe the modules that follow the transformer, or return None if none do."""
    modules = [module for module in read_modules(folder) if module.kind != "Dropout"]  # That acts only in training.
    served = ("Transformer", "Pooling", "Dense", "Normalize")
    if unknown := [module.kind for module in modules if module.kind not in served]:
        raise ModelError(f"{MODULES}: the module {unknown[0]} is not supported; these are: {', '.join(served)}")
    kinds = [module.kind for module in modules]
    if kinds == ["Transformer"] and task is ModelTask.RERANK:
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise ModelError(
            f"{MODULES} lists {', '.join(kinds)}; it must list Transformer, Pooling, and then any of Dense and "
            "Normalize. Models with a vector for each token are not served"
        )
    pooler = Pooler(task, modes=_pooling_modes(folder, modules[1]))
    feature = "sentence_embedding"
    for module in modules[2:]:
        settings = read_json(folder, module.file("config.json"), required=module.kind == "Dense")
        if (source := settings.get("module_input_name") or "sentence_embedding") != feature:
            raise ModelError(f"{module.file('config.json')}: module_input_name {source!r} is not supported")
        feature = settings.get("module_output_name") or source
        is_dense = module.kind == "Dense"
        step = _dense(module, settings, pooler.dimensions(hidden), exists) if is_dense else HeadNormalise()
        pooler = Pooler(task, modes=pooler.modes, steps=(*pooler.steps, step))
    if task is ModelTask.EMBED and feature != "sentence_embedding":
        raise ModelError(f"{modules[-1].file('config.json')}: module_output_name {feature!r} is not supported")
    return pooler


def check_settings(folder: Path) -> None:
    """Refuse the settings that would change the result, and are not implemented."""
    name, settings = _transformer_settings(folder)
    for key in _UNSERVED_TRANSFORMER_KEYS:
        if settings.get(key):
            raise ModelError(f"{name}: {key} is not supported (it is {settings[key]!r})")
    for key in ("tokenizer_args", "processor_kwargs"):
        if options := _mapping(name, settings, key).keys() - _SERVED_TOKENIZER_OPTIONS:
            raise ModelError(f"{name}: {min(options)} in {key} is not supported")
    modalities = _mapping(name, settings, "modality_config")
    if (output := _mapping(name, modalities, "text").get("method_output_name")) not in _SERVED_OUTPUTS:
        raise ModelError(f"{name}: method_output_name {output!r} is not supported")
    if "message" in modalities:
        raise ModelError(f"{name}: modality_config has `message`; inputs that need a chat template are not supported")
    if dimensions := read_json(folder, MODEL_SETTINGS).get("truncate_dim"):
        raise ModelError(
            f"{MODEL_SETTINGS}: truncate_dim is not supported; remove it, and send `dimensions: {dimensions}` instead"
        )
    read_text_settings(folder)


def longest_input(folder: Path) -> int | None:
    """Return the most tokens that the checkpoint's files allow an input, if they set a limit."""
    name, settings = _transformer_settings(folder)
    tokenizer_name = transformer_module(folder).file("tokenizer_config.json")
    candidates = [
        (name, _mapping(name, settings, "tokenizer_args"), "model_max_length"),
        (name, _mapping(name, settings, "processor_kwargs"), "model_max_length"),
        (name, settings, "max_seq_length"),
        (tokenizer_name, read_json(folder, tokenizer_name), "model_max_length"),
    ]
    for file, values, key in candidates:
        if (limit := values.get(key)) is not None:
            if not isinstance(limit, int | float) or not limit >= 1:
                raise ModelError(f"{file}: {key} must be a positive integer, not {limit!r}")
            return int(min(limit, 1 << 62))  # A tokenizer without a limit has 1e30, or infinity.
    return None


def read_text_settings(folder: Path) -> TextSettings:
    """Read the prompts and the casing. A folder without sentence-transformers' files, or a GGUF file, has defaults."""
    modules = read_modules(folder)
    if not modules:
        return TextSettings()
    settings = read_json(folder, MODEL_SETTINGS)
    prompts = {name: text or "" for name, text in _mapping(MODEL_SETTINGS, settings, "prompts").items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise ModelError(f"{MODEL_SETTINGS}: each of the prompts must be a text")
    default_prompt = settings.get("default_prompt_name")
    if default_prompt is not None and default_prompt not in list(prompts):
        raise ModelError(f"{MODEL_SETTINGS}: default_prompt_name {default_prompt!r} is not one of its prompts")
    poolings = [read_json(folder, module.file("config.json")) for module in modules if module.kind == "Pooling"]
    return TextSettings(
        prompts=prompts,
        default_prompt=default_prompt,
        lower_case=bool(_transformer_settings(folder)[1].get("do_lower_case")),
        pools_prompt=all(pooling.get("include_prompt", True) for pooling in poolings),
    )


def _is_module(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("type"), str) and isinstance(entry.get("path"), str)


def _transformer_settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """Return the name of the transformer module's settings file, and what it holds."""
    names = map(transformer_module(folder).file, TRANSFORMER_SETTINGS) if read_modules(folder) else ()
    found = ((name, settings) for name in names if (settings := read_json(folder, name)))
    return next(found, (TRANSFORMER_SETTINGS[0], {}))


def _mapping(file: str, settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key) or {}, dict):
        raise ModelError(f"{file}: {key} must be a JSON object, not {value!r}")
    return value


def _pooling_modes(folder: Path, module: ListedModule) -> tuple[PoolingMode, ...]:
    name = module.file("config.json")
    settings = read_json(folder, name, required=True)
    if not (named := settings.get("pooling_mode")):
        return tuple(mode for flag, mode in _MODE_FLAGS.items() if settings.get(flag)) or (PoolingMode.MEAN,)
    try:
        return tuple(map(PoolingMode, named if isinstance(named, list) else [named]))
    except ValueError:
        supported = ", ".join(mode.value for mode in PoolingMode)
        raise ModelError(f"{name}: pooling_mode {named!r} is not supported; these are: {supported}") from None


def _dense(module: ListedModule, settings: Mapping[str, Any], inputs: int, exists: Callable[[str], bool]) -> HeadDense:
    """Describe a dense layer. All call their tensors `linear`, so the description puts the folder's name first."""
    name = module.file("config.json")
    if settings.get("use_residual"):
        raise ModelError(f"{name}: use_residual is not supported")
    if settings.get("in_features") != inputs:
        raise ModelError(f"{name}: in_features is {settings.get('in_features')!r}, but its input has {inputs} elements")
    if not isinstance(outputs := settings.get("out_features"), int) or outputs < 1:
        raise ModelError(f"{name}: out_features must be a positive integer, not {outputs!r}")
    if not exists(module.file(_DENSE_WEIGHTS)):
        raise ModelError(
            f"the model has no {module.file(_DENSE_WEIGHTS)}. Only safetensors weights are read, since a "
            "pytorch_model.bin can run code; load the model with sentence-transformers, and save it again"
        )
    function = str(settings.get("activation_function", "torch.nn.Tanh"))
    activations = {activation.value: activation for activation in HeadActivation}
    activation = activations.get(function.rpartition(".")[2].lower())
    if activation is None or not function.startswith("torch."):
        raise ModelError(
            f"{name}: activation_function {function!r} is not supported; these are torch's: {', '.join(activations)}"
        )
    return HeadDense(
        weight=Table(module.file("linear.weight"), shape=(outputs, inputs)),
        bias=Table(module.file("linear.bias"), shape=(outputs,)) if settings.get("bias", True) else None,
        activation=activation,
    )

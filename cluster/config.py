"""Muntin's configuration: the `args` of its Serve application. `docs/configuration.md` explains each key.

A field's `description` says which values are allowed. The error message for a wrong value quotes it, and so does
`--help`, for which `cluster/cli/key_help.py` says what each key does.
"""

import difflib
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from cluster.config_section import ConfigSection, Count, Origin, Ratio, Seconds, Size, Text, TokenTotal
from cluster.config_values import (
    DEFAULT_WEIGHT_CACHE,
    off_as_none,
    read_adapter_list,
    split_commas,
    switch_as_size,
    synonyms,
)
from cluster.config_values import expand_multiplier as expand_multiplier
from cluster.hisparse_config import HiSparseConfig, read_hisparse_config
from cluster.speculative_config import DEFAULT_SPECULATION, SpeculativeConfig, read_speculative_config
from cluster.user_home import expand_home
from workers.model.lora import MAX_ADAPTERS


class ConfigError(ValueError):
    """A wrong configuration. The message names each wrong key, its model, and what is allowed."""


ANY_ORIGIN = "*"

_COUNT = "a whole number from 1"
_SECONDS = "a number of seconds above 0"
_RATIO = "a number in (0, 1]"

_INNER_SECTIONS: dict[str, type[ConfigSection]] = {
    "speculative_config": SpeculativeConfig,
    "hisparse_config": HiSparseConfig,
}

_LATER_KEYS = ("task", "num_state_slots", "moe_cache_size", "hisparse_config")


class AdapterConfig(ConfigSection):
    """One entry of a model's `adapters`."""

    model: Text = Field(description="a hub id or a folder, with a PEFT LoRA adapter")
    name: Text = Field(default_factory=lambda values: values.get("model", ""), description="one line of text")
    model_revision: Text = Field("main", description="a branch, tag or commit, as text")

    @property
    def location(self) -> str:
        """The hub id or folder in `model`, with `~` expanded."""
        return expand_home(self.model)


class ModelConfig(ConfigSection):
    """One entry of `models`."""

    model: Text = Field(description="a hub id, a folder, a GGUF file, or a hub id with a GGUF tag such as :Q4_K_M")
    name: Text = Field(default_factory=lambda values: values.get("model", ""), description="one line of text")
    model_revision: Text = Field("main", description="a branch, tag or commit, as text")
    tokenizer: Text | None = Field(None, description="a hub id or a folder")
    task: Annotated[Literal["auto", "generate", "embed", "rerank"], synonyms(embedding="embed", score="rerank")] = (
        Field("auto", description="auto, generate, embed or rerank")
    )
    adapters: Annotated[tuple[AdapterConfig, ...], BeforeValidator(read_adapter_list)] = Field(
        (), description="a list of adapters, each with a name and a model, or name=path,name=path"
    )
    pinned: bool = Field(False, description="true or false")
    idle_timeout: Annotated[Seconds | None, BeforeValidator(off_as_none)] = Field(
        None, description=f"off, or {_SECONDS}"
    )
    tensor_parallel_size: Count = Field(1, description=_COUNT)
    replicas: Count = Field(1, description=_COUNT)
    max_replicas: Count | None = Field(None, description="a whole number, at least replicas")
    device: Annotated[Literal["auto", "gpu", "cpu"], synonyms(cuda="gpu")] = Field(
        "auto", description="auto, gpu or cpu"
    )
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], synonyms(half="float16", float="float32")] = (
        Field("auto", description="auto, bfloat16, float16 or float32")
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], synonyms(fp8_e4m3="fp8")] = Field(
        "auto", description="auto or fp8"
    )
    speculative_config: Annotated[SpeculativeConfig | None, BeforeValidator(read_speculative_config)] = Field(
        None,
        description='off, a method, or keys and values, as in {"method": "draft_model", "model": "org/small-model"}',
    )
    max_model_len: TokenTotal | None = Field(None, description=_COUNT)
    max_running_requests: Count | None = Field(None, description=_COUNT)
    max_prefill_length: TokenTotal | None = Field(None, description=_COUNT)
    page_size: Count | None = Field(None, description=_COUNT)
    memory_ratio: Ratio = Field(0.9, description=_RATIO)
    num_tokens: TokenTotal | None = Field(None, description="a positive multiple of page_size, at least max_model_len")
    swa_full_tokens_ratio: Ratio | None = Field(None, description=_RATIO)
    swa_num_tokens: TokenTotal | None = Field(
        None, description="a positive multiple of page_size, from the window pool's minimum to num_tokens"
    )
    num_state_slots: Count | None = Field(None, ge=2, description="a whole number above max_running_requests")
    moe_cache_size: Count | None = Field(None, description="a whole number, from the experts of one layer to all")
    hisparse_config: Annotated[HiSparseConfig | None, BeforeValidator(read_hisparse_config)] = Field(
        None, description='off, on, or keys and values, as in {"device_buffer_size": 4096}'
    )
    host_cache: Annotated[Size | None, BeforeValidator(off_as_none)] = Field(
        None, description="off, or a size of at least 1MiB, such as 2GiB"
    )

    @model_validator(mode="after")
    def _check_one_window_size(self) -> Self:
        if self.swa_num_tokens and self.swa_full_tokens_ratio:
            raise ValueError("give swa_num_tokens or swa_full_tokens_ratio, not both")
        return self

    @model_validator(mode="after")
    def _check_state_slots(self) -> Self:
        slots, running = self.num_state_slots, self.max_running_requests
        if slots and running and slots <= running:
            raise ValueError(f"num_state_slots is {slots}; it must be above max_running_requests, which is {running}")
        return self

    @model_validator(mode="after")
    def _check_max_replicas(self) -> Self:
        if self.most_replicas < self.replicas:
            raise ValueError(
                f"max_replicas is {self.max_replicas}; it must be at least replicas, which is {self.replicas}"
            )
        return self

    @model_validator(mode="after")
    def _check_adapter_count(self) -> Self:
        if len(self.adapters) > MAX_ADAPTERS:
            raise ValueError(f"it has {len(self.adapters)} adapters, and a model may have at most {MAX_ADAPTERS}")
        return self

    @property
    def most_replicas(self) -> int:
        """`max_replicas`, or its default."""
        return self.max_replicas or self.replicas

    @property
    def names(self) -> list[str]:
        """The names under which clients reach it: its own, and its adapters'."""
        return [self.name, *(adapter.name for adapter in self.adapters)]

    @property
    def location(self) -> str:
        """The hub id or folder in `model`, with `~` expanded."""
        return expand_home(self.model)

    def with_adapters(self, adapters: Sequence[AdapterConfig]) -> Self:
        """Return the entry with these adapters. With none, it is written without the key."""
        given = self.model_fields_set | {"adapters"} if adapters else self.model_fields_set - {"adapters"}
        return self.model_construct(given, **dict(self) | {"adapters": tuple(adapters)})

    @property
    def tokenizer_location(self) -> str | None:
        """The hub id or folder in `tokenizer`, with `~` expanded."""
        return expand_home(self.tokenizer) if self.tokenizer else None

    @property
    def speculation(self) -> SpeculativeConfig:
        """`speculative_config`, or its default."""
        return self.speculative_config or DEFAULT_SPECULATION

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two configurations that the same running group could serve."""
        left_out = {"pinned", "replicas", "max_replicas", "idle_timeout", "adapters"}
        # Stored records hold the fingerprints of releases that did not have these keys.
        left_out |= {key for key in _LATER_KEYS if getattr(self, key) == ModelConfig.model_fields[key].default}
        left_out |= {"speculative_config"} if self.speculation == DEFAULT_SPECULATION else set()
        keys = self.model_dump_json(exclude=left_out)
        return hashlib.sha256(keys.encode()).hexdigest()[:16]


class ClusterConfig(ConfigSection):
    """The whole of `args`: the models, and the keys that apply to all of them."""

    models: tuple[ModelConfig, ...] = Field(min_length=1, description="a list of one or more models")
    cpu_devices: Count | None = Field(None, le=1024, description="a whole number from 1 to 1024")
    cpu_device_memory: Size | None = Field(None, description="a size of at least 1MiB, such as 4GiB")
    weight_cache: Annotated[Size | None, BeforeValidator(switch_as_size)] = Field(
        DEFAULT_WEIGHT_CACHE, description="on, off, or a size of at least 1MiB, such as 20GiB"
    )
    elastic_cache: bool = Field(True, description="true or false")
    gateways: Count = Field(1, le=256, description="a whole number from 1 to 256")
    load_timeout: Seconds = Field(600, description=_SECONDS)
    drain_timeout: Seconds = Field(120, description=_SECONDS)
    hang_timeout: Seconds = Field(10, description=_SECONDS)
    wait_for_pinned: bool = Field(False, description="true or false")
    allowed_origins: Annotated[tuple[Origin, ...] | None, BeforeValidator(split_commas)] = Field(
        None, description='a list of origins without a path, such as https://chat.example.com, or "*" for any'
    )
    keys_file: Text | None = Field(None, description="the path of a YAML file")

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        for name, count in Counter(model.name for model in self.models).items():
            if count > 1:
                raise ValueError(f"{count} models have the name {name!r}; give each its own `name`")
        owners = {model.name: "a model" for model in self.models}
        for model in self.models:
            for adapter in model.adapters:
                if owner := owners.get(adapter.name):
                    raise ValueError(
                        f"model {model.name!r}: adapter {adapter.name!r} has the name of {owner}; "
                        "give each its own `name`"
                    )
                owners[adapter.name] = f"an adapter of model {model.name!r}"
        return self

    @property
    def keys_path(self) -> Path | None:
        """The path in `keys_file`, with `~` expanded."""
        return Path(expand_home(self.keys_file)) if self.keys_file else None

    def as_written(self) -> dict[str, Any]:
        cluster_keys = {key: value for key, value in super().as_written().items() if key != "models"}
        return cluster_keys | {"models": [model.as_written() for model in self.models]}


CLUSTER_KEYS = tuple(key for key in ClusterConfig.model_fields if key != "models")

Section = TypeVar("Section", bound=ConfigSection)


@dataclass(frozen=True)
class DeployedConfig:
    """A configuration, with the time when its application was built.

    The time tells the controller which one is the newest, since replicas of an older one may still be starting.
    """

    config: ClusterConfig
    built_at: float


def parse(args: Any) -> ClusterConfig:
    """Validate `args`, or raise a `ConfigError` with one line for each wrong key."""
    return parse_as(ClusterConfig, args, where="args")


def parse_as(section: type[Section], args: Any, where: str) -> Section:
    """Validate `args` as `parse` does, for a section that may have more keys. `where` names it in messages."""
    try:
        return section.model_validate(args)
    except ValidationError as error:
        # One wrong model also makes the list too short, and its name's default impossible: echoes, not causes.
        echoes = ("too_short", "default_factory_not_called")
        found = error.errors()
        causes = [details for details in found if details["type"] not in echoes] or found
        raise ConfigError("\n".join(_explain(args, details, section, where) for details in causes)) from None


def parse_model(keys: Any) -> ModelConfig:
    """Validate one entry of `models`, as `parse` would."""
    return parse({"models": [keys]}).models[0]


def parse_adapter(keys: Any) -> AdapterConfig:
    """Validate one entry of a model's `adapters`."""
    return parse_as(AdapterConfig, keys, where="adapter")


def unknown_key(where: str, key: str, section: type[BaseModel]) -> str:
    """Return the message for a key that `section` does not have, with the closest that it does."""
    close = difflib.get_close_matches(key.replace("-", "_"), section.model_fields, n=1)
    hint = f" (did you mean {close[0]}?)" if close else ""
    return f"{where}: unknown key {key!r}{hint}; the keys are {', '.join(section.model_fields)}"


def _label(kind: str, entry: Any, index: int) -> str:
    """Return what a message calls an entry of `models` or `adapters`: its name, or its number if it has none."""
    if isinstance(entry, Mapping) and (name := entry.get("name") or entry.get("model")):
        return f"{kind} {name!r}"
    return f"{kind} number {index + 1}"


def _is_rule(error: ErrorDetails) -> bool:
    """Say whether one of a section's own rules has refused its keys, rather than the parser of a text."""
    return error["type"] == "value_error" and type(error["ctx"]["error"]) is ValueError


def _explain(args: Any, error: ErrorDetails, section: type[ConfigSection], where: str) -> str:
    """Turn one of pydantic's errors into a line that says where it is and what is allowed."""
    path = error["loc"]
    if len(path) > 1 and path[0] == "models" and isinstance(path[1], int):
        section = ModelConfig
        args = list(args["models"])[path[1]]
        where = _label("model", args, index=path[1])
        path = path[2:]
    if len(path) > 1 and path[0] == "adapters" and isinstance(path[1], int):
        section = AdapterConfig
        entry = list(read_adapter_list(args["adapters"]))[path[1]]
        where = f"{where}, {_label('adapter', entry, index=path[1])}"
        path = path[2:]
    if path and path[0] in _INNER_SECTIONS and (len(path) > 1 or _is_rule(error)):
        section = _INNER_SECTIONS[str(path[0])]
        where = f"{where}, {path[0]}"
        path = path[1:]
    if not path:
        if error["type"] == "value_error":
            return f"{where}: {error['ctx']['error']}"
        example = next(iter(section.model_fields))
        return f"{where}: expected keys and values, such as `{example}: ...`, not {error['input']!r}"
    key = str(path[0])
    if key not in section.model_fields:
        return unknown_key(where, key, section)
    found = "is missing" if error["type"] == "missing" else f"is {error['input']!r}"
    if key == "keys_file" and not isinstance(error["input"], str):  # It may hold the keys themselves.
        found = "is no path"
    return f"{where}: {key} {found}; it must be {section.model_fields[key].description}"

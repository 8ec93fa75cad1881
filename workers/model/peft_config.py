"""Reads a PEFT adapter's `adapter_config.json`: which modules it targets, and with what rank and scale."""

from collections.abc import Mapping
from functools import cache
from math import sqrt
from time import monotonic
from typing import Any

import regex  # type: ignore[import-untyped]

from workers.model.description import ModelError

ADAPTER_CONFIG = "adapter_config.json"

PATTERN_SECONDS = 10.0
"""How long the file's regular expressions may take in all. Unlike `re`, the `regex` package can give up on one."""

_MAX_ALPHA = 3e38
"""Updates are scaled in float32."""

_UNSERVED = {
    "use_dora": "DoRA",
    "modules_to_save": "training whole modules",
    "lora_bias": "training biases",
    "trainable_token_indices": "training tokens' embeddings",
    "target_parameters": "adapting parameters, such as an MoE's experts,",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeating layers",
}
"""The options that change what an adapter computes. PEFT names further variants `use_...` or `..._config`."""

_SERVED_VARIANTS = {
    *("use_rslora", "runtime_config"),
    # These only steer an initialisation, and `init_lora_weights` says whether that is in force.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
}

_SERVED_INITIALISATIONS = ("gaussian", "eva", "orthogonal", "mica", "nora")
"""The others, such as PiSSA, OLoRA, CorDA and LoftQ, also change the base model's weights."""


class PeftLoRAConfig:
    """The options of a LoRA adapter. A module is named as it was in the model that the adapter was trained on."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        _refuse_unserved(values)
        self._values = values
        self._compile = cache(regex.compile)  # There may be a pattern for each module.
        self._deadline = monotonic() + PATTERN_SECONDS

    @property
    def base_name(self) -> str | None:
        """The hub id or folder of the model that the adapter was trained on. A copy of it may have any other name."""
        name = self._values.get("base_model_name_or_path")
        return name if name and isinstance(name, str) else None

    def rank(self, module: str) -> int:
        rank = self._for_module(module, "r", overrides="rank_pattern")
        if not isinstance(rank, int) or rank < 1:
            raise ModelError(f"{ADAPTER_CONFIG}: the rank of {module} must be a positive integer, not {rank!r}")
        return rank

    def scale(self, module: str) -> float:
        alpha = self._for_module(module, "lora_alpha", overrides="alpha_pattern")
        if not isinstance(alpha, int | float) or not abs(alpha) <= _MAX_ALPHA:
            raise ModelError(f"{ADAPTER_CONFIG}: the lora_alpha of {module} must be a finite number, not {alpha!r}")
        rank = self.rank(module)
        return alpha / (sqrt(rank) if self._values.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Say whether PEFT would put the adapter on this module."""
        if self._names("exclude_modules", module):
            return False
        wanted = self._values.get("target_modules")
        if wanted in (None, "all-linear"):  # PEFT chooses the modules, and as a rule writes its choice here.
            return True
        if not self._names("target_modules", module):
            return False
        return isinstance(wanted, str) or module in wanted or self._is_in_chosen_layer(module)

    def _for_module(self, module: str, key: str, overrides: str) -> Any:
        """Return the first override whose pattern matches the end of the module's name, or else the general value."""
        patterns = self._values.get(overrides) or {}
        if not isinstance(patterns, dict):
            raise ModelError(f"{ADAPTER_CONFIG}: {overrides} must be a JSON object, not {patterns!r}")
        for pattern, value in patterns.items():
            if self._matches(overrides, rf"(.*\.)?({pattern})", module):
                return value
        return self._values.get(key, 8)

    def _names(self, key: str, module: str) -> bool:
        """Say whether an option names the module, by a regular expression or in a list of names' endings."""
        value = self._values.get(key) or []
        if isinstance(value, str):
            return self._matches(key, value, module)
        if not isinstance(value, list):
            raise ModelError(f"{ADAPTER_CONFIG}: {key} must be a list or a regular expression, not {value!r}")
        return any(f".{module}".endswith(f".{ending}") for ending in value)

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self._values.get("layers_to_transform")
        return chosen in (None, []) or layer_of(module) in (chosen if isinstance(chosen, list) else [chosen])

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return bool(self._compile(pattern).fullmatch(module, timeout=max(0, self._deadline - monotonic())))
        except (regex.error, RecursionError) as error:
            raise ModelError(f"{ADAPTER_CONFIG}: {key} has an invalid regular expression: {error}") from error
        except TimeoutError:
            raise ModelError(f"{ADAPTER_CONFIG}: {key} has a regular expression that takes too long") from None


def layer_of(module: str) -> int | None:
    """Return the index of the layer that a module is in, which is the first number in its name."""
    return next((int(part) for part in module.split(".") if part.isdecimal()), None)


def _refuse_unserved(values: Mapping[str, Any]) -> None:
    if (kind := values.get("peft_type")) != "LORA":
        raise ModelError(f"{ADAPTER_CONFIG}: peft_type {kind!r} is not supported; only LORA is")
    for key, value in values.items():
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in _SERVED_VARIANTS
        if value and (is_variant or key in _UNSERVED):
            feature = _UNSERVED.get(key, "that variant of LoRA")
            raise ModelError(f"{ADAPTER_CONFIG}: {key} is {value!r}, and {feature} is not supported")
    if (bias := values.get("bias")) not in (None, "none"):
        raise ModelError(f"{ADAPTER_CONFIG}: bias is {bias!r}, and training biases is not supported")
    initialisation = values.get("init_lora_weights")
    if isinstance(initialisation, str) and initialisation.lower() not in _SERVED_INITIALISATIONS:
        raise ModelError(
            f"{ADAPTER_CONFIG}: init_lora_weights {initialisation!r} is not supported, since it changes the base "
            "model's weights. PEFT can save most such adapters as plain LoRA: see its "
            "path_initial_model_for_weight_conversion"
        )

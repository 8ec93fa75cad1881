"""Reads and validates `config.json`, in the spellings of old and new releases of transformers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from math import isfinite
from typing import Any

from workers.model.description import Activation, ActivationKind, ModelError

# The layer types, as transformers names them.
FULL = "full_attention"
SLIDING = "sliding_attention"

_ACTIVATIONS = {
    "silu": ActivationKind.SILU,
    "swish": ActivationKind.SILU,
    "gelu": ActivationKind.GELU,
    "gelu_new": ActivationKind.GELU_TANH,
    "gelu_fast": ActivationKind.GELU_TANH,
    "gelu_pytorch_tanh": ActivationKind.GELU_TANH,
}


class Config:
    """The keys of a Hugging Face `config.json`, with getters that raise `ModelError` for a bad value.

    A null key has no value. Only an absent key takes a default from `with_defaults`; both take a getter's default.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def with_defaults(self, **defaults: Any) -> "Config":
        """Return a copy in which absent keys take these values."""
        return Config(defaults | self._values)

    def with_values(self, **values: Any) -> "Config":
        """Return a copy in which these keys are overridden."""
        return Config(self._values | values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        """Return a positive integer."""
        value = self.get(key, default)
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise ModelError(f"config.json: {key} must be a positive integer, not {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Return a finite number."""
        value = self.get(key, default)
        if not isinstance(value, int | float) or not isfinite(value):
            raise ModelError(f"config.json: {key} must be a number, not {value!r}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        """Return a finite number above 0."""
        if (value := self.number(key, default)) <= 0:
            raise ModelError(f"config.json: {key} must be above 0, not {value!r}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        """Return a boolean, which may be written as 0 or 1. A string is refused, since even "false" would be true."""
        if (value := self.get(key, default)) not in (False, True):
            raise ModelError(f"config.json: {key} must be true or false, not {value!r}")
        return bool(value)

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        """Return a string that is one of `supported`."""
        return _one_of(key, self.get(key, default), supported)

    def refuse(self, *keys: str) -> None:
        """Raise if any of these options is set. They change the result, and the family does not implement them."""
        for key in keys:
            if self.get(key):
                raise ModelError(f"config.json: {key} is not supported (it is {self.get(key)!r})")

    def activation(self, key: str, default: str) -> Activation:
        return Activation(_ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)])

    def per_layer(self, key: str, supported: Collection[str], default: Callable[[int], str]) -> list[str]:
        """Return one of `supported` for each layer. If the file has no list, `default` maps an index to it."""
        layers = self.count("num_hidden_layers")
        given = self.get(key)
        if given is None:
            return [default(index) for index in range(layers)]
        if not isinstance(given, list | tuple):
            raise ModelError(f"config.json: {key} must be a list, not {given!r}")
        if len(given) < layers:
            raise ModelError(f"config.json: {key} has {len(given)} entries, for {layers} layers")
        return [_one_of(key, entry, supported) for entry in given[:layers]]

    def layer_types(self, is_sliding: Callable[[int], bool]) -> list[str]:
        """Return `FULL` or `SLIDING` for each layer. If the file has no list, `is_sliding` decides by index."""
        return self.per_layer("layer_types", (FULL, SLIDING), lambda index: SLIDING if is_sliding(index) else FULL)


@contextmanager
def reading_config(family: object) -> Iterator[None]:
    """Turn whatever a malformed `config.json` makes a family raise into a `ModelError`."""
    try:
        yield
    except ModelError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"config.json is not a valid {family} configuration: {error!r}") from error


def _one_of(key: str, value: Any, supported: Collection[str]) -> str:
    if not isinstance(value, str) or value not in supported:
        raise ModelError(f"config.json: {key} {value!r} is not supported; these are: {', '.join(supported)}")
    return value

"""What the sections of the configuration have in common: their base class, and the types of their values."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, PlainSerializer, model_validator

from cluster.config_values import expand_multiplier, normalise_origin, normalise_size, refuse_bool, write_size

Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(refuse_bool)]
TokenTotal = Annotated[Count, BeforeValidator(expand_multiplier)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(refuse_bool)]
Ratio = Annotated[float, Field(gt=0, le=1), BeforeValidator(refuse_bool)]
Size = Annotated[ByteSize, Field(ge=1 << 20), BeforeValidator(normalise_size), PlainSerializer(write_size)]
Text = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Origin = Annotated[
    str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+)$"), BeforeValidator(normalise_origin)
]


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_takes_the_default(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    def as_written(self) -> dict[str, Any]:
        """Return the keys that were given, as a file would have them. They parse to an equal configuration."""
        given = self.model_dump(mode="json", exclude_unset=True)
        return {key: "off" if value is None else value for key, value in given.items()}

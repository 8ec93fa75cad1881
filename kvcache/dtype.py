"""The element types of weights and of KV cache entries. Each value is torch's name for the type."""

from enum import StrEnum


class DType(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def bytes(self) -> int:
        return 4 if self is DType.FLOAT32 else 2

"""The element types of weights and of KV cache entries. Each value is torch's name for the type."""

from enum import StrEnum


class DType(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT8 = "float8_e4m3fn"  # for the KV cache alone

    @property
    def bytes(self) -> int:
        return {DType.FLOAT32: 4, DType.FLOAT8: 1}.get(self, 2)

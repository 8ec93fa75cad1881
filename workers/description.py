"""The public home of `DType`."""

from kvcache.dtype import DType

__all__ = ["DType"]

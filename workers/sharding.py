"""The public home of `page_cost`, which gives the bytes of a KV cache page."""

from kvcache.dtype import DType
from kvcache.geometry import PageCost
from workers.model import sharding
from workers.model.description import ModelDescription


def page_cost(model: ModelDescription, width: int, page_size: int, dtype: DType) -> PageCost:
    """Return what a page costs on the most loaded rank, where `width` is the tensor-parallel size."""
    return sharding.page_cost(model, tp_size=width, page_size=page_size, dtype=dtype)

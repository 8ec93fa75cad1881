"""Everything that the ranks of a group must agree on before they start."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from kvcache.dtype import DType
from kvcache.geometry import Geometry
from kvcache.layout import FULL_POOL
from workers.model.description import ModelDescription
from workers.speculation import NO_SPECULATION, Speculation


class DeviceKind(StrEnum):
    CPU = "cpu"
    GPU = "gpu"


@dataclass(frozen=True)
class Seat:
    """Where one rank runs: a GPU, or a number of CPU threads."""

    kind: DeviceKind = DeviceKind.CPU
    index: int = 0  # for a GPU, its number among the cards that the process can see
    threads: int | None = None  # by default, one for each core that the process may use
    cores: tuple[int, ...] = ()  # if given, its threads stay on these


@dataclass(frozen=True)
class EngineSpec:
    """The configuration of an engine. The number of seats is its tensor-parallel size."""

    folder: Path
    model: ModelDescription
    dtype: DType
    geometry: Geometry
    seats: tuple[Seat, ...] = (Seat(),)  # by rank
    revision: int = 0  # how many committed rebuilds have led to `geometry`
    reference_kernels: bool = False
    host_tier: Path | None = None  # a file of the tier's size, which no other group is using
    tokenizer: Path | None = None  # where the tokenizer is, if not with the weights
    weight_cache_bytes: int = 0  # the most disk that this node's packed weights may take; 0 keeps none
    speculation: Speculation = NO_SPECULATION

    @property
    def kv_cache_dtype(self) -> DType:
        pools = self.geometry.cost.pools
        return pools[FULL_POOL].dtype if pools else self.dtype

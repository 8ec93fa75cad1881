"""Names a shard's entry in the weight cache, and says all that its contents depend on."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from workers.cpu_info import cpu_features
from workers.kernels.interface import Kernels
from workers.model.sharding import Shard
from workers.spec import EngineSpec
from workers.weight_cache.folder import NAME_LENGTH

_PACKING_CODE = ("kernels", "layers", "model", "weight_cache")


class EntryKey(NamedTuple):
    name: str  # of the source, task, shard, dtype, back end and hardware, so that its successor replaces a stale entry
    contents: bytes  # those, and the versions of the files and the code


def entry_key(spec: EngineSpec, shard: Shard, kernels: Kernels, device: torch.device, files_version: str) -> EntryKey:
    """Return a shard's key. The KV cache's size and the model's length limit are no part of it."""
    hardware = torch.cuda.get_device_capability(device) if device.type == "cuda" else sorted(cpu_features())
    place = repr((spec.folder.absolute(), shard, spec.dtype, type(kernels), hardware))
    if spec.model.pooler:  # One checkpoint may be served for several tasks at once, and their matrices differ.
        place += spec.model.task
    if spec.model.mtp:  # The same goes for a checkpoint with and without its MTP layer.
        place += "mtp"
    if spec.geometry.experts and spec.geometry.experts.host_bytes:  # The entry says that its experts go to the host.
        place += "offloaded"
    model = replace(spec.model.with_hot_buffers(None), max_length=0)
    versions = repr((files_version, model, _CODE_VERSION, torch.__version__))
    return EntryKey(
        name=hashlib.sha256(place.encode()).hexdigest()[:NAME_LENGTH],
        contents=hashlib.sha256((place + versions).encode()).digest(),
    )


def _hash_of_sources() -> str:
    workers = Path(__file__).parent.parent
    files = sorted(file for package in _PACKING_CODE for file in (workers / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_CODE_VERSION = _hash_of_sources()  # now, since an upgrade may replace the files while this process waits as a spare

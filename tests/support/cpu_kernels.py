"""The tuned CPU back end without a model or a KV cache, for tests of single operations."""

from contextlib import closing

import numpy as np
import torch

from kvcache.dtype import DType
from kvcache.geometry import CapacitySource, Geometry, PageCost
from kvcache.layout import CacheLayout
from kvcache.slabs import KVStorage
from workers.batch import NO_PAGE_CHANGES, Batch
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.kernels.cpu.backend import CpuKernels
from workers.model.sharding import Shard


def cpu_kernels(dtype, **options):
    geometry = Geometry(PageCost(16, (), ()), (), CapacitySource.NONE, 1, 1)
    storage = KVStorage(CacheLayout((), (), 16), geometry, torch.device("cpu"))
    return closing(CpuKernels(storage, PlanChannel(Shard(), Rendezvous()), DType(dtype), threads=2, **options))


def batch_of(lengths, sampled=None, adapters=None):
    """Return a batch of whole inputs. Each row's token is its number, so `look_up` gives it that row of a table."""
    numbers = np.arange(sum(lengths), dtype=np.int32)
    return Batch(
        tokens=numbers,
        positions=np.concatenate([numbers[:length] for length in lengths]),
        slots=np.arange(len(lengths), dtype=np.int32).repeat(lengths),
        sampled=numbers if sampled is None else np.array(sampled, np.int32),
        page_changes=NO_PAGE_CHANGES,
        adapters=None if adapters is None else np.array(adapters, np.int32).repeat(lengths),
    )

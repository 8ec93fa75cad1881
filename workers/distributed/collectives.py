"""All-reduce, broadcast and gather through torch.distributed: NCCL between GPUs, and gloo otherwise.

A CUDA graph can capture NCCL's collectives. The tuned CPU back end does not use this module, since it has a faster
all-reduce through shared memory.
"""

import os
import sys
from datetime import timedelta

import torch
from torch import distributed
from torch.nn import functional

from workers.distributed.channel import PlanChannel
from workers.model.sharding import shards


class ProcessGroup:
    """The collectives of one tensor-parallel group. With a single rank they do nothing."""

    def __init__(self, channel: PlanChannel, device: torch.device) -> None:
        self._tp_size = channel.shard.tp_size
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        if self._tp_size == 1:
            return
        # A group never leaves its node, so it has no reason to listen on anything but loopback.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
        store = distributed.FileStore(f"/dev/fd/{channel.share_file()}", -1)  # type: ignore[attr-defined]
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=channel.shard.rank,
            world_size=self._tp_size,
            timeout=timedelta(hours=1),
            # Given a device, NCCL connects at once, and so fails before the weights are read.
            device_id=device if on_gpu else None,
        )

    def all_reduce(self, rows: torch.Tensor) -> torch.Tensor:
        """Sum `rows` over all ranks, in place."""
        if self._tp_size > 1:
            distributed.all_reduce(rows)
        return rows

    def broadcast(self, values: torch.Tensor) -> None:
        """Overwrite `values` with those of rank 0."""
        if self._tp_size > 1:
            distributed.broadcast(values, src=0)

    def gather(self, rows: torch.Tensor, width: int) -> torch.Tensor:
        """Join each rank's share of `width` columns side by side. Every rank gets the whole."""
        if self._tp_size == 1 or not len(rows):
            return rows
        widths = [len(shard.of(width)) for shard in shards(self._tp_size)]
        padded = functional.pad(rows, (0, max(widths) - rows.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:, :used] for part, used in zip(parts, widths, strict=True)], 1)

    def close(self) -> None:
        if self._tp_size > 1:
            distributed.destroy_process_group()

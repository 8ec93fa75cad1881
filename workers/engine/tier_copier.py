"""Copies one rank's KV cache pages to and from the host tier, on a thread of its own beside the steps."""

import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from kvcache.host_tier import HostTier, TierLayout
from kvcache.slabs import KVStorage
from kvcache.transfers import Direction, Transfer
from workers.distributed.channel import PlanChannel
from workers.spec import EngineSpec

logger = logging.getLogger("muntin")

Pages = Iterable[tuple[torch.Tensor, int]]
"""Each page's bytes, and their offset in the rank's share of the tier."""


class TierCopier:
    """Carries out transfers in order. On the channel `answers`, the other ranks tell rank 0 how each one went."""

    def __init__(self, file: Path, spec: EngineSpec, storage: KVStorage, answers: PlanChannel, device: torch.device):
        self.progress = 0
        self._storage = storage
        self._answers = answers
        self._file = os.open(file, os.O_RDWR)
        self._layout = TierLayout.within(os.fstat(self._file).st_size, spec.geometry.cost, answers.shard.tp_size)
        share = self._layout.share(answers.shard.rank)
        self._share = _PinnedShare(self._file, share, device) if device.type == "cuda" else _Share(self._file, share)
        self._thread = ThreadPoolExecutor(1, "copier")

    def open_index(self, identity: str) -> HostTier:
        """Open the tier's index, which only rank 0 keeps."""
        memory = mmap.mmap(self._file, self._layout.index_bytes)
        return HostTier(memory, self._layout, self._answers.shard.tp_size, identity)

    def start(self, transfer: Transfer) -> Future[bool]:
        """Start a transfer between two steps. On rank 0 the result says whether every rank has copied its part."""
        return self._thread.submit(self._copy_and_report, self._share.after_this_step(transfer.direction), transfer)

    def close(self) -> None:
        self._thread.shutdown()
        self._answers.close()
        self._share.close()
        os.close(self._file)

    def _copy_and_report(self, copy: Callable[[Pages], None], transfer: Transfer) -> bool:
        try:
            copy(self._pages(transfer))
            copied = True
        except Exception as error:
            logger.warning("A %s of the host tier failed, and is taken as a miss: %s", transfer.direction.value, error)
            copied = False
        if self._answers.shard.rank:
            self._answers.send(copied)
            return copied
        return all([copied, *self._answers.receive()])

    def _pages(self, transfer: Transfer) -> Iterator[tuple[torch.Tensor, int]]:
        for pool, slabs in self._storage.parts:
            start = self._storage.layout.page_bytes(pool) if slabs is self._storage.host_part else 0
            for page, slot in transfer.slots[pool].items():
                self.progress += 1
                yield slabs.page(page).view(torch.uint8), self._layout.offset(pool, slot) + start


class _Share:
    """A CPU rank's part of the tier. System calls copy it: they report a lack of memory where a mapping crashes."""

    def __init__(self, file: int, share: range) -> None:
        self._file = file
        self._start = share.start

    def after_this_step(self, direction: Direction) -> Callable[[Pages], None]:
        return partial(self._copy, direction)

    def close(self) -> None:
        pass

    def _copy(self, direction: Direction, pages: Pages) -> None:
        call = os.pwritev if direction is Direction.SAVE else os.preadv
        for page, offset in pages:
            if (count := call(self._file, [page.numpy().data], self._start + offset)) != len(page):
                raise OSError(f"only {count} of a page's {len(page)} bytes were copied")


class _PinnedShare:
    """A GPU rank's part of the tier. It is pinned, so that the GPU copies directly, on a CUDA stream of its own."""

    def __init__(self, file: int, share: range, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.frombuffer(mmap.mmap(file, len(share), offset=share.start), dtype=torch.uint8)
        with torch.cuda.device(device):
            if error := int(torch.cuda.cudart().cudaHostRegister(self._memory.data_ptr(), len(share), 0)):
                raise MemoryError(f"{len(share):,} bytes of host_cache could not be pinned (CUDA error {error})")

    def after_this_step(self, direction: Direction) -> Callable[[Pages], None]:
        return partial(self._copy, direction, torch.cuda.current_stream(self._device).record_event())

    def close(self) -> None:
        torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())

    def _copy(self, direction: Direction, step: torch.cuda.Event, pages: Pages) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(step)
            try:
                for page, offset in pages:
                    if page.is_cpu:  # HiSparse's part of a page is copied at once, and not behind the step.
                        step.synchronize()
                    slot = self._memory[offset : offset + len(page)]
                    target, source = (slot, page) if direction is Direction.SAVE else (page, slot)
                    target.copy_(source, non_blocking=True)
            finally:
                self._stream.synchronize()

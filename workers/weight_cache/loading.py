"""Loads one rank's shard of a model through the weight cache.

A miss packs each matrix, writes it and drops it, and then goes on as a hit does. So the first load shares its weights
too, and holds only one matrix beside them. If the cache fails at any point, the weights are loaded without it.
A CPU's experts that do not all have slots need a file, so they then get one that lasts as long as the process.
"""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from kvcache.layout import CacheLayout
from workers import cpu_info
from workers.kernels.cpu.checksum import PAGE_BYTES, checksum
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.interface import Kernels, Matrix
from workers.kernels.reference import ReferenceKernels
from workers.layers.decoder import Decoder
from workers.layers.loader import WeightLoader, cos_sin_tables
from workers.layers.mtp import DecoderWithMTP
from workers.layers.pooling import PoolingModel
from workers.layers.weight_reader import open_reader
from workers.model.description import Indexer, ModelError, find
from workers.model.sharding import Shard
from workers.model.tensors import ExpertMatrices, Linear
from workers.spec import DeviceKind, EngineSpec
from workers.status import CacheOutcome, LoadMeter
from workers.weight_cache.file import DamagedFile, FileWriter, MappedFile, StaleFile
from workers.weight_cache.folder import CacheFolder, default_path
from workers.weight_cache.guard import FileGuard, FileStamp
from workers.weight_cache.keys import EntryKey, entry_key
from workers.weight_cache.notes import Note

logger = logging.getLogger("muntin")

ATTEMPTS = 3
"""How often a load looks for its entry. The writer that it waited for may have died, and then it writes one itself."""

ALWAYS_CHECKED_BYTES = 256 << 20
"""A file up to this size is checked at every load, since that takes no time that anyone would notice."""


class LoadedModel(NamedTuple):
    model: Decoder | PoolingModel
    expert_layers: Sequence[ExpertRecords]
    outcome: CacheOutcome = CacheOutcome.OFF
    identity_note: Note | None = None  # where the checkpoint's identity may be kept, so that a hit need not read it
    guard: FileGuard | None = None  # of the file, if the weights are a mapping of it


class ModelLoader:
    """Builds one rank's shard of a model from the weight cache if it can, and otherwise from the checkpoint."""

    def __init__(
        self,
        spec: EngineSpec,
        shard: Shard,
        layout: CacheLayout,
        kernels: Kernels,
        device: torch.device,
        meter: LoadMeter,
    ) -> None:
        self._spec = spec
        self._shard = shard
        self._layout = layout
        self._kernels = kernels
        self._device = device
        self._meter = meter
        seat = spec.seats[shard.rank]
        self._maps_weights = seat.kind is DeviceKind.CPU
        self._pages_experts = self._maps_weights and spec.geometry.offloads_experts
        self._threads = seat.threads or len(cpu_info.usable_cores())
        self._reader = open_reader(spec.folder, spec.model)
        self._folder = CacheFolder(default_path(), limit=spec.weight_cache_bytes)
        matrices = [part for part in shard.part_of(spec.model).parts() if isinstance(part, Linear | ExpertMatrices)]
        self._has_packed_parts = any(matrix.held_packing for matrix in matrices)
        self._bytes = sum(matrix.bytes(spec.dtype.bytes) for matrix in matrices)

    def load(self, files_version: str) -> LoadedModel:
        self._meter.begin(self._bytes)
        outcome = CacheOutcome.OFF
        if self._is_worth_keeping():
            try:
                return self._through_cache(
                    entry_key(self._spec, self._shard, self._kernels, self._device, files_version)
                )
            except OSError as error:
                logger.warning("The weights are loaded without the weight cache in %s: %s", self._folder.path, error)
                outcome = CacheOutcome.UNAVAILABLE
        loaded = self._through_scratch_file() if self._pages_experts else self._build(lambda pack: pack())
        return loaded._replace(outcome=outcome)

    def _is_worth_keeping(self) -> bool:
        """A GPU takes dense weights as the checkpoint has them, and the reference back end repacks only experts."""
        if not self._spec.weight_cache_bytes:
            return False
        if isinstance(self._kernels, ReferenceKernels):
            return self._maps_weights and self._spec.geometry.experts is not None
        return self._maps_weights or self._has_packed_parts

    def _through_scratch_file(self) -> LoadedModel:
        key = bytes(32)
        try:
            file = self._folder.scratch_file(self._bytes)
            self._pack_into(file, key)
            os.fsync(file.fileno())  # Some file systems tell only now that they are full.
            guard = FileGuard(file, FileStamp.of(file, key))
            return self._build_from(MappedFile(file, key))._replace(guard=guard)
        except OSError as error:
            raise ModelError(
                f"its experts without a slot need a file of {self._bytes:,} bytes in {self._folder.path}: {error}; "
                "make room there, or set MUNTIN_WEIGHT_CACHE_DIR"
            ) from error

    def _through_cache(self, key: EntryKey) -> LoadedModel:
        outcome = CacheOutcome.HIT
        for _ in range(ATTEMPTS):
            if loaded := self._read(key, outcome):
                return loaded
            outcome = CacheOutcome.MISS
            self._write(key)
        raise OSError("its file did not last until it was read")

    def _read(self, key: EntryKey, outcome: CacheOutcome) -> LoadedModel | None:
        """Build the model from its entry, or return None if that is missing, stale or damaged."""
        file = self._folder.open(key.name)
        if file is None:
            return None
        with ExitStack() as cleanup:
            cleanup.enter_context(file)
            guard = FileGuard(file, FileStamp.of(file, key.contents))  # from before the first byte is read
            try:
                mapped = MappedFile(file, key.contents)
                self._check(mapped, key, guard.stamp)
                loaded = self._build_from(mapped)
                guard.check()
            except (DamagedFile, StaleFile) as error:
                level = logging.WARNING if isinstance(error, DamagedFile) else logging.INFO
                logger.log(level, "%s is written again, since %s.", file.name, error)
                self._folder.discard(key.name, file)
                return None
            self._folder.trim()
            model = self._spec.model  # The identity also covers these two settings, which the key leaves out.
            hot_buffers = [indexer.hot_buffer_size for indexer in find(model, Indexer)]
            identity_note = self._folder.note(key.name, "identity", subject=(key, model.max_length, hot_buffers))
            if self._maps_weights:
                cleanup.pop_all()
            return loaded._replace(
                outcome=outcome, identity_note=identity_note, guard=guard if self._maps_weights else None
            )

    def _build_from(self, mapped: MappedFile) -> LoadedModel:
        matrices = mapped.matrices(copy_to=None if self._maps_weights else self._device)
        loaded = self._build(lambda _pack: next(matrices))
        if self._maps_weights:
            mapped.pin(skipped=[layer.records for layer in loaded.expert_layers if self._pages_experts])
        return loaded

    def _check(self, mapped: MappedFile, key: EntryKey, stamp: FileStamp) -> None:
        """Check every byte, except those of a large file that were found right and are still in memory."""
        note = self._folder.note(key.name, "checksums", subject=replace(stamp, path=""))
        known = note.read() if stamp.size > ALWAYS_CHECKED_BYTES else None
        stays_mapped = not self._spec.geometry.offloads_experts
        checksums = mapped.check(self._threads, known=known, checked=self._meter.reach, stays_mapped=stays_mapped)
        if checksums != known:
            note.write(checksums)

    def _write(self, key: EntryKey) -> None:
        """Write the entry, or wait for the process that is writing it."""
        with self._folder.create(key.name, self._bytes) as file:
            if file is None:
                self._meter.begin(self._bytes)
                self._folder.wait_for_writer(key.name, written=self._meter.reach)
            else:
                self._pack_into(file, key.contents)

    def _pack_into(self, file: BinaryIO, key: bytes) -> None:
        self._meter.begin(self._bytes)
        writer = FileWriter(file, key)
        self._build(lambda pack: writer.add(pack()))
        writer.finish()

    def _build(self, source: Callable[[Callable[[], Matrix]], Matrix]) -> LoadedModel:
        """Build the model with the matrices that `source` gives, and count their bytes."""
        done = 0

        def counted(pack: Callable[[], Matrix], parts: Sequence[Linear | ExpertMatrices]) -> Matrix:
            nonlocal done
            matrix = source(pack)
            done += sum(part.bytes(self._spec.dtype.bytes) for part in parts)
            self._meter.reach(done / self._bytes)
            return matrix

        model = self._shard.part_of(self._spec.model)
        loader = WeightLoader(
            shard=self._shard,
            reader=self._reader,
            layout=self._layout,
            kernels=self._kernels,
            cos_sin=cos_sin_tables(self._kernels, model.max_length),
            matrices=counted,
            request_slots=self._spec.geometry.max_running_requests,
            draft_tokens=self._spec.speculation.max_tokens,
        )
        build = PoolingModel if model.pooler else DecoderWithMTP if model.mtp else Decoder
        return LoadedModel(build(model, loader), loader.expert_layers)


def warm_up() -> None:
    """Compile the checksum, or read it from disk, ahead of need."""
    checksum(np.zeros(PAGE_BYTES, np.uint8))

"""The expert cache of a CPU device. An expert has a slot while its part of the mapped file is in the process's memory.

So a miss copies nothing, an expert's address never changes, and replicas share the bytes. The others are left to the
page cache, which keeps them only while the machine has memory to spare.
"""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from kvcache.expert_slots import ExpertSlots
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.file_pages import FilePages
from workers.kernels.interface import ExpertLayers
from workers.kernels.slot_table import EMPTY, ExpertTable, Indices, keep_hottest
from workers.model.description import ModelError
from workers.status import SlotTraffic


class MappedExpertCache:
    """The `ExpertCache` of the tuned CPU back end and of the reference one."""

    def __init__(self, experts: ExpertLayers, slots: ExpertSlots) -> None:
        self.read_failure: str | None = None
        self.progress = 0
        self._layers = experts.layers
        self._are_mapped = experts.are_mapped
        self._per_layer = len(experts.layers[0])
        self._pages = [
            FilePages(layer.records.data_ptr() + expert * layer.record_bytes, layer.record_bytes)
            for layer in experts.layers
            for expert in range(self._per_layer)
        ]
        self._table = ExpertTable(len(self._layers), self._per_layer, slots=0, streaming_rows=experts.streaming_rows)
        self._fetched_bytes = 0
        self._reader = ThreadPoolExecutor(1, "experts")
        self._reading: Future[None] | None = None
        if slots.is_partial:
            for layer in self._layers:
                _pages_of(layer).drop()
            self.resize(slots)
        else:
            self._table.owners = np.arange(len(self._pages))

    @property
    def is_partial(self) -> bool:
        """Whether any of this rank's experts may be without a slot. If not, `note_pass` can replace every `fetch`."""
        return len(self._table.owners) < len(self._pages)

    @property
    def traffic(self) -> SlotTraffic:
        return SlotTraffic(hits=self._table.hits, misses=self._table.misses, fetched_bytes=self._fetched_bytes)

    def index_of(self, layer: ExpertRecords) -> int:
        return self._layers.index(layer)

    def note_pass(self, counts: Indices, rows: int) -> None:
        """Note how many of a pass's rows chose each expert of each layer, so that a rebuild can keep the hottest."""
        if len(ran := np.flatnonzero(counts.any(axis=1))):  # An MTP layer has passes of its own.
            layers = slice(ran[0], ran[-1] + 1)
            self._table.warm(layers, counts[layers], rows)

    def fetch(self, layer: int, counts: Indices, rows: int) -> bool:
        """Bring in the experts that some of the `rows` have chosen. False means that they must not be used."""
        if self.read_failure:
            return False
        missed, evicted = self._table.claim(layer, counts, rows)
        for expert in evicted.tolist():
            self._pages[expert].drop()
        self._read_ahead(missed.tolist())  # The disk gets all requests before the first is waited for.
        if rows >= self._table.streaming_rows:
            self._stream(layer + 1)
        self._fetched_bytes += len(missed) * self._layers[layer].record_bytes
        return self._populate(missed)

    def resize(self, slots: ExpertSlots) -> None:
        former = self._table.owners
        count = min(slots.count, len(self._pages))
        if count == len(former):
            return
        if count == len(self._pages):
            self._hold_all()
            return
        if self._layers[0].records.is_cuda:
            raise ModelError(
                "a GPU needs the Triton kernels to offload experts, and this model runs on the reference ones"
            )
        if not self._are_mapped:
            raise ModelError(
                "its experts lie in no file, since they were loaded without the weight cache; set moe_cache_size in "
                "its configuration instead"
            )
        self._table.owners = keep_hottest(former, self._table.heat, count)
        for layer in self._layers:
            _pages_of(layer).unpin()
        for expert in np.setdiff1d(former[former != EMPTY], self._table.owners).tolist():
            self._pages[expert].drop()
        if len(former) == len(self._pages):  # Linux has also dropped the rest of each huge page.
            for slot, expert in enumerate(self._table.owners.tolist()):
                self.progress += 1
                if not self._pages[expert].populate():
                    self._table.owners[slot] = EMPTY  # The step that needs it tries again, and reports the failure.

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _populate(self, experts: Indices) -> bool:
        for expert in experts.tolist():
            self.progress += 1
            if not self._pages[expert].populate():
                self.read_failure = (
                    f"an expert of MoE layer {expert // self._per_layer} could not be read from its file in the "
                    "weight cache; the disk has failed, or the file was cut short"
                )
                return False
        return True

    def _hold_all(self) -> None:
        """Map every expert, or raise and leave the slots as they were."""
        absent = [self._pages[expert] for expert in np.setdiff1d(np.arange(len(self._pages)), self._table.owners)]
        for pages in absent:
            self.progress += 1
            if not pages.populate():
                for each in absent:
                    each.drop()
                raise ModelError("its experts could not be read from their file in the weight cache")
        for layer in self._layers:
            self.progress += 1
            _pages_of(layer).pin()
        self._table.owners = np.arange(len(self._pages))

    def _stream(self, layer: int) -> None:
        """Have a layer's experts read from the disk while the layer before it computes."""
        if self._reading:
            self._reading.cancel()  # If it has not begun, it comes too late.
        if layer < len(self._layers) and self.is_partial:
            experts = np.arange(layer * self._per_layer, (layer + 1) * self._per_layer)
            self._reading = self._reader.submit(self._read_ahead, np.setdiff1d(experts, self._table.owners).tolist())

    def _read_ahead(self, experts: Iterable[int]) -> None:
        for expert in experts:
            self.progress += 1
            self._pages[expert].read_ahead()


def _pages_of(layer: ExpertRecords) -> FilePages:
    return FilePages(layer.records.data_ptr(), layer.records.nbytes)

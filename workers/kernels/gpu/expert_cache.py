"""The expert cache of a GPU. Kernels claim slots and fill them from pinned host memory, so the host never waits.

While every expert has a slot, each layer's records lie on the device, and there is no copy on the host.
"""

from collections.abc import Callable

import numpy as np
import torch

from kvcache.expert_slots import ExpertSlots
from kvcache.slabs import Slabs, allocate_on_host, release_spare_memory
from workers.kernels.expert_records import ExpertRecords
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.expert_slots import SlotTensors, claim_experts, fetch_experts
from workers.kernels.gpu.moe import record_addresses
from workers.kernels.gpu.slot_counters import SlotCounters
from workers.kernels.interface import ExpertLayers
from workers.kernels.slot_table import EMPTY, STREAMING_CHOICES, Indices, keep_hottest
from workers.status import SlotTraffic

MAX_GRAPH_FETCH = 16 << 30
"""The most bytes that a CUDA graph may be expected to fetch. The watchdog sees no progress until a graph ends."""


class DeviceExpertCache:
    """The `ExpertCache` of the Triton back end. With partial `slots`, the layers' records must be on the host."""

    read_failure: str | None = None  # A GPU that cannot read the host's memory stops altogether.

    def __init__(self, experts: ExpertLayers, slots: ExpertSlots, device: torch.device, chip: Chip) -> None:
        self.progress = 0
        self.counters = SlotCounters(device)
        self._layers = experts.layers
        self._streaming_rows = experts.streaming_rows
        self._per_layer = len(experts.layers[0])
        self._total = len(self._layers) * self._per_layer
        self._device = device
        self._chip = chip
        self._tensors = SlotTensors.zeros(len(self._layers), self._per_layer, device)
        self._slabs = Slabs(0, max(layer.record_bytes for layer in self._layers), torch.uint8, device)
        self._on_device = set() if slots.is_partial else set(self._layers)
        self._pinned: set[ExpertRecords] = set()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pass_streams = False
        self._is_fetching_ahead = False
        self._claim(0, expert_starts=None, live_rows=None)  # There is no slot yet, so this only compiles the kernel.
        self.resize(slots)

    @property
    def traffic(self) -> SlotTraffic:
        return self.counters.traffic

    def addresses_of(self, layer: ExpertRecords) -> torch.Tensor:
        return self._tensors.addresses[self._layers.index(layer)]

    def allows_a_graph(self, rows: int) -> bool:
        """Say whether a pass of so many rows fetches little enough for a CUDA graph. All ranks agree on this."""
        if not self._slots.is_partial:
            return True
        chosen_share = STREAMING_CHOICES * rows / self._streaming_rows
        absent_bytes = self._slots.all_bytes * (1 - self._slots.count / self._slots.most)
        return rows < self._streaming_rows and chosen_share * absent_bytes <= MAX_GRAPH_FETCH

    def begin_pass(self, rows: int) -> None:
        """Announce a pass that is launched kernel by kernel. Only such a pass streams."""
        self._pass_streams = self._slots.is_partial and rows >= self._streaming_rows

    def fetch(self, layer: ExpertRecords, live_rows: torch.Tensor, expert_starts: torch.Tensor) -> None:
        """Queue the fetch of a layer's chosen experts. A pass that streams also starts on the next layer's."""
        index = self._layers.index(layer)
        self._join()
        self._claim(index, expert_starts, live_rows)
        fetch_experts(self._tensors, layer.record_bytes, self._chip)
        if self._pass_streams and index + 1 < len(self._layers):
            self._claim(index + 1, expert_starts=None, live_rows=None)
            self._beside_the_step(
                lambda: fetch_experts(self._tensors, self._layers[index + 1].record_bytes, self._chip)
            )

    def end_pass(self) -> None:
        self._join()
        self._pass_streams = False

    def resize(self, slots: ExpertSlots) -> None:
        """Wait for the device, and then change the slots."""
        self._slots = slots
        former = self._tensors.owners[: self._slabs.pages].cpu().numpy().copy()
        heat = self._tensors.heat.cpu().numpy()
        if slots.count >= self._total:
            self._hold_all()
            return
        # If layers differ in size, nearly as many slots as experts would take more than all the experts do.
        all_bytes = sum(layer.records.nbytes for layer in self._layers)
        count = min(slots.count, all_bytes // self._slabs.page_elements)
        owners = keep_hottest(np.arange(self._total) if self._on_device else former, heat, count)
        self._move_to_host()
        self._slabs.resize(count)
        release_spare_memory(self._device)
        self._fill_slots(owners, former)

    def close(self) -> None:
        if self._stream:  # Queued copies may still read the pinned memory.
            torch.cuda.synchronize(self._device)

    def _claim(self, layer: int, expert_starts: torch.Tensor | None, live_rows: torch.Tensor | None) -> None:
        claim_experts(
            self._tensors,
            self._slabs,
            self.counters.on_device,
            layer=layer,
            record_bytes=self._layers[layer].record_bytes,
            streaming_rows=self._streaming_rows,
            expert_starts=expert_starts,
            live_rows=live_rows,
        )

    def _beside_the_step(self, launch: Callable[[], None]) -> None:
        self._is_fetching_ahead = True
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                launch()
        else:
            launch()

    def _join(self) -> None:
        """Have the step wait for the layer that is being fetched beside it."""
        if self._stream and self._is_fetching_ahead:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._is_fetching_ahead = False

    def _hold_all(self) -> None:
        self._tensors.owners.fill_(EMPTY)
        self._slabs.resize(0)
        for layer in self._layers:
            if layer not in self._on_device:
                layer.records = layer.records.to(self._device, copy=True)
                self._on_device.add(layer)
                self._pinned.discard(layer)
                self.progress += 1
            self.addresses_of(layer).copy_(record_addresses(layer))
        self._tensors.has_slot.fill_(1)

    def _move_to_host(self) -> None:
        """Pin one layer after another, so that only one is ever held twice."""
        for index, layer in enumerate(self._layers):
            if layer not in self._pinned:
                pinned = allocate_on_host(layer.records.numel(), torch.uint8, self._device)
                layer.records = pinned.view_as(layer.records).copy_(layer.records)
                self._pinned.add(layer)
                self._on_device.discard(layer)
                self._tensors.host_records[index].fill_(pinned.data_ptr())
                self.progress += 1

    def _fill_slots(self, owners: Indices, former: Indices) -> None:
        """Copy in the experts whose slots do not hold them yet, and write the tables."""
        addresses = np.zeros(self._total, np.int64)
        for slot in np.flatnonzero(owners != EMPTY).tolist():
            owner = int(owners[slot])
            target = self._slabs.page(slot)
            addresses[owner] = target.data_ptr()
            if slot >= len(former) or former[slot] != owner:
                record = self._layers[owner // self._per_layer].records[owner % self._per_layer]
                target[: len(record)].copy_(record)
                self.progress += 1
        tensors = self._tensors
        tensors.addresses.view(-1).copy_(torch.from_numpy(addresses))
        tensors.has_slot.copy_(tensors.addresses != 0)
        tensors.owners.fill_(EMPTY)[: len(owners)].copy_(torch.from_numpy(owners))
        tensors.slot_count.fill_(len(owners))

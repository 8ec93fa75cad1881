"""The two kernels of the expert cache: one claims slots for a layer's experts, and one copies those from the host.

`workers.kernels.slot_table` has the same rules in plain form. All that a rebuild changes is read from the device's
memory, so that CUDA graphs outlive it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kvcache.slabs import Slabs
from workers.kernels.gpu.chip import Chip, block_size
from workers.kernels.gpu.ranking import write_top_k
from workers.kernels.gpu.slot_counters import count_traffic
from workers.kernels.slot_table import LASTING_DECAY, RECENT_DECAY, streamed_share

_BLOCK = 2048
_COPY_BLOCK = 8192
_COPY_PROGRAMS = 32
"""These keep 1 MiB in flight, which fills any link to the host, and leave most SMs to a layer that computes."""


@dataclass(frozen=True)
class SlotTensors:
    """The expert cache's state on the device. Its tensors are only ever changed in place."""

    slot_count: torch.Tensor  # [1] of int32
    recent: torch.Tensor  # [layers, experts]; this and the next add up to each expert's heat
    lasting: torch.Tensor
    has_slot: torch.Tensor  # [layers, experts] of int32
    addresses: torch.Tensor  # [layers, experts]: of each expert's record, if it has a slot
    host_records: torch.Tensor  # [layers]: the address of each layer's records in host memory
    owners: torch.Tensor  # [most slots] of int32
    coldness: torch.Tensor  # [most slots]; this and the rest are scratch space
    victims: torch.Tensor  # [experts] of int32
    copies: torch.Tensor  # [1 + 2 * experts]: their number, and then the source and the target of each

    @classmethod
    def zeros(cls, layers: int, experts: int, device: torch.device) -> "SlotTensors":
        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        return cls(
            slot_count=zeros(torch.int32, 1),
            recent=zeros(torch.float32, layers, experts),
            lasting=zeros(torch.float32, layers, experts),
            has_slot=zeros(torch.int32, layers, experts),
            addresses=zeros(torch.int64, layers, experts),
            host_records=zeros(torch.int64, layers),
            owners=zeros(torch.int32, layers * experts),
            coldness=zeros(torch.float32, layers * experts),
            victims=zeros(torch.int32, experts),
            copies=zeros(torch.int64, 1 + 2 * experts),
        )

    @property
    def heat(self) -> torch.Tensor:
        return (self.recent + self.lasting).flatten()


@triton.jit
def _average_in(averages: tl.tensor, shares: tl.tensor, inside: tl.tensor, DECAY: tl.constexpr) -> None:
    moved = DECAY * tl.load(averages, inside, 0.0) + (1 - DECAY) * shares
    tl.debug_barrier()
    tl.store(averages, moved, inside)


@triton.jit(do_not_specialize=["layer", "record_bytes"])
def _claim_experts_kernel(
    layer: tl.tensor,
    record_bytes: tl.tensor,
    expert_starts: tl.tensor,  # as in `SortedPairs`; None to claim a whole layer ahead of its router
    live_rows: tl.tensor,  # None with it
    counters: tl.tensor,
    slabs: tl.tensor,
    slot_count: tl.tensor,  # this and the rest are as in `SlotTensors`
    recent: tl.tensor,
    lasting: tl.tensor,
    has_slot: tl.tensor,
    addresses: tl.tensor,
    host_records: tl.tensor,
    owners: tl.tensor,
    coldness: tl.tensor,
    victims: tl.tensor,
    copies: tl.tensor,
    SLAB_SLOTS: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    STREAMING_ROWS: tl.constexpr,
    STREAMED_SHARE: tl.constexpr,
    RECENT_DECAY: tl.constexpr,
    LASTING_DECAY: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give the coldest slots to the wanted experts that have none, and list the copies. There is one program."""
    expert = tl.arange(0, EXPERTS_BLOCK)
    first = layer * EXPERTS
    slots = tl.load(slot_count)
    if expert_starts is None:
        is_wanted = expert < tl.where(slots >= 2 * EXPERTS, EXPERTS, 0)  # The layer before still needs its own slots.
    else:
        counts = tl.load(expert_starts + expert + 1, expert < EXPERTS, 0)
        counts -= tl.load(expert_starts + expert, expert < EXPERTS, 0)
        is_wanted = counts > 0
    is_missing = is_wanted & (tl.load(has_slot + first + expert, is_wanted, 0) == 0)
    missing = tl.sum(is_missing.to(tl.int32), 0)
    tl.store(copies, missing.to(tl.int64))
    fetched_bytes = missing.to(tl.int64) * record_bytes
    if expert_starts is None:
        count_traffic(counters, 0 * missing, 0 * missing, fetched_bytes)
    elif tl.load(live_rows) >= STREAMING_ROWS:
        count_traffic(counters, 0 * missing, 0 * missing, fetched_bytes)
        _average_in(recent + first + expert, tl.where(is_wanted, STREAMED_SHARE, 0.0), expert < EXPERTS, RECENT_DECAY)
        is_hot = tl.load(lasting + first + expert, expert < EXPERTS, 1.0) >= STREAMED_SHARE
        _average_in(lasting + first + expert, 0.0, (expert < EXPERTS) & (counts == 0) & ~is_hot, RECENT_DECAY)
    else:
        count_traffic(counters, tl.sum(is_wanted.to(tl.int32), 0) - missing, missing, fetched_bytes)
        shares = counts.to(tl.float32) / tl.maximum(tl.load(live_rows), 1).to(tl.float32)
        _average_in(recent + first + expert, shares, expert < EXPERTS, RECENT_DECAY)
        _average_in(lasting + first + expert, shares, expert < EXPERTS, LASTING_DECAY)
    if missing == 0:
        return

    tl.debug_barrier()
    for start in range(0, slots, BLOCK):
        index = start + tl.arange(0, BLOCK)
        owner = tl.load(owners + index, index < slots, -1)
        if expert_starts is None:
            is_in_use = (owner >= first - EXPERTS) & (owner < first + EXPERTS)
        else:
            is_in_layer = (owner >= first) & (owner < first + EXPERTS)
            pairs = expert_starts + (owner - first)
            is_in_use = tl.load(pairs + 1, is_in_layer, 0) > tl.load(pairs, is_in_layer, 0)
        heat = tl.load(recent + owner, owner >= 0, 0.0) + tl.load(lasting + owner, owner >= 0, 0.0)
        scores = tl.where(is_in_use, float("-inf"), -heat)
        tl.store(coldness + index, tl.where(owner < 0, 1.0, scores), index < slots)
    tl.debug_barrier()
    write_top_k(coldness, slots, missing, victims, BLOCK)
    tl.debug_barrier()

    place = tl.cumsum(is_missing.to(tl.int32), 0) - 1
    slot = tl.load(victims + place, is_missing, 0)
    evicted = tl.load(owners + slot, is_missing, -1)
    address = tl.load(slabs + slot // SLAB_SLOTS, is_missing, 0) + (slot % SLAB_SLOTS).to(tl.int64) * SLOT_BYTES
    tl.debug_barrier()
    tl.store(has_slot + evicted, 0, evicted >= 0)
    tl.store(has_slot + first + expert, 1, is_missing)
    tl.store(owners + slot, first + expert, is_missing)
    tl.store(addresses + first + expert, address, is_missing)
    tl.store(copies + 1 + 2 * place, tl.load(host_records + layer) + expert.to(tl.int64) * record_bytes, is_missing)
    tl.store(copies + 2 + 2 * place, address, is_missing)


@triton.jit
def _fetch_experts_kernel(copies: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Copy records of WORDS 32-bit words out of pinned host memory. The programs take their blocks in turn."""
    BLOCKS: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    for block in range(tl.program_id(0), tl.load(copies).to(tl.int32) * BLOCKS, tl.num_programs(0)):
        pair = copies + 1 + 2 * (block // BLOCKS)
        source = tl.multiple_of(tl.load(pair).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(pair + 1).to(tl.pointer_type(tl.int32)), 16)
        words = block % BLOCKS * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + words, tl.load(source + words, words < WORDS), words < WORDS)


def claim_experts(
    tensors: SlotTensors,
    slabs: Slabs,
    counters: torch.Tensor,
    *,
    layer: int,
    record_bytes: int,
    streaming_rows: int,
    expert_starts: torch.Tensor | None,
    live_rows: torch.Tensor | None,
) -> None:
    experts = len(tensors.victims)
    _claim_experts_kernel[(1,)](
        layer=layer,
        record_bytes=record_bytes,
        expert_starts=expert_starts,
        live_rows=live_rows,
        counters=counters,
        slabs=slabs.addresses,
        **vars(tensors),
        SLAB_SLOTS=slabs.slab_pages,
        SLOT_BYTES=slabs.page_elements,
        STREAMING_ROWS=streaming_rows,
        STREAMED_SHARE=streamed_share(streaming_rows),
        RECENT_DECAY=RECENT_DECAY,
        LASTING_DECAY=LASTING_DECAY,
        EXPERTS=experts,
        EXPERTS_BLOCK=block_size(experts),
        BLOCK=min(_BLOCK, block_size(len(tensors.owners))),
        num_warps=8,
    )


def fetch_experts(tensors: SlotTensors, record_bytes: int, chip: Chip) -> None:
    """Carry out the copies that the last claim has listed."""
    programs = min(_COPY_PROGRAMS, chip.sm_count)
    _fetch_experts_kernel[(programs,)](copies=tensors.copies, WORDS=record_bytes // 4, BLOCK=_COPY_BLOCK, num_warps=8)

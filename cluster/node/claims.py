"""Tells Ray which devices are in use, so that it gives them to no other job.

A claim is a placement group that nothing runs in. Ray cannot be asked for a GPU by its index, so free GPUs are
reserved one by one and asked who they are, until the wanted ones are found; the others are released.
"""

import asyncio
from collections.abc import Collection

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.node.devices import Hardware
from cluster.state import Device
from workers.spec import DeviceKind

GRANT_SECONDS = 3.0
"""Ray grants a free resource in milliseconds; one that takes longer is held by someone else."""

ASK_SECONDS = 30.0
"""How long Ray may take to start the task that asks a card who it is."""


@ray.remote(num_cpus=0, num_gpus=1)
def _card() -> str:
    return str(ray.get_gpu_ids()[0])


class Claims:
    """The devices of one node that Muntin holds. Calls must not overlap."""

    def __init__(self, node_id: str, hardware: Hardware) -> None:
        self._node_id = node_id
        self._hardware = hardware
        self._held: dict[Device, PlacementGroup] = {}
        self.taken: frozenset[Device] = frozenset()  # by other jobs, when last tried

    async def take(self, devices: Collection[Device]) -> bool:
        """Claim the devices, and say whether all are now held. If not, `taken` lists all that other jobs have."""
        for kind, take in ((DeviceKind.GPU, self._take_gpus), (DeviceKind.CPU, self._take_cpus)):
            if wanted := {device for device in devices if device.kind is kind} - self._held.keys():
                seen_free = await take(wanted)
                self.taken -= seen_free
                if not wanted <= self._held.keys():  # the search has been through everything that was free
                    self.taken |= {d for d in self._hardware.devices if d.kind is kind} - seen_free - self._held.keys()
        return all(device in self._held for device in devices)

    def keep_only(self, devices: Collection[Device]) -> None:
        for device in self._held.keys() - devices:
            remove_placement_group(self._held.pop(device))

    async def _take_cpus(self, wanted: set[Device]) -> set[Device]:
        for device in sorted(wanted, key=lambda device: device.index):
            if (claim := await self._reserve({"CPU": self._hardware.cpus_per_device})) is None:
                break
            self._held[device] = claim
        return wanted & self._held.keys()

    async def _take_gpus(self, wanted: set[Device]) -> set[Device]:
        """Claim the wanted GPUs, and return all cards that turned out to be free, wanted or not."""
        cards = {self._hardware.cards[d.index]: d for d in self._hardware.devices if d.kind is DeviceKind.GPU}
        seen: set[Device] = set()
        unwanted = []
        try:
            while not wanted <= seen and (claim := await self._reserve({"GPU": 1})):
                unwanted.append(claim)
                card = _card.options(scheduling_strategy=PlacementGroupSchedulingStrategy(claim)).remote()
                device = cards[await asyncio.wait_for(card, ASK_SECONDS)]
                seen.add(device)
                if device in wanted:
                    self._held[device] = unwanted.pop()
        finally:
            for claim in unwanted:
                remove_placement_group(claim)
        return seen

    async def _reserve(self, bundle: dict[str, float]) -> PlacementGroup | None:
        claim: PlacementGroup = placement_group([bundle], bundle_label_selector=[{"ray.io/node-id": self._node_id}])
        if await asyncio.to_thread(claim.wait, GRANT_SECONDS):
            return claim
        remove_placement_group(claim)
        return None

"""The size of a MoE model's expert cache, which shares one budget with its KV cache."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ExpertSlots:
    """How many routed experts a device holds at a time. All figures are those of the rank that has the most."""

    count: int
    layers: int  # those that are MoE
    per_layer: int  # experts
    slot_bytes: int  # of the largest expert, since layers may differ in format
    all_bytes: int  # of all the experts
    is_file_backed: bool  # the others lie in a mapped file, as for a CPU, and not in pinned host memory

    @property
    def least(self) -> int:
        """The fewest slots that work. One step may need all experts of a layer at once."""
        return self.per_layer

    @property
    def most(self) -> int:
        return self.layers * self.per_layer

    @property
    def is_partial(self) -> bool:
        """Whether some experts have no slot."""
        return self.count < self.most

    @property
    def bytes(self) -> int:
        return min(self.count * self.slot_bytes, self.all_bytes)

    @property
    def host_bytes(self) -> int:
        """The pinned memory behind the slots. It has every expert, so that an eviction copies nothing."""
        return self.all_bytes if self.is_partial and not self.is_file_backed else 0

    def within(self, budget: int) -> "ExpertSlots":
        """Return the most slots that fit in `budget` bytes, which may be fewer than `least`."""
        return replace(self, count=self.most if budget >= self.all_bytes else max(0, budget) // self.slot_bytes)

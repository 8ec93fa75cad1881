"""Memory in which one forward pass leaves rows for another, as a target leaves its hidden states for an MTP drafter."""

import torch


class RowStore:
    """Holds one pass's rows, in float32 on the device.

    Up to `capacity` rows lie at a fixed address, which a CUDA graph may hold. A longer pass has other memory.
    """

    def __init__(self, capacity: int, width: int, device: torch.device) -> None:
        self.width = width
        self._fixed = self._overflow = torch.zeros(capacity, width, device=device)

    def rows(self, count: int) -> torch.Tensor:
        """Return the memory of a pass that has `count` rows."""
        if count <= len(self._fixed):
            return self._fixed[:count]
        if count > len(self._overflow):
            self._overflow = self._fixed.new_zeros(count, self.width)
        return self._overflow[:count]

"""A 64-bit checksum that runs at the speed of memory, so that a load can afford to check every byte of its weights.

It finds damage, and is no defence against forgery. It is plain numba, and compiles for any processor.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.kernels.cpu.jit import entry

PAGE_BYTES = 4096
_PAGE_WORDS = PAGE_BYTES // 8
_KEYS = np.frombuffer(hashlib.shake_128(b"muntin").digest(PAGE_BYTES), np.uint64)


def checksum(pages: NDArray[np.uint8]) -> int:
    """Return the checksum of whole pages. Other threads run meanwhile."""
    words = pages.view(np.uint64)
    words.flags.writeable = False  # One type of argument, so that numba compiles one version.
    return int(_checksum(words.reshape(-1, _PAGE_WORDS), _KEYS))


@entry
def _checksum(pages: NDArray[np.uint64], keys: NDArray[np.uint64]) -> Any:
    """Sum each page as XXH3 does, with a key for each position, and chain the sums through a mixer."""
    half = np.uint64(32)
    state = np.uint64(len(pages))
    for page in range(len(pages)):
        total = np.uint64(0)
        for index in range(_PAGE_WORDS):
            word = pages[page, index]
            keyed = word ^ keys[index]
            total += (keyed & np.uint64(0xFFFFFFFF)) * (keyed >> half) + word
        state = (state ^ total) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> half
    return state

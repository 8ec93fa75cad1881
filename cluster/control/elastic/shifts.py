"""Tells a lasting change of a load from its noise, by a likelihood-ratio test wherever it may have begun."""

import numpy as np
from numpy.typing import NDArray

LEAST_SAMPLES = 8
"""Before and after a shift."""

RATIO = 2.5
SHARE = 0.3
DEVIATIONS = 5.0
"""The two levels must differ by this factor, by this share of the largest load, and by so many standard deviations."""


def latest_shift(loads: NDArray[np.int64]) -> int | None:
    """Return the first sample after the latest move to another level of any of the loads, given as [sample, load]."""
    loads = loads[:, loads.any(axis=0)].astype(float)
    if len(loads) < 2 * LEAST_SAMPLES or not loads.size:
        return None
    mean = loads.mean(axis=0)
    # A load comes in random lumps. Their size shows in the steps between samples, which a shift hardly alters.
    lump = np.maximum(1, (np.diff(loads, axis=0) ** 2).mean(axis=0) / (2 * mean))
    before_count = np.arange(LEAST_SAMPLES, len(loads) - LEAST_SAMPLES + 1)
    counts = np.stack([before_count, len(loads) - before_count])[:, :, None]
    before = loads.cumsum(axis=0)[before_count - 1]
    sums = np.stack([before, loads.sum(axis=0) - before])  # [side, split, load]
    levels = sums / counts
    squared_deviations = 2 * (sums * np.log(np.where(sums > 0, levels / mean, 1))).sum(axis=0) / lump
    low, high = levels.min(axis=0), levels.max(axis=0)
    is_large = (high > RATIO * low) & (high - low > SHARE * high.max(axis=1, keepdims=True))
    scores = np.where(is_large, squared_deviations, 0)
    likeliest = scores.argmax(axis=0)[scores.max(axis=0) > DEVIATIONS**2]
    return int(before_count[likeliest.max()]) if len(likeliest) else None

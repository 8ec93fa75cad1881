"""The cos/sin table of a rotary position embedding (RoPE), with linear, Llama 3 or YaRN scaling.

The attention kernels apply it. `workers.model.families.rope` reads its parameters from `config.json`.
"""

from math import tau

import torch

from workers.model.description import RoPE


def cos_sin_table(rope: RoPE, max_length: int) -> torch.Tensor:
    """Return [max_length, rotary_dim]: for each position, the cosines of its angles and then their sines."""
    positions = torch.arange(max_length).float()
    angles = torch.outer(positions, _frequencies(rope))  # [max_length, pairs]
    table = torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_factor)
    if rope.query_growth:
        table *= 1 + rope.query_growth * (positions // rope.original_max_positions).log1p()[:, None]
    return table


def _frequencies(rope: RoPE) -> torch.Tensor:
    """Return each pair's angle per position after scaling, which transformers calls `inv_freq`."""
    pairs = torch.arange(rope.rotary_dim // 2)
    unscaled = 1 / rope.theta ** (2 * pairs.float() / rope.rotary_dim)

    # Each frequency is a blend of its unscaled (extrapolated) and its scaled (interpolated) value.
    if rope.yarn_ramp:
        first, last = rope.yarn_ramp
        unscaled_share = 1 - ((pairs - first) / (last - first)).clamp(0, 1)
    elif rope.low_freq_factor is not None and rope.high_freq_factor is not None:  # Llama 3
        rotations = unscaled * rope.original_max_positions / tau
        blended_span = rope.high_freq_factor - rope.low_freq_factor
        unscaled_share = ((rotations - rope.low_freq_factor) / blended_span).clamp(0, 1)
    else:
        unscaled_share = torch.zeros(len(pairs))
    frequencies: torch.Tensor = (1 - unscaled_share) * (unscaled / rope.factor) + unscaled_share * unscaled

    if rope.divisors:
        frequencies /= torch.tensor(rope.divisors)
    if rope.rotated_pairs is not None:
        frequencies[rope.rotated_pairs :] = 0
    return frequencies

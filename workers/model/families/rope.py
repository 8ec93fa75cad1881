"""Reads a `RoPE` description from the rotary keys of `config.json`. `workers.layers.rope` computes its table."""

from dataclasses import replace
from math import ceil, floor, log, tau

from workers.model.description import ModelError, RoPE
from workers.model.families.config import FULL, SLIDING, Config

ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")

_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
"""Keys that may stand outside the RoPE parameters, as `rope_theta` does in older files."""


def parameters(config: Config, layer_type: str = FULL) -> Config:
    """Collect the RoPE parameters of one type of layer."""
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    if FULL in given or SLIDING in given:
        given = given.get(layer_type) or {}
    return Config(given).with_defaults(**{key: config.get(key) for key in _TOP_LEVEL_KEYS})


def describe(params: Config, head_dim: int, may_rotate_part: bool = False) -> RoPE:
    """Describe the RoPE that `params` gives a head of `head_dim` elements. Only some families rotate a part of it."""
    params = params.with_values(rope_type=params.get("rope_type", params.get("type")))  # Older files say `type`.
    rope_type = params.choice("rope_type", ROPE_TYPES, "default")
    unscaled = RoPE(rotary_dim=head_dim, theta=params.positive("rope_theta", 10_000))
    rotary_share = params.number("partial_rotary_factor", 1)
    if rope_type == "proportional":
        return replace(unscaled, factor=params.positive("factor", 1), rotated_pairs=int(rotary_share * head_dim // 2))
    rotary_dim = int(rotary_share * head_dim)
    if (rotary_share != 1 and not may_rotate_part) or rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ModelError(f"config.json: rotating {rotary_share} of a head of width {head_dim} is not supported")
    unscaled = replace(unscaled, rotary_dim=rotary_dim)
    if rope_type == "default":
        return unscaled
    if rope_type == "linear":
        return replace(unscaled, factor=params.positive("factor"))

    original_max_positions = params.count("original_max_position_embeddings", params.get("max_position_embeddings"))
    if rope_type == "llama3":
        return replace(
            unscaled,
            low_freq_factor=params.positive("low_freq_factor"),
            high_freq_factor=params.positive("high_freq_factor"),
            factor=params.positive("factor"),
            original_max_positions=original_max_positions,
        )
    return _with_yarn(unscaled, params, original_max_positions)


def _with_yarn(rope: RoPE, params: Config, original_max_positions: int) -> RoPE:
    """Add YaRN scaling: its factor, its ramp (transformers' correction range) and its attention factor."""
    max_positions = params.get("max_position_embeddings", original_max_positions)
    factor = params.positive("factor", max_positions / original_max_positions)

    def pair_that_makes(rotations: float) -> float:
        """Return the fractional index of the pair that rotates so many times within the original context."""
        return rope.rotary_dim / 2 * log(original_max_positions / (rotations * tau), rope.theta)

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * log(max(1, factor))

    low = pair_that_makes(params.get("beta_fast") or 32)
    high = pair_that_makes(params.get("beta_slow") or 1)
    if params.get("truncate", True):
        low = floor(low)
        high = ceil(high)
    low = max(low, 0)
    high = min(high, rope.rotary_dim - 1)
    if low == high:
        high += 0.001  # The ramp's length is a divisor.

    mscale = params.get("mscale")
    mscale_all_dim = params.get("mscale_all_dim")
    default_factor = magnitude(mscale) / magnitude(mscale_all_dim) if mscale and mscale_all_dim else magnitude(1)
    return replace(
        rope,
        factor=factor,
        original_max_positions=original_max_positions,
        yarn_ramp=(low, high),
        attention_factor=params.number("attention_factor", default_factor),
    )

"""From the rotary keys of `config.json` to a `RoPE`."""

from dataclasses import replace
from math import ceil, floor, log, tau

from workers.model.description import ModelError, RoPE
from workers.model.families.config import FULL, SLIDING, Config

TYPES = ("default", "linear", "llama3", "proportional", "yarn")


def parameters(config: Config, layer_type: str = FULL) -> Config:
    """Those of one type of layer. Older files keep the base outside them."""
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    if FULL in given or SLIDING in given:
        given = given.get(layer_type) or {}
    outside = ("rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings")
    return Config(given).with_defaults(**{key: config.get(key) for key in outside})


def rope(keys: Config, width: int) -> RoPE:
    kind = keys.with_values(rope_type=keys.get("rope_type", keys.get("type"))).choice("rope_type", TYPES, "default")
    plain, share = RoPE(width, keys.positive("rope_theta", 10_000)), keys.number("partial_rotary_factor", 1)
    if kind == "proportional":
        return replace(plain, factor=keys.positive("factor", 1), turning=int(share * width // 2))
    if share != 1 or width % 2:
        raise ModelError(f"config.json: rotating {share} of a head of width {width} is not supported")
    if kind in ("default", "linear"):
        return plain if kind == "default" else replace(plain, factor=keys.positive("factor"))
    length = keys.count("original_max_position_embeddings", keys.get("max_position_embeddings"))
    if kind == "llama3":
        turns = keys.positive("low_freq_factor"), keys.positive("high_freq_factor")
        return replace(plain, factor=keys.positive("factor"), trained_length=length, turns=turns)
    factor = keys.positive("factor", keys.get("max_position_embeddings", length) / length)
    return _yarn(keys, replace(plain, factor=factor, trained_length=length))


def _yarn(keys: Config, plain: RoPE) -> RoPE:
    def pair_that_makes(turns: float) -> float:
        return plain.rotary_dim / 2 * log(plain.trained_length / (turns * tau), plain.base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(1, plain.factor))

    low, high = pair_that_makes(keys.get("beta_fast") or 32), pair_that_makes(keys.get("beta_slow") or 1)
    if keys.get("truncate", True):
        low, high = floor(low), ceil(high)
    low, high = max(low, 0), min(high, plain.rotary_dim - 1)
    own, common = keys.get("mscale"), keys.get("mscale_all_dim")
    usual = gain(own) / gain(common) if own and common else gain(1)
    return replace(plain, ramp=(low, high + 0.001 * (low == high)), gain=keys.number("attention_factor", usual))

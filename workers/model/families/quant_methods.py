"""Reads `quantization_config`: which modules each `quant_method` quantises, and how. It refuses the rest by name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from workers.model.description import ModelError
from workers.model.families.config import Config
from workers.model.file_layouts import NAME_PREFIX, FileLayout, LayoutKind, Scheme, fp8_scheme
from workers.model.quantisation import MXFP4, WHOLE_ROW, QuantFormat, ScaleType

Matcher = Callable[[str], bool]
"""Says whether it means a module, given the module's name or that of its class in torch."""

_PREFIXES = ("", "model.", "transformer.", "model.language_model.", "language_model.", "language_model.model.")
_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_GPTQ_LAYOUTS = {"gptq": LayoutKind.GPTQ, "gptq_v2": LayoutKind.GPTQ_V2}
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense")


@dataclass(frozen=True)
class Rule:
    """Gives the modules that match a scheme, or leaves them unquantised. The first rule that matches holds."""

    matches: Matcher
    scheme: Scheme | None


def method_of(quantisation: Config) -> str:
    """Return the `quant_method`, which older releases of ModelOpt leave out."""
    is_modelopt = quantisation.get("producer", {}).get("name") == "modelopt"
    return quantisation.choice("quant_method", _METHODS, "modelopt" if is_modelopt else None)


def rules_of(quantisation: Config) -> list[Rule]:
    """Return the rules for a model's linear layers, or raise `ModelError` if their format is not supported."""
    ignored = [name for key in _IGNORE_KEYS for name in quantisation.get(key, ())]
    return [Rule(_matcher(ignored), scheme=None), *_METHODS[method_of(quantisation)](quantisation)]


def fp8_block(quantisation: Config, key: str = "weight_block_size") -> tuple[int, int] | None:
    """Return the outputs and inputs that share a scale, if FP8 is quantised by blocks."""
    block = quantisation.get(key)
    if not block:
        return None
    if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
        raise ModelError(f"config.json: {key} must be two positive integers, not {block!r}")
    return tuple(block)


def _fp8(quantisation: Config) -> list[Rule]:
    _refuse_requantised(quantisation)
    return [Rule(_in_a_layer, fp8_scheme(*fp8_block(quantisation) or (WHOLE_ROW, WHOLE_ROW)))]


def _mxfp4(quantisation: Config) -> list[Rule]:
    """Quantise no linear layer, since this method concerns only experts."""
    _refuse_requantised(quantisation)
    return []


def _fbgemm_fp8(quantisation: Config) -> list[Rule]:
    return [Rule(_in_a_layer, fp8_scheme(1, WHOLE_ROW))]


def _modelopt(quantisation: Config) -> list[Rule]:
    rows_by_algorithm = {"FP8": WHOLE_ROW, "FP8_PER_CHANNEL_PER_TOKEN": 1}
    rows = rows_by_algorithm[quantisation.choice("quant_algo", rows_by_algorithm)]
    return [Rule(_in_a_layer, fp8_scheme(rows, WHOLE_ROW))]


def _awq(quantisation: Config) -> list[Rule]:
    for key in ("version", "format"):
        Config({key: str(quantisation.get(key, "gemm")).lower()}).choice(key, ("gemm",))
    if quantisation.get("backend") == "llm-awq":
        raise ModelError("config.json: AWQ weights for the backend 'llm-awq' are not supported")
    quantisation = quantisation.with_defaults(
        bits=quantisation.get("w_bit", 4), group_size=quantisation.get("q_group_size", 128)
    )
    packing = _integers("AWQ", bits=_bits(quantisation, "bits", (4,)), block=_block(quantisation), is_symmetric=False)
    return [Rule(_in_a_layer, Scheme(packing, FileLayout(LayoutKind.AWQ)))]


def _gptq(quantisation: Config) -> list[Rule]:
    quantisation.refuse("is_marlin_format", "rotation", "adapter")
    quantisation.choice("pack_dtype", ("int32",), "int32")
    format_key = "checkpoint_format" if quantisation.get("checkpoint_format") else "format"
    kind = _GPTQ_LAYOUTS[quantisation.choice(format_key, _GPTQ_LAYOUTS, "gptq")]

    def scheme(keys: Config) -> Scheme:
        packing = _integers(
            "GPTQ",
            bits=_bits(keys, "bits", (4, 8)),
            block=_block(keys),
            is_symmetric=keys.get("sym", True),
            is_reordered=keys.get("desc_act", True) and not keys.get("static_groups"),
        )
        return Scheme(packing, FileLayout(kind, has_block_indices=True))

    is_head = _matcher(["lm_head", "head"] if quantisation.get("lm_head") else [])

    def among_quantised(matches: Matcher) -> Matcher:
        """Keep an override from adding a module. Qwen's releases name their unquantised head and embedding in one."""
        return lambda name: matches(name) and (_in_a_layer(name) or is_head(name))

    rules = []
    for pattern, overrides in quantisation.get("dynamic", {}).items():
        matches = _matcher([f"re:{pattern.removeprefix('+:').removeprefix('-:')}"])
        if pattern.startswith("-:"):
            rules.append(Rule(matches, scheme=None))
        else:
            rules.append(Rule(among_quantised(matches), scheme(quantisation.with_values(**overrides))))
    listed = [name for names in quantisation.get("modules_in_block_to_quantize", ()) for name in names]
    rules.append(Rule(_matcher(listed) if listed else _in_a_layer, scheme(quantisation)))
    return [*rules, Rule(is_head, scheme(quantisation))]


def _compressed_tensors(quantisation: Config) -> list[Rule]:
    quantisation.refuse("transform_config")
    sparse_format = quantisation.get("sparsity_config", {}).get("format", "dense")
    if sparse_format != "dense":
        raise ModelError(f"config.json: sparse weights are not supported (their format is {sparse_format!r})")
    stored_format = quantisation.choice("format", _COMPRESSED_FORMATS, "dense")
    rules = []
    for group in map(Config, quantisation.get("config_groups", {}).values()):
        if group.get("weights") is None:  # Only its activations are quantised.
            continue
        group_format = group.choice("format", _COMPRESSED_FORMATS, stored_format)
        scheme = _compressed_scheme(Config(group.get("weights")), group_format)
        rules.append(Rule(_matcher(group.get("targets", ["Linear"])), scheme))
    return rules


def _compressed_scheme(weights: Config, stored_format: str) -> Scheme:
    if weights.choice("type", ("int", "float"), "int") == "float":
        if (bits := weights.get("num_bits", 8)) != 8:
            raise ModelError(f"config.json: {bits}-bit float weights, as in NVFP4, are not supported")
        if not weights.get("symmetric", True):
            raise ModelError("config.json: FP8 weights that are not symmetric are not supported")
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), "tensor")
        if strategy == "block":
            return fp8_scheme(*fp8_block(weights, "block_structure") or (128, 128))
        return fp8_scheme(WHOLE_ROW if strategy == "tensor" else 1, _block(weights, default=-1))
    if stored_format in ("float-quantized", "naive-quantized"):
        raise ModelError(f"config.json: integer weights are not supported in the format {stored_format!r}")
    weights.choice("strategy", ("group", "channel"), "group")
    bits = _bits(weights, "num_bits", (4, 8))
    packing = _integers(
        f"INT{bits}",
        bits=bits,
        block=_block(weights, default=-1),
        is_symmetric=weights.get("symmetric", True),
        is_reordered=weights.get("actorder") in (True, "group", "dynamic"),
        scale_type=ScaleType.BFLOAT16,
    )
    return Scheme(packing, FileLayout(LayoutKind.PACK_QUANTIZED, has_block_indices=packing.is_reordered))


_METHODS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm_fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _integers(
    name: str,
    bits: int,
    block: int,
    is_symmetric: bool,
    is_reordered: bool = False,
    scale_type: ScaleType = ScaleType.FLOAT16,
) -> QuantFormat:
    return QuantFormat(
        name,
        bits=bits,
        block=block,
        zero=2 ** (bits - 1) if is_symmetric else 0,
        scale_type=scale_type,
        has_zero_points=not is_symmetric,
        is_reordered=bool(is_reordered) and block != WHOLE_ROW,
    )


def _bits(keys: Config, key: str, supported: tuple[int, ...]) -> int:
    if (bits := keys.count(key)) not in supported:
        raise ModelError(f"config.json: {bits}-bit weights are not supported; {key} must be one of {list(supported)}")
    return bits


def _block(keys: Config, default: int = 128) -> int:
    return WHOLE_ROW if keys.get("group_size", default) == -1 else keys.count("group_size", default)


def _refuse_requantised(quantisation: Config) -> None:
    """Raise if some layers are in a format other than `quant_method`, such as NVFP4.

    ModelOpt keeps a checkpoint's `quant_method` when it quantises some layers again, and adds keys of its own.
    """
    algorithms = [quantisation.get("moe_quant_algo"), quantisation.get("quant_algo")]
    algorithms += [layer.get("quant_algo") for layer in quantisation.get("quantized_layers", {}).values()]
    method = quantisation.get("quant_method")
    for algorithm in filter(None, algorithms):
        if not algorithm.upper().startswith((method.upper(), "MIXED_PRECISION")):
            raise ModelError(f"config.json: {algorithm} weights are not supported, though quant_method is {method!r}")
    for group in quantisation.get("config_groups", {}).values():
        weights = group.get("weights") or {}
        if weights.get("num_bits") == 4 and weights.get("group_size") != MXFP4.block:
            raise ModelError(
                f"config.json: 4-bit weights in groups of {weights.get('group_size')}, as in NVFP4, are not supported, "
                f"though quant_method is {method!r}"
            )


def _in_a_layer(name: str) -> bool:
    """Say whether a module lies in a decoder layer, whose number is then part of its name."""
    return any(part.isdigit() for part in name.split("."))


def _matcher(patterns: Iterable[str]) -> Matcher:
    """Match modules as the quantisers' lists do: by `re:` and an expression, or by whole parts of a name, with `*`."""
    expressions = []
    globs = []
    for pattern in patterns:
        if not pattern.startswith("re:"):
            globs.append(re.escape(NAME_PREFIX.sub("", pattern).removesuffix(".")).replace(r"\*", ".*"))
            continue
        try:
            expressions.append(re.compile(pattern.removeprefix("re:")))
        except re.error as error:
            raise ModelError(f"config.json: {pattern!r} in quantization_config is not valid: {error}") from error
    any_glob = re.compile(rf"(^|\.)({'|'.join(globs)})(\.|$)")

    def matches(name: str) -> bool:
        bare = NAME_PREFIX.sub("", name)
        by_expression = any(each.match(prefix + bare) for each in expressions for prefix in _PREFIXES)
        return by_expression or bool(any_glob.search(bare))

    return matches

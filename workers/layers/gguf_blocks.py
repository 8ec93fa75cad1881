"""Converts rows of GGUF blocks into `PackedWeights`. It only moves bits, so every value stays what it was.

Each function takes [outputs, blocks, the bytes of a block], and its docstring lists what a block holds, in order.
"Nibbles" are 16 bytes for 32 inputs, laid out as in `workers.kernels.packing`.
"""

from collections.abc import Callable

import torch

from workers.kernels.packing import PackedWeights
from workers.model.gguf.header import TENSOR_TYPES
from workers.model.quantisation import UNIT, QuantFormat

_Terms = dict[str, torch.Tensor]


def from_blocks(rows: torch.Tensor, packing: QuantFormat) -> PackedWeights:
    """Convert [outputs, the bytes of a row] of uint8. The result may be a view of `rows`."""
    blocks = rows.unflatten(1, (-1, TENSOR_TYPES[packing.name].block_bytes))
    terms = _CONVERTERS[packing.name](blocks)
    codes = terms.pop("codes").reshape(len(rows), -1, UNIT * packing.bits // 8)
    return PackedWeights(packing=packing, codes=codes, **{name: term.flatten(1) for name, term in terms.items()})


def _q8_0(blocks: torch.Tensor) -> _Terms:
    """Convert a scale and 32 signed bytes."""
    return {"scales": _half(blocks, 0), "codes": blocks[..., 2:] ^ 128}


def _q4_0(blocks: torch.Tensor) -> _Terms:
    """Convert a scale and nibbles."""
    return {"scales": _half(blocks, 0), "codes": blocks[..., 2:]}


def _q4_1(blocks: torch.Tensor) -> _Terms:
    """Convert a scale, an offset and nibbles."""
    return {"scales": _half(blocks, 0), "offsets": _half(blocks, 2), "codes": blocks[..., 4:]}


def _q5_0(blocks: torch.Tensor) -> _Terms:
    """Convert a scale, 32 fifth bits and nibbles."""
    return {"scales": _half(blocks, 0), "codes": _five_bit_codes(blocks[..., 2:])}


def _q5_1(blocks: torch.Tensor) -> _Terms:
    """Convert a scale, an offset, 32 fifth bits and nibbles."""
    return {"scales": _half(blocks, 0), "offsets": _half(blocks, 2), "codes": _five_bit_codes(blocks[..., 4:])}


def _mxfp4(blocks: torch.Tensor) -> _Terms:
    """Convert an exponent byte and nibbles."""
    return {"scales": blocks[..., :1], "codes": blocks[..., 1:]}


def _q4_k(blocks: torch.Tensor) -> _Terms:
    """Convert the 16 bytes of `_k_scales`, and 32 bytes for each two units."""
    return _k_scales(blocks) | {"codes": _paired_nibbles(blocks[..., 16:], units_apart=1)}


def _q5_k(blocks: torch.Tensor) -> _Terms:
    """Convert as Q4_K, but with 32 bytes before the codes: bit u of byte i is the fifth of input i in unit u."""
    low = _paired_nibbles(blocks[..., 48:], units_apart=1)
    return _k_scales(blocks) | {"codes": _with_high_bits(low, blocks[..., 16:48], extra_bits=1)}


def _q6_k(blocks: torch.Tensor) -> _Terms:
    """Convert 64 bytes of low bits for each four units, 32 of high bits for each four, 16 group scales and a scale."""
    low = _paired_nibbles(blocks[..., :128], units_apart=2)
    return {
        "codes": _with_high_bits(low, blocks[..., 128:192], extra_bits=2),
        "group_scales": blocks[..., 192:208].view(torch.int8),
        "scales": _half(blocks, 208),
    }


def _iq4_xs(blocks: torch.Tensor) -> _Terms:
    """Convert a scale, the high 2 bits of 8 group scales in excess-32, their low 4 bits, and nibbles."""
    high = _bit_fields(blocks[..., 2:4], bits=2)
    low = _bit_fields(blocks[..., 4:8], bits=4)
    return {
        "scales": _half(blocks, 0),
        "group_scales": (low | high << 4).view(torch.int8) - 32,
        "codes": blocks[..., 8:],
    }


def _k_scales(blocks: torch.Tensor) -> _Terms:
    """Convert a scale, a negated offset, and 12 bytes with a 6-bit scale and offset for each of 8 groups.

    The first 8 bytes hold the first four scales and offsets. Their top bits, and the last 4 bytes, hold the others.
    """
    scales, offsets, rest = blocks[..., 4:16].unflatten(2, (3, 4)).unbind(2)
    return {
        "scales": _half(blocks, 0),
        "offsets": -_half(blocks, 2),
        "group_scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=2).view(torch.int8),
        "group_offsets": torch.cat([offsets & 63, rest >> 4 | offsets >> 6 << 4], dim=2).view(torch.int8),
    }


def _paired_nibbles(stored: torch.Tensor, units_apart: int) -> torch.Tensor:
    """Return [units, 16] of nibbles, from runs of 32 bytes that hold one unit below and another unit above."""
    first, second = stored.reshape(-1, units_apart, 2, 16).unbind(2)
    first = first.contiguous()
    second = second.contiguous()
    return torch.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], dim=1).view(-1, 16)


def _with_high_bits(nibbles: torch.Tensor, stored: torch.Tensor, extra_bits: int) -> torch.Tensor:
    """Add the high bits to [units, 16] of nibbles, from runs of 32 bytes with a field for each unit in each."""
    fields = 8 // extra_bits
    words = stored.contiguous().view(torch.int32).view(-1, fields).T.contiguous()  # Each has 4 neighbouring inputs.
    mask = 0x01010101 * (2**extra_bits - 1)
    by_unit = []
    for unit in range(fields):
        parts = (words >> unit * extra_bits & mask) << torch.arange(0, 8, extra_bits, dtype=torch.int32)[:, None]
        by_unit.append(parts.sum(dim=0, dtype=torch.int32).view(-1, extra_bits))
    high = torch.stack(by_unit, dim=1).view(torch.uint8).view(-1, 4 * extra_bits)
    return torch.cat([nibbles, high], dim=1)


def _five_bit_codes(stored: torch.Tensor) -> torch.Tensor:
    """Convert 4 bytes, of which bit i is the fifth of input i, and nibbles."""
    words = stored[..., :4].clone(memory_format=torch.contiguous_format).view(torch.int32)
    high = torch.zeros_like(words)
    for bit in range(8):
        high |= ((words >> 4 * bit & 15) * 0x204081 & 0x01010101) << bit  # The product puts 4 bits in a byte each.
    return torch.cat([stored[..., 4:], high.view(torch.uint8)], dim=2)


def _bit_fields(stored: torch.Tensor, bits: int) -> torch.Tensor:
    """Split each byte into fields of `bits` bits, the lowest first."""
    return (stored[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8) & (1 << bits) - 1).flatten(-2)


def _half(blocks: torch.Tensor, start: int) -> torch.Tensor:
    return blocks[..., start : start + 2].view(torch.float16)


_CONVERTERS: dict[str, Callable[[torch.Tensor], _Terms]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}

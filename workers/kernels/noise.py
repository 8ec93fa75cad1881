"""The random numbers of sampling, which every back end computes alike.

Sampling is an exponential race, which is equivalent to the Gumbel-max trick. Each token that passes top-k, top-p and
min-p gets an exponential waiting time from a hash of (seed, position, token), and the greatest probability per waiting
time wins. So a sample depends on no batch and no history, and a rounding error changes it only in a near tie. Walking
along the cumulative distribution would not have the second property: there, every token's error shifts the boundaries
of all later tokens.
"""

from hashlib import blake2b
from typing import Any

WORD = 0xFFFFFFFF
_BLAKE2B = blake2b(digest_size=8)

NOT_FINITE = -1
"""What is sampled from a row whose logits are not finite."""


def sample_key(seed: int, position: int) -> int:
    """Return the 63-bit key for sampling the token at `position`."""
    return int.from_bytes(key_digest(seed, position), "little") >> 1


def key_digest(seed: int, position: int) -> bytes:
    """Return the 8 bytes whose upper 63 bits, in little-endian order, are the `sample_key`."""
    digest = _BLAKE2B.copy()  # This is faster than setting up a new one.
    digest.update(b"%d %d" % (seed, position))
    return digest.digest()


def token_bits(key: int, tokens: Any) -> Any:
    """Return 32 uniform bits for each of `tokens`, which is one int64 or a tensor of them.

    No product here overflows 63 bits.
    """
    bits = tokens ^ (key & WORD)
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & WORD
    bits = (bits ^ bits >> 15 ^ key >> 32) * 0x735A2D97 & WORD
    bits = (bits ^ bits >> 15) * 0x21F0AAAD & WORD
    return bits ^ bits >> 16

"""Shamir's secret sharing, modulo the prime 2^521 - 1."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

PRIME = 2**521 - 1
SHARE_BYTES = 66


def split(secret: bytes, threshold: int, positions: Iterable[int]) -> dict[int, bytes]:
    """A share for each position, from 1 up. Fewer than `threshold` say nothing of the secret."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "big"))
    shares = {}
    for position in positions:
        value = 0
        for coefficient in coefficients:
            value = value * position + coefficient
        shares[position] = (value % PRIME).to_bytes(SHARE_BYTES, "big")
    return shares


def combine(shares: Mapping[int, bytes], length: int) -> bytes:
    """The secret of `length` bytes. Too few shares, or a false one, almost surely overflow it."""
    values = (int.from_bytes(share, "big") for share in shares.values())
    terms = zip(_lagrange_weights(tuple(shares)), values, strict=True)
    return (sum(weight * value for weight, value in terms) % PRIME).to_bytes(length, "big")


@lru_cache(maxsize=1)  # the same sites hold the shares of every secret in a sum
def _lagrange_weights(positions: tuple[int, ...]) -> list[int]:
    weights = []
    for position in positions:
        others = [other for other in positions if other != position]
        divisor = math.prod(other - position for other in others)
        weights.append(math.prod(others) * pow(divisor, -1, PRIME) % PRIME)
    return weights

"""Vectors in 8 bits a value, for training.update_bits = 8.

Each 32 neighbours share a power of two as their scale, which takes one more byte. So no value is
clipped, each moves by under 1/127 of its block's largest, and rounding twice changes nothing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 32
_LARGEST = 127
_NOT_FINITE = -128  # as a block's exponent, so that a diverged update still shows as one


def count_bytes(size: int) -> int:
    return -(-size // BLOCK) * (BLOCK + 1)


def to_bytes(values: NDArray[Any]) -> bytes:
    """Each block's exponent, and then the blocks' values."""
    blocks = np.zeros((-(-values.size // BLOCK), BLOCK), np.float32)
    blocks.reshape(-1)[: values.size] = values.reshape(-1)
    largest = np.abs(blocks).max(1).astype(np.float64)
    is_finite = np.isfinite(largest)
    blocks[~is_finite] = 0
    fractions, exponents = np.frexp(np.where(is_finite, largest, 0) / _LARGEST)
    exponents = (exponents - (fractions == 0.5)).clip(-126, 127)
    blocks *= np.ldexp(np.float32(1), -exponents)[:, None]
    scales = np.where(is_finite, exponents, _NOT_FINITE)
    return scales.astype(np.int8).tobytes() + np.rint(blocks).astype(np.int8).tobytes()


def from_bytes(data: bytes, size: int) -> NDArray[np.float32]:
    if len(data) != count_bytes(size):
        raise ValueError("an array's length does not match its shape")
    exponents, codes = np.split(np.frombuffer(data, np.int8), [len(data) // (BLOCK + 1)])
    scales = np.where(exponents == _NOT_FINITE, np.nan, np.ldexp(np.float32(1), exponents))
    with np.errstate(over="ignore"):  # the caller checks for infinity
        values = np.multiply(codes.reshape(-1, BLOCK), scales[:, None], dtype=np.float32)
    return np.asarray(values).reshape(-1)[:size]


def round_values(values: NDArray[Any]) -> NDArray[np.float32]:
    """The values as they arrive."""
    return from_bytes(to_bytes(values), values.size).reshape(values.shape)

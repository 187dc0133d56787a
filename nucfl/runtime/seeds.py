"""Randomness derived from names, so that engine, reply order and a resume change nothing."""

import hashlib

import numpy as np


def derive_seed(seed: int, *labels: str | int) -> int:
    digest = hashlib.sha256(repr((seed, *labels)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def derive_rng(seed: int, *labels: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *labels))

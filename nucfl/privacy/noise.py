"""Privacy noise. It is keyed by the operating system, never by the run's seed, which the server
knows; PyTorch's own generator would keep only 32 bits of any key."""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from nucfl.calibration.metrics import Floats

# Statistics are whole multiples of 1 / UNITS, so that their noise can be sampled exactly.
UNITS = 2**16
# A noised gradient is rounded to this share of the noise's deviation.
_GRID = 2.0**-8
_PAIRS_PER_CHUNK = 1 << 15


class SecretStream:
    """Random numbers from AES-256 in counter mode, under a key that is never stored."""

    def __init__(self) -> None:
        cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16)))
        self._encryptor = cipher.encryptor()
        self._zeros, self._block = memoryview(b""), bytearray()

    def _words(self, count: int) -> Tensor:
        """Uniform 32-bit integers, valid until the next call."""
        if len(self._zeros) < 4 * count:
            self._zeros, self._block = memoryview(bytes(4 * count)), bytearray(4 * count + 15)
        self._encryptor.update_into(self._zeros[: 4 * count], self._block)
        return torch.frombuffer(self._block, dtype=torch.int32, count=count)

    def sample(self, rows: int, rate: float) -> Tensor:
        """Poisson sampling: the rows that are drawn, each on its own, with at most that chance."""
        draws = self._words(rows).numpy().view(np.uint32)
        return torch.from_numpy(np.flatnonzero(draws < int(rate * 2**32)))

    def add_noise(self, values: Tensor, deviation: float, then_scale: float = 1.0) -> None:
        """Add Gaussian noise to a flat tensor in place, by Box and Muller's method.

        The last bits of a floating-point sum can tell its terms apart, so they are rounded away.
        """
        step = deviation * _GRID
        for piece in values.split(2 * _PAIRS_PER_CHUNK):
            first, second = piece.mul_(1 / step).tensor_split(2)
            radius, angle = (part.to(piece.device) for part in self._polar(len(first)))
            first.addcmul_(radius, angle.cos(), value=1 / _GRID)
            second.addcmul_(radius[: len(second)], angle[: len(second)].sin_(), value=1 / _GRID)
            piece.round_().mul_(step * then_scale)

    def _polar(self, count: int) -> tuple[Tensor, Tensor]:
        uniform, angle = self._words(2 * count).float().view(2, count)
        if uniform.abs_().min() < 1024:
            # Small values make the tails, which 31 bits would cut off at 6.6 deviations.
            uniform.add_(self._words(count), alpha=2.0**-32).abs_().clamp_min_(2.0**-33)
        radius = uniform.mul_(2.0**-31).log_().mul_(-2).sqrt_()
        return radius, angle.mul_(math.pi * 2.0**-31)


def noise_deviation(sensitivity: float, cells: int, rho: float) -> float:
    """The noise that makes a sum rho-zCDP. Rounding may move each cell by one more unit."""
    return (sensitivity + math.sqrt(cells) / UNITS) / math.sqrt(2 * rho)


def noised(cells: Floats, deviation: float) -> Floats:
    """A flat array of sums, rounded to whole units, plus OpenDP's exact discrete Gaussian."""
    import opendp.prelude as dp

    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="f64")
    mechanism = dp.m.make_gaussian(*space, scale=deviation * UNITS)
    return np.array(mechanism(np.rint(cells * UNITS).astype(np.int64)), np.float64) / UNITS

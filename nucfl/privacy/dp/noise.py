"""Privacy noise. It is keyed by the operating system, never by the run's seed, which the server
knows; PyTorch's own generator would keep only 32 bits of any key."""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from nucfl.calibration.metrics import Floats

# Statistics are whole multiples of 1 / UNITS, so that their noise can be sampled exactly.
UNITS = 2**16
# A noised gradient is rounded to this share of the noise's deviation.
_GRID = 2.0**-8
_VALUES_PER_CHUNK = 1 << 16


class SecretStream:
    """Random numbers from AES-256 in counter mode, under a key that is never stored."""

    def __init__(self) -> None:
        cipher = Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(bytes(16)))
        self._encryptor = cipher.encryptor()
        self._zeros, self._block = memoryview(b""), bytearray()

    def _words(self, count: int) -> NDArray[np.int32]:
        """Uniform 32-bit integers, valid until the next call."""
        if len(self._zeros) < 4 * count:
            self._zeros, self._block = memoryview(bytes(4 * count)), bytearray(4 * count + 15)
        self._encryptor.update_into(self._zeros[: 4 * count], self._block)
        return np.frombuffer(self._block, np.int32, count)

    def sample(self, rows: int, rate: float) -> Tensor:
        """Poisson sampling: the rows that are drawn, each on its own, with at most that chance."""
        draws = self._words(rows).view(np.uint32)
        return torch.from_numpy(np.flatnonzero(draws < int(rate * 2**32)))

    def add_noise(self, values: Tensor, deviation: float, then_scale: float = 1.0) -> None:
        """Add Gaussian noise to a flat tensor in place.

        The last bits of a floating-point sum can tell its terms apart, so they are rounded away.
        """
        step = deviation * _GRID
        for piece in values.split(_VALUES_PER_CHUNK):
            steps = torch.from_numpy(self._normal(len(piece), 1 / _GRID)).to(piece.device)
            torch.mul(steps.add_(piece, alpha=1 / step).round_(), step * then_scale, out=piece)

    def _normal(self, count: int, deviation: float) -> NDArray[np.float32]:
        """By Box and Muller's method, in NumPy, whose log and cosine are quicker than PyTorch's."""
        pairs = (count + 1) // 2
        draws = self._words(2 * pairs).astype(np.float32).reshape(2, pairs)
        uniform, angle = np.abs(draws[0]), draws[1]
        if uniform.min() < 1024:
            # Small values make the tails, which 31 bits would cut off at 6.6 deviations.
            uniform += self._words(pairs) * 2.0**-32
            uniform = np.maximum(np.abs(uniform), 2.0**-33)
        uniform *= 2.0**-31
        radius = np.log(uniform, out=uniform)
        radius *= -2 * deviation**2
        angle *= math.pi * 2.0**-31
        np.cos(angle, out=draws[0])
        np.sin(angle, out=angle)
        draws *= np.sqrt(radius, out=radius)
        return draws.reshape(-1)[:count]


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

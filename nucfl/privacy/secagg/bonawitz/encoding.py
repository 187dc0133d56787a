"""Named arrays as fixed-point words, which add exactly and wrap around.

A vector is one buffer of little-endian words in two's complement. Sections with wider words
come first, so that every word is aligned. Four zero words end it: if they do not add up to
zero, some mask was not removed.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from nucfl.privacy.secagg.bonawitz.values import RefusedError, Value, frame, frame_list, sha256

Vector = NDArray[np.uint8]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Ring:
    width: int  # bytes in a word
    scale: float  # a word counts units of 1 / scale
    largest: float  # the largest magnitude that a site's entry may have
    is_weighted: bool = True  # if not, the range holds the largest entries of 128 sites
    is_coarse: bool = False  # an entry may be under one unit, so it is rounded up or down at random


Kind = Literal[
    "half-change", "change", "vector", "short-change", "short-vector", "wide", "statistic", "exact"
]
RINGS: dict[Kind, Ring] = {
    # The sites' weights add up to at most 1, so these six sums stay within half their range.
    "half-change": Ring(2, 2.0**14, 1.0, is_coarse=True),
    "change": Ring(8, 2.0**59, 8.0),
    "vector": Ring(16, 2.0**104, 2.0**22),
    "short-change": Ring(4, 2.0**27, 8.0),
    "short-vector": Ring(8, 2.0**40, 2.0**22),
    "wide": Ring(32, 2.0**125, 2.0**129),  # it holds the difference of any two float32 values
    "statistic": Ring(32, 2.0**128, 2.0**119, is_weighted=False),
    # Fractions, not floats: for sums of squares of any float32, from which a mean is subtracted.
    "exact": Ring(96, 2.0**384, 2.0**375, is_weighted=False),
}
_CHECK_BYTES = 16
_CHUNK = 1 << 15  # words handled at once, so that the work stays in the cache


class Section(Value):
    name: str
    shape: tuple[NonNegativeInt, ...]
    kind: Kind
    # A public bound on the sum of the sites' weights, such as their rows.
    total_weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * RINGS[self.kind].width


class Layout(Value):
    sections: tuple[Section, ...]

    @property
    def size(self) -> int:
        return sum(section.size for section in self.sections) + _CHECK_BYTES

    def framed(self) -> bytes:
        return frame_list(
            *(
                frame(
                    "section",
                    name=section.name,
                    shape=frame_list(*section.shape),
                    kind=section.kind,
                    total_weight=section.total_weight.hex(),
                )
                for section in self.sections
            )
        )

    def spans(self) -> Iterator[tuple[Section, slice]]:
        start = 0
        for section in sorted(self.sections, key=lambda section: -RINGS[section.kind].width):
            yield section, slice(start, start + section.size)
            start += section.size

    def pieces(self) -> Iterator[tuple[int, slice]]:
        """The whole vector in order, as short runs of words, each with its words' width."""
        for section, span in self.spans():
            width = RINGS[section.kind].width
            for start in range(span.start, span.stop, _CHUNK * width):
                yield width, slice(start, min(start + _CHUNK * width, span.stop))
        yield 4, slice(self.size - _CHECK_BYTES, self.size)


def encode(layout: Layout, arrays: Arrays, weights: Mapping[str, float], sites: int) -> Vector:
    """One of `sites` inputs: each array times its weight. An entry is refused, never clipped."""
    shapes = {name: array.shape for name, array in arrays.items()}
    if sorted(shapes.items()) != sorted((part.name, part.shape) for part in layout.sections):
        raise RefusedError("other-layout")
    vector = np.zeros(layout.size, np.uint8)
    for section, span in layout.spans():
        ring, values = RINGS[section.kind], arrays[section.name].reshape(-1)
        share = weights.get(section.name, 1.0) / section.total_weight
        # A narrow ring for a statistic would make each refusal tell the server about its size.
        if ring.is_weighted != (section.name in weights) or not (ring.is_weighted or share == 1):
            raise RefusedError("other-layout")
        largest = ring.largest if ring.is_weighted else ring.largest * min(1, 128 / sites)
        # NaN fails every comparison.
        least, most = float(values.min(initial=0)), float(values.max(initial=0))
        if not (-largest <= least and most <= largest and abs(share) <= 1):
            raise RefusedError("out-of-range")
        words = vector[span].reshape(-1, ring.width)
        for start in range(0, len(values), _CHUNK):
            chunk = _to_words(values[start : start + _CHUNK], share, section.kind)
            words[start : start + _CHUNK] = chunk.reshape(-1, ring.width)
    return vector


def decode(layout: Layout, vector: Vector) -> Arrays:
    """The weighted sums. Each errs by at most sites * total_weight / (2 * scale)."""
    arrays = {part.name: _from_words(vector[span], part) for part, span in layout.spans()}
    return {part.name: arrays[part.name].reshape(part.shape) for part in layout.sections}


def is_unmasked(vector: Vector) -> bool:
    return not vector[-_CHECK_BYTES:].any()


def add_words(total: Vector, term: Vector, width: int, sign: int = 1) -> None:
    """Add `term` to `total` in place, or subtract it, modulo 2^(8 * width) in each word."""
    if width <= 8:
        words = total.view(f"<u{width}")
        (np.add if sign > 0 else np.subtract)(words, term.view(words.dtype), out=words)
    elif sign < 0:  # a - b = ~(~a + b)
        np.invert(total, out=total)
        add_words(total, term, width)
        np.invert(total, out=total)
    else:  # NumPy has no wider integer, so carry from one 32-bit limb to the next
        limbs, others = (part.view("<u4").reshape(-1, width // 4).T for part in (total, term))
        carry = np.zeros(limbs.shape[1], np.uint64)
        for limb, other in zip(limbs, others, strict=True):
            carry += limb
            carry += other
            limb[:] = carry
            carry >>= 32


def _to_words(values: NDArray[Any], share: float, kind: Kind) -> Vector:
    width, scale = RINGS[kind].width, RINGS[kind].scale
    if kind == "exact":
        exact = (round(v * int(scale)).to_bytes(width, "little", signed=True) for v in values)
        return np.frombuffer(b"".join(exact), np.uint8)
    units = values.astype(np.float64) * (share * scale)
    if RINGS[kind].is_coarse:  # the values seed the draw, so that a resumed run repeats it
        rng = np.random.default_rng(int.from_bytes(sha256(units.tobytes())))
        units += rng.uniform(-0.5, 0.5, len(units))
    whole = np.rint(units)
    if width <= 8:
        return whole.astype(f"<i{width}").view(np.uint8)
    rest, limbs = np.abs(whole), np.empty((len(whole), width // 4), "<u4")
    for place in reversed(range(width // 4)):  # scaling by a power of two loses no digits
        limbs[:, place] = np.floor(rest * 2.0 ** (-32 * place))
        rest -= limbs[:, place] * 2.0 ** (32 * place)
    return _negate_where(whole < 0, limbs).view(np.uint8).reshape(-1)


def _from_words(words: Vector, section: Section) -> NDArray[Any]:
    width, scale = RINGS[section.kind].width, RINGS[section.kind].scale
    if section.kind == "exact":
        whole = (int.from_bytes(w, "little", signed=True) for w in words.view(f"V{width}").tolist())
        return np.array([Fraction(value, int(scale)) for value in whole], object)
    step = section.total_weight / scale
    if width <= 8:
        return np.asarray(words.view(f"<i{width}") * step)
    limbs = words.view("<u4").reshape(-1, width // 4)
    is_negative, values = limbs[:, -1] >= 2**31, np.zeros(len(limbs))
    for limb in _negate_where(is_negative, limbs).T[::-1]:
        values = values * 2.0**32 + limb
    values *= np.where(is_negative, -step, step)
    return values


def _negate_where(chosen: NDArray[np.bool_], limbs: NDArray[Any]) -> NDArray[Any]:
    negated = np.zeros_like(limbs)
    add_words(negated.view(np.uint8), limbs.view(np.uint8), 4 * limbs.shape[1], sign=-1)
    return np.where(chosen[:, None], negated, limbs)

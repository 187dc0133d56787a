"""An input's figures, in words."""

from nucfl.calibration.metrics import Floats
from nucfl.drift.expected import Expected
from nucfl.errors import listing


def word_number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def word_moments(mean: float, deviation: float) -> str:
    return f"{word_number(mean)} ± {word_number(deviation)}"


def word_sample(values: Floats) -> str:
    return word_moments(float(values.mean()), float(values.std()))


def word_values(own: Expected) -> str:
    if own.column:
        return listing(own.column.categories, most=8)
    if own.scale:
        return f"{own.scale[0]} {'to' if own.flag is None else 'and'} {own.scale[1]}"
    if own.mean is not None:
        return word_moments(own.mean, own.deviation)
    if own.federation:
        return word_values(own.federation)
    return "bounds of " + " to ".join(map(word_number, own.bounds or own.range))


def word_gaps(own: Expected) -> str:
    """The floors round a few gaps up to a whole step."""
    assert own.missing is not None
    is_rounded = 0 < own.missing <= own.hidden_gaps
    return f"under {own.missing + own.hidden_gaps:.0%}" if is_rounded else f"{own.missing:.0%}"

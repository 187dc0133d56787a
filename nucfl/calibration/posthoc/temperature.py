"""Temperature scaling (Guo et al. 2017), fitted from sums.

The NLL is convex in 1/T and its slope is a sum over rows. So each site reports its slope on one
fixed grid, and the root of the summed curve is the pooled optimum, in a single exchange.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from nucfl.calibration.blocks import total_people
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.evidence import is_beyond_chance
from nucfl.calibration.posthoc.method import Fit, PosthocMethod
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes, are_counts

if TYPE_CHECKING:
    from torch import Tensor

import warnings
from collections.abc import Callable
from typing import Any

from nucfl.calibration.metrics import Floats, Labels, check_scores

LOWEST, HIGHEST = 0.05, 100.0
# The slope is smooth in log T: at this spacing a cubic spline finds its root to about 1e-7.
LOG_GRID = np.linspace(np.log(LOWEST), np.log(HIGHEST), 257)
FORGONE_GAIN = 0.02  # the share of the fall in log loss given up to stay off the lower bound
HELD_BACK = (
    "The calibration sharpens the model less than the held-out rows ask, which errs toward "
    "caution. They hold almost no errors, or the model needs more training."
)
_MOST_EXACT_CLASSES, _GAPS, _CHUNK_ROWS = 200, 4096, 500
_PRIOR_SCALE, _PRIOR_DEGREES = 0.2, 4
_EXACT_FROM_INFORMATION = 250  # log T then has a standard error of 0.06
# One row moves a slope by about 1, so this rounding is far below the noise of a few rows.
_COARSE_STRIDE, _COARSE_STEP = 8, 1 / 16


def _slope(logits: Floats, labels: Labels) -> Callable[[float], float]:
    """The summed derivative of the NLL by 1/T, as a function of log T."""
    below_top = logits - logits.max(1, keepdims=True)
    above_truth = logits - logits[np.arange(len(labels)), labels][:, None]

    def at(log_temperature: float) -> float:
        powers = np.exp(below_top / np.exp(log_temperature))
        return float(((powers * above_truth).sum(1) / powers.sum(1)).sum())

    return at


def grid_slopes(logits: Floats, labels: Labels) -> Floats:
    if logits.shape[1] <= _MOST_EXACT_CLASSES:
        return np.array(list(map(_slope(logits, labels), LOG_GRID)))
    chunks = (slice(start, start + _CHUNK_ROWS) for start in range(0, len(labels), _CHUNK_ROWS))
    slopes = [_binned_slopes(logits[rows], labels[rows]) for rows in chunks]
    return np.asarray(np.sum(slopes, 0))


def _binned_slopes(logits: Floats, labels: Labels) -> Floats:
    """Approximate `grid_slopes` in one pass over the classes, to about 1e-5 in the temperature.

    Each class is shared between the two nearest of some fixed gaps below its row's top logit.
    """
    gaps = logits.max(1, keepdims=True) - logits
    scaled = np.log1p(gaps / LOWEST)  # the steps widen where even the sharpest softmax is smooth
    places = scaled / (step := max(scaled.max(), 1.0) / (_GAPS - 2))
    lower, size = places.astype(np.int64), len(gaps) * _GAPS
    cells, upper_share = (lower + _GAPS * np.arange(len(gaps))[:, None]).ravel(), places - lower
    counts = np.bincount(cells, 1 - upper_share.ravel(), size)
    counts = (counts + np.bincount(cells + 1, upper_share.ravel(), size)).reshape(-1, _GAPS)
    fixed = LOWEST * np.expm1(step * np.arange(_GAPS))[:, None]
    powers = np.exp(-fixed / np.exp(LOG_GRID))
    mean_gaps = (counts @ (fixed * powers)) / (counts @ powers)
    return np.asarray(gaps[np.arange(len(labels)), labels].sum() - mean_gaps.sum(0))


def round_coarsely(sums: Any) -> Floats:
    return np.asarray(np.round(np.divide(sums, _COARSE_STEP)) * _COARSE_STEP)


def coarsen_slopes(slopes: Floats) -> Floats:
    """The smooth curve through a few rounded points.

    Exact slopes at more temperatures than there are rows could be solved for each row's logits.
    """
    from scipy.interpolate import CubicSpline

    points = round_coarsely(slopes[::_COARSE_STRIDE])
    curve = np.asarray(CubicSpline(LOG_GRID[::_COARSE_STRIDE], points)(LOG_GRID))
    curve[::_COARSE_STRIDE] = points
    return curve


def _root(slope: Callable[[float], float]) -> float:
    from scipy.optimize import brentq

    sharpest, softest = slope(LOG_GRID[0]), slope(LOG_GRID[-1])
    if sharpest == softest == 0:  # every temperature fits equally well
        return 1.0
    if sharpest <= 0:
        return LOWEST
    if softest >= 0:
        return HIGHEST
    return float(np.exp(brentq(slope, LOG_GRID[0], LOG_GRID[-1], xtol=1e-12)))


def temperature_from_slopes(slopes: Floats) -> float:
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(LOG_GRID, slopes)
    # A spline's rounding could flip the sign of an end that is exactly 0.
    ends = {LOG_GRID[0]: slopes[0], LOG_GRID[-1]: slopes[-1]}
    return _root(lambda point: float(ends.get(point, spline(point))))


def _gains(slopes: Floats, temperature: float) -> tuple[Floats, Floats]:
    """Points from log 1 to log T, and how far the summed NLL has fallen at each."""
    from scipy.integrate import cumulative_trapezoid
    from scipy.interpolate import CubicSpline

    points = np.linspace(0, np.log(temperature), 2001)
    falls = CubicSpline(LOG_GRID, slopes)(points) / np.exp(points)
    return points, cumulative_trapezoid(falls, points, initial=0)


def shrink_temperature(exact: float, slopes: Floats) -> float:
    """The most probable T between 1 and the exact fit, under a Student t prior on log T.

    Its heavy tails let strong evidence through. Its weight fades to nothing as the rows'
    information on log T grows. That comes from their errors: many rows with none hold little.
    """
    from scipy.interpolate import CubicSpline

    information = -CubicSpline(LOG_GRID, slopes)(np.log(exact), 1) / exact
    if (weight := min(1, 1 - information / _EXACT_FROM_INFORMATION)) <= 0:
        return exact
    points, gains = _gains(slopes, exact)
    prior = (_PRIOR_DEGREES + 1) / 2 * np.log1p((points / _PRIOR_SCALE) ** 2 / _PRIOR_DEGREES)
    best = points[np.argmax(gains - weight * prior)]
    return exact if best == points[-1] else float(np.exp(best))


def bound_warning(temperature: float) -> str | None:
    if temperature < HIGHEST:
        return None
    return (
        f"The temperature stopped at its bound, {HIGHEST:g}: the model is little better than "
        "chance on the held-out rows, so its probabilities are made nearly even."
    )


def _hold_back(slopes: Floats, temperature: float) -> float:
    """Rows with no error would sharpen a model without end, so their fit is always shrunk.

    If many rows outweigh the prior, it stops where nearly all of their gain has been made.
    """
    if (temperature := max(temperature, shrink_temperature(LOWEST, slopes))) >= 2 * LOWEST:
        return temperature
    points, gains = _gains(slopes, LOWEST)
    enough = points[np.argmax(gains >= (1 - FORGONE_GAIN) * gains[-1])]
    return max(temperature, float(np.exp(enough)))


def pooled_temperature(logits: Floats, labels: Labels) -> float:
    return _root(_slope(logits, labels))


def usable_temperature(logits: Floats, labels: Labels) -> tuple[float, str | None]:
    """The exact fit where there is one, and otherwise with a warning that says why not."""
    if (exact := pooled_temperature(logits, labels)) == LOWEST:
        return _hold_back(grid_slopes(logits, labels), exact), HELD_BACK
    return exact, bound_warning(exact)


def fit_temperature(logits: Any, labels: Any) -> float:
    """The T in [0.05, 100] that minimises the NLL of softmax(logits / T).

    `logits` is an array or tensor of held-out rows x classes, and `labels` holds each row's class
    from 0. Rows with no error have no minimum, so their T is shrunk toward 1. A RuntimeWarning
    says so, or why T stops at a bound.

    >>> from math import log
    >>> from nucfl.calibration import fit_temperature
    >>> round(fit_temperature([[log(9), 0]] * 4, [0, 0, 0, 1]), 6)
    2.0
    """
    temperature, warning = usable_temperature(*check_scores(logits, labels, "logits"))
    if warning:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return temperature


class Slopes(Query):
    name = "slopes"
    wording = "the holdout's summed loss slopes by temperature"
    floored = "whole"

    after: Calibrator | None = None  # a method that the temperature follows

    def compute(self, predictions: Predictions) -> Arrays:
        logits, labels = predictions.logits, predictions.labels
        if self.after:
            logits = np.log(self.after(logits).clip(np.finfo(np.float64).tiny))
        slopes, people = grid_slopes(logits, labels), total_people(predictions)
        if predictions.floor > 1 and people < len(LOG_GRID):
            slopes = coarsen_slopes(slopes)
        return {"slopes": slopes, "rows": np.array(float(len(labels))), "people": people}

    def shapes(self, classes: int) -> Shapes:
        return {"slopes": LOG_GRID.shape, "rows": (), "people": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1)


class Temperature(PosthocMethod):
    title = "temperature scaling"
    queries = (Slopes,)
    most_requests = 1

    def fit(self, federation: Federation, config: Config, after: Calibrator | None = None) -> Fit:
        total = federation.sum(Slopes(after=after))
        slopes, rows = total.sums["slopes"], int(total.sums["rows"])
        temperature = exact = temperature_from_slopes(slopes)
        if config.posthoc.shrink:
            gain = _gains(slopes, temperature)[1][-1]
            is_kept = self.is_calibrated and not is_beyond_chance(gain, 1, total.sums)
            temperature = 1.0 if is_kept else shrink_temperature(temperature, slopes)
        warning = bound_warning(temperature)
        if exact == LOWEST and temperature < 2 * LOWEST:
            temperature, warning = _hold_back(slopes, temperature), HELD_BACK
        if warning:
            federation.note(warning)
        return Fit({"temperature": np.array([temperature])}, rows, total.sites)

    def shapes(self, classes: int, values: Mapping[str, "Tensor"]) -> Shapes:
        return {"temperature": (1,)}

    def apply(self, values: Mapping[str, "Tensor"], logits: "Tensor") -> "Tensor":
        return (logits / values["temperature"]).softmax(1)

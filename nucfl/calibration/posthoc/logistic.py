"""Logistic recalibration (Cox 1958): a slope on the logits, and an intercept for one class.

With two classes this is a logistic regression of the outcome on the model's log-odds. With more it
is a temperature, and a shift that makes the named class's mean risk right. The loss is convex, and
its gradient and Hessian are sums over rows, so Newton's method needs only a few exchanges.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from nucfl.calibration.blocks import total_people
from nucfl.calibration.metrics import Floats, log_losses, softmax
from nucfl.calibration.posthoc.evidence import is_beyond_chance, posterior_mean
from nucfl.calibration.posthoc.method import Fit, PosthocMethod
from nucfl.calibration.posthoc.temperature import (
    FORGONE_GAIN,
    HELD_BACK,
    HIGHEST,
    LOWEST,
    bound_warning,
    round_coarsely,
)
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes, Total, are_counts

if TYPE_CHECKING:
    from torch import Tensor

_MOST_STEPS = 12
_MOST_NUMBERS = 6 * _MOST_STEPS  # that a site sends in one fit: a gain, a gradient and a Hessian
_LARGEST_INTERCEPT = 1e4
# The precisions of wide normal priors on the log of the slope and on the intercept. They keep the
# fit finite where the rows have no error, or one outcome only.
_WIDE_PRIOR = np.array([1.5, 5.0]) ** -2
# No step multiplies or divides the slope by more than the first, or moves the log-odds of a typical
# row by more than the second. Far from the optimum, Newton's own step can be wild.
_LONGEST_FACTOR, _LONGEST_SHIFT = 3.0, 2.5
# In squared standard errors of the step that is left.
_CLOSE, _EXACT = 1e-2, 1e-10
# Rounding, or a site that comes or goes, can raise the loss by this much after a good step.
_SLACK = 0.5
# At an exact fit that has any error, the variances p(1 - p) add up to more than this.
_LEAST_VARIANCE = 1 / 3
_NO_EXACT_FIT = (
    "The slope and intercept are shrunk despite posthoc.shrink = false, because no exact fit was "
    "found. The held-out rows may hold no error or one outcome, or the model may not rank them."
)


class LogisticSums(Query):
    """The derivatives are by the slope's relative change, and by the intercept.

    The gain is the fall in log loss from the model as it was trained. Each answer holds its own, so
    that a fit can go on when a site is missing from one of its steps.
    """

    name = "logistic"
    wording = "the holdout's summed loss derivatives by a slope and an intercept"
    floored = "whole"

    positive: int = Field(ge=0)
    temperature: float = Field(ge=LOWEST, le=HIGHEST)
    intercept: float = Field(ge=-_LARGEST_INTERCEPT, le=_LARGEST_INTERCEPT)

    def check_parameters(self, classes: int, inputs: int) -> None:
        if self.positive >= classes:
            raise ValueError(f"there is no class {self.positive} among {classes}")

    def compute(self, predictions: Predictions) -> Arrays:
        logits, labels, people = predictions.logits, predictions.labels, total_people(predictions)
        scaled, is_positive = logits / self.temperature, np.arange(logits.shape[1]) == self.positive
        shifted = scaled + self.intercept * is_positive
        probs = softmax(shifted)
        centred, risks = scaled - (probs * scaled).sum(1, keepdims=True), probs[:, self.positive]
        sums = {
            "gain": (log_losses(logits, labels) - log_losses(shifted, labels)).sum(),
            "gradient": [
                -centred[np.arange(len(labels)), labels].sum(),
                (risks - is_positive[labels]).sum(),
            ],
            "hessian": [
                (probs * centred**2).sum(),
                risks @ centred[:, self.positive],
                risks @ (1 - risks),
            ],
        }
        # More exact sums than there are rows could be solved for each row's logits.
        is_coarse = predictions.floor > 1 and people < _MOST_NUMBERS
        answer = {k: np.array(round_coarsely(v) if is_coarse else v) for k, v in sums.items()}
        return answer | {"rows": np.array(float(len(labels))), "people": people}

    def shapes(self, classes: int) -> Shapes:
        return {"gain": (), "gradient": (2,), "hessian": (3,), "rows": (), "people": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1) and bool((answer["hessian"][::2] >= 0).all())


@dataclass(frozen=True)
class _Trial:
    """The sums at one point, which is the log of the slope and the intercept."""

    point: Floats
    total: Total

    @property
    def gain(self) -> float:
        return float(self.total.sums["gain"])

    def loss(self, prior: Floats) -> float:
        return float(prior @ self.point**2 / 2 - self.gain)

    def precision(self, prior: Floats) -> Floats:
        slope, both, intercept = self.total.sums["hessian"]
        both = np.clip(both, -(most := np.sqrt(slope * intercept)), most)  # rounding can pass it
        # The prior is on the slope's log, so it bends more sharply as the slope nears 0.
        bends = prior * [max(1, 1 - self.point[0]), 1]
        return np.array([[slope + bends[0], both], [both, intercept + bends[1]]])

    def newton(self, prior: Floats) -> tuple[Floats, float]:
        """The next step, and the square of its whole length in standard errors."""
        gradient, precision = (
            self.total.sums["gradient"] + prior * self.point,
            self.precision(prior),
        )
        step = -np.linalg.lstsq(precision, gradient)[0]
        if _temperature(self.point) == (LOWEST if step[0] > 0 else HIGHEST):
            # The slope can go no further, and the intercept must fit the slope that there is.
            step = np.array([0.0, -gradient[1] / precision[1, 1]])
        growth = max(step[0], -_LONGEST_FACTOR * step[0]) / (_LONGEST_FACTOR - 1)
        shift = abs(gradient[1] / precision[1, 1]) / _LONGEST_SHIFT
        return step / max(1, growth, shift), float(-gradient @ step)

    def after(self, step: Floats) -> Floats:
        return _within_bounds(self.point + np.array([np.log1p(step[0]), step[1]]))


def _within_bounds(point: Floats) -> Floats:
    least, most = [-np.log(HIGHEST), -_LARGEST_INTERCEPT], [-np.log(LOWEST), _LARGEST_INTERCEPT]
    return np.asarray(np.clip(point, least, most))


def _temperature(point: Floats) -> float:
    """1 / slope. At a bound it is that bound exactly, whatever the logarithm's rounding."""
    temperature = float(np.exp(-point[0]))
    return next((end for end in (LOWEST, HIGHEST) if np.isclose(temperature, end)), temperature)


class _Search:
    """Newton's method, within the steps that a site allows."""

    def __init__(self, federation: Federation, positive: int) -> None:
        self._federation, self._positive, self._left = federation, positive, _MOST_STEPS

    def penalised(self) -> tuple[Floats, _Trial]:
        """The optimum under the wide prior, and the nearest point that the sites were asked at."""
        best = self._ask(np.zeros(2))
        step, distance = best.newton(_WIDE_PRIOR)
        while distance > _CLOSE and self._left:
            trial = self._ask(best.after(step))
            if trial.loss(_WIDE_PRIOR) > best.loss(_WIDE_PRIOR) + _SLACK:
                step = step / 3
            else:
                best, (step, distance) = trial, trial.newton(_WIDE_PRIOR)
        return (best.after(step) if distance <= _CLOSE else best.point), best

    def exact(self, trial: _Trial) -> Floats | None:
        """Go on from the penalised optimum without its prior. None if the rows fix no optimum."""
        before = np.inf
        while trial.total.sums["hessian"][2] > _LEAST_VARIANCE:
            step, distance = trial.newton(np.zeros(2))
            # Rounded sums come no closer.
            if distance < _EXACT or (
                distance < _CLOSE and (distance > before / 4 or not self._left)
            ):
                return trial.after(step)
            if not self._left:
                break
            trial, before = self._ask(trial.after(step)), distance
        return None

    def _ask(self, point: Floats) -> _Trial:
        self._left -= 1
        query = LogisticSums(
            positive=self._positive, temperature=_temperature(point), intercept=point[1]
        )
        return _Trial(point, self._federation.sum(query))


def _shrink(point: Floats, near: _Trial) -> Floats:
    """Shrink the slope and a typical row's shift apart, since the rows judge them independently."""
    (by_slope, both), (_, by_shift) = near.precision(_WIDE_PRIOR)
    typical = both / by_shift / np.exp(near.point[0])  # that row's log-odds, as trained
    changes = np.array([point[0], point[1] + np.expm1(point[0]) * typical])
    precisions = np.array([by_slope - both**2 / by_shift, by_shift])
    # With few errors the loss is flat at the fit, however clearly the rows reject the model.
    if 2 * near.gain > (expected := precisions @ changes**2) > 0:
        precisions *= 2 * near.gain / expected
    log_slope, shift = map(posterior_mean, changes, precisions)
    return np.array([log_slope, shift - np.expm1(log_slope) * typical])


def _hold_back(point: Floats, near: _Trial) -> Floats:
    """Lower a slope that ran to its bound, at little cost in loss and none in the mean risk."""
    (by_slope, both), (_, by_shift) = near.precision(_WIDE_PRIOR)
    gradient = near.total.sums["gradient"]
    # The loss rises by about rise * u + bend * u**2 / 2 as the slope's log falls by u.
    rise = max(0.0, gradient[1] * both / by_shift - gradient[0])
    bend, cost = max(by_slope - both**2 / by_shift - rise, 0.0), FORGONE_GAIN * max(near.gain, 1)
    fall = 2 * cost / max(rise + np.sqrt(rise**2 + 2 * bend * cost), cost / 100)
    log_slope = min(point[0], -np.log(LOWEST) - min(fall, np.log(_LONGEST_FACTOR)))
    typical = both / by_shift / np.exp(near.point[0])
    return np.array([log_slope, point[1] + (np.exp(point[0]) - np.exp(log_slope)) * typical])


class Logistic(PosthocMethod):
    title = "logistic recalibration"
    queries = (LogisticSums,)
    most_requests = _MOST_STEPS

    def fit(self, federation: Federation, config: Config) -> Fit:
        assert self.positive is not None  # the task refuses a study that has no risk
        search = _Search(federation, self.positive)
        point, near = search.penalised()
        is_at_bound = _temperature(point) == LOWEST
        if config.posthoc.shrink:
            is_kept = self.is_calibrated and not is_beyond_chance(near.gain, 2, near.total.sums)
            point = np.zeros(2) if is_kept else _shrink(point, near)
        elif (exact := search.exact(near)) is None:
            federation.note(_NO_EXACT_FIT)
            point = _shrink(point, near)
        else:
            point = exact
        if is_at_bound or _temperature(point) == LOWEST:
            point = _hold_back(point, near)
            federation.note(HELD_BACK)
        if warning := bound_warning(temperature := _temperature(point)):
            federation.note(warning)
        bias = np.where(np.arange(federation.classes) == self.positive, point[1], 0.0)
        values = {"temperature": np.array([temperature]), "bias": bias}
        return Fit(values, int(near.total.sums["rows"]), near.total.sites)

    def shapes(self, classes: int, values: Mapping[str, "Tensor"]) -> Shapes:
        return {"temperature": (1,), "bias": (classes,)}

    def apply(self, values: Mapping[str, "Tensor"], logits: "Tensor") -> "Tensor":
        return (logits / values["temperature"] + values["bias"]).softmax(1)

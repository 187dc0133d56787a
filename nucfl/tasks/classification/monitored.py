"""The measures that `nucfl monitor` tests of a classifier.

Each is about a forecast and whether it came true. A risk forecasts its class. With three classes or
more, one less the confidence forecasts that the likeliest class is wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nucfl.calibration.metrics import Floats, Mask, bin_index
from nucfl.calibration.query import Predictions
from nucfl.evaluation.intervals import Interval
from nucfl.evaluation.reference import Estimate, Prior, Reference
from nucfl.evaluation.risk_histogram import WIDEST_LOGIT, sum_risks
from nucfl.evaluation.risk_metrics import RiskMetrics, measure_risks
from nucfl.evaluation.spending import Excess, Limits, Measure, Window

if TYPE_CHECKING:
    from nucfl.runs.model import Card

_LOG_ODDS = Prior(ideal=0, deviation=0.15, harmless=0.2)
_SLOPE = Prior(ideal=1, deviation=0.15, harmless=0.2)
# A temperature fits a confidence's slope only roughly.
_CONFIDENCE_SLOPE = Prior(ideal=1, deviation=0.25, harmless=0.3)
_HARMLESS_AUROC, _HARMLESS_ERROR = 0.03, 0.02
_BINS = 20


def record_outcomes(card: Card, rows: Predictions) -> Floats:
    """For each row: the risk, whether it came true, the chance of an error, and whether one was."""
    probs, positive = card.calibrator(rows.logits), 1 if card.positive is None else card.positive
    of_errors = 1 - probs.max(1), probs.argmax(1) != rows.labels
    return np.column_stack([probs[:, positive], rows.labels == positive, *of_errors])


def list_measures(card: Card) -> list[Measure]:
    return choose_measures(card.reference, len(card.data_schema.classes), card.positive)


def choose_measures(reference: Reference, classes: int, positive: int | None) -> list[Measure]:
    measures: list[Measure] = []
    if classes == 2 or positive is not None:
        measures += [_Cases(reference), _Slope(reference), _Auroc(reference)]
    if classes > 2:
        measures += [_Error(reference), _Errors(reference), _ConfidenceSlope(reference)]
    return measures


def _logit(risks: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(risks) - np.log1p(-risks)).clip(-WIDEST_LOGIT, WIDEST_LOGIT)


def _expit(logits: Floats) -> Floats:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def _recalibrate(logits: Floats, mean: float) -> Floats:
    """The risks that have this mean, and these log-odds but for a constant."""
    from scipy.optimize import brentq

    reach = abs(logits).max() + 2 * WIDEST_LOGIT
    shift = brentq(lambda shift: _expit(logits + shift).mean() - mean, -reach, reach, xtol=1e-4)
    return _expit(logits + shift)


def _excess(side: int, events: Mask, risks: Floats, weights: Floats | float = 1.0) -> Excess:
    """The weighted gaps between what happened and `risks`, which are those at a limit."""
    if_event, if_not = side * weights * (1 - risks), -side * weights * risks
    return Excess(side, np.where(events, if_event, if_not), -min(if_event.min(), if_not.min()))


def _place(scores: Floats, weights: Floats) -> Floats:
    """For each row, the share of `weights` that is at lower scores. A tie counts as half."""
    index = np.unique_inverse(scores)[1]
    totals = np.bincount(index, weights)
    return np.asarray(((totals.cumsum() - totals / 2) / totals.sum())[index])


@dataclass
class _Forecasts(Measure):
    reference: Reference

    def read(self, window: Window) -> tuple[Floats, Mask]:
        return window.outcomes[:, 0], window.outcomes[:, 1] > 0

    def measure(self, window: Window) -> RiskMetrics:
        return measure_risks(sum_risks(*self.read(window), window.groups), ())


class _Cases(_Forecasts):
    """It is tested as the calibration intercept, which treats either outcome alike."""

    key, name = "observed_to_expected", "Observed / expected"
    meanings = "The risks are too high", "The risks are too low"

    def at_limits(self, risks: Floats) -> list[Floats]:
        logits = _logit(risks)
        return [_expit(logits + shift) for shift in self.reference.allow("intercept", _LOG_ODDS)]

    def estimate(self, window: Window) -> Estimate | None:
        found = self.measure(window)
        return Estimate.of(found.observed_to_expected, found.observed_to_expected_interval)

    def limits(self, window: Window) -> Limits:
        risks, _ = self.read(window)
        low, high = (float(own.sum() / max(risks.sum(), 1e-9)) for own in self.at_limits(risks))
        return low, high

    def excesses(self, window: Window) -> Iterator[Excess]:
        risks, events = self.read(window)
        for side, limit in zip((-1, 1), self.at_limits(risks), strict=True):
            yield _excess(side, events, limit)


class _Slope(_Forecasts):
    key, name = "slope", "Calibration slope"
    meanings = "The risks are too extreme", "The risks are too moderate"

    def estimate(self, window: Window) -> Estimate | None:
        found = self.measure(window)
        return Estimate.of(found.slope, found.slope_interval)

    def limits(self, window: Window) -> Limits:
        return self.reference.allow(self.key, _SLOPE)

    def excesses(self, window: Window) -> Iterator[Excess]:
        """The slope's score, with the intercept fitted, so that a wrong mean does not move it."""
        risks, events = self.read(window)
        if events.all() or not events.any() or np.ptp(logits := _logit(risks)) < 1e-6:
            return
        for side, slope in zip((-1, 1), self.limits(window), strict=True):
            if slope is not None:
                limit = _recalibrate(slope * logits, float(events.mean()))
                centre = np.average(logits, weights=limit * (1 - limit) + 1e-12)
                yield _excess(side, events, limit, logits - centre)


class _Auroc(_Forecasts):
    key, name, needs_training = "auroc", "AUROC", True
    meanings = "The model tells the outcomes apart less well", ""

    def estimate(self, window: Window) -> Estimate | None:
        found = self.measure(window)
        return Estimate.of(found.auroc, found.auroc_interval)

    def limits(self, window: Window) -> Limits:
        """Right risks have a lower AUROC where patients are more alike. So unless the reference is
        of this same site, the limit is no higher than these rows' own risks lead one to expect."""
        (risks, events), least = self.read(window), self.reference.worst(self.key, -1)
        if least is None or self.reference.is_mix:
            flattest = self.reference.allow("slope", _SLOPE)[0] * _logit(risks)
            true = _recalibrate(flattest, (events.sum() + 0.5) / (len(events) + 1))
            expected = float(np.average(_place(risks, 1 - true), weights=true))
            least = expected if least is None else min(least, expected)
        return least - _HARMLESS_AUROC, None

    def excesses(self, window: Window) -> Iterator[Excess]:
        """DeLong's placements. Those of the rarer outcome are taken from the limit, and not from
        their own mean, since a few of them may be alike by chance."""
        (risks, events), (least, _) = self.read(window), self.limits(window)
        if least is None or events.all() or not events.any():
            return
        cases = events.astype(np.float64)
        placed = np.where(events, _place(risks, 1 - cases), 1 - _place(risks, cases))
        is_rare = events if events.mean() < 0.5 else ~events
        centres = np.where(is_rare, least, placed[events].mean())
        shares = np.where(is_rare, is_rare.mean(), 1 - is_rare.mean())
        yield Excess(-1, (centres - placed) / shares, float(((1 - centres) / shares).max()))


class _Confidences(_Forecasts):
    def read(self, window: Window) -> tuple[Floats, Mask]:
        """Each row takes its bin's mean, since the reference was measured on bins."""
        risks = window.outcomes[:, 2]
        index = np.unique_inverse(bin_index(1 - risks, _BINS))[1]
        return (np.bincount(index, risks) / np.bincount(index))[index], window.outcomes[:, 3] > 0

    def allow_errors(self, risks: Floats) -> Interval:
        """The rates of errors that such confidences may come with."""
        shifts = np.array(self.reference.allow("error_odds", _LOG_ODDS))
        low, high = _expit(_logit(np.full(2, risks.mean())) + shifts).tolist()
        return max(0.0, low - _HARMLESS_ERROR / 2), min(1.0, high + _HARMLESS_ERROR / 2)


class _Error(_Confidences):
    key, name, is_share, needs_training = "error", "Error rate", True, True
    meanings = "", "The model is wrong more often"

    def estimate(self, window: Window) -> Estimate | None:
        found = self.measure(window)
        return Estimate.of(found.prevalence, found.prevalence_interval)

    def limits(self, window: Window) -> Limits:
        """As with the AUROC, one site's rows may be harder, if the confidences say so too."""
        most = self.reference.worst(self.key, 1)
        if most is None or self.reference.is_mix:
            most = max(most or 0, self.allow_errors(self.read(window)[0])[1])
        return None, min(1.0, most + _HARMLESS_ERROR)

    def excesses(self, window: Window) -> Iterator[Excess]:
        _, is_wrong = self.read(window)
        yield _excess(1, is_wrong, np.full(len(is_wrong), self.limits(window)[1]))


class _Errors(_Confidences, _Cases):
    key, name = "errors_to_expected", "Errors / expected"
    meanings = "The model is underconfident", "The model is overconfident"

    def at_limits(self, risks: Floats) -> list[Floats]:
        return [risks + rate - risks.mean() for rate in self.allow_errors(risks)]


class _ConfidenceSlope(_Confidences, _Slope):
    """Where one class is most of the rows, shuffled labels change this and not the errors."""

    key, name = "confidence_slope", "Slope of confidence"
    meanings = "Its confidence says too little about when it is right", ""

    def limits(self, window: Window) -> Limits:
        return self.reference.allow(self.key, _CONFIDENCE_SLOPE)[0], None

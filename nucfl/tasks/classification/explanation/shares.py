"""Each input's share of the log-odds of a calibrated risk, as a Shapley value.

A walk turns the baseline into the row one input at a time, and gives each input the change that it
makes. So the shares of any walk add up, whatever the model and its calibrator are. In a regression
every order gives the same shares. In a network they are averaged over some orders, each of which
is also walked backward, which is exact for interactions of two inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, softmax
from nucfl.runtime.seeds import derive_rng
from nucfl.tasks.inputs import (
    Baseline,
    Explanation,
    InputRows,
    Raw,
    choose_baseline,
    encode_baseline,
)

if TYPE_CHECKING:
    from nucfl.runs.model import Card

_ORDERS = 8
# In log-odds. Two walks that agree so closely differ only by float32's rounding.
_ROUNDING = 1e-4
_VALUES_PER_BATCH = 400_000


def choose_outcome(positive: int | None, classes: int) -> int | None:
    """The class whose risk is explained. With None, it is each row's predicted class."""
    return 1 if positive is None and classes == 2 else positive


class Walks:
    """Walks from the baseline to each of these rows."""

    def __init__(
        self, rows: InputRows, calibrator: Calibrator, baseline: Baseline, outcome: int | None
    ) -> None:
        from scipy.special import logsumexp

        self._rows, self._calibrator = rows, calibrator
        self._baseline = encode_baseline(rows.schema, baseline)
        first, last = self._log_probs(self._baseline[None]), self._log_probs(rows.raw)
        self.targets = last.argmax(1) if outcome is None else np.full(len(last), outcome)
        is_target = self.targets[:, None] == np.arange(last.shape[1])
        rest_first, rest_last = (np.where(is_target, -np.inf, own) for own in (first, last))
        self.start = first[0, self.targets] - logsumexp(rest_first, axis=1)
        self._weights = is_target - _weigh_others(softmax(rest_first), softmax(rest_last))
        self._first, self._last = ((self._weights * own).sum(1) for own in (first, last))

    def batches(self) -> Iterator[Labels]:
        """The places of as many rows as can be walked at once."""
        schema, count = self._rows.schema, len(self.targets)
        width = schema.shape[0] * max(schema.encoded_shape[0], len(schema.classes))
        size = max(1, _VALUES_PER_BATCH // width)
        return (np.arange(start, min(count, start + size)) for start in range(0, count, size))

    def walk(self, places: Labels, orders: Labels) -> Floats:
        """The shares of those rows. `orders` lists the inputs, for all rows or for each."""
        raw, baseline = self._rows.raw[places], self._baseline
        orders, shares = np.broadcast_to(orders, raw.shape), np.zeros(raw.shape)
        differs = (raw != baseline) & ~(np.isnan(raw) & np.isnan(baseline))
        row, step = np.take_along_axis(differs, orders, 1).nonzero()
        if not len(row):
            return shares
        mixed = np.where(orders.argsort(1)[row] <= step[:, None], raw[row], baseline)
        after = (self._log_probs(mixed) * self._weights[places[row]]).sum(1)
        # Rounding varies with the batch, and a calibrator with steps could magnify it. So each
        # walk ends at the very risk that is delivered.
        after = np.where(np.diff(row, append=-1) != 0, self._last[places[row]], after)
        before = np.where(
            np.diff(row, prepend=-1) != 0, self._first[places[row]], np.roll(after, 1)
        )
        shares[row, orders[row, step]] = after - before
        return shares

    def _log_probs(self, raw: Raw) -> Floats:
        probs = self._calibrator(self._rows.predict(raw))
        return np.log(np.maximum(probs, np.finfo(np.float64).tiny))


def _weigh_others(first: Floats, last: Floats) -> Floats:
    """Weights on the other classes' log-probabilities, whose sum changes as their total's log does.

    These are the logarithmic means of each class's part of that total at the two ends, as in the
    Sato-Vartia price index. They keep a regression additive with more than two classes.
    """
    from scipy.special import exprel

    low, high = np.minimum(first, last), np.maximum(first, last)
    tiny = np.finfo(np.float64).tiny
    means = high * exprel(np.log(np.maximum(low, tiny)) - np.log(np.maximum(high, tiny)))
    return np.asarray(means / means.sum(1, keepdims=True))


def explain(
    card: Card, rows: InputRows, advance: Callable[[int], None] = lambda rows: None
) -> Explanation:
    """All rows take the same orders, so a row's shares do not depend on what else is in a file."""
    baseline = choose_baseline(rows.schema, card.commonest)
    outcome = choose_outcome(card.positive, len(rows.schema.classes))
    walks, rng = Walks(rows, card.calibrator, baseline, outcome), derive_rng(0, "explain")
    first, *others = (rng.permutation(len(baseline)) for _ in range(_ORDERS))
    shares, is_exact = np.zeros(rows.raw.shape), np.zeros(len(rows.raw), bool)
    for places in walks.batches():
        forward, backward = walks.walk(places, first), walks.walk(places, first[::-1])
        shares[places] = (forward + backward) / 2
        is_exact[places] = (np.abs(forward - backward) <= _ROUNDING).all(1)
        rest = places[~is_exact[places]]
        for order in others:
            shares[rest] += (walks.walk(rest, order) + walks.walk(rest, order[::-1])) / 2
        shares[rest] /= _ORDERS
        advance(len(places))
    return Explanation(baseline, walks.targets, walks.start, shares, is_exact)

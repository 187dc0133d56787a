"""The statistics that may leave a site under differential privacy, and what is read from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Mask, bin_index, softmax
from nucfl.calibration.penalties import PENALTIES, ConfidenceGap, PenaltyMethod
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.query import Predictions, Query, StoredPredictions
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes, add_prefix, are_counts

TEMPERATURES = np.geomspace(0.25, 8, 16)
_LOGS = np.log(TEMPERATURES)
# Noise of this size halves log T. Beyond it the crossing soon lands anywhere, as the gap is nearly
# flat at both ends, so trust falls steeply.
_HALF_TRUST = 0.06
_TOO_NOISY = 0.025


@dataclass(frozen=True, kw_only=True)
class _Selection(StoredPredictions):
    batches: Iterator[Floats]

    def inputs(self) -> Iterator[Floats]:
        return self.batches


def _first_rows(predictions: Predictions) -> Predictions:
    """One row for each person."""
    if predictions.groups is None:
        return predictions
    kept = np.zeros(len(predictions.groups), bool)
    kept[np.unique(predictions.groups, return_index=True)[1]] = True
    batches = _select_inputs(predictions, kept)
    return _Selection(predictions.logits[kept], predictions.labels[kept], batches=batches)


def _select_inputs(predictions: Predictions, kept: Mask) -> Iterator[Floats]:
    for batch in predictions.inputs():
        own, kept = kept[: len(batch)], kept[len(batch) :]
        if own.any():
            yield batch[own]


class NoisedQuery(Query):
    """A sum that no one person can move far. Only a private run has these, and it has no others.

    Beside its cells, the answer holds `rows`, which is public or a noised count of people, and the
    `variance` of the noise on each cell. Both add up over sites.
    """

    def cells(self, predictions: Predictions) -> Arrays:
        """Sums over rows. The bound must hold whatever the model and the parameters are."""
        raise NotImplementedError

    def cell_shapes(self) -> Shapes:
        raise NotImplementedError

    def sensitivity(self) -> float:
        raise NotImplementedError

    def portion(self, config: Config) -> float:
        """How much one answer takes of the budget for statistics of its split."""
        return 1.0

    def compute(self, predictions: Predictions) -> Arrays:
        """Without noise. An empty split has cells too, since an error would show it."""
        if not len(predictions.labels):
            return {name: np.zeros(shape) for name, shape in self.shapes(0).items()}
        own = _first_rows(predictions)
        rows = float(len(own.labels))
        return {**self.cells(own), "rows": np.array(rows), "variance": np.array(0.0)}

    def shapes(self, classes: int) -> Shapes:
        return {**self.cell_shapes(), "rows": (), "variance": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"], least=1) and bool(answer["variance"] >= 0)


class NoisedGap(NoisedQuery):
    """What steers global DCA in a private run."""

    name = "noised-gap"
    wording = ConfidenceGap.wording

    def cells(self, predictions: Predictions) -> Arrays:
        return {"gap": ConfidenceGap().compute(predictions)["gap"]}

    def cell_shapes(self) -> Shapes:
        return {"gap": ()}

    def sensitivity(self) -> float:
        return 1.0

    def portion(self, config: Config) -> float:
        return 0.5 / config.rounds  # the other half is for the temperature


def noised_steering(wanted: Sequence[type[Query]]) -> list[type[NoisedQuery]]:
    """The noised forms of the queries that steer a penalty."""
    forms: dict[type[Query], type[NoisedQuery]] = {ConfidenceGap: NoisedGap}
    return [forms[query] for query in wanted]


def gaps(logits: Floats, labels: Labels) -> Floats:
    """The sum of confidence minus correctness, at each temperature."""
    correct = (logits.argmax(1) == labels).sum()
    return np.array([softmax(logits / t).max(1).sum() - correct for t in TEMPERATURES])


def temperature_from_gaps(
    mean_gaps: Floats, noise: float = 0.0, shrink: bool = True, rows: float = math.inf
) -> float:
    """`noise` is the deviation of each mean gap. With `shrink`, more of it pulls T towards 1."""
    root, unseen = _find_crossing(mean_gaps), 2 * noise + 0.5 / rows
    if root < 0 and mean_gaps[0] < unseen:
        # The rows show no error, so the gap only nears 0 as T falls. Stop where the confidence
        # leaves room for the errors that so few rows, or the noise, could hide.
        root = min(0.0, _find_crossing(mean_gaps + unseen))
    trust = 1 / (1 + (noise / _HALF_TRUST) ** 4) if shrink else 1.0
    return math.exp(trust * root)


def _find_crossing(mean_gaps: Floats) -> float:
    """The log T at which the gap is 0."""
    # The running sum peaks at the crossing, and one stray sign barely moves its peak.
    above = int(np.argmax(np.concatenate([[0], mean_gaps.cumsum()])))
    if above in (0, len(_LOGS)):
        return float(_LOGS[max(0, above - 1)])
    # A line through the nearest four points averages their noise.
    near = slice(max(0, above - 2), above + 2)
    slope, intercept = np.polyfit(_LOGS[near], mean_gaps[near], 1)
    crossing = -intercept / slope if slope < 0 else _LOGS[above - 1 : above + 1].mean()
    return float(np.clip(crossing, _LOGS[near][0], _LOGS[near][-1]))


class TemperatureGaps(NoisedQuery):
    """The exact fit uses the slope of the log loss, which is unbounded for one row, and clipping it
    biases the result. Confidence minus correctness lies in [-1, 1], and its mean falls as the
    temperature rises. So sites send that gap at a few temperatures, and the fit is where it is 0.
    """

    name = "temperature-gaps"
    wording = f"the holdout's confidence gap at {len(TEMPERATURES)} temperatures"

    def cells(self, predictions: Predictions) -> Arrays:
        return {"gaps": gaps(predictions.logits, predictions.labels)}

    def cell_shapes(self) -> Shapes:
        return {"gaps": TEMPERATURES.shape}

    def sensitivity(self) -> float:
        return math.sqrt(len(TEMPERATURES))

    def portion(self, config: Config) -> float:
        """What a penalty that steers by the same rows leaves over."""
        penalty = PENALTIES.get(config.calibration.loss, PenaltyMethod())
        steering = noised_steering(penalty.queries)
        return 1 - sum(query().portion(config) * config.rounds for query in steering)


def fit_noised_temperature(federation: Federation, config: Config) -> Fit:
    total = federation.sum(TemperatureGaps())
    rows = int(total.sums["rows"])
    means, noise = total.sums["gaps"] / rows, math.sqrt(total.sums["variance"]) / rows
    if noise > _TOO_NOISY:
        federation.note(
            f"The temperature is unsure: on {rows:,} held-out rows, privacy noise moves the "
            f"confidence gap that fits it by about {100 * noise:.0f} points. Raise data.holdout or "
            "privacy.epsilon, or use each site's own model, which is fitted without noise."
        )
    elif means[-1] > 3 * noise or means[0] < -3 * noise:
        federation.note(
            f"No temperature from {TEMPERATURES[0]:g} to {TEMPERATURES[-1]:g} brings the model's "
            "confidence to its accuracy. Try another training.lr."
        )
    temperature = temperature_from_gaps(means, noise, config.posthoc.shrink, rows)
    return Fit({"temperature": np.array([temperature])}, rows, total.sites, "temperature")


STAGES = ("raw", "calibrated")
_DRAWS = 2000


class NoisedBins(NoisedQuery):
    """At each stage a row counts as right or wrong in one bin. It adds its place within that bin,
    and its correctness and confidence to two totals; all three are centred, to lie in ±1/2."""

    name = "noised-bins"
    wording = "summed bins of the test rows"
    split = "test"

    bins: int = Field(ge=1, le=1000)
    calibrator: Calibrator

    def cells(self, predictions: Predictions) -> Arrays:
        logits = predictions.logits
        cells: Arrays = {}
        for stage, probs in zip(STAGES, (softmax(logits), self.calibrator(logits)), strict=True):
            cells |= add_prefix(stage, self._bin(probs, predictions.labels))
        return cells

    def _bin(self, probs: Floats, labels: Labels) -> Arrays:
        probs = np.nan_to_num(probs).clip(0, 1)  # the calibrator is the server's, and may be wild
        confidence, correct = probs.max(1), probs.argmax(1) == labels
        index = bin_index(confidence, self.bins)
        weights = np.array([correct, ~correct, confidence * self.bins - index - 0.5])
        return {
            "bins": np.array([np.bincount(index, own, self.bins) for own in weights]),
            "totals": np.array([(correct - 0.5).sum(), (confidence - 0.5).sum()]),
        }

    def cell_shapes(self) -> Shapes:
        shapes = {"bins": (3, self.bins), "totals": (2,)}
        return {f"{stage}/{name}": shape for stage in STAGES for name, shape in shapes.items()}

    def sensitivity(self) -> float:
        return math.sqrt(len(STAGES) * (1 + 3 / 4))


def summarise_noised(sums: Arrays, stage: str, classes: int) -> dict[str, Any]:
    """The ECE's interval, floor and ceiling allow for both the privacy noise and the few rows."""
    count, deviation = int(sums["rows"]), math.sqrt(sums["variance"])
    right, wrong, offsets = sums[f"{stage}/bins"]
    size = len(right)
    centres = (np.arange(size) + 0.5) / size
    possible = np.arange(1, size + 1) / size >= 1 / classes  # other bins hold only noise
    gaps = centres * wrong - (1 - centres) * right + offsets / size
    ece = min(1.0, float(np.abs(gaps[possible]).sum() / count))

    rows = np.rint(np.maximum(right + wrong, 0) * possible)
    spread = deviation * np.sqrt(centres**2 + (1 - centres) ** 2 + size**-2.0) * possible
    rng = np.random.default_rng(0)
    noise = rng.normal(0, spread, (_DRAWS, size))

    def errors(chance: Floats) -> Floats:
        sampling = rng.binomial(rows.astype(np.int64), chance, (_DRAWS, size)) - rows * chance
        return np.asarray(np.minimum(1, np.abs(noise + sampling).sum(1) / count))

    floors = errors(centres)
    margin = float(
        np.quantile(errors((right.clip(0) + 1) / (right.clip(0) + wrong.clip(0) + 2)), 0.95)
    )
    accuracy, confidence = np.clip(0.5 + sums[f"{stage}/totals"] / count, 0, 1).tolist()

    shown = np.where(rows > 3 * math.sqrt(2) * deviation, rows, 0)  # any other may be empty
    summed = shown * centres + offsets.clip(-shown / 2, shown / 2) / size
    return {
        "accuracy": accuracy,
        "ece": ece,
        "confidence": confidence,
        "count": count,
        "ece_interval": [max(0.0, ece - margin), min(1.0, ece + margin)],
        "noise_floor": float(floors.mean()),
        "noise_ceiling": float(np.quantile(floors, 0.95)),
        "privacy_noise": deviation / count,  # the deviation of the accuracy and the confidence
        "bins": {
            "count": shown.tolist(),
            "confidence": summed.tolist(),
            "correct": np.rint(right.clip(0, shown)).tolist(),
        },
    }

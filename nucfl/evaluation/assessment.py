"""The query that sums a finished model's test rows, before and after its calibrator."""

import numpy as np
from pydantic import Field

from nucfl import core
from nucfl.calibration.blocks import weigh_rows
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, softmax
from nucfl.calibration.query import Predictions
from nucfl.evaluation import baselines
from nucfl.evaluation.bins import EvaluationBins, find_groups
from nucfl.evaluation.classes import (
    CLASS_SUMS,
    are_class_sums,
    sum_by_class,
    withhold_classes,
)
from nucfl.evaluation.scores import EDGES, count_by_confidence
from nucfl.evaluation.thresholds import Rule

_STAGES = ("raw", "calibrated")
COMPARED = (baselines.REGRESSION, baselines.UNCALIBRATED)
_COUNTS = ("changed", "changed_people", "members", "accepted", "accepted_errors", "covered")


class Assessment(EvaluationBins):
    """The sums over test rows at the end of a run, before and after the calibrator."""

    name = "assessment"
    wording = "summed bins and histograms of the test rows"
    blurred = "lightly"

    calibrator: Calibrator
    rule: Rule = Rule()
    positive: int | None = Field(default=None, ge=0)  # the class of whose risk the gains are

    def compute(self, predictions: Predictions) -> core.Arrays:
        labels, neighbours = predictions.labels, self._neighbours(predictions)
        raw = self.calibrator.uncalibrated(predictions.logits)
        probs, people = self.calibrator(predictions.logits), neighbours.people
        before, after = (neighbours.blur(own, self.bins) for own in (raw, probs))
        changed = after.predicted != before.predicted
        if len(np.unique(people[changed])) < predictions.floor:
            # The two stages would differ by what became of these few.
            after, changed = after._replace(predicted=before.predicted), changed & False

        # Two classes' sums follow from their blocks. With more, each row has its own class and set.
        is_binary = probs.shape[1] == 2
        members = self.rule.members(after.probs if is_binary else probs)
        covered = members[np.arange(len(labels)), labels]
        # Under a floor, a row's confidence is its block's.
        least = np.array(self.rule.accepts_from(probs.shape[1]))[after.predicted]
        accepted = after.confidence >= least if predictions.floor > 1 else self.rule.accepts(probs)
        by_class = sum_by_class(after.predicted, labels, accepted, covered, probs.shape[1], people)
        counts = {name: by_class[name].sum() for name in ("accepted", "accepted_errors", "covered")}
        counts |= {"changed": changed.sum(), "members": members.sum()}
        counts["changed_people"] = len(np.unique(people[changed]))
        counts["referred_people"] = weigh_rows(people)[~accepted].sum()
        if not is_binary and predictions.floor > 1:
            by_class = withhold_classes(by_class, predictions.floor, len(labels))

        sums = {name: np.array(float(count)) for name, count in counts.items()}
        for stage, own, binned in zip(_STAGES, (raw, probs), (before, after), strict=True):
            risk = count_by_confidence(binned.confidence, binned.predicted != labels)
            sums |= core.add_prefix(stage, self._sum_bins(own, binned, neighbours) | {"risk": risk})
        if len(np.unique(people[raw.argmax(1) != probs.argmax(1)])) < predictions.floor:
            # Likewise for the whole split's correct rows, where the finished model's count stands.
            sums["raw/lost"][0] = count_correct(sums, "calibrated") - sums["raw/top"][2].sum()
        sums |= core.add_prefix("gains", self._sum_gains(predictions, raw, probs))
        return sums | core.add_prefix("classes", by_class)

    def _sum_gains(self, predictions: Predictions, raw: Floats, probs: Floats) -> core.Arrays:
        """A model that has no regression gives zeros for it."""
        labels, groups = predictions.labels, find_groups(predictions, self.grouped)
        stages = {baselines.UNCALIBRATED: raw}
        if predictions.regression_logits is not None:
            stages[baselines.REGRESSION] = softmax(predictions.regression_logits)
        final = baselines.row_losses(probs, labels, self.positive)
        return {baselines.REGRESSION: np.zeros(baselines.GAIN_SUMS)} | {
            name: baselines.sum_gains(
                baselines.row_losses(own, labels, self.positive), final, groups
            )
            for name, own in stages.items()
        }

    def check_parameters(self, classes: int, inputs: int) -> None:
        super().check_parameters(classes, inputs)
        self.rule.check(classes)
        if (self.positive or 0) >= classes:
            raise ValueError(f"there is no class {self.positive} among {classes}")

    def shapes(self, classes: int) -> core.Shapes:
        stage = super().shapes(classes) | {"risk": (2, len(EDGES))}
        staged = core.add_prefix("raw", stage) | core.add_prefix("calibrated", stage)
        by_class = core.add_prefix("classes", dict.fromkeys(CLASS_SUMS, (classes,)))
        gains = core.add_prefix("gains", dict.fromkeys(COMPARED, (baselines.GAIN_SUMS,)))
        return staged | by_class | gains | dict.fromkeys((*_COUNTS, "referred_people"), ())

    def count_people(self, total: core.Arrays) -> float:
        return float(total["raw/people"].sum())

    def is_possible(self, answer: core.Arrays) -> bool:
        counts = [*_COUNTS, *(f"{stage}/risk" for stage in _STAGES)]
        are_bins, by_class = super().is_possible, core.select_prefix("classes", answer)
        return (
            all(map(core.are_counts, [*(answer[name] for name in counts), *by_class.values()]))
            and all(are_bins(core.select_prefix(stage, answer)) for stage in _STAGES)
            and are_class_sums(by_class, answer["raw/top"][0].sum())
            and all(core.are_counts(answer[f"gains/{name}"][:2]) for name in COMPARED)
        )


def count_correct(sums: core.Arrays, stage: str) -> float:
    return float(sums[f"{stage}/top"][2].sum() + sums[f"{stage}/lost"][0])

"""The histogram of one class's predicted risk by outcome, for all rows or for each subgroup."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, Split, add_prefix, are_counts
from nucfl.evaluation.bins import are_pair_counts, find_groups
from nucfl.evaluation.clinical.histogram import risk_shapes, sum_risks
from nucfl.evaluation.clinical.metrics import choose_withheld, count_outcomes


class Risks(Query):
    name = "risks"
    wording = "a histogram of the test rows' risks by outcome"
    split: ClassVar[Split] = "test"

    calibrator: Calibrator
    positive: int = Field(ge=0)
    grouped: bool = False

    def compute(self, predictions: Predictions) -> Arrays:
        risks = self.calibrator(predictions.logits)[:, self.positive]
        events = predictions.labels == self.positive
        return sum_risks(risks, events, find_groups(predictions, self.grouped))

    def shapes(self, classes: int) -> Shapes:
        return risk_shapes(self.grouped)

    def is_possible(self, answer: Arrays) -> bool:
        return _are_risks(answer) and bool(count_outcomes(answer).any())


class HoldoutRisks(Risks):
    name = "holdout-risks"
    wording = "a histogram of the holdout's risks by outcome"
    split = "calibration"


class SubgroupRisks(Risks):
    """The answer has one histogram for each level, under the level's place in `levels`."""

    name = "subgroup-risks"
    wording = "a histogram of the test rows' risks by outcome for each subgroup"

    column: str
    levels: list[str]

    def compute(self, predictions: Predictions) -> Arrays:
        risks = self.calibrator(predictions.logits)[:, self.positive]
        events, groups = predictions.labels == self.positive, find_groups(predictions, self.grouped)
        values = predictions.side_columns[self.column]
        sums: Arrays = {}
        for place, level in enumerate(self.levels):
            rows = values == level
            own = sum_risks(risks[rows], events[rows], None if groups is None else groups[rows])
            sums |= add_prefix(str(place), own)
        return sums | {"rows": np.array(float(len(events)))}

    def by_level(self, sums: Arrays) -> dict[str, Arrays]:
        return {
            level: {name: sums[f"{place}/{name}"] for name in risk_shapes(self.grouped)}
            for place, level in enumerate(self.levels)
        }

    def shapes(self, classes: int) -> Shapes:
        own = risk_shapes(self.grouped)
        by_level = {
            f"{place}/{name}": own[name] for place in range(len(self.levels)) for name in own
        }
        return by_level | {"rows": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["rows"]) and all(map(_are_risks, self.by_level(answer).values()))

    def suppress(self, answer: Arrays, min_rows: int) -> Arrays:
        """Small levels leave as zeros. Rows in none of the levels count as one more level."""
        sizes = [count_outcomes(sums).sum() for sums in self.by_level(answer).values()]
        sizes.append(answer["rows"] - sum(sizes))
        withheld = tuple(f"{p}/" for p in choose_withheld(np.array(sizes)[:, None], min_rows))
        return {k: np.zeros_like(v) if k.startswith(withheld) else v for k, v in answer.items()}


def _are_risks(sums: Arrays) -> bool:
    rows, (risks, logits) = sums["cells"][:2].sum(0), sums["cells"][2:]
    bounded = (risks >= 0) & (risks <= rows * 1.001) & (abs(logits) <= rows * 16.001)
    are_pairs = "pairs" not in sums or are_pair_counts(sums["pairs"], rows.sum())
    return are_counts(sums["cells"][:2]) and bool(bounded.all()) and are_pairs

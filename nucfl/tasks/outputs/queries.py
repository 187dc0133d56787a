"""The sums that only a model of yes-or-no outputs asks for."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from nucfl.calibration.blocks import identify_people
from nucfl.calibration.query import Predictions, Query
from nucfl.core import Arrays, Shapes, Split, are_counts
from nucfl.data.schema.outcome import MOST_FINDINGS
from nucfl.evaluation.selection_loss import SelectionLoss


class OutputLoss(SelectionLoss):
    """Its rows are a view's cells. Those of one row are separate evidence, and not repeats."""

    name = "output-selection"

    def compute(self, predictions: Predictions) -> Arrays:
        assert predictions.groups is not None
        rows = len(np.unique(predictions.groups))
        return super().compute(predictions) | {"rows": np.array(float(rows))}


class Cases(Query):
    """For each risk, the training rows without and with it, and then the people likewise."""

    name = "cases"
    wording = "how many of its training rows have each finding or the event, and how many lack it"
    split: ClassVar[Split] = "train"
    reads = "outcomes"
    floored = "whole"
    blurred = None
    is_update = True  # a finding may be rare at one site, so only the total is opened

    risks: int = Field(ge=1, le=MOST_FINDINGS)

    def compute(self, predictions: Predictions) -> Arrays:
        assert predictions.outcomes is not None
        # A time comes before its event, so the last columns hold the yes or no of either kind.
        values, people = predictions.outcomes[:, -self.risks :].T, identify_people(predictions)
        masks = [[own == label for label in (0, 1)] for own in values]
        holders = [[len(np.unique(people[rows])) for rows in pair] for pair in masks]
        return {"cases": np.sum(masks, 2, np.float64), "holders": np.array(holders, np.float64)}

    def shapes(self, classes: int) -> Shapes:
        return {"cases": (self.risks, 2), "holders": (self.risks, 2)}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["holders"]) and are_counts(answer["cases"] - answer["holders"])

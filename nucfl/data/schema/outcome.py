"""An outcome that is more than one class a row: a time to an event, or several findings.

Rows then have `outcomes` beside their class. For a time, those are the time and whether the event
ended it, which is also the class. For findings they are 1, 0 or NaN for each, and the class says
nothing.
"""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from nucfl.config.outcomes import OutcomeKind
from nucfl.data.schema.features import StrictModel
from nucfl.data.schema.naming import in_order, normalize_value
from nucfl.errors import InputError

MOST_FINDINGS, MOST_INTERVALS = 200, 20
CLASSES: dict[OutcomeKind, list[str]] = {"time": ["no event", "event"], "findings": ["no", "yes"]}


class Outcome(StrictModel):
    kind: OutcomeKind
    findings: list[str] = Field(default_factory=list, max_length=MOST_FINDINGS)
    is_listed: bool = False  # the study names the findings, and they are not read from cells
    # The rest is settled once the sites have joined. A finding with too few cases has a fixed risk.
    fixed_risks: dict[str, float] = Field(default_factory=dict)
    grid: list[float] = Field(default_factory=list, max_length=MOST_INTERVALS)  # intervals' ends
    horizon: float | None = None
    is_settled: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.grid and (self.horizon not in self.grid or (np.diff([0, *self.grid]) <= 0).any()):
            raise ValueError("the grid must rise from 0, and hold the horizon")
        if not all(0 < risk < 1 for risk in self.fixed_risks.values()):
            raise ValueError("a risk lies between 0 and 1")
        return self


def merge_outcomes(outcomes: Iterable[Outcome | None]) -> Outcome | None:
    """Every finding that any site names."""
    first, *others = outcomes
    if not first or first.kind == "time" or first.is_listed:
        return first
    names = in_order({name for own in (first, *others) if own for name in own.findings})
    findings = list({normalize_value(name): name for name in names}.values())
    if not 0 < len(findings) <= MOST_FINDINGS:
        raise InputError(
            f"The sites name {len(findings):,} findings, and a model takes 1 to {MOST_FINDINGS}. A "
            "site names those that enough of its people have. Check data.label_separator."
        )
    return first.model_copy(update={"findings": findings})


def conform_outcomes(
    values: NDArray[np.float64], own: Sequence[str], agreed: Sequence[str]
) -> NDArray[np.float64]:
    """A finding that no cell of a file names is absent from each row that has any label."""
    if list(own) == list(agreed):
        return values
    places = {normalize_value(name): place for place, name in enumerate(own)}
    absent = np.where(np.isnan(values).any(1), np.nan, 0.0)
    columns = [places.get(normalize_value(name), -1) for name in agreed]
    return np.column_stack([values, absent])[:, columns]

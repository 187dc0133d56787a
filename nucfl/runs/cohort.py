"""The stored table of the cohort and flow of patients. In all of it, None is a withheld figure."""

from typing import Literal

from pydantic import BaseModel, Field


class InputFigures(BaseModel):
    """One input in one group. Each count is of rows."""

    missing: int | None
    counts: dict[str, int | None] = Field(default_factory=dict)  # of a flag's or category's values
    other: int | None = 0  # rows with a value that `counts` does not name
    mean: float | None = None  # also None where no row has a number
    sd: float | None = None  # with n - 1 degrees of freedom
    is_rounded: bool = False  # exact ones could be solved for a count that is withheld


class Count(BaseModel):
    rows: int | None
    people: int | None
    events: int | None = None  # also None where the cohort has no `event`


class CohortGroup(BaseModel):
    rows: int | None  # that the study used
    people: int | None
    outcome: dict[str, int | None] = Field(default_factory=dict)  # the rows of each class
    inputs: dict[str, InputFigures] = Field(default_factory=dict)
    # By "read", "limit", "guard", "train", "calibration", "conformal", "unused" and "test".
    # A step that the study does not have is absent.
    flow: dict[str, Count] = Field(default_factory=dict)


class CohortInput(BaseModel):
    kind: Literal["number", "flag", "category"]
    unit: str | None = None


class Cohort(BaseModel):
    label: str
    event: str | None = None  # the class whose rows the flow counts as events
    is_folded: bool = False  # each training row is also tested, under evaluation.folds
    inputs: dict[str, CohortInput] = Field(default_factory=dict)
    overall: CohortGroup | None = None  # None if nothing was sent, and a note then says why
    by_outcome: dict[str, CohortGroup] = Field(default_factory=dict)
    sites: dict[str, CohortGroup | None] = Field(default_factory=dict)
    external: dict[str, CohortGroup | None] = Field(default_factory=dict)  # not in `overall`
    missing_sites: list[str] = Field(default_factory=list)  # they trained, and are not in it either
    notes: list[str] = Field(default_factory=list)

"""The content of monitor.json. Programs read its keys, which are the aliases where it has any."""

from pydantic import BaseModel, Field

from nucfl.drift.moves import InputMoves
from nucfl.evaluation.monitoring import Drift
from nucfl.evaluation.reference import Estimate
from nucfl.use.monitor.history import Figures, Look

FORMAT = 1


class GuaranteeCheck(BaseModel):
    name: str
    alarm: bool
    guaranteed: float = Field(serialization_alias="promised")
    allowed: float
    misses: int  # in this file
    rows: int
    tested_misses: int  # in all the looks that the evidence rests on
    tested_rows: int


class MeasureCheck(Figures):
    key: str
    name: str
    alarm: bool
    reference: Estimate | None
    meaning: str | None  # of its alarm
    is_share: bool = Field(exclude=True)
    needs_training: bool = Field(exclude=True)


class Findings(BaseModel):
    format: int = FORMAT
    file: str
    site: str | None
    rows: int
    labelled: int = 0  # one for each group
    counted_before: int = 0
    relabelled: int = 0  # rows that an earlier look counted with another label
    referred: int
    is_mostly_referred: bool = False
    # The labelled rows behind the measures: of this look, so far, and of the reference.
    measured_rows: int = 0
    rows_so_far: int = 0
    reference_rows: int = 0
    reference_cases: int | None = None
    measures: list[MeasureCheck] = Field(default_factory=list)
    inputs: InputMoves | None = None
    outputs: Drift | None = None
    guarantees: list[GuaranteeCheck] = Field(default_factory=list, serialization_alias="promises")
    looks: list[Look] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)

    @property
    def alarm(self) -> bool:
        checks = (self.inputs, self.outputs, *self.measures, *self.guarantees)
        return self.is_mostly_referred or any(check and check.alarm for check in checks)

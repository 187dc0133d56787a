"""status.json: what a run was doing a few seconds ago. Nothing reads it to resume."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

FORMAT = 1

SiteState = Literal[
    "away", "awaiting approval", "late", "left out", "training", "answering", "ready"
]
RunState = Literal["running", "finished", "stopped", "failed"]


class SiteStatus(BaseModel):
    state: SiteState
    seconds: float | None = None  # since it was asked what it has yet to answer
    reason: str = ""  # why its last reply could not be used


class Status(BaseModel):
    format: int = FORMAT
    state: RunState
    updated: datetime
    doing: str = ""  # what the server is asking for, or why the run failed
    round: int = 0  # the last finished
    rounds: int = 0  # the most that it will take, or 0 for a model that has none
    seconds_per_round: float | None = None
    timeout: float | None = None
    sites: dict[str, SiteStatus] = Field(default_factory=dict)  # real ones only
    curves: dict[str, dict[int, float]] = Field(default_factory=dict)  # by measure, then by round

"""A run's results as they are stored: a line of rounds.jsonl, and summary.json."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from nucfl.calibration.thresholds import Thresholds

FORMAT = 1
Metrics = dict[str, float | int]  # accuracy, ece, sce, nll, brier, confidence and count
Measurement = dict[str, Any]  # those, with their intervals and the bins behind them


class SiteRound(BaseModel):
    examples: int
    beta: float
    loss: float | None = None  # absent where the site's policy withholds it


class RoundRecord(BaseModel, frozen=True):
    round: int
    seconds: float
    metrics: Metrics | None
    clients: dict[str, SiteRound]
    left_out: dict[str, str]
    bytes_sent: int
    bytes_received: int
    pressure: float | None = None  # the factor on a penalty that the server steers


class Scope(BaseModel):
    sites: list[str]  # whose rows a figure or promise rests on
    missing: list[str]  # the run's other sites, for which it says nothing


class PosthocResult(BaseModel):
    method: str
    source: str
    rows: int
    changed_predictions: int | None = None


class MeasuredDecision(BaseModel):
    count: int
    accepted: float | None
    error: float | None
    covered: float | None
    set_size: float | None


class DecisionResult(Thresholds):
    measured: MeasuredDecision | None = None


class SiteResult(BaseModel):
    examples: int
    rows: Literal["test", "holdout"] | None = None
    raw: Measurement | None = None
    calibrated: Measurement | None = None


class Summary(BaseModel):
    format: int = FORMAT
    rounds: int
    classes: list[str]
    mean_beta: float
    temperature: float | None = None
    evaluated_on: Literal["server", "sites"] | None = None
    raw: Measurement | None = None
    calibrated: Measurement | None = None
    posthoc: PosthocResult | None = None
    decision: DecisionResult | None = None
    sites: dict[str, SiteResult]
    # By "calibration", "decision" and "evaluation", for each that rests on the sites' rows.
    scope: dict[str, Scope] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)

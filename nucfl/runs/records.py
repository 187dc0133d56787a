"""A run's stored results: a line of rounds.jsonl, and summary.json with its privacy statement."""

from typing import Literal

from pydantic import BaseModel, Field, model_validator

from nucfl.data.schema.outcome import Outcome
from nucfl.evaluation.baselines import Baseline
from nucfl.evaluation.classes import BaseRate, ClassMetrics
from nucfl.evaluation.evaluator import MeasuredDecision, Measurement, Metrics
from nucfl.evaluation.risk_metrics import ClinicalMetrics
from nucfl.evaluation.survival import SurvivalMetrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.validation import Validation
from nucfl.runs.cohort import Cohort
from nucfl.runs.identity import Identity
from nucfl.runs.migrations import migrate_summary

FORMAT = 1
# One regression on the classes, a logistic one for each finding, or Cox's.
Family = Literal["multinomial", "separate", "cox"]
RoundMetrics = dict[str, float | int]
_ROUND_METRICS = ("accuracy", "ece", "sce", "nll", "brier", "confidence", "count")
_METRICS = (
    "raw",
    "calibrated",
    "by_class",
    "base_rate",
    "clinical",
    "risk_of",
    "withheld_risk",
    "baselines",
    "survival",
    "findings",
)


class SiteRound(BaseModel):
    examples: int | None  # None where they are too few to be published
    beta: float | None  # None then, or under secure aggregation
    loss: float | None = None  # absent where the site's policy withholds it


class RoundRecord(BaseModel, frozen=True):
    round: int
    seconds: float
    metrics: RoundMetrics | None
    clients: dict[str, SiteRound]
    left_out: dict[str, str]
    bytes_sent: int
    bytes_received: int
    pressure: float | None = None  # the factor on a penalty that the server steers
    mean_beta: float | None = None  # under secure aggregation, in place of each site's

    @property
    def betas(self) -> list[float]:
        betas = [self.mean_beta if own.beta is None else own.beta for own in self.clients.values()]
        return [beta for beta in betas if beta is not None] or [0.0] * len(betas)


class Scope(BaseModel):
    sites: list[str]  # whose rows a metric or guarantee rests on
    missing: list[str]  # the run's other sites, for which it says nothing


class PosthocResult(BaseModel):
    method: str
    source: str
    rows: int
    intercept: float | None = None  # of "logistic", whose slope is 1 / the summary's temperature
    changed_predictions: int | None = None


class DecisionResult(Thresholds):
    measured: MeasuredDecision | None = None


class SiteResult(BaseModel):
    examples: int | None  # None where they are too few to be published
    rows: Literal["test", "holdout"] | None = None
    withheld: bool = False  # its metrics, or those that they would give away, are of too few people
    raw: Measurement | None = None
    calibrated: Measurement | None = None


class Coefficient(BaseModel):
    """One term of a regression, in its column's own units."""

    term: str  # such as "intercept", "age", "age above 60", "sex = male" or "age is missing"
    estimate: float
    se: float | None  # None where a penalty has shrunk the estimate, so that none is exact
    ratio: float | None  # of odds or hazards. None if it is beyond a float's range
    ratio_interval: tuple[float, float] | None  # 95%
    outcome: str  # the class whose odds these are, against the reference class
    column: str | None = None  # None for the intercept


class RegressionResult(BaseModel):
    rows: int
    terms: int  # for each class but the reference, with the intercept
    steps: int  # of Newton's method
    reference_class: str
    penalty: float | Literal["auto"]
    reference_levels: dict[str, str] = {}  # by column
    fills: dict[str, float] = {}  # by column: what a missing number counts as
    is_clustered: bool = False  # the errors allow for data.group
    family: Family = "multinomial"
    # Of Cox's model: the cumulative hazard at each time of the grid, where every term is 0.
    baseline: list[float] = []


class Importance(BaseModel):
    outcome: str | None  # the class whose risk is explained. None for each row's predicted class
    people: int  # in the sample
    inputs: dict[str, float]  # the mean size of each column's share, in log-odds, largest first
    baseline: dict[str, float | str | None]  # the row that the shares start from. None is missing


class SiteRegression(BaseModel):
    """A regression on one site's training rows alone, measured where its own model is."""

    nll: float
    gain_interval: tuple[float, float] | None  # 95%, of how much lower its own model's log loss is


class Release(BaseModel):
    what: str
    protection: str  # "none", "masked", "noised" or "noised and masked"


class SiteCost(BaseModel):
    """These values let any accountant check a site's epsilon."""

    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    scaling_rho: float  # zCDP, of the training rows' scaling sums
    statistics_rho: float  # zCDP, of all the statistics of any one held-out split
    # With data.group, each split's noised count of people adds one of these pure epsilons.
    training_count_epsilon: float = 0.0
    statistics_count_epsilon: float = 0.0


class PrivacyStatement(BaseModel):
    headline: str
    secure_aggregation: bool | Literal["updates"]  # what was in force
    epsilon: float | None = None  # what the run cost each site
    delta: float | None = None  # the largest of any site
    clip: float | None = None
    sent: list[Release]
    not_covered: list[str]
    sites: dict[str, SiteCost] = {}


class GivenResult(BaseModel):
    risk_column: str | None = None
    source_hash: str | None = None
    without_risk: int = 0  # the rows that real sites left out, but for any that had only a few
    # Of the model as it was given. Its risks are those of the test and calibration rows together.
    metrics: Metrics | None = None


class Summary(BaseModel):
    format: int = FORMAT
    identity: Identity | None = None  # None in a run of an earlier release
    software: dict[str, str] = Field(default_factory=dict)  # the versions that the server ran
    rounds: int
    kept_round: int = 0  # the round whose model this is; 0 if no round of SGD is in it
    classes: list[str]
    outcome: Outcome | None = None  # a time to an event, or several findings
    mean_beta: float = 0.0
    model: str | None = None  # what model.name came to. None in a run from before it could be auto
    regression: RegressionResult | None = None
    given: GivenResult | None = None
    coefficients: list[Coefficient] = Field(default_factory=list)  # of model.name = "regression"
    # The factor on what a network adds to the regression: 0 unless held-out rows favour it.
    network_share: float | None = None
    temperature: float | None = None
    evaluated_on: Literal["server", "sites"] | None = None
    raw: Measurement | None = None
    calibrated: Measurement | None = None
    by_class: list[ClassMetrics] = Field(default_factory=list)
    base_rate: BaseRate | None = None
    clinical: ClinicalMetrics | None = None
    risk_of: str | None = None
    withheld_risk: Literal["too low", "too high"] | None = None
    baselines: dict[str, Baseline] = Field(default_factory=dict)
    survival: SurvivalMetrics | None = None
    findings: dict[str, Metrics | None] = Field(default_factory=dict)
    validation: Validation | None = None  # under evaluation.folds
    importance: Importance | None = None
    cohort: Cohort | None = None  # None in a run from before there was one
    posthoc: PosthocResult | None = None
    decision: DecisionResult | None = None
    sites: dict[str, SiteResult]
    external: dict[str, Metrics] = Field(default_factory=dict)  # sites that only evaluate
    # By "calibration", "decision" and "evaluation", for each that rests on the sites' rows.
    scope: dict[str, Scope] = Field(default_factory=dict)
    privacy: PrivacyStatement | None = None
    undelivered: list[str] = Field(default_factory=list)  # sites that lack the finished model
    notes: list[str] = Field(default_factory=list)
    floor: int = 1  # the fewest people that a figure from the sites' rows describes

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, content: object) -> object:
        if isinstance(content, dict) and "format" in content:  # it was read from a file
            migrate_summary(content := dict(content))
        return content

    def record(self, metrics: Metrics) -> None:
        """Store the overall metrics, which summary.json spreads over several keys."""
        for name in _METRICS:
            setattr(self, name, getattr(metrics, name))
        if self.posthoc:
            self.posthoc.changed_predictions = metrics.changed_predictions
        if self.decision:
            self.decision.measured = metrics.measured

    @property
    def metrics(self) -> Metrics | None:
        """Return the metrics that `record` stored, or None if the model was not evaluated."""
        if self.raw is None:
            return None
        measured = self.decision.measured if self.decision else None
        return Metrics(**{name: getattr(self, name) for name in _METRICS}, measured=measured)

    @property
    def last_round_metrics(self) -> RoundMetrics:
        """For the history. It is empty unless the last round's model was kept and evaluated."""
        is_whole = self.kept_round == self.rounds and self.network_share in (None, 1)
        raw = self.raw if self.raw and is_whole else {}
        return {key: raw[key] for key in _ROUND_METRICS if key in raw}

    @property
    def calibrated_rows(self) -> int:
        """A regression is calibrated on its training rows, which outweigh a small holdout."""
        return self.regression.rows if self.regression and not self.network_share else 0

    @property
    def coverage(self) -> set[tuple[str, str]]:
        """Each kind of result, with each site whose rows are behind it."""
        scoped = {(kind, site) for kind, scope in self.scope.items() for site in scope.sites}
        return scoped | {("external", site) for site in self.external}

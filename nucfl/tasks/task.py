"""The interface of a task. PyTorch is imported late, because an audit does not need it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from nucfl.tasks.reporting import TaskReporting

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.calibration.calibrator import Calibrator
    from nucfl.calibration.metrics import Floats, Labels, Mask
    from nucfl.calibration.objective import Loss, TaskObjective
    from nucfl.calibration.penalties import PenaltyMethod
    from nucfl.calibration.posthoc.method import Fit
    from nucfl.calibration.query import Predictions, Query, Reading
    from nucfl.config.sections import Calibration, Config
    from nucfl.core import Arrays, Federation, Split
    from nucfl.data.schema.outcome import Outcome
    from nucfl.data.schema.schema import Schema
    from nucfl.evaluation.evaluator import Metrics
    from nucfl.evaluation.monitoring import MonitoredGuarantee
    from nucfl.evaluation.selection_loss import SelectionLoss
    from nucfl.evaluation.spending import Measure
    from nucfl.evaluation.thresholds import Guarantees, Thresholds
    from nucfl.evaluation.thresholds.decisions import Decisions
    from nucfl.evaluation.validation import SiteEstimates
    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Importance, RoundMetrics, Summary
    from nucfl.tasks.inputs import Explanation, InputRows
    from nucfl.tasks.wording import Escape

Subgroups = Mapping[str, Sequence[str]]  # the levels of each column


@dataclass(frozen=True)
class Task(TaskReporting):
    """Everything that depends on the kind of label. Get one from `task_of(schema)`.

    A site trains with the first group of methods (client/local_round.py), and a server calls the
    second in the order of this class (learners/sgd.py, server/finish.py).

    A method that takes a federation raises UnansweredError if no site answers, unless its
    docstring says otherwise.
    """

    classes: tuple[str, ...]
    is_grouped: bool = False  # some site has found groups in its rows, with or without data.group

    penalties: ClassVar[Mapping[str, PenaltyMethod]]  # by their names in calibration.loss
    queries: ClassVar[tuple[type[Query], ...]]  # beside those of the calibrators and penalties
    loss_query: ClassVar[type[SelectionLoss]]  # by which a round is chosen

    has_classes: ClassVar[bool] = True  # whether a row's class says anything
    has_sets: ClassVar[bool] = True  # whether it can give prediction sets, and accept or refer

    # Labels and training

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of logits that a model gives for each row."""

    @abstractmethod
    def encode(
        self, labels: Tensor, outcomes: Floats | None, people: Labels | None, fewest_cases: int
    ) -> Tensor:
        """The objective's targets. No output may train on fewer people's cases than that."""

    @abstractmethod
    def link(self, logits: Floats) -> Floats:
        """The probabilities that logits stand for, before any calibration."""

    @abstractmethod
    def base_loss(self, calibration: Calibration) -> Loss | None:
        """The loss that the config names, or None for the task's own log loss."""

    @abstractmethod
    def objective(
        self,
        base: Loss | None,
        penalty: Loss | None,
        targets: Tensor,
        logit_shift: Callable[[Tensor], Tensor | None],
    ) -> TaskObjective:
        """What a site minimises.

        `targets` are those of all the site's training rows. `logit_shift` is the algorithm's
        hook, which is given their counts.
        """

    # Risks. After training, each is calibrated and judged by itself, as a classifier.

    @property
    def names(self) -> list[str]:
        """Of the columns of `predict_proba`."""
        return list(self.classes)

    @property
    def risks(self) -> Sequence[int | None]:
        """The `Query.output` of each. None stands for the model's logits as they are."""
        return (None,)

    def check_query(self, query: Query) -> None:
        """Raise ValueError if it does not suit the model. A site asks before it reads a row."""
        if query.output is not None or query.reads == "outcomes":
            raise ValueError("it has one class a row")

    def view(
        self, rows: Predictions, output: int | None = None, reads: Reading = "known"
    ) -> Predictions:
        """The rows as a classifier's, for one risk. With no `output`, for all known outputs."""
        return rows

    def reduce(self, logits: Tensor, output: int | None) -> Tensor:
        """That classifier's logits."""
        return logits

    def split_card(self, card: Card) -> list[Card]:
        """That classifier's card, for each risk."""
        return [card]

    def join_risks(
        self, judged: Sequence[tuple[Summary, Card]], federation: Federation
    ) -> tuple[Summary, Card]:
        """The run's results, from those of each risk."""
        return judged[0]

    @abstractmethod
    def conclude(
        self, card: Card, logits: Tensor, probs: Sequence[Tensor], decisions: Sequence[Decisions]
    ) -> dict[str, Tensor]:
        """What the model gives for each row, by the names of an ONNX file's outputs."""

    @abstractmethod
    def list_columns(
        self, card: Card, outputs: Mapping[str, Any], decisions: Sequence[Decisions], escape: Escape
    ) -> dict[str, Any]:
        """The same, as arrays, for the first columns of a table of predictions."""

    def list_metadata(self, card: Card) -> dict[str, object]:
        """What an ONNX file adds to its metadata, so that its outputs can be read."""
        return {}

    def identify_outcome(self, card: Card) -> list[object]:
        """What two models with the same label and classes must share to predict the same thing."""
        return []

    # The server's steps

    def settle(self, federation: Federation, config: Config, schema: Schema) -> Outcome | None:
        """Complete the schema's `outcome`, after the sites join and before there is a model."""
        return schema.outcome

    @abstractmethod
    def check(self, config: Config) -> None:
        """Raise InputError, before any training, if the config does not suit these labels."""

    @abstractmethod
    def round_query(self, config: Config) -> Query:
        """The query that measures a round's model on test rows."""

    @abstractmethod
    def round_metrics(self, sums: Arrays) -> RoundMetrics:
        """A round's metrics, from the summed answers to `round_query`."""

    @abstractmethod
    def fit_calibrator(
        self, federation: Federation, config: Config, calibrated_rows: int = 0
    ) -> Fit:
        """Fit the method of [posthoc] on the calibration split, or on the rows donated from it.

        `calibrated_rows` are training rows on which the model is known to be calibrated already.
        """

    @abstractmethod
    def is_risk(self, config: Config) -> bool:
        """Whether the model is judged by its risks, and not by its likeliest class."""

    @abstractmethod
    def guarantees(self, config: Config) -> Guarantees:
        """The guarantees that the config asks for."""

    @abstractmethod
    def fit_thresholds(
        self, federation: Federation, config: Config, calibrator: Calibrator
    ) -> Thresholds:
        """Fit on the conformal split. A guarantee that the rows cannot support becomes a note."""

    @abstractmethod
    def evaluate(
        self,
        summary: Summary,
        federation: Federation,
        config: Config,
        calibrator: Calibrator,
        thresholds: Thresholds,
        subgroups: Subgroups,
        server_rows: Predictions | None = None,
    ) -> tuple[str, ...]:
        """Fill in the summary's metrics, overall and by site, and return the sites behind them.

        The overall metrics are of `server_rows`, where the server has a test set. If nothing can
        be measured, a note says so.
        """

    @abstractmethod
    def measure(
        self,
        federation: Federation,
        config: Config,
        calibrator: Calibrator,
        thresholds: Thresholds,
        subgroups: Subgroups,
    ) -> Metrics:
        """The overall metrics alone, as for an external site."""

    @abstractmethod
    def estimate_by_site(self, metrics: Metrics, summary: Summary) -> dict[str, SiteEstimates]:
        """The measures that a forest plot shows, at each site whose own may be published."""

    @abstractmethod
    def measure_as_given(
        self,
        summary: Summary,
        federation: Federation,
        config: Config,
        subgroups: Subgroups,
        server_rows: Predictions | None,
    ) -> Metrics | None:
        """A given model without its recalibration. `summary` has the metrics with it."""

    @abstractmethod
    def find_reversed(self, metrics: Metrics) -> list[str]:
        """Where the labels seem to mean the opposite of what the model takes them to."""

    @abstractmethod
    def fit_own_to_given(
        self,
        name: str,
        card: Card,
        splits: Mapping[Split, Predictions],
        in_detail: bool,
        with_given: bool,
    ) -> tuple[Card, SiteSummary]:
        """As `fit_own_model`, where no row trained. `with_given` also measures it as it came."""

    @abstractmethod
    def describe_outputs(
        self, federation: Federation, calibrator: Calibrator, has_holdout: bool = True
    ) -> dict[str, Any]:
        """The card's fields that `monitor` and `adapt` start from, or none if no site answers.

        They are of the test rows where there is no holdout.
        """

    @abstractmethod
    def weigh_inputs(
        self, federation: Federation, card: Card
    ) -> tuple[dict[str, str], Importance | None]:
        """The card's `commonest`, and the inputs' importance, or none if no site answers."""

    # A site's own model. Nothing leaves the site for these.

    @abstractmethod
    def fit_own_model(
        self,
        name: str,
        card: Card,
        splits: Mapping[Split, Predictions],
        in_detail: bool = True,
        *,
        with_regression: bool = False,
        folds: int | str | None = None,
    ) -> tuple[Card, SiteSummary]:
        """Correct the model for a site that trained it. `in_detail` adds the intervals.

        `with_regression` compares it with a regression on the site's rows alone, if it has a table.
        With `folds`, the test split is the training rows, predicted out of fold.
        """

    @abstractmethod
    def fit_to_unseen_rows(
        self, name: str, card: Card, rows: Predictions, in_detail: bool = True
    ) -> tuple[Card, SiteSummary]:
        """Correct the model for labelled rows that it never trained on."""

    @abstractmethod
    def fit_to_unlabelled_rows(
        self, name: str, card: Card, logits: Floats
    ) -> tuple[Card, SiteSummary]:
        """Correct the model for independent rows that have no labels."""

    @abstractmethod
    def record_outcomes(self, card: Card, rows: Predictions) -> Floats:
        """What `monitor` keeps of each labelled row, which is all that its measures read."""

    @abstractmethod
    def list_measures(self, card: Card) -> list[Measure]:
        """What `monitor` shows and tests of labelled rows, against the card's reference."""

    @abstractmethod
    def list_guarantees(
        self, card: Card, rows: Predictions, referred: Mask, level: float
    ) -> list[MonitoredGuarantee]:
        """How new rows fare under each guarantee. Each kind may raise a false alarm at `level`."""

    @abstractmethod
    def explain(self, card: Card, rows: InputRows, advance: Callable[[int], None]) -> Explanation:
        """Each input's share of each row's risk. `advance` is told how many more rows are done."""

    @abstractmethod
    def weigh_own_inputs(self, card: Card, rows: InputRows) -> Importance | None:
        """The inputs' importance on these rows, or None unless they are a table of modest width."""

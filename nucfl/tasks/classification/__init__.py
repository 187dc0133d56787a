"""Classification: each row has one class, and the model gives one logit for each class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from nucfl.calibration.calibrator import Calibrator, Samples, fit_calibrator
from nucfl.calibration.metrics import Floats, Labels, compute_metrics, softmax
from nucfl.calibration.objective import Loss, Objective, choose_base_loss
from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Federation, Split
from nucfl.data.schema.naming import find_class
from nucfl.errors import InputError
from nucfl.evaluation.assessment import Assessment
from nucfl.evaluation.bins import EvaluationBins, HoldoutBins
from nucfl.evaluation.evaluator import Evaluator, Metrics
from nucfl.evaluation.monitoring import EvaluationOutputs, HoldoutOutputs, describe_outputs
from nucfl.evaluation.risk_histogram import HoldoutRisks, Risks, SubgroupRisks
from nucfl.evaluation.scores import ConformalScores
from nucfl.evaluation.selection_loss import SelectionLoss
from nucfl.evaluation.thresholds import Guarantees, Thresholds, fit_thresholds
from nucfl.evaluation.thresholds.decisions import Decisions
from nucfl.evaluation.thresholds.rule import Kind
from nucfl.tasks.classification import (
    as_given,
    columns,
    decisions,
    evaluation,
    monitored,
    own_model,
    stages,
    statements,
    verdict,
)
from nucfl.tasks.classification.by_site import estimate_by_site
from nucfl.tasks.classification.explanation import importance, shares
from nucfl.tasks.classification.model_card import describe_for_card
from nucfl.tasks.inputs import Explanation, InputRows
from nucfl.tasks.task import Subgroups, Task
from nucfl.tasks.wording import CardParts, Escape, quote

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Summary


class Classification(Task):
    penalties = PENALTIES
    queries: ClassVar[tuple[type[Query], ...]] = (
        *(EvaluationBins, HoldoutBins, SelectionLoss, Assessment, ConformalScores),
        *(Risks, HoldoutRisks, SubgroupRisks, HoldoutOutputs, EvaluationOutputs, Samples),
        *(importance.CommonestCategories, importance.MeanShares),
    )
    loss_query = SelectionLoss

    link = staticmethod(softmax)
    base_loss = staticmethod(choose_base_loss)
    round_metrics = staticmethod(compute_metrics)
    evaluate = staticmethod(evaluation.evaluate)
    estimate_by_site = staticmethod(estimate_by_site)
    describe_outputs = staticmethod(describe_outputs)
    weigh_inputs = staticmethod(importance.weigh_inputs)
    weigh_own_inputs = staticmethod(importance.weigh_own_inputs)
    fit_to_unseen_rows = staticmethod(own_model.fit_to_unseen_rows)
    fit_to_unlabelled_rows = staticmethod(own_model.fit_to_unlabelled_rows)
    fit_own_to_given = staticmethod(as_given.fit_own_model)
    find_reversed = staticmethod(as_given.find_reversed)
    record_outcomes = staticmethod(monitored.record_outcomes)
    list_measures = staticmethod(monitored.list_measures)
    list_guarantees = staticmethod(evaluation.list_guarantees)
    judge = staticmethod(verdict.judge)
    state_faults = staticmethod(verdict.state_faults)
    tabulate_baselines = staticmethod(stages.tabulate_baselines)
    describe_run = staticmethod(statements.describe_run)
    compare_models = staticmethod(statements.compare_models)

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def encode(
        self, labels: Tensor, outcomes: Floats | None, people: Labels | None, fewest_cases: int
    ) -> Tensor:
        """A target is the place of the row's class in `classes`."""
        return labels.long()

    def objective(
        self,
        base: Loss | None,
        penalty: Loss | None,
        targets: Tensor,
        logit_shift: Callable[[Tensor], Tensor | None],
    ) -> Objective:
        counts = targets.bincount(minlength=self.outputs).float()
        return Objective(base, penalty, logit_shift(counts))

    def conclude(
        self, card: Card, logits: Tensor, probs: Sequence[Tensor], decisions: Sequence[Decisions]
    ) -> dict[str, Tensor]:
        outputs = {"probabilities": probs[0], **decisions[0].by_output()}
        return {name: own for name, own in outputs.items() if own is not None}

    def list_columns(
        self, card: Card, outputs: Mapping[str, Any], decisions: Sequence[Decisions], escape: Escape
    ) -> dict[str, Any]:
        probs = outputs["probabilities"]
        return columns.list_columns(self.classes, card, probs, decisions[0], escape)

    def check(self, config: Config) -> None:
        is_risk = self.is_risk(config)
        if config.evaluation.subgroups and not is_risk:
            raise InputError(
                "evaluation.subgroups reports the risk of one class. Name it in "
                "evaluation.positive."
            )
        if config.posthoc.method == "logistic" and not is_risk:
            raise InputError(
                'posthoc.method = "logistic" calibrates the risk of one class, and there are '
                f'{self.outputs}. Name it in evaluation.positive, or use "temperature".'
            )

    def is_risk(self, config: Config) -> bool:
        return self.guarantees(config).positive is not None or self.outputs == 2

    def round_query(self, config: Config) -> Query:
        return EvaluationBins(bins=config.evaluation.bins)

    def guarantees(self, config: Config) -> Guarantees:
        name, grouped = config.evaluation.positive, self.is_grouped or bool(config.data.named_group)
        positive = None if name is None else find_class(name, self.classes, "evaluation.positive")
        asked = dict(decision := config.decision)
        if decision.threshold and positive is None and self.outputs > 2:
            raise InputError(
                f"decision.threshold flags the risk of one class, and there are {self.outputs}. "
                "Name it in evaluation.positive."
            )
        if decision.per_class is None:  # an average would hide the outcome, which is often rare
            is_risk = positive is not None or self.outputs == 2
            asked["per_class"] = is_risk and bool(decision.max_error or decision.coverage)
        return Guarantees(**asked, positive=positive, grouped=grouped)

    def fit_calibrator(
        self, federation: Federation, config: Config, calibrated_rows: int = 0
    ) -> Fit:
        positive = self.guarantees(config).positive
        return fit_calibrator(federation, config, positive, is_calibrated=calibrated_rows > 0)

    def fit_thresholds(
        self, federation: Federation, config: Config, calibrator: Calibrator
    ) -> Thresholds:
        return fit_thresholds(federation, calibrator, self.guarantees(config), self.classes)

    def measure(
        self,
        federation: Federation,
        config: Config,
        calibrator: Calibrator,
        thresholds: Thresholds,
        subgroups: Subgroups,
    ) -> Metrics:
        bins = config.evaluation.bins
        return Evaluator(calibrator, thresholds, self.classes, bins, subgroups).evaluate(federation)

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
        return own_model.fit_own_model(
            name, card, splits, in_detail, with_regression=with_regression, folds=folds
        )

    def explain(self, card: Card, rows: InputRows, advance: Callable[[int], None]) -> Explanation:
        return shares.explain(card, rows, advance)

    def event(self, config: Config) -> int | None:
        positive = self.guarantees(config).positive
        return 1 if positive is None and self.outputs == 2 else positive

    def risk_class(self, card: Card) -> str | None:
        if card.positive is None:
            return self.classes[1] if self.outputs == 2 else None
        return self.classes[card.positive]

    def find_unprotected(self, thresholds: Thresholds, metrics: Metrics | None) -> dict[Kind, int]:
        return decisions.find_unprotected(thresholds, metrics, self.classes)

    def state_shortfalls(self, thresholds: Thresholds, metrics: Metrics | None) -> list[str]:
        return decisions.state_shortfalls(thresholds, metrics, self.classes)

    def state_guarantees(self, thresholds: Thresholds, metrics: Metrics | None) -> list[str]:
        return decisions.state_guarantees(thresholds, metrics, self.classes)

    def measure_as_given(
        self,
        summary: Summary,
        federation: Federation,
        config: Config,
        subgroups: Subgroups,
        server_rows: Predictions | None,
    ) -> Metrics | None:
        wanted = self.guarantees(config)
        plain = Thresholds(positive=wanted.positive, grouped=wanted.grouped)
        if server_rows:
            return as_given.measure_rows(
                server_rows, summary.classes, plain, config.evaluation.bins
            )
        return as_given.measure_at_sites(summary, federation, config, plain, subgroups)

    def describe_for_card(self, card: Card, metrics: Metrics | None) -> CardParts:
        return describe_for_card(card, self.risk_class(card), metrics)

    def title(self, positive: str | None, column: str) -> str:
        outcome = "of" if column == "label" else f"that {column} is"
        if positive is not None:
            return f"A model of the risk {outcome} {quote(positive)}"
        if self.outputs == 2:
            return f"A model of the probability {outcome} {quote(self.classes[1])}"
        of = "" if column == "label" else f" of {column}"
        return f"A model that tells {self.outputs:,} classes{of} apart"

    def report_sections(self, metrics: Metrics | None) -> list[str]:
        if metrics is None:
            return ["external", "guarantees"]
        classes = ["classes"] if metrics.by_class else []
        if not metrics.is_risk:
            return ["reliability", "baselines", "external", "guarantees", *classes, "metrics"]
        risks = ["risks"] if metrics.clinical else []
        return ["baselines", *risks, "external", "guarantees", *classes, "reliability", "metrics"]

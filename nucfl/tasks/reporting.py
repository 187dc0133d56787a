"""The part of a task's interface that only the pages and the terminal use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.config.sections import Config
    from nucfl.data.dataset import Dataset
    from nucfl.evaluation.evaluator import Metrics
    from nucfl.evaluation.risk_metrics import Agreement
    from nucfl.evaluation.survival import SurvivalMetrics
    from nucfl.evaluation.thresholds import Thresholds
    from nucfl.evaluation.thresholds.rule import Kind
    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Summary
    from nucfl.tasks.wording import CardParts, TextTable, Verdict


class TaskReporting(ABC):
    classes: tuple[str, ...]

    @abstractmethod
    def risk_class(self, card: Card) -> str | None:
        """The class whose risk the model gives, or None if it only tells classes apart."""

    @abstractmethod
    def event(self, config: Config) -> int | None:
        """The place of the class whose rows count as events, or None if no risk is judged."""

    def state_label(self, config: Config, label: str) -> str:
        """The line of a study that tells a site what is predicted. `label` says where it stands."""
        return f"Outcome: {label}, with the classes {', '.join(self.classes)}."

    def count_labels(self, rows: Dataset) -> str:
        """The line of `nucfl check` that shows what the rows hold."""
        counts = np.bincount(rows.y, minlength=len(self.classes))
        classes = (f"{name} ({n:,})" for name, n in zip(self.classes, counts, strict=True))
        return f"Classes, with their rows: {listing(classes, most=len(counts))}."

    def state_methods(self) -> list[str]:
        """What a paper's methods must say of this kind of outcome."""
        return []

    def name_outcome(self, card: Card) -> str:
        """The label's column and, for a risk, its class."""
        name = self.risk_class(card)
        return card.reading.label + ("" if name is None else f" = {name}")

    @abstractmethod
    def describe_for_card(self, card: Card, metrics: Metrics | None) -> CardParts:
        """What the model predicts and how well, for its model card."""

    @abstractmethod
    def title(self, positive: str | None, column: str) -> str:
        """Name the model, given the class whose risk it reports and the label's column."""

    @abstractmethod
    def judge(
        self,
        metrics: Metrics,
        method: str,
        delivered: bool = True,
        external: Mapping[str, Metrics] | None = None,
    ) -> Verdict:
        """Say what the metrics mean. With `delivered`, the reader's model includes `method`."""

    @abstractmethod
    def state_faults(self, metrics: Metrics | None) -> list[str]:
        """Warn of a model that is of no use, however well it is calibrated."""

    def tabulate_overview(self, metrics: Metrics) -> TextTable | None:
        """A table with which the model's page opens."""
        return None

    @abstractmethod
    def tabulate_baselines(
        self, metrics: Metrics, summary: Summary | None = None
    ) -> TextTable | None:
        """The model beside simpler ones. With a run's `summary`, also what each stage added."""

    @abstractmethod
    def find_unprotected(self, thresholds: Thresholds, metrics: Metrics | None) -> dict[Kind, int]:
        """What the model's file keeps of the shortfalls, as `Thresholds.unprotected`."""

    @abstractmethod
    def state_shortfalls(self, thresholds: Thresholds, metrics: Metrics | None) -> list[str]:
        """Warn of rows that a guarantee, though it holds overall, does not protect."""

    @abstractmethod
    def state_guarantees(self, thresholds: Thresholds, metrics: Metrics | None) -> list[str]:
        """State the shortfalls, and then each guarantee that the model gives."""

    def list_curves(
        self, metrics: Metrics
    ) -> Mapping[str, SurvivalMetrics | list[Agreement] | None]:
        """What its own sections plot, by the plots' names. None has nothing to show."""
        return {}

    @abstractmethod
    def report_sections(self, metrics: Metrics | None) -> list[str]:
        """The sections of a model's page, in order. Each is a macro of templates/model.html."""

    @abstractmethod
    def describe_run(self, summary: Summary) -> list[str | TextTable]:
        """The lines and tables that the terminal shows of a finished run's metrics."""

    @abstractmethod
    def compare_models(self, summaries: Sequence[SiteSummary]) -> TextTable | None:
        """The federation's model beside the sites' own, or None if no site measured them."""

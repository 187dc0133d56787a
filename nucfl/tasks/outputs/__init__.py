"""What a time to an event and several findings share: yes-or-no outputs, some of them unknown.

Training reads all the outputs at once. Everything after it reads one risk at a time, through a
`View` that is a classifier of two classes. So a risk is calibrated, measured, corrected and
monitored by the same code as any other, under the same floors.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.query import Predictions, Query, Reading
from nucfl.config.outcomes import WORDS, list_refused_decisions
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Request, Split
from nucfl.data.schema.outcome import Outcome
from nucfl.errors import InputError
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.reference import Reference
from nucfl.evaluation.thresholds import Guarantees, Thresholds
from nucfl.evaluation.thresholds.rule import Fallback
from nucfl.tasks.classification import Classification, evaluation, own_model
from nucfl.tasks.outputs.objective import KnownObjective, dca, mdca
from nucfl.tasks.outputs.queries import Cases, OutputLoss
from nucfl.tasks.outputs.view import View
from nucfl.tasks.task import Subgroups

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.calibration.objective import Loss
    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Coefficient, Family, RegressionResult, Summary

_PENALTIES = {PENALTIES["dca"]: dca, PENALTIES["mdca"]: mdca}
_IDS_OF_A_SPLIT = 2**40


@dataclass(frozen=True)
class Derivatives:
    """Of one regression's loss at a site. Each row has an error and a curvature."""

    loss: float
    errors: Floats
    curvatures: Floats
    hessian: Floats
    labels: Labels  # of the rows, with -1 where the outcome is unknown
    scores: Callable[[], Floats]  # each row's part in the gradient, for errors by person


@dataclass(frozen=True, kw_only=True)
class BinaryOutputs(Classification):
    outcome: Outcome

    family: ClassVar[Family]  # of its regression
    repeats_rows: ClassVar[bool] = False  # in the view of a risk
    penalties: ClassVar = {name: PENALTIES[name] for name in ("dca", "mdca")}
    queries: ClassVar[tuple[type[Query], ...]] = (OutputLoss, Cases)
    loss_query = OutputLoss
    has_sets = False

    @abstractmethod
    def link_outputs(self, logits: Tensor) -> Tensor:
        """The log-odds of each output."""

    @abstractmethod
    def log_odds(self, logits: Tensor, output: int) -> Tensor:
        """Those of one risk."""

    def list_metadata(self, card: Card) -> dict[str, object]:
        thresholds = {name: own.risk_threshold for name, own in card.findings.items()}
        outcome = self.outcome
        return {"times": outcome.grid, "horizon": outcome.horizon, "risk_thresholds": thresholds}

    def identify_outcome(self, card: Card) -> list[object]:
        return [self.outcome.findings, self.outcome.horizon, card.reading.time, card.reading.event]

    @abstractmethod
    def weigh_outputs(self, outcomes: Floats) -> tuple[Floats, Floats]:
        """Each output's label and its weight, which is 0 where the label is unknown."""

    @abstractmethod
    def find_known(self, rows: Predictions, output: int) -> tuple[Labels, Labels]:
        """The rows by which that risk is judged, and their labels."""

    @abstractmethod
    def differentiate(
        self, x: Floats, weights: Floats, outcomes: Floats, counts: Floats, output: int
    ) -> Derivatives:
        """For that risk's regression on the terms `x`. `counts` is how much each row counts."""

    def spread_weights(
        self, fitted: Mapping[int, Floats], size: int, ask: Callable[[Floats, Request], Arrays]
    ) -> Floats:
        """Each output's weights, from the risks' regressions. `ask` tries some at the sites."""
        return np.array([fitted.get(output, np.zeros(size)) for output in range(self.outputs)])

    def publish_coefficients(
        self, coefficients: list[Coefficient], added: Floats, result: RegressionResult
    ) -> list[Coefficient]:
        """Of one regression. `spread_weights` has `added` so much to each output's intercept."""
        return coefficients

    def is_fitted(self, output: int) -> bool:
        """Whether that risk has enough cases to depend on the inputs."""
        return True

    # Training

    def encode(
        self, labels: Tensor, outcomes: Floats | None, people: Labels | None, fewest_cases: int
    ) -> Tensor:
        assert outcomes is not None
        return labels.float().new_tensor(np.hstack(self.weigh_outputs(outcomes)))

    def objective(
        self,
        base: Loss | None,
        penalty: Any,
        targets: Tensor,
        logit_shift: Callable[[Tensor], Tensor | None],
    ) -> Any:
        return KnownObjective(self.link_outputs, _PENALTIES.get(penalty))

    # Views

    def check_query(self, query: Query) -> None:
        if query.output not in (None, *self.risks):
            raise ValueError(f"it has no risk {query.output}")
        if isinstance(query, Cases) and query.risks != len(self.risks):
            raise ValueError(f"it has {len(self.risks)} risks")

    def reduce(self, logits: Tensor, output: int | None) -> Tensor:
        import torch

        assert output is not None
        log_odds = self.log_odds(logits, output)
        return torch.stack([torch.zeros_like(log_odds), log_odds], 1)

    def view(
        self,
        rows: Predictions,
        output: int | None = None,
        reads: Reading = "known",
        first_id: int = 0,
    ) -> Predictions:
        assert rows.outcomes is not None
        if output is None and reads != "known":
            return rows
        if output is None:
            labels, weights = self.weigh_outputs(rows.outcomes)
            places, columns = np.nonzero(weights >= 0.5)
            link, cells = partial(_on_arrays, self.link_outputs), labels[places, columns]
            view = View(rows, link, places, cells.astype(np.int64), columns=columns, repeats=True)
            view.groups = places  # so that the rows behind the cells can be counted
            return view
        known = np.arange(len(rows.labels)), rows.labels
        known = self.find_known(rows, output) if reads == "known" else known
        return View(rows, self.risk(output), *known, repeats=self.repeats_rows, first_id=first_id)

    def risk(self, output: int) -> Callable[[Floats], Floats]:
        """From the model's logits to that risk's log-odds, on arrays."""
        return partial(_on_arrays, partial(self.log_odds, output=output))

    # The server's steps

    def check(self, config: Config) -> None:
        """The config has refused what cannot work."""

    def is_risk(self, config: Config) -> bool:
        return True

    def guarantees(self, config: Config) -> Guarantees:
        for key, reason in list_refused_decisions(config.decision, self.outcome.kind).items():
            raise InputError(f"{key} cannot go with {WORDS[self.outcome.kind]}: {reason}.")
        grouped = self.is_grouped or bool(config.data.named_group)
        asked = config.decision.model_dump(exclude={"per_class"})
        return Guarantees(**asked, positive=1, grouped=grouped)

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
        known = server_rows and self.view(server_rows, federation.output)
        if known and not len(known.labels):
            federation.note(
                "Nothing was evaluated, since no row of the test set has a known outcome."
            )
            return ()
        rule = self._allow_for_repeats(thresholds)
        return evaluation.evaluate(summary, federation, config, calibrator, rule, subgroups, known)

    def measure(
        self,
        federation: Federation,
        config: Config,
        calibrator: Calibrator,
        thresholds: Thresholds,
        subgroups: Subgroups,
    ) -> Metrics:
        rule = self._allow_for_repeats(thresholds)
        return super().measure(federation, config, calibrator, rule, subgroups)

    def _allow_for_repeats(self, thresholds: Thresholds) -> Thresholds:
        return thresholds.model_copy(update={"grouped": thresholds.grouped or self.repeats_rows})

    # A site's own model

    def correct_risk(
        self, name: str, card: Card, output: int, splits: Mapping[Split, Predictions], detail: bool
    ) -> tuple[Card, SiteSummary] | None:
        """None if that outcome is known for none of the rows."""
        views = {
            split: self.view(rows, output, first_id=place * _IDS_OF_A_SPLIT)
            for place, (split, rows) in enumerate(splits.items())
        }
        if not any(len(views[split].labels) for split in ("train", "calibration")):
            return None
        return own_model.fit_own_model(name, card, views, detail)

    def correct_risk_on_unseen(
        self, name: str, card: Card, output: int, rows: Predictions, detail: bool
    ) -> tuple[Card, SiteSummary] | None:
        known = self.view(rows, output)
        if not len(known.labels):
            return None
        return own_model.fit_to_unseen_rows(name, card, known, detail)


def unchanged_model(
    name: str, card: Card, basis: Literal["member", "labelled"], splits: Mapping[Split, Predictions]
) -> tuple[Card, SiteSummary]:
    """The federation's model as a site's own, where its rows can neither correct nor measure it."""
    from nucfl.runs.model import SiteSummary  # late, because it imports PyTorch

    sizes = {str(split): len(rows.labels) for split, rows in splits.items()}
    summary = SiteSummary(
        site=name,
        classes=card.data_schema.classes,
        basis=basis,
        is_corrected=False,
        rows={"calibration": 0, **sizes},
        class_mix=[],
    )
    unfitted: dict[str, Any] = {
        "correction": None,
        "held_out": None,
        "held_out_low": None,
        "reference": Reference(),
    }
    if card.sensitivity:
        # Another site's own threshold goes with its correction, which is dropped.
        is_shared = card.risk_threshold is not None and (not card.site or card.borrows("flags"))
        fallback = Fallback(kinds=["flags"], is_covered=False) if is_shared else None
        unfitted |= {"fallback": fallback, "risk_threshold": fallback and card.risk_threshold}
        summary.lacks_guarantee, summary.borrowed = True, fallback.kinds if fallback else []
    return card.model_copy(update={"site": name, "scope": {}, **unfitted}), summary


def _on_arrays(function: Callable[[Tensor], Tensor], logits: Floats) -> Floats:
    import torch

    return function(torch.tensor(logits, dtype=torch.float64)).numpy()

"""A time to an event. Each output is the log of one interval's cumulative hazard.

Its one risk is that of the event by the horizon. Censoring hides that outcome for some rows, so the
others stand in for them, by each site's own weights.

follow_up.py    agreeing on the horizon and the intervals
censoring.py    from times to yes-or-no outcomes and their weights
cox.py          the regression's sums
curves.py       the baseline hazard, and Kaplan-Meier curves
concordance.py  the C-index
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Request, Split
from nucfl.data.schema.outcome import Outcome
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.monitoring import (
    MonitoredGuarantee,
    first_of_each_group,
    output_histograms,
    pack_histograms,
)
from nucfl.evaluation.spending import Measure, Window
from nucfl.evaluation.survival import SurvivalMetrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.decisions import Decisions
from nucfl.tasks.classification import monitored, own_model, statements
from nucfl.tasks.classification.columns import word_flags
from nucfl.tasks.classification.explanation import importance, shares
from nucfl.tasks.inputs import Explanation, InputRows
from nucfl.tasks.outputs import BinaryOutputs, Derivatives, unchanged_model
from nucfl.tasks.outputs.monitored import OfKnownRows
from nucfl.tasks.outputs.view import as_two_classes, of_one_risk
from nucfl.tasks.survival import censoring, cox, curves, wording
from nucfl.tasks.survival.concordance import Concordance, estimate_concordance, measure_concordance
from nucfl.tasks.survival.follow_up import FollowUp, agree_on_times
from nucfl.tasks.task import Subgroups
from nucfl.tasks.wording import CardParts, Escape, TextTable

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Coefficient, Importance, RegressionResult, Summary

# Beyond these log hazards the risk is all but 0 or 1, and the link goes on as a straight line.
_LOWEST, _HIGHEST = -8.0, 3.0


@dataclass(frozen=True, kw_only=True)
class TimeToEvent(BinaryOutputs):
    family = "cox"
    repeats_rows = True
    queries = (FollowUp, curves.Exposure, curves.BaselineExposure, Concordance)

    @property
    def outputs(self) -> int:
        return len(self.outcome.grid)

    @property
    def risks(self) -> Sequence[int | None]:
        return (0,)

    @property
    def horizon(self) -> float:
        assert self.outcome.horizon
        return self.outcome.horizon

    @property
    def _before_horizon(self) -> int:
        return self.outcome.grid.index(self.horizon) + 1

    def settle(self, federation: Federation, config: Config, schema: Schema) -> Outcome:
        grid, horizon = agree_on_times(federation, config)
        return Outcome(kind="time", grid=grid, horizon=horizon, is_settled=True)

    def check_query(self, query: Query) -> None:
        """A grid of the server's choosing could search for one person's time."""
        super().check_query(query)
        if isinstance(query, curves.Exposure) and query.grid != self.outcome.grid:
            raise ValueError("its grid is another")
        if isinstance(query, Concordance) and query.output is None:
            raise ValueError("it names no risk")

    def link_outputs(self, logits: Tensor) -> Tensor:
        inside = logits.clamp(_LOWEST, _HIGHEST)
        return inside.exp().expm1().log() + logits - inside

    def log_odds(self, logits: Tensor, output: int) -> Tensor:
        return self.link_outputs(logits[:, : self._before_horizon].logsumexp(1))

    def weigh_outputs(self, outcomes: Floats) -> tuple[Floats, Floats]:
        return censoring.split_intervals(outcomes[:, 0], outcomes[:, 1] == 1, self.outcome.grid)

    def find_known(self, rows: Predictions, output: int) -> tuple[Labels, Labels]:
        assert rows.outcomes is not None
        risks = self.risk(0)(rows.logits) if len(rows.labels) else np.zeros(0)
        levels = [np.unique_inverse(own).inverse_indices for own in rows.side_columns.values()]
        return self._repeat(rows.outcomes, [risks, *levels])

    def _repeat(self, outcomes: Floats, keys: Sequence[Any]) -> tuple[Labels, Labels]:
        times, events = outcomes[:, 0], outcomes[:, 1] == 1
        cases, weights = censoring.weigh_by_censoring(times, events, self.horizon)
        places = censoring.repeat_by_weight(cases, weights, keys)
        return places, cases[places].astype(np.int64)

    # The regression

    def differentiate(
        self, x: Floats, weights: Floats, outcomes: Floats, counts: Floats, output: int
    ) -> Derivatives:
        return cox.differentiate(x, weights, outcomes[:, 0], outcomes[:, 1] == 1, counts)

    def spread_weights(
        self, fitted: Mapping[int, Floats], size: int, ask: Callable[[Floats, Request], Arrays]
    ) -> Floats:
        """Every interval has the same slopes, and the intercept that gives its own events."""
        weights = np.tile(fitted[0], (self.outputs, 1))
        sums = ask(weights, curves.BaselineExposure(grid=self.outcome.grid))
        if not sums["exposure"][: self._before_horizon].all():
            raise InputError(
                "Too few training rows are followed so long. Lower evaluation.horizon."
            )
        exposure = np.where(sums["exposure"] > 0, sums["exposure"], sums["exposure"].max())
        weights[:, 0] += np.log(sums["events"].clip(0.5) / exposure)
        return weights

    def publish_coefficients(
        self, coefficients: list[Coefficient], added: Floats, result: RegressionResult
    ) -> list[Coefficient]:
        """The intercept is a part of the baseline."""
        intercept, *others = coefficients
        result.baseline = np.exp((intercept.estimate + added).clip(max=700)).cumsum().tolist()
        return others

    # The server's steps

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
        sites = super().evaluate(
            summary, federation, config, calibrator, thresholds, subgroups, server_rows
        )
        found = self._rank(server_rows) if server_rows else measure_concordance(federation)
        found.curve, found.site_curves = curves.estimate_curves(federation, self.outcome.grid)
        summary.survival = found
        return sites

    def measure(
        self,
        federation: Federation,
        config: Config,
        calibrator: Calibrator,
        thresholds: Thresholds,
        subgroups: Subgroups,
    ) -> Metrics:
        metrics = super().measure(federation, config, calibrator, thresholds, subgroups)
        metrics.survival = measure_concordance(federation)
        return metrics

    def _rank(self, rows: Predictions) -> SurvivalMetrics:
        sums = Concordance().compute(self.view(rows, 0, "every")) if len(rows.labels) else None
        return SurvivalMetrics(c_index=estimate_concordance(sums) if sums else None)

    # A site's own model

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
        corrected = self.correct_risk(name, card, 0, splits, in_detail)
        own, summary = corrected or unchanged_model(name, card, "member", splits)
        summary.notes += [wording.state_short(self.horizon, card)] * (corrected is None)
        fitting = [splits["train"], splits["calibration"]]
        own.baseline = curves.fit_own_baseline(fitting, self.outcome.grid)
        self._record_outputs(own, splits["calibration" if fitting[1].labels.size else "test"])
        if summary.own and in_detail:
            summary.own.survival = self._rank(splits["test"])
        return own, summary

    def fit_to_unseen_rows(
        self, name: str, card: Card, rows: Predictions, in_detail: bool = True
    ) -> tuple[Card, SiteSummary]:
        corrected = self.correct_risk_on_unseen(name, card, 0, rows, in_detail)
        own, summary = corrected or unchanged_model(name, card, "labelled", {"calibration": rows})
        summary.notes += [wording.state_short(self.horizon, card)] * (corrected is None)
        own.baseline = curves.fit_own_baseline([rows], self.outcome.grid)
        self._record_outputs(own, rows)
        if summary.own:
            summary.own.survival = self._rank(rows)
        return own, summary

    def _record_outputs(self, card: Card, rows: Predictions) -> None:
        """Of all the rows. Those with a known outcome are sicker, and unlike a new file's."""
        if len(rows.labels):
            logits = self.view(rows, 0, "every").logits[first_of_each_group(rows)]
            card.held_out = pack_histograms(output_histograms(card.federation_calibrator(logits)))

    def fit_to_unlabelled_rows(
        self, name: str, card: Card, logits: Floats
    ) -> tuple[Card, SiteSummary]:
        card = card.model_copy(update={"baseline": []})
        return own_model.fit_to_unlabelled_rows(name, card, as_two_classes(self.risk(0)(logits)))

    # In use

    def conclude(
        self, card: Card, logits: Tensor, probs: Sequence[Tensor], decisions: Sequence[Decisions]
    ) -> dict[str, Tensor]:
        """The curve has the hazards' shape, and passes through the calibrated risk."""
        shifted = logits + logits.new_tensor(card.baseline or [0.0] * self.outputs)
        hazards = shifted.softmax(1).clamp_min(1e-30).cumsum(1)
        powers = hazards / hazards[:, self._before_horizon - 1 : self._before_horizon]
        curve = 1 - probs[0][:, :1].clamp_min(1e-30).pow(powers)
        outputs = {"probabilities": probs[0], "curve": curve, "refer": decisions[0].refer}
        return outputs | ({} if (flags := decisions[0].flagged) is None else {"flagged": flags})

    def list_columns(
        self, card: Card, outputs: Mapping[str, Any], decisions: Sequence[Decisions], escape: Escape
    ) -> dict[str, Any]:
        curve = zip(self.outcome.grid, outputs["curve"].T, strict=True)
        columns = {"risk": outputs["probabilities"][:, 1]}
        columns |= {f"risk_by_{time:.12g}": risks for time, risks in curve}
        return columns | word_flags("flagged", card, decisions[0])

    def record_outcomes(self, card: Card, rows: Predictions) -> Floats:
        """For each row: the risk, its time and its event."""
        assert rows.outcomes is not None
        risks = card.calibrator(as_two_classes(self.risk(0)(rows.logits)))[:, 1]
        return np.column_stack([risks, rows.outcomes])

    def list_measures(self, card: Card) -> list[Measure]:
        def narrow(window: Window) -> Window:
            risks = window.outcomes[:, 0]
            places, cases = self._repeat(window.outcomes[:, 1:], [risks])
            return Window(np.column_stack([risks[places], cases]), window.people[places])

        return [OfKnownRows(each, narrow) for each in monitored.list_measures(card)]

    def list_guarantees(
        self, card: Card, rows: Predictions, referred: Mask, level: float
    ) -> list[MonitoredGuarantee]:
        return []

    def explain(self, card: Card, rows: InputRows, advance: Callable[[int], None]) -> Explanation:
        return shares.explain(card, of_one_risk(rows, self.risk(0)), advance)

    def weigh_own_inputs(self, card: Card, rows: InputRows) -> Importance | None:
        return importance.weigh_own_inputs(card, of_one_risk(rows, self.risk(0)))

    # Words

    def state_label(self, config: Config, label: str) -> str:
        data = config.data
        return f"Outcome: the time in {data.time}, until the event in {data.labels[0]}."

    def state_methods(self) -> list[str]:
        ends = ", ".join(f"{time:g}" for time in self.outcome.grid)
        return [
            f"The model gives a hazard for each of the intervals that end at {ends}. The risk by "
            f"{self.horizon:g} was calibrated and measured with inverse probability of censoring "
            "weights, from each site's own Kaplan-Meier estimate. A competing event counted as "
            "censoring."
        ]

    def name_outcome(self, card: Card) -> str:
        reading = card.reading
        event = f" = {reading.event}" if reading.event else ""
        return f"{reading.label}{event} by {self.horizon:g} ({reading.time})"

    def title(self, positive: str | None, column: str) -> str:
        return f"A model of the risk of the event in {column} by the time {self.horizon:g}"

    def describe_for_card(self, card: Card, metrics: Metrics | None) -> CardParts:
        parts = super().describe_for_card(card, metrics)
        purpose = f"It gives the risk of {self.name_outcome(card)}, and its curve over time."
        table = parts.performance
        if table and metrics and metrics.survival and (ranked := metrics.survival.c_index):
            table = replace(table, rows=[*table.rows, wording.list_concordance(ranked)])
        outcomes = parts.outcomes and f"an estimated {parts.outcomes} by the horizon"
        return CardParts(purpose, outcomes, table, [*wording.ASSUMPTIONS, *parts.limits])

    def list_curves(self, metrics: Metrics) -> dict[str, SurvivalMetrics | None]:
        return {"kaplan-meier": metrics.survival}

    def report_sections(self, metrics: Metrics | None) -> list[str]:
        if metrics is None:
            return ["external"]
        risks = ["risks"] if metrics.clinical else []
        flags = ["guarantees"] if metrics.clinical and metrics.clinical.at_threshold else []
        return ["survival", "baselines", *risks, "external", *flags]

    def describe_run(self, summary: Summary) -> list[str | TextTable]:
        lines = statements.describe_run(summary.model_copy(update={"decision": None}))
        ranked = summary.survival.c_index if summary.survival else None
        start = f'Below, "event" is the event by the time {self.horizon:g}, allowing for censoring.'
        of_ranks = ["{}: {} ({}).".format(*wording.list_concordance(ranked))] if ranked else []
        return [start, *lines, *of_ranks, wording.ASSUMPTIONS[0]]

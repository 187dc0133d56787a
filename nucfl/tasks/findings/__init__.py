"""Several findings at once. Each output is one finding's log-odds, and is a risk of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.calibration.query import Predictions, StoredPredictions
from nucfl.config.sections import Config
from nucfl.core import Federation, Split, UnansweredError
from nucfl.data.schema.outcome import Outcome
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.monitoring import MonitoredGuarantee
from nucfl.evaluation.risk_metrics import Agreement
from nucfl.evaluation.spending import Measure, Window
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.decisions import Decisions
from nucfl.tasks.classification import evaluation, monitored
from nucfl.tasks.classification.columns import word_flags
from nucfl.tasks.findings import cards, results
from nucfl.tasks.inputs import Explanation, InputRows
from nucfl.tasks.outputs import BinaryOutputs, Derivatives, unchanged_model
from nucfl.tasks.outputs.monitored import OfKnownRows
from nucfl.tasks.outputs.queries import Cases
from nucfl.tasks.outputs.view import as_two_classes
from nucfl.tasks.wording import CardParts, Escape, TextTable, Verdict

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.data.dataset import Dataset
    from nucfl.runs.model import Card, SiteSummary
    from nucfl.runs.records import Importance, Summary


@dataclass(frozen=True, kw_only=True)
class Findings(BinaryOutputs):
    family = "separate"
    has_classes = False
    queries = ()

    @property
    def names(self) -> list[str]:
        return self.outcome.findings

    @property
    def outputs(self) -> int:
        return len(self.names)

    @property
    def risks(self) -> Sequence[int | None]:
        return range(self.outputs)

    def is_fitted(self, output: int) -> bool:
        return self.names[output] not in self.outcome.fixed_risks

    def settle(self, federation: Federation, config: Config, schema: Schema) -> Outcome:
        """Weights for a finding that a few people have would be those people's rows."""
        fixed, fewest = {}, max(schema.min_rows, 2)
        if schema.min_rows > 1 and not self.outcome.is_listed:
            federation.note(
                f"A finding is in the model only if {fewest} of some one site's training patients "
                "have it, since its name must leave that site."
            )
        try:
            holders = federation.sum(Cases(risks=self.outputs)).sums["holders"]
        except UnansweredError:  # every finding then trains, and the metrics say what is known
            holders = np.full((self.outputs, 2), fewest)
        for name, (others, cases) in zip(self.names, holders.tolist(), strict=True):
            if min(others, cases) < fewest:
                # Half the floor over a rounded total gives a risk that hides the true count.
                share = fewest / 2 / max(float(f"{others + cases:.1g}"), fewest)
                fixed[name] = share if cases <= others else 1 - share
        if len(fixed) == self.outputs:
            raise InputError(
                f"No finding has {fewest} training patients with it and as many without, so there "
                "is nothing to learn. Check data.label and data.label_map."
            )
        if fixed:
            federation.note(
                f"There are too few cases to learn {listing(fixed, most=20)}: under {fewest} "
                "training patients have it, or lack it. Every row gets the same risk of each."
            )
        return self.outcome.model_copy(update={"fixed_risks": fixed, "is_settled": True})

    def link_outputs(self, logits: Tensor) -> Tensor:
        return logits

    def log_odds(self, logits: Tensor, output: int) -> Tensor:
        if (risk := self.outcome.fixed_risks.get(self.names[output])) is None:
            return logits[:, output]
        return 0 * logits[:, output] + float(np.log(risk / (1 - risk)))

    def weigh_outputs(self, outcomes: Floats) -> tuple[Floats, Floats]:
        is_known = ~np.isnan(outcomes) & list(map(self.is_fitted, range(self.outputs)))
        return np.nan_to_num(outcomes), is_known.astype(np.float64)

    def encode(
        self, labels: Tensor, outcomes: Floats | None, people: Labels | None, fewest_cases: int
    ) -> Tensor:
        """A finding with too few cases here counts as unknown, in all the site's rows alike."""
        assert outcomes is not None
        people = np.arange(len(outcomes)) if people is None else people
        cases = np.array([len(np.unique(people[own == 1])) for own in outcomes.T])
        outcomes = np.where((cases > 0) & (cases < fewest_cases), np.nan, outcomes)
        return super().encode(labels, outcomes, people, fewest_cases)

    def find_known(self, rows: Predictions, output: int) -> tuple[Labels, Labels]:
        assert rows.outcomes is not None
        places = np.flatnonzero(~np.isnan(rows.outcomes[:, output]))
        return places, rows.outcomes[places, output].astype(np.int64)

    def differentiate(
        self, x: Floats, weights: Floats, outcomes: Floats, counts: Floats, output: int
    ) -> Derivatives:
        from scipy.special import expit

        labels = np.nan_to_num(outcomes[:, output], nan=-1).astype(np.int64)
        scores, counts = x @ weights, counts * (labels >= 0)
        risks, loss = expit(scores), counts @ np.logaddexp(0, np.where(labels, -scores, scores))
        errors, curvatures = counts * (risks - labels), counts * risks * (1 - risks)
        hessian = x.T @ (x * curvatures[:, None])
        return Derivatives(
            float(loss), errors, curvatures, hessian, labels, lambda: errors[:, None] * x
        )

    # The server's steps

    def split_card(self, card: Card) -> list[Card]:
        return cards.split(card, self.names)

    def join_risks(
        self, judged: Sequence[tuple[Summary, Card]], federation: Federation
    ) -> tuple[Summary, Card]:
        summaries, parts = zip(*judged, strict=True)
        shared = [note for note in summaries[0].notes if all(note in s.notes for s in summaries)]
        for note in shared:  # those are about the run
            federation.note(note)
        for name, own in zip(self.names, summaries, strict=True):
            own.notes = [note for note in own.notes if note not in shared]
            for note in () if own.metrics else own.notes:  # it has no section to hold them
                federation.note(f"For {name}: {note}")
        summary = cards.join_summaries(dict(zip(self.names, summaries, strict=True)))
        card = cards.join(dict(zip(self.names, parts, strict=True)))
        return summary, card.model_copy(update={"scope": summary.scope})

    def weigh_inputs(
        self, federation: Federation, card: Card
    ) -> tuple[dict[str, str], Importance | None]:
        return {}, None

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
        correct = partial(self.correct_risk, name, splits=splits, detail=in_detail)
        return self._correct_each(name, card, correct, "member", splits)

    def fit_to_unseen_rows(
        self, name: str, card: Card, rows: Predictions, in_detail: bool = True
    ) -> tuple[Card, SiteSummary]:
        correct = partial(self.correct_risk_on_unseen, name, rows=rows, detail=in_detail)
        return self._correct_each(name, card, correct, "labelled", {"calibration": rows})

    def _correct_each(
        self,
        site: str,
        card: Card,
        correct: Callable[[Card, int], tuple[Card, SiteSummary] | None],
        basis: Literal["member", "labelled"],
        splits: Mapping[Split, Predictions],
    ) -> tuple[Card, SiteSummary]:
        parts, summaries = {}, {}
        for output, (name, part) in enumerate(zip(self.names, self.split_card(card), strict=True)):
            corrected = correct(part, output) or unchanged_model(site, part, basis, splits)
            parts[name], summaries[name] = corrected
        whole = unchanged_model(site, card, basis, splits)[1]
        return cards.join(parts), cards.join_site_summaries(whole, summaries)

    # In use

    def conclude(
        self, card: Card, logits: Tensor, probs: Sequence[Tensor], decisions: Sequence[Decisions]
    ) -> dict[str, Tensor]:
        """A finding that has no threshold is flagged only in a row that the model cannot judge."""
        import torch

        risks = torch.stack([own[:, 1] for own in probs], 1)
        outputs = {"probabilities": risks, "refer": decisions[0].refer}
        flags = [own.refer if own.flagged is None else own.flagged for own in decisions]
        return outputs | ({"flagged": torch.stack(flags, 1)} if card.wants_flags else {})

    def list_columns(
        self, card: Card, outputs: Mapping[str, Any], decisions: Sequence[Decisions], escape: Escape
    ) -> dict[str, Any]:
        risks = zip(self.names, outputs["probabilities"].T, strict=True)
        columns = {f"p_{name}": own for name, own in risks}
        for name, own in zip(self.names, decisions, strict=True):
            columns |= word_flags(f"flagged_{name}", card, own)
        return columns

    def record_outcomes(self, card: Card, rows: Predictions) -> Floats:
        """For each row: every finding's risk, and then their labels, with -1 for an unknown one."""
        assert rows.outcomes is not None
        risks = [
            part.calibrator(as_two_classes(self.risk(output)(rows.logits)))[:, 1]
            for output, part in enumerate(self.split_card(card))
        ]
        return np.column_stack([*risks, np.nan_to_num(rows.outcomes, nan=-1)])

    def list_measures(self, card: Card) -> list[Measure]:
        def narrow(output: int, window: Window) -> Window:
            pairs = window.outcomes[:, output :: self.outputs]
            return Window(pairs[pairs[:, 1] >= 0], window.people[pairs[:, 1] >= 0])

        return [
            OfKnownRows(each, partial(narrow, output), cards.key_of(output), f"{name}: ")
            for output, (name, part) in enumerate(
                zip(self.names, self.split_card(card), strict=True)
            )
            for each in monitored.list_measures(part)[: None if self.is_fitted(output) else 1]
        ]

    def list_guarantees(
        self, card: Card, rows: Predictions, referred: Mask, level: float
    ) -> list[MonitoredGuarantee]:
        assert rows.outcomes is not None
        found = []
        for output, (name, part) in enumerate(zip(self.names, self.split_card(card), strict=True)):
            logits = as_two_classes(self.risk(output)(rows.logits))
            own = StoredPredictions(logits, (rows.outcomes[:, output] == 1).astype(np.int64))
            for each in evaluation.list_guarantees(part, own, referred, level / self.outputs):
                found.append(replace(each, name=f"Not flagged, though {name}"))
        return found

    def explain(self, card: Card, rows: InputRows, advance: Callable[[int], None]) -> Explanation:
        raise InputError(
            "Only one risk can be explained, and this model has several findings. With model.name "
            '= "regression", the report has each finding\'s odds ratios.'
        )

    def weigh_own_inputs(self, card: Card, rows: InputRows) -> Importance | None:
        return None

    # Words

    def state_label(self, config: Config, label: str) -> str:
        return f"Outcomes: the findings {', '.join(self.names)}."

    def count_labels(self, rows: Dataset) -> str:
        assert rows.outcomes is not None
        cases, known = (rows.outcomes == 1).sum(0), np.isfinite(rows.outcomes).sum(0)
        found = (f"{n} ({c:,} of {k:,})" for n, c, k in zip(self.names, cases, known, strict=True))
        return f"Findings, with their cases among the known rows: {', '.join(found)}."

    def state_methods(self) -> list[str]:
        return ["A finding that is unknown in a row added nothing to the loss or to any figure."]

    def event(self, config: Config) -> int | None:
        return None

    def name_outcome(self, card: Card) -> str:
        return listing(self.names, most=8)

    def title(self, positive: str | None, column: str) -> str:
        return f"A model of {self.outputs:,} finding{'s' * (self.outputs != 1)}"

    def describe_for_card(self, card: Card, metrics: Metrics | None) -> CardParts:
        purpose = f"It gives the risk of each of these findings: {listing(self.names, most=30)}."
        limits = ["It assumes that whether a finding is known says nothing of its presence."]
        if fixed := self.outcome.fixed_risks:
            limits.append(f"It had too few cases to learn {listing(fixed, most=20)}.")
        table = results.tabulate_for_card(metrics) if metrics else None
        return CardParts(purpose, "", table, limits)

    def judge(
        self,
        metrics: Metrics,
        method: str,
        delivered: bool = True,
        external: Mapping[str, Metrics] | None = None,
    ) -> Verdict:
        return results.judge(metrics)

    def state_faults(self, metrics: Metrics | None) -> list[str]:
        return results.state_faults(metrics)

    def tabulate_overview(self, metrics: Metrics) -> TextTable | None:
        return results.tabulate(metrics) if metrics.findings else None

    def state_guarantees(self, thresholds: Thresholds, metrics: Metrics | None) -> list[str]:
        if thresholds.threshold:
            return [f"Flag each finding from the agreed risk of {100 * thresholds.threshold:g}%."]
        if not thresholds.sensitivity:
            return []
        return [
            f"Each finding has its own threshold, which flags at least "
            f"{100 * thresholds.sensitivity:g}% of its cases, with 95% confidence. One with too "
            "few held-out cases has none, and its flags are left empty."
        ]

    def list_curves(self, metrics: Metrics) -> dict[str, list[Agreement] | None]:
        judged = results.list_judged(metrics)
        return {
            f"finding-{number}": judged[name].curve if name in judged else None
            for number, name in enumerate(metrics.findings, 1)
        }

    def report_sections(self, metrics: Metrics | None) -> list[str]:
        return ["findings"] if metrics else []

    def describe_run(self, summary: Summary) -> list[str | TextTable]:
        if (metrics := summary.metrics) is None:
            return []
        verdict = results.judge(metrics)
        return [results.tabulate(metrics, is_brief=True), *verdict.findings, *verdict.details]

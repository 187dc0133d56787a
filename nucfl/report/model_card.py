"""The model card: what a model is for, whom it is from, how well it does, and where that ends.

It must be true when it is printed alone, and says only what the run shows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nucfl.data.dictionary.names import units_of
from nucfl.errors import listing
from nucfl.evaluation.evaluator import Metrics
from nucfl.report.methods import Values, name_partitioned
from nucfl.report.overview import Inputs, list_inputs
from nucfl.report.validation import state_method
from nucfl.runs.model import Card, SiteSummary
from nucfl.runs.records import Summary
from nucfl.tasks import task_of
from nucfl.tasks.wording import TextTable, Verdict

_NO_USE = (
    "nucfl does not know the setting, the time of prediction or the action that is intended. The "
    "study's authors must state those."
)
_UNSEEN = {
    "test": "It was measured on this site's test rows, which fitted nothing.",
    "holdout": "It was measured on rows that its study did not train on. None fitted the "
    "correction that it was measured with.",
    "folds": "The figures are cross-validated: each row was measured by a fit without its fold.",
    "sites": "Each row was measured by a fit to the other sites, with a correction that was fitted "
    "without that row.",
}


@dataclass(frozen=True)
class ModelCard:
    facts: list[tuple[str, str]]
    purpose: list[str]
    decisions: list[str]
    population: list[str]
    inputs: Inputs
    method: str
    performance: TextTable | None
    limits: list[str]


def describe_run_model(
    card: Card, summary: Summary, config: Values, verdict: Verdict | None
) -> ModelCard:
    names = listing(summary.sites)
    sites = f"{len(summary.sites):,} site{'s' * (len(summary.sites) != 1)}"
    sizes = [site.examples for site in summary.sites.values() if site.examples]
    about = "over " if len(sizes) < len(summary.sites) else ""
    epsilon = summary.privacy.epsilon if summary.privacy else None
    unit = "rows"
    if epsilon and card.reading.named_group:  # such a site tells only a noised count of people
        about, unit = "about ", "people"
    size = f"{about}{sum(sizes):,} {unit} from {sites} ({names})"
    population = [f"It was {'checked' if card.given else 'trained'} on {size}."]
    if card.given:
        population.append("This study trained nothing, and cannot say whom the model was made on.")
    method = "It was measured on the sites' test rows, which fitted nothing."
    if summary.evaluated_on == "server":
        method = "It was measured on a test set at the server, which fitted nothing."
    elif summary.validation:
        method = state_method(summary)
    if card.given:
        method += f" It is the model as {'recalibrated' if summary.posthoc else 'it was given'}."
    if epsilon and summary.evaluated_on != "server":
        method += f" The figures are noised, for differential privacy at epsilon {epsilon:g}."
    whom = f"It is for patients or cases like those of {names}, taken together."
    if source := name_partitioned(config):
        whom = f"It is for cases like those of {source}."
        population.append("Those sites are simulated, as parts of that one source.")
    limits = list(_list_run_limits(card, summary))
    return _assemble(card, summary.metrics, verdict, whom, population, method, limits)


def _list_run_limits(card: Card, summary: Summary) -> Iterator[str]:
    words = {"evaluation": "figures", "calibration": "calibration", "decision": "guarantees"}
    uncovered: dict[str, list[str]] = {}
    for key, scope in summary.scope.items():
        if scope.missing:
            uncovered.setdefault(listing(scope.missing), []).append(words.get(key, key))
    for sites, results in uncovered.items():
        yield f"No rows from {sites} are behind its {' or '.join(results)}."
    if summary.external:
        yield (
            f"Outside those sites, it was tested at {listing(summary.external)} alone. The report "
            "has those figures, and no guarantee covers them."
        )
    elif summary.validation and summary.validation.folds == "sites":
        yield "Each site was left out in turn, but the final model was tested at no outside site."
    elif card.given:
        yield "Nothing here shows how it does at other sites."
    else:
        yield "This study did not validate it at any site that took no part."
    yield "The figures need not hold at any one site, which should use its own model."
    is_private = summary.privacy and summary.privacy.epsilon
    if summary.floor > 1 and summary.evaluated_on == "sites" and not is_private:
        yield f"No figure here describes fewer than {summary.floor} people."


def describe_site_model(card: Card, summary: SiteSummary, verdict: Verdict | None) -> ModelCard:
    schema, rows, site = card.data_schema, summary.rows, summary.site
    origin = f"The federation's model was trained on {schema.rows:,} rows"
    if card.given:
        origin = "The model existed before this study, which cannot say whom it was made on"
    elif summary.privacy and summary.privacy.epsilon and card.reading.named_group:
        origin = f"The federation's model was trained on about {schema.rows:,} people"
    elif summary.basis == "member":
        origin += f", of which {rows.get('train', 0):,} are from {site}"
    # Where a given model needs no test rows for its guarantees, those fit the correction too.
    splits = ["train", "calibration", *["test"] * (summary.measured_on == "holdout")]
    fitted = f"{sum(rows.get(split, 0) for split in splits):,} rows of {site}"
    correction = f"Its probabilities were corrected on {fitted}."
    if not summary.is_corrected:
        correction = f"{fitted} favoured no correction, so its probabilities are the federation's."
    limits = [f"It was fitted for {site}, and this report shows nothing about any other site."]
    if summary.basis == "unlabelled":
        limits.append("Those rows had no labels, so only the mix of classes was fitted.")
    if summary.lacks_guarantee:
        limits.append("This site's rows could not support every guarantee that was asked for.")
    whom = f"It is for patients or cases like those of {site}."
    method = _UNSEEN[summary.measured_on] if summary.measured_on else ""
    return _assemble(card, summary.own, verdict, whom, [f"{origin}.", correction], method, limits)


def _assemble(
    card: Card,
    metrics: Metrics | None,
    verdict: Verdict | None,
    whom: str,
    population: list[str],
    method: str,
    limits: Sequence[str],
) -> ModelCard:
    task, identity = task_of(card.data_schema), card.identity
    parts = task.describe_for_card(card, metrics)
    facts = {
        "Outcome": identity.outcome,
        "Model id": identity.model_id,
        "Federation's model": identity.federation_model_id,
        "Study": identity.study or "not recorded by the release that made this model",
    }
    if metrics:
        count, people = round(metrics.final["count"]), round(metrics.final.get("people", 0))
        whose = f" of {people:,} people" * (0 < people < count)
        outcomes = f": {parts.outcomes}" * bool(parts.outcomes)
        population = [*population, f"It was measured on {count:,} rows{whose}{outcomes}."]
    decisions = task.state_guarantees(card, metrics) or [
        "It has no threshold, so it recommends no action and guarantees no rate of errors."
    ]
    warnings = (verdict.faults or [verdict.headline]) if verdict and verdict.warns else []
    return ModelCard(
        [(name, value) for name, value in facts.items() if value],
        [parts.purpose, whom],
        decisions,
        population,
        list_inputs(card),
        method if metrics else "It was not evaluated, so nothing is known of how well it does.",
        parts.performance,
        [*warnings, *parts.limits, *limits, *_list_input_limits(card), _NO_USE],
    )


def _list_input_limits(card: Card) -> Iterator[str]:
    schema, units = card.data_schema, units_of(card.reading)
    if not schema.columns:
        checked = "blank" if schema.is_image or schema.backbone else "mostly empty or out of range"
        yield (
            f"nucfl predict refers an input that is {checked} to a person. It may answer with "
            "confidence for one of a kind that it never saw."
        )
        return
    yield (
        "nucfl predict refers a row to a person if it is mostly empty, has a value outside the "
        "ranges or categories above, or lacks an input that may not be missing."
    )
    if card.input_reference:
        yield "It stops at a file whose columns have shifted, as they would in another unit."
    numbers = [schema.columns[i] for i in schema.numeric_features]
    flags = {
        c.name
        for c, m in zip(schema.columns, schema.moments, strict=True)
        if m.lower_code is not None
    }
    unitless = [c.name for c in numbers if c.name not in {*units, *flags, schema.risk_column}]
    if unitless:
        yield f"The study declares no unit (data.units) for {listing(unitless, most=8)}."

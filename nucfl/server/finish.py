"""After training: calibrate, choose thresholds, and evaluate."""

from dataclasses import replace
from functools import partial
from typing import Any

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.method import Fit
from nucfl.core import UnansweredError
from nucfl.errors import listing
from nucfl.runs.events import Listener, RoundEvaluated
from nucfl.runs.model import Card
from nucfl.runs.records import DecisionResult, PosthocResult, Scope, SiteResult, Summary
from nucfl.server.external import ExternalSites
from nucfl.server.run import Run

_ROUND_METRICS = ("accuracy", "ece", "sce", "nll", "brier", "confidence", "count")
_SCOPE_WORDS = {
    "calibration": "the calibration",
    "decision": "the guarantees",
    "evaluation": "the metrics",
}


def finish(
    run: Run, external: ExternalSites, card: Card, learnt: dict[str, Any], emit: Listener
) -> tuple[Summary, Card]:
    """`learnt` holds the learners' fields of the summary."""
    config, state, task, federation = run.config, run.state, run.task, run.federation
    sites = {name: SiteResult(examples=state.sites[name].examples) for name in sorted(state.sites)}
    summary = Summary(rounds=state.round, classes=run.model.schema.classes, sites=sites, **learnt)
    calibrator, covered = Calibrator(), {}
    if fit := _fit_calibrator(run):
        method, source = config.posthoc.method, config.posthoc.source
        calibrator, covered["calibration"] = Calibrator.of(method, fit.values), fit.sites
        summary.posthoc = PosthocResult(method=method, source=source, rows=fit.rows)
        summary.temperature = calibrator.temperature
    thresholds = task.fit_thresholds(federation, config, calibrator)
    if config.decision.wanted:
        summary.decision, covered["decision"] = DecisionResult(**dict(thresholds)), thresholds.sites
    measure = partial(task.measure, config=config, calibrator=calibrator, thresholds=thresholds)
    summary.external = external.evaluate(federation, measure)
    covered["evaluation"] = run.analysis.evaluate(run, summary, calibrator, thresholds)
    summary.scope = {key: federation.roster.scope(sites) for key, sites in covered.items() if sites}
    for sentence in _word_scope(summary.scope):
        state.note(sentence)
    outputs = task.describe_outputs(federation, calibrator) if config.data.holdout else {}
    summary.notes, summary.undelivered = state.notes, sorted(state.sites)

    if summary.raw and summary.kept_round == state.round:
        metrics = {key: summary.raw[key] for key in _ROUND_METRICS if key in summary.raw}
        emit(RoundEvaluated(state.round, metrics))
    fitted = {"calibrator_method": calibrator.method, "calibrator_values": calibrator.values}
    changes = {**fitted, **thresholds.thresholds(), "scope": summary.scope, **outputs}
    return summary, card.model_copy(update=changes)


def _fit_calibrator(run: Run) -> Fit | None:
    """None if no method is asked for or, with a note, if nothing can fit it."""
    if run.config.posthoc.method == "none":
        return None
    try:
        if pool := run.model.holdout_pool(run.state.note):
            return replace(run.task.fit_calibrator(pool, run.config), sites=())
        return run.analysis.fit_calibrator(run)
    except UnansweredError as cause:
        run.state.note(f"The model is delivered uncalibrated, because {cause}.")
        return None


def _word_scope(scopes: dict[str, Scope]) -> list[str]:
    """A sentence for each set of sites that some result leaves out."""
    results: dict[tuple[str, str], list[str]] = {}
    for key, scope in scopes.items():
        if scope.missing:
            names = listing(scope.sites), listing(scope.missing)
            results.setdefault(names, []).append(_SCOPE_WORDS[key])
    return [
        f"Only rows from {sites} are behind {' and '.join(words)}. Not covered: {missing}."
        for (sites, missing), words in results.items()
    ]

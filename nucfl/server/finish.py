"""After training: calibrate, choose thresholds and evaluate."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.method import Fit
from nucfl.core import UnansweredError
from nucfl.domain.estimate import learn_domain
from nucfl.errors import listing
from nucfl.evaluation.reference import Reference
from nucfl.runs.events import Listener
from nucfl.runs.model import Card
from nucfl.runs.records import DecisionResult, PosthocResult, Scope, SiteResult, Summary
from nucfl.server.external import ExternalSites
from nucfl.server.learner import Learner, learn
from nucfl.server.publishing import publish_sites
from nucfl.server.run import Run

_SCOPE_WORDS = {
    "calibration": "the calibration",
    "decision": "the guarantees",
    "evaluation": "the metrics",
}


def finish(
    run: Run, external: ExternalSites, card: Card, learners: Sequence[Learner[Any]], emit: Listener
) -> tuple[Summary, Card]:
    """Let the learners finish, and then calibrate, choose thresholds and evaluate."""
    learnt = learn(learners, run, emit)
    state, task, federation = run.state, run.task, run.federation
    sites = {name: SiteResult(examples=state.sites[name].examples) for name in sorted(state.sites)}
    summary = Summary(rounds=state.round, classes=run.model.schema.classes, sites=sites, **learnt)
    summary.model, summary.floor = card.model, federation.floor
    summary.outcome, judged = card.data_schema.outcome, []
    for output in task.risks:
        # What is noted about one of many risks stays beside its figures.
        own, notes = summary.model_copy(deep=True), list[str]()
        about = replace(federation, output=output, notes=notes if task.risks[1:] else None)
        judged.append(_judge(replace(run, federation=about), external, own, card, learners))
        own.notes = notes
    summary, card = task.join_risks(judged, federation)
    summary.notes, summary.undelivered = state.notes, sorted(state.sites)
    card.input_reference = run.screening.describe_inputs(federation)
    card.learnt_domain = learn_domain(federation, card.data_schema)
    first = replace(federation, output=task.risks[0])
    card.commonest, summary.importance = task.weigh_inputs(first, card)
    return summary, card


def _judge(
    run: Run,
    external: ExternalSites,
    summary: Summary,
    card: Card,
    learners: Sequence[Learner[Any]],
) -> tuple[Summary, Card]:
    """Calibrate, choose thresholds and evaluate, for the classes or for one of a model's risks."""
    config, task, federation = run.config, run.task, run.federation
    calibrator, covered = Calibrator(), {}
    if fit := _fit_calibrator(run, summary.calibrated_rows):
        method, source = fit.method, config.posthoc.source
        calibrator, covered["calibration"] = Calibrator.of(method, fit.values), fit.sites
        summary.posthoc = PosthocResult(method=method, source=source, rows=fit.rows)
        summary.temperature = calibrator.temperature
        summary.posthoc.intercept = calibrator.intercept
    thresholds = task.fit_thresholds(federation, config, calibrator)
    if config.decision.wanted or config.decision.threshold:
        summary.decision, covered["decision"] = DecisionResult(**dict(thresholds)), thresholds.sites
    measure = partial(task.measure, config=config, calibrator=calibrator, thresholds=thresholds)
    summary.external = external.evaluate(federation, measure)
    covered["evaluation"] = run.analysis.evaluate(run, summary, calibrator, thresholds)
    publish_sites(summary, federation.floor)
    for learner in learners:
        learner.review(run, summary, measure)
    summary.scope = {key: federation.roster.scope(sites) for key, sites in covered.items() if sites}
    if decision := summary.decision:
        is_partial = "decision" in summary.scope and bool(summary.scope["decision"].missing)
        decision.needs_site = is_partial and decision.accept_threshold is not None
        decision.unprotected = task.find_unprotected(thresholds, summary.metrics)
        thresholds = decision
    for sentence in _word_scope(summary.scope):
        federation.note(sentence)
    data = config.data
    is_simulated = federation.roster.transport.is_simulated
    is_partition = is_simulated and not data.has_own_files and data.partition != "natural"
    is_mix = len(summary.sites) > 1 and not is_partition
    outputs: dict[str, Any] = {"reference": Reference.of(summary.metrics, is_mix)}
    if data.holdout or summary.evaluated_on == "sites":
        outputs |= task.describe_outputs(federation, calibrator, bool(data.holdout))
    fitted = {"calibrator_method": calibrator.method, "calibrator_values": calibrator.values}
    changes = {**fitted, **thresholds.thresholds(), "scope": summary.scope, **outputs}
    return summary, card.model_copy(update=changes)


def _fit_calibrator(run: Run, calibrated_rows: int) -> Fit | None:
    """None if no method is asked for or, with a note, if nothing can fit it."""
    if run.config.posthoc.method == "none":
        return None
    try:
        if pool := run.model.holdout_pool(run.federation.note, run.federation.output):
            return replace(run.task.fit_calibrator(pool, run.config, calibrated_rows), sites=())
        return run.analysis.fit_calibrator(run, calibrated_rows)
    except UnansweredError as cause:
        # A regression is calibrated as it is, and a given model may be meant to stay as it is.
        if not calibrated_rows and (run.config.trains or run.config.data.holdout):
            run.federation.note(
                f"The model is delivered uncalibrated, because {cause}. Use a site's own model, "
                "which that site corrects on its own rows, or fit one with nucfl adapt."
            )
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

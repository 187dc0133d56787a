"""After training: calibrate, choose thresholds, evaluate, and write the model and the summary."""

from statistics import fmean

from nucfl.calibration.calibrator import Calibrator
from nucfl.errors import listing
from nucfl.evaluation.drift import describe_outputs
from nucfl.runs.events import Listener, RoundEvaluated
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, save_model
from nucfl.runs.privacy import state_privacy
from nucfl.runs.records import DecisionResult, PosthocResult, Scope, SiteResult, Summary
from nucfl.server.delivery import deliver, send_model
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation
from nucfl.server.posthoc import fit_posthoc
from nucfl.server.protection import Protection
from nucfl.tasks import task_of

_ROUND_METRICS = ("accuracy", "ece", "sce", "nll", "brier", "confidence", "count")
_SCOPE_WORDS = {
    "calibration": "the calibration",
    "decision": "the promises",
    "evaluation": "the figures",
}


def finish(
    protection: Protection,
    federation: SiteFederation,
    external: ExternalSites,
    card: Card,
    folder: RunFolder,
    emit: Listener,
) -> Summary:
    config, model, state = protection.config, federation.model, federation.state
    summary = Summary(
        rounds=state.round,
        kept_round=state.best.round if state.best else state.round,
        classes=model.schema.classes,
        mean_beta=fmean(beta for line in folder.history() for beta in line.betas),
        sites={
            name: SiteResult(examples=state.sites[name].examples) for name in sorted(state.sites)
        },
    )
    calibrator, covered = Calibrator(), {}
    if fit := fit_posthoc(federation, config, protection.fit_from_sites):
        method, source = config.posthoc.method, config.posthoc.source
        calibrator, covered["calibration"] = Calibrator.of(method, fit.values), fit.sites
        summary.posthoc = PosthocResult(method=method, source=source, rows=fit.rows)
        summary.temperature = calibrator.temperature
    thresholds = task_of(summary).fit_thresholds(federation, config, calibrator)
    if config.decision.wanted:
        summary.decision, covered["decision"] = DecisionResult(**dict(thresholds)), thresholds.sites
    covered["evaluation"] = protection.evaluate(
        summary, federation, external, calibrator, thresholds
    )
    summary.scope = {key: federation.roster.scope(sites) for key, sites in covered.items() if sites}
    for sentence in _word_scope(summary.scope):
        state.note(sentence)
    outputs = describe_outputs(federation, calibrator) if config.data.holdout else {}
    summary.privacy = state_privacy(
        config,
        {name: site.examples for name, site in summary.sites.items()},
        [site.share for site in state.sites.values()],
        state.statistics,
        simulated=federation.transport.is_simulated,
    )
    summary.notes, summary.undelivered = state.notes, sorted(state.sites)

    if summary.raw and summary.kept_round == state.round:
        metrics = {key: summary.raw[key] for key in _ROUND_METRICS if key in summary.raw}
        emit(RoundEvaluated(state.round, metrics))
    fitted = {"calibrator_method": calibrator.method, "calibrator_values": calibrator.values}
    card = card.model_copy(update={**fitted, **thresholds.thresholds(), "scope": summary.scope})
    card = card.model_copy(update=outputs)
    folder.reopen()
    save_model(folder.model_path, model.network.state_dict(), card)
    folder.write_summary(summary)
    deliver(federation.transport, federation.roster, model.record, card, summary, folder)
    for name, site in external.present.items():
        send_model(site.transport, site.roster, [name], model.record, card, summary, folder)
    return summary


def _word_scope(scopes: dict[str, Scope]) -> list[str]:
    """A sentence for each set of sites that some result leaves out."""
    results: dict[tuple[str, str], list[str]] = {}
    for key, scope in scopes.items():
        if scope.missing:
            results.setdefault((listing(scope.sites), listing(scope.missing)), []).append(
                _SCOPE_WORDS[key]
            )
    return [
        f"Only rows from {sites} are behind {' and '.join(words)}. Not covered: {missing}."
        for (sites, missing), words in results.items()
    ]

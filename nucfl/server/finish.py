"""After training: calibrate, choose thresholds, evaluate, and give the model to each site."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.method import Fit
from nucfl.config.sections import Evaluation
from nucfl.core import UnansweredError
from nucfl.domain.estimate import learn_domain
from nucfl.errors import InputError, QuorumLostError, RunError, list_reasons, listing, suggestion
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.reference import Reference
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.protocol.answers import read_answer
from nucfl.protocol.records import ARRAYS, to_record
from nucfl.protocol.requests import OWN_MODEL, Delivery
from nucfl.runs.events import Listener
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, SimulatedSites, SiteModel, read_simulated_sites
from nucfl.runs.records import DecisionResult, PosthocResult, Scope, SiteResult, Summary
from nucfl.runtime.files import write_atomically
from nucfl.server.federation import SiteFederation
from nucfl.server.learner import Learner, Measure, learn
from nucfl.server.model import ServerModel
from nucfl.server.publishing import publish_own_metrics, publish_sites
from nucfl.server.roster import Roster
from nucfl.server.run import Run
from nucfl.server.screening import Screening
from nucfl.tasks.identity import open_model

log = logging.getLogger("nucfl")

_SCOPE_WORDS = {
    "calibration": "the calibration",
    "decision": "the guarantees",
    "evaluation": "the metrics",
}


class ExternalSites:
    """Each is a federation of one with its own roster, so that no other step can count it in."""

    def __init__(self, members: Roster, screening: Screening) -> None:
        names, evaluation = members.transport.names.values(), members.config.evaluation
        for wanted in evaluation.external:
            if not any(map(Evaluation(external=[wanted]).is_external, names)):
                hint = suggestion(wanted, names)
                raise InputError(f"evaluation.external: there is no site {wanted}. {hint}")
        if not members.candidates:
            raise InputError("evaluation.external names every site, so none is left to train.")
        self._members, self._names = members, sorted(filter(evaluation.is_external, names))
        self._screening = screening
        self.present: dict[str, Roster] = {}  # those that came to be evaluated

    def check(self) -> None:
        """Refuse, before any training, a site whose data the agreed schema cannot hold, or
        is at odds with the members'."""
        transport = self._members.transport
        for name in {transport.names[node] for node in transport.online()} & set(self._names):
            with suppress(QuorumLostError):  # it is asked again at the end, with a note
                self._gather(name)

    def evaluate(self, members: SiteFederation, measure: Measure) -> dict[str, Metrics]:
        metrics = {}
        for name in self._names:
            try:
                roster = self.present[name] = self.present.get(name) or self._gather(name)
                alone = replace(members, roster=roster, state=roster.state)
                metrics[name] = measure(alone, subgroups=roster.subgroups)
                members.state.notes += [f"At {name}: {note}" for note in roster.state.notes]
                roster.state.notes = []
            except (InputError, RunError, UnansweredError) as cause:
                members.note(
                    f"The external site {name} was not evaluated: {str(cause).rstrip('.')}. "
                    "The same command with --resume asks it again."
                )
        return metrics

    def _gather(self, name: str) -> Roster:
        members, config = self._members, self._members.config
        alone = config.strategy.model_copy(update={"fraction": 1.0, "min_clients": None})
        config = config.model_copy(update={"strategy": alone})
        state = members.state.model_copy(update={"sites": {}, "notes": []})
        roster = Roster(members.transport, config, state, members.disclose, only=name)
        roster.gather(members.backbone_hash)
        if not self._screening.admit(members.state, roster, name):
            raise QuorumLostError("it did not compare its rows with the other sites'")
        state.data_schema = members.state.data_schema
        return roster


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


def deliver(
    roster: Roster,
    sites: Sequence[str],
    weights: ArrayRecord,
    card: Card,
    summary: Summary,
    folder: RunFolder,
) -> None:
    """Send the model to `sites`, and strike those that took it out of `summary.undelivered`."""
    transport, present = roster.transport, [site for site in sites if site in roster.candidates]
    covered = set(card.scope["decision"].sites if "decision" in card.scope else ())
    messages: dict[str, Message] = {}
    # In place of the whole scope, each site is told whether the guarantees cover it.
    for is_covered in (True, False):
        sent = card.model_dump(mode="json", exclude=Delivery.NOT_SENT)
        request = Delivery(card=sent | {"needs_site": not is_covered})
        group = [site for site in present if (site in covered) == is_covered]
        messages |= roster.address(group, summary.rounds, request, {ARRAYS: weights})
    failures, simulated = {}, {}
    for reply in transport.exchange(messages.values()):
        site = transport.names[reply.metadata.src_node_id]
        try:
            if text := read_answer(reply, Delivery.name).details.get(OWN_MODEL):
                simulated[site] = SiteModel.model_validate_json(str(text))
        except ValueError as error:
            failures[site] = str(error)
    for site, own in simulated.items():
        publish_own_metrics(own.summary, summary, site)
    if simulated:
        stored = SimulatedSites(sites=read_simulated_sites(folder.path) | simulated)
        write_atomically(folder.sites_path, stored.model_dump_json() + "\n")
    if failures:
        log.warning(
            "Some sites were not sent their model. %s Once they are back, the same command with "
            "--resume sends it to them.",
            list_reasons(failures),
        )
    if delivered := {site for site in summary.undelivered if site in sites} - failures.keys():
        summary.undelivered = [site for site in summary.undelivered if site not in delivered]
        folder.write_summary(summary)


def deliver_again(roster: Roster, folder: RunFolder) -> Summary:
    """Send a finished run's model to the sites that lack it, or to all if none is known to.

    It takes no quorum, since the other sites may have long gone.
    """
    folder.pending_config_path.unlink(missing_ok=True)
    summary, (weights, card) = folder.summary(), open_model(folder.model_path)
    config, state, schema = roster.config, roster.state, card.data_schema
    sites = summary.undelivered or sorted(summary.sites.keys() & state.sites.keys())
    log.info(
        "The run has finished, and keeps its results. Sending its model to %s.", listing(sites)
    )
    backbone = choose_backbone(config, schema)
    model = ServerModel(
        config,
        state.architecture or config.model.name,
        schema,
        None,
        None,
        bool(state.frozen_hash),
        backbone,
        card.given,
    )
    module = model.network.module
    module.load_state_dict({name: weights[name] for name in module.state_dict()})
    roster.transport.attachments.update(model.attachments())
    roster.update_plan()
    deliver(roster, sites, to_record(model.network.arrays()), card, summary, folder)
    return summary

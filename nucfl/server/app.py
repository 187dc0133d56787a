"""One run from start to end: agree on the data, learn, finish, and deliver."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from nucfl import __version__
from nucfl.config.sections import AUTO, Config
from nucfl.core import Request
from nucfl.data.dataset import UNLIMITED, Dataset, Limited
from nucfl.data.dictionary.names import for_model
from nucfl.data.dictionary.sites import check_server_file
from nucfl.errors import DivergedError, InputError, QuorumLostError, RunError
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.runs.checkpoint import ServerState, load_checkpoint
from nucfl.runs.cohort import Cohort
from nucfl.runs.events import Event, HistoryWriter, Listener, RoundEvaluated
from nucfl.runs.folder import RunFolder, check_resumable
from nucfl.runs.model import Card, save_model
from nucfl.runs.records import PrivacyStatement, Summary
from nucfl.runtime.files import write_atomically
from nucfl.server.aggregator import Aggregator
from nucfl.server.delivery import deliver, deliver_again
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation
from nucfl.server.finish import finish
from nucfl.server.learner import Learner
from nucfl.server.model import read_holdout, start_model
from nucfl.server.outliers import compare_descriptions
from nucfl.server.roster import Disclose, Roster
from nucfl.server.run import Analysis, Run
from nucfl.server.scaling import scale_inputs
from nucfl.server.screening import Screening
from nucfl.tasks import task_of
from nucfl.tasks.identity import identify

log = logging.getLogger("nucfl")
_ADVICE = {DivergedError: " Lower training.lr.", QuorumLostError: " Continue with --resume."}


@dataclass(frozen=True)
class Study:
    """A checked config, and the parts that it chooses. `nucfl.study` puts one together."""

    config: Config
    name: Callable[[ServerState], str]  # the hash by which its sites approve it
    values: dict[str, Any]  # as config.toml holds them
    fixed: dict[str, Any]  # the keys that a resume must keep
    changed: Sequence[str]  # the keys that differ from those of the folder's finished results
    choose_model: Callable[[SiteFederation, bool], str]  # with a holdout file on the server, or not
    learners: Callable[[str], Sequence[Learner[Any]]]  # of that model
    analysis: Analysis
    screening: Screening
    describe_cohort: Callable[[SiteFederation, Mapping[str, Roster], Summary], Cohort]
    disclose: Disclose
    state_privacy: Callable[[ServerState, bool], PrivacyStatement]  # of a simulation, or not
    floor: int  # the fewest people that a figure in the run's folder may describe


@dataclass(frozen=True)
class Started:
    """What an engine gives to a run."""

    aggregator: Aggregator  # over its transport to the sites
    test: Dataset | None = None  # the server's own test set
    notes: Sequence[str] = ()  # about the files that the engine read
    real_sites: bool = False  # they bring their own data, whatever the config says
    limited: Limited = UNLIMITED  # what data.limit left out of a source that was cut into sites
    list_splits: Callable[[ServerState], str] | None = None  # a simulation's splits.csv
    device: str | None = None  # the engine's choice, where training.device leaves it one


def coordinate(study: Study, started: Started, folder: RunFolder, on_event: Listener) -> Summary:
    """Run the study in a folder that the caller has opened, from its checkpoint if it has one."""
    config, transport = study.config, started.aggregator.transport
    state = _restore_state(study, folder, server_evaluates=started.test is not None)
    for note in started.notes:
        state.note(note)
    started.aggregator.follow(state.sites)
    roster = Roster(transport, config, state, study.disclose)
    external = ExternalSites(roster, study.screening)
    if _keeps_results(study, state, folder):
        return deliver_again(roster, folder)
    if not transport.is_simulated:
        log.info("The sites know this study as %s.", study.name(state))
    run = _start(study, started, folder, roster, external)
    history = HistoryWriter(folder, state.latest_records)

    def emit(event: Event) -> None:
        history(event)
        on_event(event)

    model, options = run.model, for_model(config.read_options())
    schema = model.schema.for_model()
    card = Card(
        model=model.name, probe=state.probe, given=state.given, data_schema=schema, reading=options
    )
    try:
        summary, card = finish(run, external, card, study.learners(model.name), emit)
    except RunError as error:
        raise type(error)(f"{error} {_keep_unfinished(run, card, error)}") from error
    earlier = folder.summary() if folder.finished and not study.changed else summary
    standing = earlier if earlier.coverage - summary.coverage else summary
    if metrics := standing.last_round_metrics:
        emit(RoundEvaluated(state.round, metrics))
    if standing is not summary:
        log.warning("Fewer sites answered than before, so nothing is replaced.")
        return deliver_again(roster, folder)
    summary.cohort = study.describe_cohort(run.federation, external.present, summary)
    summary.privacy = study.state_privacy(state, transport.is_simulated)
    card = identify(card, model.network.state_dict(), study.name(state))
    summary.identity, summary.software = card.identity, _list_versions()
    with folder.replacing_results(summary, study.values) as staged:
        save_model(staged.model_path, model.network.state_dict(), card)
        if started.list_splits and folder.may_write_splits():
            write_atomically(staged.splits_path, started.list_splits(state))
    deliver(roster, summary.undelivered, model.record, card, summary, folder)
    for name, own_roster in external.present.items():
        deliver(own_roster, [name], model.record, card, summary, folder)
    return summary


def _list_versions() -> dict[str, str]:
    return {"nucfl": __version__, "Flower": version("flwr"), "PyTorch": version("torch")}


def _restore_state(study: Study, folder: RunFolder, server_evaluates: bool) -> ServerState:
    if not folder.checkpoint_path.exists():
        return ServerState(fixed=study.fixed, server_evaluates=server_evaluates)
    state = load_checkpoint(folder.checkpoint_path)
    # An earlier release chose its best round on the rows that [decision] reserves, and fixed that.
    check_resumable(state.fixed, study.config.decision.as_fixed | study.fixed)
    if state.probe:
        state.probe.check(study.config.model.name)
    if state.server_evaluates != server_evaluates and study.config.data.test:
        raise InputError(
            "A resume cannot add or remove the server's test set, because that changes which "
            "rows the sites train on. Start a new run."
        )
    return state


def _keeps_results(study: Study, state: ServerState, folder: RunFolder) -> bool:
    """Whether this resumes a finished run whose results stand, so that only delivery is left."""
    if folder.finished and not study.analysis.is_repeatable:
        if study.changed:
            raise InputError(
                f"{study.changed[0]} cannot change, because this private run has finished, and "
                f"its budget allows no second set of results. They stay in {folder.path}. "
                "Start a new run."
            )
        return True
    is_unchanged = folder.finished and not study.changed
    if is_unchanged and (folder.summary().undelivered or state.round > study.config.rounds):
        return True
    if state.round > study.config.rounds:
        raise InputError(
            f"rounds is {study.config.rounds}, but {folder.path} has already finished "
            f"{state.round}."
        )
    return False


def _start(
    study: Study, started: Started, folder: RunFolder, roster: Roster, external: ExternalSites
) -> Run:
    """Agree on the schema, build the model, and refuse what cannot work before saving anything."""
    config, state = study.config, roster.state
    for learner in study.learners(config.model.name):
        learner.prepare(state)
    backbone = choose_backbone(config, state.data_schema)
    holdout = read_holdout(config, started.test, backbone)
    descriptions = roster.gather(backbone.digest if backbone else None)
    federation = SiteFederation(started.aggregator, roster, state, floor=study.floor)
    task_of(federation.schema).check(config)
    for rows in filter(None, (started.test, holdout)):
        for mend in check_server_file(rows, federation.schema, config.read_options()):
            state.note(mend.about(rows.origin))
    if not state.model:
        for warning in compare_descriptions(descriptions):
            state.note(warning)
        files = [started.test if config.data.test_source else None, holdout]
        schemas = {name: own.data_schema for name, own in descriptions.items()}
        study.screening.begin(federation, schemas, [rows for rows in files if rows])
    external.check()
    if (outcome := federation.schema.outcome) and not outcome.is_settled:
        settled = task_of(federation.schema).settle(federation, config, federation.schema)
        state.data_schema = federation.schema.model_copy(update={"outcome": settled})
    roster.update_plan()
    scaling = None if state.is_scaled else study.analysis.scaling(federation.schema)
    # Exact sums decide how many inputs the model has. Noised ones cost budget, so they come last.
    if scaling and scaling.is_exact:
        scale_inputs(federation, scaling)
    if config.model.name == AUTO and not state.architecture:
        state.architecture = study.choose_model(federation, holdout is not None)
    training = config.training.model_copy(
        update={"device": started.device or config.training.device}
    )
    model = start_model(
        config.model_copy(update={"training": training}),
        state,
        folder,
        started.test,
        holdout,
        backbone,
    )
    federation = replace(federation, model=model)
    run = Run(config, folder, state, model, federation, study.analysis, study.screening)
    for learner in study.learners(model.name):
        if not state.model:
            learner.initialise(model)
        _check_consent(learner.needs(run), run.federation)
    study.analysis.check(run)

    folder.write_config(study.values)
    model.save_first(state, folder)
    roster.transport.attachments.update(model.attachments())
    roster.update_plan()
    study.analysis.begin(run)
    if scaling and not state.is_scaled:
        scale_inputs(run.federation, scaling)
        model.use_schema(federation.schema)
    return run


def _check_consent(needs: Mapping[str, Sequence[type[Request]]], sites: SiteFederation) -> None:
    fewest = sites.aggregator.min_cohort
    for method, requests in needs.items():
        for request in (r for r in requests if len(sites.roster.consenting(r)) < fewest):
            who = "no site consents" if fewest == 1 else f"fewer than {fewest} sites consent"
            raise InputError(
                f"{method} needs {request.wording}, which {who} to send. Choose another "
                f'method, set data.share = "{request.share}", or start the sites with --share '
                f"{request.share}."
            )


def _keep_unfinished(run: Run, card: Card, error: RunError) -> str:
    """Save the last good model where `predict` will not take it, and say what the folder holds."""
    folder, advice = run.folder, _ADVICE.get(type(error), "")
    if folder.finished:
        return f"The results in {folder.path} are as they were.{advice}"
    run.model.network.load(run.state.model)
    card = card.model_copy(update={"is_finished": False})
    save_model(folder.unfinished_path, run.model.network.state_dict(), card)
    return (
        f"The checkpoint of round {run.state.round} is in {folder.path}, with its uncalibrated "
        f"weights as {folder.unfinished_path.name}.{advice}"
    )

"""One experiment from start to end, over any Flower Grid."""

from collections.abc import Sequence

from nucfl.backbones.chosen import choose_backbone
from nucfl.calibration.choice import choose_base_loss
from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.query import UnansweredError
from nucfl.calibration.statistics.loss import HoldoutLoss
from nucfl.config.functions import is_local
from nucfl.config.plugins import is_custom
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.schema import Schema
from nucfl.errors import DivergedError, InputError, QuorumLostError, RunError
from nucfl.models.network import hash_arrays
from nucfl.models.probe import probe_model
from nucfl.models.trial import try_model
from nucfl.protocol.records import FROZEN, from_record, to_record
from nucfl.runs.checkpoint import (
    ServerState,
    load_checkpoint,
    load_frozen,
    save_checkpoint,
    save_frozen,
)
from nucfl.runs.events import Event, Listener
from nucfl.runs.folder import RunFolder
from nucfl.runs.history import HistoryWriter
from nucfl.runs.model import Card, save_model
from nucfl.runs.records import Summary
from nucfl.server.delivery import deliver_late, only_delivery_is_left
from nucfl.server.evaluation import check_evaluation
from nucfl.server.experiment import KEEP_BEST, keeps_best_by_sites, resolve_values
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation
from nucfl.server.finish import finish
from nucfl.server.masked.start import Masking
from nucfl.server.model import ServerModel, read_holdout
from nucfl.server.private import check_private_run, scale_inputs
from nucfl.server.resume import check_resumable, fixed_keys
from nucfl.server.roster import Roster
from nucfl.server.rounds import Rounds
from nucfl.server.transport import Transport
from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.algorithms import choose_algorithm

_ADVICE = {DivergedError: " Lower training.lr.", QuorumLostError: " Continue with --resume."}


def coordinate(
    transport: Transport,
    config: Config,
    folder: RunFolder,
    test: Dataset | None,
    on_event: Listener,
    notes: Sequence[str] = (),
) -> Summary:
    """Run the experiment in a folder that the caller has opened, from its checkpoint if any."""
    state = _restore_state(config, folder, server_evaluates=test is not None)
    for note in notes:
        state.note(note)
    external = ExternalSites(transport, config, state)
    if only_delivery_is_left(config, folder):
        return deliver_late(transport, config, state, folder)
    backbone = choose_backbone(config, state.data_schema)
    holdout = read_holdout(config, test, backbone)
    roster = Roster(transport, config, state, backbone.digest if backbone else None)
    masking = Masking(transport, config, folder) if config.privacy.secure_aggregation else None
    schema = roster.gather()
    if masking and not state.model:
        schema = masking.sum_scaling(roster, state)
    check_evaluation(config, schema.classes)
    external.check(roster.backbone_hash)
    shape = (backbone.located.load().width,) if backbone else schema.encoded_shape
    freezes = (
        bool(state.frozen_hash) if state.model else _try_custom_code(config, schema, shape, state)
    )
    model = ServerModel(config, schema, test, holdout, freezes, backbone)
    algorithm = choose_algorithm(config.strategy)
    algorithm.check_model(model.network)
    _check_consent(config, algorithm, roster, masking.min_cohort if masking else 1)
    if config.privacy.epsilon:
        check_private_run(config, model, state)
    folder.write_config(resolve_values(config, transport.real_sites))
    _load_or_save_model(model, state, folder, freezes)
    transport.attachments[FROZEN] = to_record(model.network.frozen_arrays())
    roster.update_plan()

    history = HistoryWriter(folder, state.latest_records)

    def emit(event: Event) -> None:
        history(event)
        on_event(event)

    federation = (masking.make_federation if masking else SiteFederation)(
        transport, roster, model, state
    )
    if config.privacy.epsilon:
        scale_inputs(federation)
    rounds = Rounds(config, algorithm, federation, folder, emit)
    card = Card(
        model=config.model.name,
        probe=state.probe,
        data_schema=model.schema,
        reading=config.data.reading(),
    )
    try:
        while state.round < config.rounds:
            rounds.run_round()
        if state.best:
            model.adopt(to_record(state.best_model))
        try:
            algorithm.after_training(federation, model.network, config.seed)
        except UnansweredError as cause:
            raise RunError(f"{config.strategy.name} cannot finish, because {cause}.") from cause
        model.adopt(to_record(model.network.arrays()))
        return finish(config, federation, external, card, folder, emit)
    except RunError as error:
        if folder.finished:
            raise type(error)(f"{error} The results in {folder.path} are as they were.") from error
        model.network.load(state.model)
        save_model(folder.model_path, model.network.state_dict(), card)
        raise type(error)(
            f"{error} The last good model (round {state.round}, uncalibrated) and its "
            f"checkpoint are in {folder.path}.{_ADVICE.get(type(error), '')}"
        ) from error


def _restore_state(config: Config, folder: RunFolder, server_evaluates: bool) -> ServerState:
    if not folder.checkpoint_path.exists():
        return ServerState(fixed=fixed_keys(config), server_evaluates=server_evaluates)
    state = load_checkpoint(folder.checkpoint_path)
    check_resumable(state.fixed, config)
    if state.probe:
        state.probe.check(config.model.name)
    if state.server_evaluates != server_evaluates and config.data.test:
        raise InputError(
            "A resume cannot add or remove the server's test set, because that changes which "
            "rows the sites train on. Start a new run."
        )
    if state.round > config.rounds:
        raise InputError(
            f"rounds is {config.rounds}, but {folder.path} has already finished {state.round}."
        )
    return state


def _try_custom_code(
    config: Config, schema: Schema, shape: tuple[int, ...], state: ServerState
) -> bool:
    """Refuse a user's model or loss that cannot work. Return whether its tensors can be frozen."""
    if not (is_custom(config.model.name) or is_custom(config.calibration.loss)):
        return True
    size = config.training.batch_size
    trial = try_model(
        config.model.name,
        shape,
        len(schema.classes),
        choose_base_loss(config.calibration),
        trains_on_one_row=any((site.examples - 1) % size == 0 for site in state.sites.values()),
        has_codes=bool(schema.codes),
    )
    for warning in trial.warnings:
        state.note(warning)
    if is_local(config.model.name):
        state.probe = probe_model(config.model.name, shape, len(schema.classes))
    return trial.can_freeze


def _check_consent(config: Config, algorithm: Algorithm, roster: Roster, fewest: int) -> None:
    """Refuse, before any training, a method whose statistics too few sites will send."""
    needs = {config.strategy.name: algorithm.queries}
    if penalty := PENALTIES.get(config.calibration.loss):
        needs[config.calibration.loss] = penalty.queries_in(config)
    if keeps_best_by_sites(config):
        needs[KEEP_BEST] = (HoldoutLoss,)
    for method, queries in needs.items():
        for query in (query for query in queries if len(roster.consenting(query)) < fewest):
            who = "no site consents" if fewest == 1 else f"fewer than {fewest} sites consent"
            raise InputError(
                f"{method} needs {query.wording}, which {who} to send. Choose another "
                f'method, set data.share = "{query.share}", or start the sites with --share '
                f"{query.share}."
            )


def _load_or_save_model(
    model: ServerModel, state: ServerState, folder: RunFolder, freezes: bool
) -> None:
    frozen = model.network.frozen_arrays()
    if state.model:
        if frozen:
            model.network.load(load_frozen(folder.frozen_path))
        model.adopt(to_record(state.model))
        return
    if frozen:
        save_frozen(folder.frozen_path, frozen)
    state.model, state.frozen_hash = (
        from_record(model.record),
        hash_arrays(frozen) if freezes else None,
    )
    save_checkpoint(folder.checkpoint_path, state)

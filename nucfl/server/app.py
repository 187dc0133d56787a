"""One experiment from start to end, over any Flower Grid."""

from collections.abc import Sequence

from nucfl.config.sections import Config
from nucfl.core.request import UnansweredError
from nucfl.data.dataset import Dataset
from nucfl.errors import DivergedError, QuorumLostError, RunError
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.protocol.records import FROZEN, to_record
from nucfl.runs.events import Event, Listener
from nucfl.runs.folder import RunFolder
from nucfl.runs.history import HistoryWriter
from nucfl.runs.model import Card, save_model
from nucfl.runs.records import Summary
from nucfl.server.delivery import deliver_late, only_delivery_is_left
from nucfl.server.experiment import resolve_values
from nucfl.server.external import ExternalSites
from nucfl.server.finish import finish
from nucfl.server.masked.start import Masked
from nucfl.server.model import ServerModel, read_holdout
from nucfl.server.private import Private
from nucfl.server.protection import Protection
from nucfl.server.roster import Roster
from nucfl.server.rounds import Rounds
from nucfl.server.start import check_consent, load_or_save_model, restore_state, try_custom_code
from nucfl.server.transport import Transport
from nucfl.strategies.algorithms import choose_algorithm
from nucfl.tasks import task_of

_ADVICE = {DivergedError: " Lower training.lr.", QuorumLostError: " Continue with --resume."}


class PrivateAndMasked(Private, Masked):
    """The two change different steps."""


def choose_protection(config: Config) -> type[Protection]:
    if config.privacy.epsilon:
        return PrivateAndMasked if config.privacy.secure_aggregation else Private
    return Masked if config.privacy.secure_aggregation else Protection


def coordinate(
    transport: Transport,
    config: Config,
    folder: RunFolder,
    test: Dataset | None,
    on_event: Listener,
    notes: Sequence[str] = (),
) -> Summary:
    """Run the experiment in a folder that the caller has opened, from its checkpoint if any."""
    state = restore_state(config, folder, server_evaluates=test is not None)
    for note in notes:
        state.note(note)
    external = ExternalSites(transport, config, state)
    if only_delivery_is_left(config, folder):
        return deliver_late(transport, config, state, folder)
    backbone = choose_backbone(config, state.data_schema)
    holdout = read_holdout(config, test, backbone)
    roster = Roster(transport, config, state, backbone.digest if backbone else None)
    protection = choose_protection(config)(transport, config, folder)
    schema = protection.agree_on_schema(roster, state)
    task_of(schema).check(config)
    external.check(roster.backbone_hash)
    shape = (backbone.located.load().width,) if backbone else schema.encoded_shape
    freezes = (
        bool(state.frozen_hash) if state.model else try_custom_code(config, schema, shape, state)
    )
    model = ServerModel(config, schema, test, holdout, freezes, backbone)
    algorithm = choose_algorithm(config.strategy)
    algorithm.check_model(model.network)
    check_consent(config, algorithm, roster, protection.min_cohort)
    protection.check(model, state)
    folder.write_config(resolve_values(config, transport.real_sites))
    load_or_save_model(model, state, folder, freezes)
    transport.attachments[FROZEN] = to_record(model.network.frozen_arrays())
    roster.update_plan()

    history = HistoryWriter(folder, state.latest_records)

    def emit(event: Event) -> None:
        history(event)
        on_event(event)

    federation = protection.make_federation(roster, model, state)
    protection.prepare(federation)
    rounds = Rounds(config, algorithm, federation, folder, emit)
    card = Card(
        model=config.model.name,
        probe=state.probe,
        data_schema=model.schema,
        reading=config.read_options(),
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
        return finish(protection, federation, external, card, folder, emit)
    except RunError as error:
        if folder.finished:
            raise type(error)(f"{error} The results in {folder.path} are as they were.") from error
        model.network.load(state.model)
        save_model(folder.model_path, model.network.state_dict(), card)
        raise type(error)(
            f"{error} The last good model (round {state.round}, uncalibrated) and its "
            f"checkpoint are in {folder.path}.{_ADVICE.get(type(error), '')}"
        ) from error

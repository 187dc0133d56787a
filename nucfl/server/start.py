"""Before the rounds: the checkpoint or the first model, and what is refused at the start."""

from nucfl.calibration.choice import choose_base_loss
from nucfl.calibration.penalties import PENALTIES
from nucfl.config.plugins import is_custom, is_local
from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError
from nucfl.evaluation.bins import HoldoutLoss
from nucfl.models.network import hash_arrays
from nucfl.models.probe import probe_model
from nucfl.models.trial import try_model
from nucfl.protocol.records import from_record, to_record
from nucfl.runs.checkpoint import (
    ServerState,
    load_checkpoint,
    load_frozen,
    save_checkpoint,
    save_frozen,
)
from nucfl.runs.folder import RunFolder
from nucfl.server.experiment import KEEP_BEST, keeps_best_by_sites
from nucfl.server.model import ServerModel
from nucfl.server.resume import check_resumable, fixed_keys
from nucfl.server.roster import Roster
from nucfl.strategies.algorithm import Algorithm


def restore_state(config: Config, folder: RunFolder, server_evaluates: bool) -> ServerState:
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


def try_custom_code(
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


def check_consent(config: Config, algorithm: Algorithm, roster: Roster, fewest: int) -> None:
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


def load_or_save_model(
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

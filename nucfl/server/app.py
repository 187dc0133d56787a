"""One experiment from start to end, over any Flower Grid."""

from collections.abc import Callable
from typing import Any

from nucfl.calibration.calibrator import Calibrator
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.errors import InputError, RunError
from nucfl.protocol.records import Arrays
from nucfl.runs.checkpoint import Progress, load_checkpoint
from nucfl.runs.folder import RunFolder
from nucfl.runs.history import Record
from nucfl.runs.model import Card, save_model
from nucfl.server.ccvr import check_ccvr, retrain_head
from nucfl.server.experiment import check_resumable, fixed_keys, resolved
from nucfl.server.model import ServerModel, read_holdout
from nucfl.server.posthoc import fit_posthoc
from nucfl.server.promises import make_promises
from nucfl.server.results import evaluate
from nucfl.server.rounds import Rounds
from nucfl.server.sites import Sites
from nucfl.server.transport import Transport
from nucfl.strategies.algorithms import chosen_algorithm
from nucfl.strategies.algorithms.ccvr import CCVR

_PROMISES = ("max_error", "accept_threshold", "coverage", "set_threshold")


def coordinate(
    transport: Transport,
    config: Config,
    folder: RunFolder,
    test: Dataset | None,
    resume: bool = False,
    on_round: Callable[[Record], object] | None = None,
) -> dict[str, Any]:
    """Run the experiment in a folder that the caller has opened, and return its summary."""
    progress = Progress(fixed=fixed_keys(config), server_evaluates=test is not None)
    saved, progress = _restore(config, folder, progress) if resume else ({}, progress)
    holdout = read_holdout(config, test)
    sites = Sites(transport, config, progress)
    sites.gather()
    assert progress.data_schema
    model = ServerModel(config, progress.data_schema, test, holdout)
    algorithm = chosen_algorithm(config.strategy)
    if isinstance(algorithm, CCVR):
        check_ccvr(sites, model)
    if config.calibration.loss == "global-dca" and not sites.willing("gap"):
        raise InputError(
            "global-dca steers by holdout statistics, which no site consents to send. "
            "Use another calibration.loss, or let a site share statistics."
        )
    rounds = Rounds(sites, model, folder, saved)
    del saved

    folder.write_config(resolved(config))
    card = Card(
        model=config.model.name, data_schema=progress.data_schema, reading=config.data.reading()
    )
    try:
        rounds.run(on_round)
        if isinstance(algorithm, CCVR):
            retrain_head(algorithm, sites, model)
    except RunError as error:
        if folder.finished:
            raise RunError(f"{error} The results in {folder.path} are as they were.") from error
        save_model(folder.model_path, model.network.state_dict(), card)
        mend = " Continue with --resume." if progress.round < config.rounds else ""
        mend = " Lower training.lr." if "diverged" in str(error) else mend
        raise RunError(
            f"{error} The last good model (round {progress.round}, uncalibrated) and its "
            f"checkpoint are in {folder.path}.{mend}"
        ) from error
    return _finish(sites, model, rounds, folder, card)


def _restore(config: Config, folder: RunFolder, fresh: Progress) -> tuple[Arrays, Progress]:
    saved, progress = load_checkpoint(folder.checkpoint_path)
    check_resumable(progress.fixed, config)
    if progress.server_evaluates != fresh.server_evaluates and config.data.test:
        raise InputError(
            "A resume cannot add or remove the server's test set, because that changes which "
            "rows the sites train on. Start a new run."
        )
    if progress.round > config.rounds:
        raise InputError(
            f"rounds is {config.rounds}, but {folder.path} has already finished {progress.round}."
        )
    return saved, progress


def _finish(
    sites: Sites, model: ServerModel, rounds: Rounds, folder: RunFolder, card: Card
) -> dict[str, Any]:
    fit = fit_posthoc(sites, model)
    calibrator = fit.calibrator if fit else Calibrator.none()
    decision = make_promises(sites, model, calibrator)
    measured = evaluate(sites, model, fit, decision)
    if raw := measured["raw"]:
        last = rounds.history.latest[-1]
        last["metrics"] = {k: raw[k] for k in ("accuracy", "ece", "sce", "nll", "brier")}
        last["metrics"] |= {"confidence": raw["confidence"], "count": raw["count"]}
        rounds.history.write()

    fitted = {
        "calibrator_method": calibrator.method,
        "calibrator_values": {name: value.tolist() for name, value in calibrator.values.items()},
        **{key: decision[key] for key in _PROMISES if decision},
    }
    folder.reopen()
    save_model(folder.model_path, model.network.state_dict(), card.model_copy(update=fitted))
    folder.write_summary(
        {
            "rounds": sites.progress.round,
            "classes": card.data_schema.classes,
            "mean_beta": rounds.history.mean_beta(),
            **measured,
            "notes": sites.progress.notes,
        }
    )
    return folder.summary()

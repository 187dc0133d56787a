"""From a file and `--set` flags to a checked config, and what a resume may change in it."""

import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from nucfl.calibration.objective import loss_settings
from nucfl.calibration.penalties import PENALTIES
from nucfl.calibration.posthoc import check_posthoc
from nucfl.config.data import DEFAULT_CLIENTS
from nucfl.config.outcomes import check_algorithm
from nucfl.config.plugins import is_local, look_up
from nucfl.config.policy import SERVER_ONLY, flatten, plan_settings
from nucfl.config.sections import (
    BUILT_IN_MODELS,
    SITE_SOURCES,
    Config,
    Decision,
    check_backbone,
    choose_rates,
)
from nucfl.config.settings import validate
from nucfl.config.values import anchor_paths, merge_config, nest_keys, parse_assignments, read_toml
from nucfl.errors import InputError
from nucfl.privacy.limits import check_limits
from nucfl.privacy.rules import budgeted_keys, check_privacy, with_real_defaults
from nucfl.runs.folder import RunFolder, check_resumable
from nucfl.runs.migrations import migrate_config
from nucfl.strategies.algorithms import choose_algorithm

Source = str | PathLike[str] | Mapping[str, Any] | Config | None
_PARTITIONING = {"source", "emnist_split", "clients", "partition", "alpha"}


def load_config(source: Source = None, assignments: Sequence[str] = ()) -> Config:
    return check_config(read_values(source, assignments))


def load_real_config(source: Source = None, assignments: Sequence[str] = ()) -> Config:
    """A new study for real sites, which have defaults and limits of their own."""
    config = check_config(with_real_defaults(read_values(source, assignments)))
    check_limits(config, choose_algorithm(config.strategy))
    return config


def read_values(source: Source, assignments: Sequence[str]) -> dict[str, Any]:
    if isinstance(source, Config):
        values = anchor_paths(resolve_values(source), Path.cwd())
        if "keep" not in source.training.model_fields_set:  # only a default gives way
            del values["training"]["keep"]
    elif source is None or isinstance(source, Mapping):
        values = anchor_paths(nest_keys(source or {}), Path.cwd())
    else:
        values = anchor_paths(read_toml(Path(source)), Path(source).parent)
        # Last on the path, so that a `module:name` beside the file is found but shadows nothing.
        if (folder := str(Path(source).parent.absolute())) not in sys.path:
            sys.path.append(folder)
    return merge_config(values, anchor_paths(parse_assignments(assignments), Path.cwd()))


def check_config(values: Mapping[str, Any]) -> Config:
    """Every rule that a config can be held to before the data is known."""
    config = validate(Config, _with_source(values))
    config = choose_rates(check_backbone(config))
    look_up("model.name", config.model.name, dict.fromkeys(BUILT_IN_MODELS))
    algorithm = choose_algorithm(config.strategy)
    loss_settings(config.calibration)
    check_algorithm(config, reads_classes=algorithm.needs_class_counts or bool(algorithm.queries))
    if algorithm.needs_sgd and config.training.optimizer != "sgd":
        raise InputError(
            f"{config.strategy.name} works out each site's mean gradient from the steps of SGD, "
            f"which {config.training.optimizer} rescales. Use sgd, or fedavg, fedprox or fedadam."
        )
    if not config.data.holdout and (users := holdout_users(config)):
        raise InputError(f"{users[0]} rests on the sites' holdouts: set data.holdout above 0.")
    check_posthoc(config.posthoc)
    check_privacy(config, algorithm, chose_loss="loss" in values.get("calibration", {}))
    return config


def _with_source(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the defaults that model.source gives. A study that has them all needs no file."""
    if not (isinstance(model := values.get("model"), Mapping) and model.get("source")):
        return values
    # The other sections may need those defaults, as decision.sensitivity needs a positive class.
    config = validate(Config, {key: values[key] for key in ("model", "data") if key in values})
    if config.model.source_hash and not Path(str(config.model.source)).exists():
        return values
    from nucfl.learners.given.source import fill_from_source  # late, because it imports PyTorch

    return fill_from_source(values, config)


def holdout_users(config: Config) -> list[str]:
    """The choices that read the sites' holdouts while training goes on."""
    users = [config.calibration.loss] * _is_steered(config)
    has_file = config.posthoc.method != "none" and config.posthoc.source not in SITE_SOURCES
    return users + ['training.keep = "best"'] * (config.training.keep == "best" and not has_file)


def _is_steered(config: Config) -> bool:
    loss = config.calibration.loss
    return loss in PENALTIES and bool(PENALTIES[loss].queries)


def resolve_values(config: Config, real_sites: bool = False) -> dict[str, Any]:
    """Every value, the chosen methods' own defaults included, as config.toml holds them."""
    values = config.model_dump(exclude_none=True)
    values["strategy"].update(choose_algorithm(config.strategy).model_dump(exclude_none=True))
    values["calibration"].update(loss_settings(config.calibration))
    if config.data.site_column:
        values["data"]["partition"] = "natural"
    if config.data.sites:
        del values["data"]["source"]
    elif config.data.clients is None and values["data"]["partition"] != "natural":
        values["data"]["clients"] = DEFAULT_CLIENTS
    if real_sites:  # or the report and trackers would say that the run trained on the digits
        for key in _PARTITIONING - config.data.model_fields_set:
            values["data"].pop(key, None)
    # As JSON, so that a tuple equals the list that it is stored as.
    return dict(to_jsonable_python(values))


def flatten_config(config: Config) -> dict[str, Any]:
    """Values by `section.key`, so that writing out a default is no change."""
    values = flatten(merge_config(config.model_dump(), resolve_values(config)))
    # Real sites' default was filled in when the run began, so one that is still unset is off.
    return values | {"privacy.secure_aggregation": values["privacy.secure_aggregation"] or False}


def planned_config(config: Config, server_evaluates: bool | None = None) -> Config:
    """The config as a site gets it. By default the server evaluates if it names a test set."""
    has_test_set = bool(config.data.test_source) if server_evaluates is None else server_evaluates
    return Config.model_validate(plan_settings(config, has_test_set))


def study_terms(planned: Config) -> dict[str, Any]:
    """What an operator approves: every resolved value that could change what leaves a site."""
    unsent = {f"{section}.{key}" for section, keys in SERVER_ONLY.items() for key in keys}
    terms = to_jsonable_python(flatten_config(planned))
    # A backbone's path differs between machines, and --allow decides which a site accepts.
    terms |= {"model.backbone": bool(planned.model.backbone), "training.device": None}
    return {key: value for key, value in terms.items() if key not in unsent and value is not None}


# These change no result. The sites' descriptions vouch for moved files.
_PATHS = ("data.source", "data.sites", "model.source")
_HARMLESS = ("strategy.timeout", "strategy.min_clients", "training.device", *_PATHS)
# These leave the finished rounds as they were.
_AFTER_TRAINING = ("posthoc.", "evaluation.", "decision.", "data.test_source", "data.share")
_MAY_CHANGE = ("rounds", *_HARMLESS, *_AFTER_TRAINING)


def config_for_resume(folder: Path, source: Source, assignments: Sequence[str] = ()) -> Config:
    """The run's own config, with the changes asked for."""
    run = RunFolder(folder)
    run.check(resume=True)
    before, changes = migrate_config(run.values_to_resume()), read_values(source, assignments)
    for section, key in (("strategy", "name"), ("calibration", "loss"), ("evaluation", "folds")):
        asked = changes.get(section)
        if isinstance(asked, Mapping) and key in asked:  # before the keys that it rules out
            name = f"{section}.{key}"
            check_resumable({name: before[section].get(key)}, {name: asked[key]})
    decision = Decision.giving_way(before.get("decision", {}), changes.get("decision"))
    config = check_config(merge_config(before | {"decision": decision}, changes))
    check_resumable(fixed_keys(validate(Config, before)), fixed_keys(config))
    return config


def fixed_keys(config: Config) -> dict[str, Any]:
    fixed = {k: v for k, v in flatten_config(config).items() if not k.startswith(_MAY_CHANGE)}
    if is_local(config.model.name):  # the name holds for one process, so its outputs are compared
        del fixed["model.name"]
    if config.model.source_hash:  # the prefix model.source would otherwise free it too
        fixed["model.source_hash"] = config.model.source_hash
    fixed["evaluation.external"] = sorted(config.evaluation.external)
    fixed["evaluation.folds"] = config.evaluation.folds
    if config.data.time:  # these two say what the event is, and what the model's outputs are
        fixed["evaluation.horizon"] = config.evaluation.horizon
        fixed["evaluation.positive"] = config.evaluation.positive
    if config.model.risk_column:  # the model's weights hold the class whose risk that is
        fixed["evaluation.positive"] = config.evaluation.positive
    # [decision] reserves rows that nothing may have been fitted to, as a steered penalty is.
    if _is_steered(config):
        fixed |= config.decision.as_fixed
    if config.training.schedule == "cosine":
        fixed["rounds"] = config.rounds
    budgeted = budgeted_keys(config)
    return fixed | {k: v for k, v in flatten_config(config).items() if k.startswith(budgeted)}


def changed_keys(config: Config, folder: RunFolder) -> list[str]:
    """The keys that would give other results than those that the folder holds, if it holds any."""
    if not folder.finished:
        return []
    before = flatten_config(validate(Config, migrate_config(folder.config_values())))
    # A resume has checked the model already, whose name may hold for one process only.
    harmless = {*_HARMLESS, "model.name"}
    return [
        k for k, now in flatten_config(config).items() if k not in harmless and before.get(k) != now
    ]

"""From a file and `--set` flags to a config whose methods exist and accept their settings."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import create_model

from nucfl.calibration.losses import LOSSES, PENALTIES
from nucfl.config.data import DEFAULT_CLIENTS
from nucfl.config.plugins import look_up
from nucfl.config.sections import BUILT_IN_MODELS, Calibration, Config
from nucfl.config.settings import Settings, validate
from nucfl.config.values import anchored, merged, nested, parse_assignments, read_toml
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder
from nucfl.strategies.algorithms import chosen_algorithm

Source = str | PathLike[str] | Mapping[str, Any] | Config | None
# These leave the finished rounds as they were. The sites' descriptions vouch for moved files.
_MAY_CHANGE_ON_RESUME = (
    "rounds",
    "posthoc.",
    "evaluation.",
    "decision.",
    "strategy.timeout",
    "strategy.min_clients",
    "training.device",
    "data.source",
    "data.sites",
    "data.test_source",
    "data.share",
)


def load_config(source: Source = None, assignments: Sequence[str] = ()) -> Config:
    return _checked(_values(source, assignments))


def config_for_resume(folder: Path, source: Source, assignments: Sequence[str] = ()) -> Config:
    """The run's own config, with the changes asked for."""
    run = RunFolder(folder)
    run.check(resume=True)
    before, changes = run.config_values(), _values(source, assignments)
    for section, key in (("strategy", "name"), ("calibration", "loss")):
        asked = changes.get(section)
        if isinstance(asked, Mapping) and asked.get(key) not in (None, before[section][key]):
            raise _cannot_change(f"{section}.{key}", before[section][key], asked[key])
    config = _checked(merged(before, changes))
    check_resumable(fixed_keys(validate(Config, before)), config)
    return config


def check_resumable(fixed: Mapping[str, Any], config: Config) -> None:
    now = fixed_keys(config)
    for key, before in fixed.items():
        if now.get(key) != before:
            raise _cannot_change(key, before, now.get(key))


def resolved(config: Config) -> dict[str, Any]:
    """Every value, the chosen methods' own defaults included, as config.toml holds them."""
    values = config.model_dump(exclude_none=True)
    values["strategy"].update(chosen_algorithm(config.strategy).model_dump(exclude_none=True))
    values["calibration"].update(_loss_settings(config.calibration))
    if config.data.site_column:
        values["data"]["partition"] = "natural"
    if config.data.sites:
        del values["data"]["source"]
    elif config.data.clients is None and values["data"]["partition"] != "natural":
        values["data"]["clients"] = DEFAULT_CLIENTS
    return values


def base_loss(calibration: Calibration) -> Callable[..., Any] | None:
    """What stands in for cross-entropy, if anything does."""
    if calibration.loss == "none" or calibration.loss in PENALTIES:
        return None
    return partial(_loss(calibration), **_loss_settings(calibration))


def _values(source: Source, assignments: Sequence[str]) -> dict[str, Any]:
    if isinstance(source, Config):
        values = anchored(resolved(source), Path.cwd())
    elif source is None or isinstance(source, Mapping):
        values = anchored(nested(source or {}), Path.cwd())
    else:
        values = anchored(read_toml(Path(source)), Path(source).parent)
        # Last, so that a `module:name` beside the file is found and yet shadows nothing.
        if (folder := str(Path(source).parent.absolute())) not in sys.path:
            sys.path.append(folder)
    return merged(values, anchored(parse_assignments(assignments), Path.cwd()))


def _checked(values: Mapping[str, Any]) -> Config:
    config = validate(Config, values)
    look_up("model.name", config.model.name, dict.fromkeys(BUILT_IN_MODELS))
    chosen_algorithm(config.strategy)
    _loss_settings(config.calibration)
    return config


def _loss(calibration: Calibration) -> Callable[..., Any]:
    loss: Callable[..., Any] = look_up("calibration.loss", calibration.loss, LOSSES | PENALTIES)
    if not callable(loss):
        raise InputError(f"calibration.loss: {calibration.loss} must be a function.")
    return loss


def _loss_settings(calibration: Calibration) -> dict[str, Any]:
    """A loss's keyword-only arguments are its keys."""
    loss = _loss(calibration)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(loss).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            # The other arguments' types may exist for the type checker only.
            hints = typing.get_type_hints(loss, localns={"Tensor": Any}, include_extras=True)
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (hints.get(name, Any), default)
    if not fields and not calibration.own_settings:
        return {}
    model = create_model("Loss", __base__=Settings, **fields)
    settings = validate(model, calibration.own_settings, "calibration", Calibration.model_fields)
    return settings.model_dump(exclude_none=True)


def every_key(config: Config) -> dict[str, Any]:
    """Values by `section.key`, so that writing out a default is no change."""
    keys: dict[str, Any] = {}
    for name, value in merged(config.model_dump(), resolved(config)).items():
        in_section = isinstance(value, dict)
        keys |= {f"{name}.{k}": v for k, v in value.items()} if in_section else {name: value}
    return keys


def fixed_keys(config: Config) -> dict[str, Any]:
    fixed = {k: v for k, v in every_key(config).items() if not k.startswith(_MAY_CHANGE_ON_RESUME)}
    if config.calibration.loss == "global-dca":  # it decides which held-out rows steer
        fixed["[decision], under global-dca,"] = "set" if config.decision.wanted else "absent"
    return fixed


def _cannot_change(key: str, old: object, new: object) -> InputError:
    return InputError(
        f"{key} was {old!r} in this run, and cannot become {new!r} on a resume. Start a new run."
    )

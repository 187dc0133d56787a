"""What a resume may change."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nucfl.config.plugins import is_local
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.config.values import merge_config
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder
from nucfl.server.experiment import Source, check_config, flatten_config, holdout_users, read_values

# These leave the finished rounds as they were. The sites' descriptions vouch for moved files.
_MAY_CHANGE = (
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
# A private run has shared its budget out by these.
_BUDGETED = ("rounds", "posthoc.", "evaluation.", "decision.")


def config_for_resume(folder: Path, source: Source, assignments: Sequence[str] = ()) -> Config:
    """The run's own config, with the changes asked for."""
    run = RunFolder(folder)
    run.check(resume=True)
    before, changes = run.config_values(), read_values(source, assignments)
    before.setdefault("posthoc", {}).setdefault("shrink", False)  # a run from before that key
    for section, key in (("strategy", "name"), ("calibration", "loss")):
        asked = changes.get(section)
        if isinstance(asked, Mapping) and asked.get(key) not in (None, before[section][key]):
            raise _cannot_change(f"{section}.{key}", before[section][key], asked[key])
    config = check_config(merge_config(before, changes))
    check_resumable(fixed_keys(validate(Config, before)), config)
    return config


def check_resumable(fixed: Mapping[str, Any], config: Config) -> None:
    now = fixed_keys(config)
    for key, before in fixed.items():
        if now.get(key) != before:
            raise _cannot_change(key, before, now.get(key))


def fixed_keys(config: Config) -> dict[str, Any]:
    fixed = {k: v for k, v in flatten_config(config).items() if not k.startswith(_MAY_CHANGE)}
    if is_local(config.model.name):  # its name holds for one process, so its probe vouches for it
        del fixed["model.name"]
    fixed["evaluation.external"] = sorted(config.evaluation.external)
    # [decision] reserves rows that nothing may have been fitted to, as a penalty or a round may be.
    if holdout_users(config) or config.training.keep == "best":
        fixed["decision"] = "set" if config.decision.wanted else "absent"
    if config.training.schedule == "cosine":
        fixed["rounds"] = config.rounds
    if config.privacy.epsilon:
        fixed |= {k: v for k, v in flatten_config(config).items() if k.startswith(_BUDGETED)}
    return fixed


def _cannot_change(key: str, old: object, new: object) -> InputError:
    return InputError(
        f"{key} was {old!r} in this run, and cannot become {new!r} on a resume. Start a new run."
    )

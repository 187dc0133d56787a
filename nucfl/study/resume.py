"""What a resume may change."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nucfl.config.plugins import is_local
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.config.values import merge_config
from nucfl.privacy.rules import budgeted_keys
from nucfl.runs.folder import RunFolder, check_resumable
from nucfl.runs.migrations import migrate_config
from nucfl.study.config import Source, check_config, flatten_config, holdout_users, read_values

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


def config_for_resume(folder: Path, source: Source, assignments: Sequence[str] = ()) -> Config:
    """The run's own config, with the changes asked for."""
    run = RunFolder(folder)
    run.check(resume=True)
    before, changes = migrate_config(run.values_to_resume()), read_values(source, assignments)
    for section, key in (("strategy", "name"), ("calibration", "loss")):
        asked = changes.get(section)
        if isinstance(asked, Mapping) and key in asked:  # before the old method's keys are refused
            name = f"{section}.{key}"
            check_resumable({name: before[section][key]}, {name: asked[key]})
    config = check_config(merge_config(before, changes))
    check_resumable(fixed_keys(validate(Config, before)), fixed_keys(config))
    return config


def fixed_keys(config: Config) -> dict[str, Any]:
    fixed = {k: v for k, v in flatten_config(config).items() if not k.startswith(_MAY_CHANGE)}
    if is_local(config.model.name):  # the name holds for one process, so its outputs are compared
        del fixed["model.name"]
    fixed["evaluation.external"] = sorted(config.evaluation.external)
    # [decision] reserves rows that nothing may have been fitted to, as a penalty or a round may be.
    if holdout_users(config) or config.training.keep == "best":
        fixed["decision"] = "set" if config.decision.wanted else "absent"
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
    harmless = ("strategy.timeout", "strategy.min_clients", "training.device", "model.name")
    return [
        k for k, now in flatten_config(config).items() if k not in harmless and before.get(k) != now
    ]

"""A sweep file, checked whole and expanded into cells, and the folders of each cell's runs."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from nucfl.calibration.penalties import PENALTIES
from nucfl.config.sections import Config, Posthoc
from nucfl.config.settings import Settings, validate
from nucfl.config.values import anchor_paths, merge_config, nest_keys, parse_assignments, read_toml
from nucfl.errors import InputError, listing, suggestion
from nucfl.report.csv_tables import file_name
from nucfl.runs.folder import RunFolder
from nucfl.runs.migrations import migrate_sweep_config, with_earlier_defaults
from nucfl.runtime.files import check_format, parse_json, write_atomically
from nucfl.study.config import flatten_config, load_config

FORMAT = 1
# A sweep may move to another machine half way.
_FREE_KEYS = ("training.device", "strategy.timeout")
_SHRINK = "posthoc.shrink"
Values = dict[str, Any]
_WEIGHT_FROM = "weight_from"
_ONLY = "only"
_ROLE = "role"
# "member" is measured with the federation's model, and "own" with the site's correction of it.
Role = Literal["member", "own", "alone", "external"]


class _SweepFile(Settings):
    seeds: list[Annotated[int, Field(ge=0, strict=True)]] = Field([0], min_length=1)
    sites: list[str] = Field(default_factory=list)
    base: Values = Field(default_factory=dict)
    settings: dict[str, Values] = Field(default_factory=dict)
    grid: Values = Field(default_factory=dict)
    methods: dict[str, Values] = Field(min_length=1)
    posthoc: dict[str, Values] = Field(default_factory=dict)


@dataclass(frozen=True)
class Cell:
    """One training run, and the post-hoc variants fitted on its model."""

    setting: str
    method: str
    seed: int
    trained: Config
    variants: Mapping[str, Config]
    weight_from: str | None
    site: str | None = None  # where it is measured, if not over the whole federation
    role: Role = "member"

    @property
    def key(self) -> tuple[str, str, int]:
        return self.setting, self.method, self.seed

    def __str__(self) -> str:
        return " | ".join(filter(None, [self.setting, self.method, f"seed {self.seed}"]))

    def with_weight(self, weight: float) -> Self:
        def set_weight(config: Config) -> Config:
            calibration = config.calibration.model_copy(update={"weight": weight})
            return config.model_copy(update={"calibration": calibration})

        variants = {name: set_weight(config) for name, config in self.variants.items()}
        return replace(self, trained=set_weight(self.trained), variants=variants, weight_from=None)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Values:
    """Turn nested tables into dotted keys."""
    flat: Values = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def read_sweep(path: Path, assignments: Sequence[str] = (), is_older: bool = False) -> list[Cell]:
    """Return every cell, a seed at a time, so that a sweep cut short still fills each table."""
    values = read_toml(path)
    forced = anchor_paths(parse_assignments(assignments), Path.cwd())
    if "seeds" in forced:
        seeds = forced.pop("seeds")
        values["seeds"] = seeds if isinstance(seeds, list) else [seeds]
    try:
        sweep = validate(_SweepFile, values)
        _check_names(sweep, forced)
        settings = list(_settings(sweep, forced))
        cells = [
            _cell(sweep, path.parent, setting, changes, method, seed, forced, site, is_older)
            for seed in sweep.seeds
            for setting, changes in settings
            for site in [*sweep.sites] or (None,)
            for method in sweep.methods
        ]
        _check_borrowed_weights(cells)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return cells


def _check_borrowed_weights(cells: list[Cell]) -> None:
    losses = {(cell.setting, cell.method): cell.trained.calibration.loss for cell in cells}
    for cell in cells:
        if cell.weight_from is None:
            continue
        place, source = f"methods.{cell.method}", cell.weight_from
        if (loss := losses[cell.setting, cell.method]) not in PENALTIES:
            raise InputError(f"{place}: loss {loss} takes no weight. Use dca or mdca.")
        if losses[cell.setting, source] not in PENALTIES:
            advice = "Name a method that trains with dca or mdca."
            raise InputError(f"{place}: {source} has no weight to lend. {advice}")


def _check_names(sweep: _SweepFile, forced: Values) -> None:
    if len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError("seeds lists a seed twice, which would count one run as two.")
    if len(set(sweep.sites)) < len(sweep.sites):
        raise InputError("sites lists a site twice.")
    tables = [sweep.base, sweep.grid, forced, *sweep.settings.values(), *sweep.methods.values()]
    if any("seed" in table for table in tables):
        raise InputError("a sweep sets each run's seed itself. Use seeds = [0, 1, 2].")
    if not all(name.strip() for name in (*sweep.settings, *sweep.methods, *sweep.posthoc)):
        raise InputError("a setting, method or post-hoc variant has an empty name.")
    for name, posthoc in sweep.posthoc.items():
        only = posthoc.get(_ONLY, [])
        if not isinstance(only, list) or any(each not in list(sweep.methods) for each in only):
            raise InputError(f"posthoc.{name}: only should list some of {list(sweep.methods)}.")
    sources = [name for name, changes in sweep.methods.items() if _WEIGHT_FROM not in changes]
    for name, changes in sweep.methods.items():
        place, keys = f"methods.{name}", set(flatten(changes))
        if _ROLE in changes and not (sweep.sites and changes[_ROLE] in get_args(Role)):
            roles = listing(get_args(Role))
            raise InputError(f"{place}: role is one of {roles}, and needs sites = [...].")
        if _WEIGHT_FROM in changes:
            if changes[_WEIGHT_FROM] not in sources:
                raise InputError(
                    f"{place}: weight_from names a method that has a weight of its own. "
                    + suggestion(str(changes[_WEIGHT_FROM]), sources)
                )
            if "calibration.weight" in keys:
                raise InputError(f"{place} has weight_from and calibration.weight; keep one.")
            keys.add("calibration.weight")
        if shared := sorted(keys & set(flatten(forced))):
            raise InputError(f"--set {shared[0]} would undo {place}. Edit the file instead.")


def _settings(sweep: _SweepFile, forced: Values) -> Iterator[tuple[str, Values]]:
    """Yield each named setting at each point of the grid. --set narrows an axis to one value."""
    axes, narrowed = flatten(sweep.grid), flatten(forced)
    for key, choices in axes.items():
        if not isinstance(choices, list) or not choices:
            raise InputError(f"grid.{key} should be a list of values, as in [1, 5, 10].")
        if len(set(map(str, choices))) < len(choices):
            raise InputError(f"grid.{key} lists a value twice.")
        axes[key] = [narrowed[key]] if key in narrowed else choices
    for name, changes in (sweep.settings or {"": {}}).items():
        for choices in itertools.product(*axes.values()):
            point = dict(zip(axes, choices, strict=True))
            words = [name, *(f"{key}={value}" for key, value in point.items())]
            yield ", ".join(filter(None, words)), merge_config(nest_keys(changes), nest_keys(point))


def _cell(
    sweep: _SweepFile,
    folder: Path,
    setting: str,
    setting_changes: Values,
    method: str,
    seed: int,
    forced: Values,
    site: str | None,
    is_older: bool,
) -> Cell:
    changes = dict(sweep.methods[method])
    role = changes.pop(_ROLE, "member")
    if site:
        setting = ", ".join(filter(None, [setting, f"at {site}"]))
        others = [other for other in sweep.sites if other != site]
        changes["evaluation.external"] = {"alone": others, "external": [site]}.get(role, [])
    weight_from = changes.pop(_WEIGHT_FROM, None)
    if weight_from:
        changes["calibration.weight"] = 1.0  # stands in until the other method has run
    values = merge_config(merge_config(nest_keys(sweep.base), setting_changes), nest_keys(changes))

    def config(variant: str, posthoc: Values) -> Config:
        chosen = anchor_paths(merge_config(values, {"seed": seed, "posthoc": posthoc}), folder)
        try:
            chosen = merge_config(chosen, forced)
            checked = load_config(with_earlier_defaults(chosen) if is_older else chosen)
            if not checked.trains:
                raise InputError(
                    'nucfl compare compares ways of training, and model.name = "given" trains '
                    "nothing. Its own report compares the model as given with its recalibration."
                )
            return checked
        except InputError as error:
            places = [setting, f"methods.{method}", variant and f"posthoc.{variant}"]
            raise InputError(f"in {', '.join(filter(None, places))}: {error}") from error

    variants = {
        name: config(name, {key: value for key, value in posthoc.items() if key != _ONLY})
        for name, posthoc in sweep.posthoc.items()
        if method in posthoc.get(_ONLY, [method])
    }
    if sweep.posthoc and not variants:
        variants = {"": config("", {"method": "none"})}
    elif not variants:
        only = config("", {})
        variants = {"calibration" if only.posthoc.method == "auto" else only.posthoc.method: only}
    first = next(iter(variants.values()))
    trained = first.model_copy(update={"posthoc": validate(Posthoc, {"method": "none"})})
    variants = {name: each for name, each in variants.items() if each.posthoc.method != "none"}
    return Cell(setting, method, seed, trained, variants, weight_from, site, role)


@dataclass(frozen=True)
class SweepRun:
    """One run folder of a cell. A record beside it says what was asked, and whether it ended."""

    variant: str | None  # None is the training run
    config: Config
    folder: Path

    @property
    def _record_path(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.json")

    def _record(self) -> dict[str, Any] | None:
        if not (self.folder.is_dir() and self._record_path.exists()):
            return None
        try:
            record: dict[str, Any] = parse_json(self._record_path.read_bytes())
        except ValueError as error:
            raise InputError(
                f"{self._record_path} is damaged. Delete {self.folder.parent} to run it again."
            ) from error
        check_format(record.get("format"), FORMAT, self._record_path)
        return record

    @property
    def finished(self) -> bool:
        record = self._record()
        return record is not None and record["finished"] and RunFolder(self.folder).finished

    def mark(self, finished: bool) -> None:
        record = {"format": FORMAT, "finished": finished, "config": flatten_config(self.config)}
        write_atomically(self._record_path, json.dumps(record, indent=1))

    def check_unchanged(self, unknown: tuple[str, ...] = (), only_reading: bool = False) -> None:
        """Refuse a stored run whose settings are not the sweep's, apart from the `unknown` keys."""
        if (record := self._record()) is None:
            if self.folder.exists():  # a job's record is written before its folder
                raise InputError(
                    f"{self.folder} is not a run of this sweep. Move it, or choose another --out."
                )
            return
        # A key that a later nucfl added counts as having had its default.
        before = flatten_config(validate(Config, with_earlier_defaults({})))
        before |= migrate_sweep_config(dict(record["config"]))
        now = flatten_config(self.config)
        if self.variant and _SHRINK not in record["config"]:
            # This run is older than shrinking. It can be read, but no run that shrinks may join it.
            is_asked = "shrink" in self.config.posthoc.model_fields_set
            before[_SHRINK] = now[_SHRINK] and only_reading and not is_asked
        for key in sorted((before.keys() | now.keys()) - {*_FREE_KEYS, *unknown}):
            if before.get(key) != now.get(key):
                stale = self.folder if self.variant else self.folder.parent
                raise InputError(
                    f"{stale} was run with {key} = {before.get(key)!r}, and the sweep now says "
                    f"{now.get(key)!r}. Give it the earlier value, choose another --out, or "
                    "delete that folder to run it again."
                )


def is_older_sweep(out: Path) -> bool:
    """Tell whether a release from before there was a regression began the sweep in this folder."""
    records = out.glob("runs/*/*/seed-*/trained.json")
    return any(
        b'"config"' in text and b'"model.splines"' not in text
        for text in map(Path.read_bytes, records)
    )


def is_in_sweep(path: Path) -> bool:
    """Tell whether a file lies beside the runs of a sweep."""
    return any(path.parent.glob("runs/*/*/seed-*/trained.json"))


def jobs_of(cell: Cell, out: Path) -> list[SweepRun]:
    """Return the cell's training run, and then its post-hoc variants."""
    setting = file_name(cell.setting) if cell.setting else "base"
    folder = out / "runs" / setting / file_name(cell.method) / f"seed-{cell.seed}"
    jobs = [SweepRun(None, cell.trained, folder / "trained")]
    for name, config in cell.variants.items():
        jobs.append(SweepRun(name, config, folder / f"with-{file_name(name)}"))
    return jobs

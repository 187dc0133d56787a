"""Holding one file to its study, and finding in one go all the lines that would make it fit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nucfl.config.data import ReadOptions
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.config.values import merge_config
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.absent import check_unfound
from nucfl.data.dictionary.comparison import compare_tables
from nucfl.data.dictionary.names import name_file
from nucfl.data.dictionary.sites import check_site_names
from nucfl.data.findings import (
    DataError,
    Stop,
    blame_study,
    choose_remedies,
    raise_stops,
    unconfirmed,
)
from nucfl.data.reading import read
from nucfl.data.schema.naming import find_class
from nucfl.data.schema.schema import Schema
from nucfl.data.simulation import name_sites
from nucfl.errors import InputError

# A name, then its values, then what those show: no chain of remedies is longer than this.
_MOST_PASSES = 5

Read = Callable[[ReadOptions], Dataset]


def find_site(path: Path, config: Config) -> str | None:
    """The site whose file this is, if the study shows that."""
    data = config.data
    listed = (name for name, own in _site_files(config).items() if _is_same(own, path))
    is_known = name_file(path) in data.site_map or _is_same(data.test_source, path)
    return next(listed, name_file(path) if is_known and not _is_same(data.source, path) else None)


def read_for_study(path: Path, config: Config, options: ReadOptions, read_file: Read) -> Dataset:
    """Raise one error whose lines settle the file's stops, and those that these would uncover."""
    found: dict[str, Stop] = {}
    tried, settings = options, dict[tuple[str, ...], Any]()
    for _ in range(_MOST_PASSES):
        try:
            dataset = read_file(tried)
            stops = _compare_with_study(path, dataset, config, tried)
        except DataError as error:
            stops = list(error.causes or [error.stop])
            stops = blame_study(stops, 1) if _is_same(config.data.source, path) else stops
        except InputError:
            if found:  # a proposal led here, and the file's own faults are the ones to tell
                break
            raise
        if not stops and not found:
            return dataset
        for stop in stops:
            if not (found and stop.code == "bad-setting"):
                found.setdefault(stop.message, stop)
        if (proposed := choose_remedies(found.values(), options)) == settings or not stops:
            break
        tried = _apply(options, settings := proposed)
    # Each pass has told only a column's first stop, and a later pass's is a further one.
    raise_stops(
        [replace(s, columns=(), is_root_cause=False) for s in found.values()], str(path), options
    )
    raise AssertionError("a pass that finds no stop returns")


def _apply(options: ReadOptions, settings: dict[tuple[str, ...], Any]) -> ReadOptions:
    values = options.model_dump()
    for path, value in settings.items():
        for key in reversed(path):
            value = {key: value}
        values = merge_config(values, value)
    unstored = {
        k: getattr(options, k) for k, own in ReadOptions.model_fields.items() if own.exclude
    }
    return validate(ReadOptions, values, "data").model_copy(update=unstored)


def _compare_with_study(
    path: Path, dataset: Dataset, config: Config, options: ReadOptions
) -> list[Stop]:
    """What the run would refuse once it had read every file that the study names."""
    data, files = config.data, {str(options.site): dataset}
    if config.evaluation.positive and dataset.declared:
        find_class(config.evaluation.positive, dataset.classes, "evaluation.positive")
    if not dataset.columns:
        return []
    if (paths := _site_files(config)) and options.site in paths:
        check_site_names(config, paths)
        files |= dict(_read_others(paths, config, options))
    elif _is_same(data.source, path):
        check_site_names(config, dataset.site_names)
    else:
        return []
    is_whole = len(files) >= len(paths)
    members = {n: rows for n, rows in files.items() if not config.evaluation.is_external(n)}
    blamed = compare_tables({n: _describe(rows) for n, rows in members.items()}, options)
    stops = [stop for sites, stop in blamed if options.site in sites or (is_whole and not sites)]
    stops += check_unfound([*files.values()]) if is_whole and not data.test_source else ()
    return [stop for stop in stops if unconfirmed([stop], options)]


def _describe(rows: Dataset) -> Schema:
    return rows.describe().model_copy(update={"spellings": dict(rows.spellings)})


def _read_others(
    paths: dict[str, Path], config: Config, options: ReadOptions
) -> Iterator[tuple[str, Dataset]]:
    """The other sites' files that are on this machine. Each one's faults are for its own check."""
    shared = options.model_copy(update={"site_map": config.data.site_map})
    for name, path in paths.items():
        if name != options.site:
            with suppress(InputError):
                yield name, read(path, shared.for_site(name))


def _site_files(config: Config) -> dict[str, Path]:
    return name_sites([Path(site) for site in config.data.sites])


def _is_same(named: str | Path | None, path: Path) -> bool:
    return named is not None and Path(named).resolve() == path.resolve()


def describe_dictionary(dataset: Dataset, config: Config, options: ReadOptions) -> Sequence[str]:
    """What a usable file was not held to."""
    data, lines = config.data, []
    if data.site_map and options.site is None and not data.site_column:
        lines.append("No entry of data.site_map was applied. Name this file's site with --site.")
    is_compared = options.site in _site_files(config) or _is_same(data.source, Path(dataset.origin))
    if dataset.columns and not data.inputs and not is_compared:
        lines.append("With data.inputs in the study, this would check the columns' names too.")
    return lines

"""Whether the sites' rows are those that the given model was trained on.

A simulation compares them with the files that the model's folder names. A server compares the
sites' sizes, and a real site looks in its own record of studies (privacy/differences).
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nucfl.client.rows import divide
from nucfl.config.given import GIVEN, TRAINING_ROWS
from nucfl.config.sections import Config
from nucfl.config.settings import validate
from nucfl.data.dataset import Dataset
from nucfl.data.findings import is_confirmed, trained_on_error
from nucfl.data.people.copies import RowHashes, count_known
from nucfl.data.reading import read
from nucfl.data.simulation import read_simulated_data
from nucfl.errors import InputError, listing
from nucfl.learners.given.source import Source, source_of
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.runs.folder import RunFolder
from nucfl.runs.migrations import migrate_config
from nucfl.runs.model import load_model, read_site_summary


def check_rows(config: Config, sites: Mapping[str, Dataset]) -> None:
    if not config.model.source or is_confirmed(TRAINING_ROWS, config.read_options()):
        return
    source = source_of(config)
    if not (earlier := _read_earlier(source, config)):
        return
    known = np.concatenate([_identify(rows) for rows in earlier])
    found = []
    for name, rows in sites.items():
        try:
            count = count_known(_identify(rows.conform(source.schema)), known)
        except InputError:  # it does not fit the model, which the run goes on to say in full
            continue
        found += [f"{count:,} of {len(rows):,} at {name}"] * bool(count)
    if found:
        evidence = f"Rows are also in the files that {source.path.parent} was fitted to"
        raise trained_on_error(f"{evidence}, as those files are now: {listing(found)}.")


def _identify(rows: Dataset) -> NDArray[np.int64]:
    if rows.keys is not None:  # a backbone's features differ in their last digits between passes
        return np.array([hash(key.tobytes()) for key in rows.keys], np.int64) ^ rows.y
    return np.asarray(RowHashes(rows).ids ^ rows.y)


def _read_earlier(source: Source, config: Config) -> list[Dataset]:
    """The rows that trained or calibrated the model, as far as their files are still here."""
    folder, backbone = RunFolder(source.path.parent), choose_backbone(config)
    try:
        if source.card.site and _is_home_of(folder, source) and folder.site_path.is_file():
            path = read_site_summary(folder.path).data
            files = [read(Path(path), source.card.reading, backbone=backbone)] if path else []
            return [rows.conform(source.schema) for rows in files]
        if not (first := _first_run(source)):
            return []
        data = read_simulated_data(first.data, first.seed, backbone, options=first.read_options())
        splits = [divide(rows, name, first) for name, rows in data.sites.items()]
        parts = (part for site in splits for part in (site.train, site.holdout) if len(part))
        return [part.conform(source.schema) for part in parts]
    except InputError:  # the files have moved or changed, or were at real sites
        return []


def _is_home_of(folder: RunFolder, source: Source) -> bool:
    """A model's file may have been copied into another run's folder."""
    path = folder.model_path
    return path.is_file() and (path.samefile(source.path) or load_model(path)[1] == source.card)


def _first_run(source: Source) -> Config | None:
    folder = RunFolder(source.path.parent)
    if not (folder.finished and folder.config_path.is_file() and _is_home_of(folder, source)):
        return None
    return validate(Config, migrate_config(folder.config_values()))


def check_sizes(config: Config, sizes: Mapping[str, int]) -> None:
    """A site of the same name, with just as many rows as it had then, has most likely the same."""
    source = source_of(config)
    first = _first_run(source)
    if not first or first.model.name == GIVEN or is_confirmed(TRAINING_ROWS, config.read_options()):
        return
    summary = RunFolder(source.path.parent).summary()
    # Where those files can still be read, `check_rows` has compared the rows themselves.
    if config.data.has_own_files and _read_earlier(source, config):
        return
    shares = first.data.holdout, first.data.test * (summary.evaluated_on != "server")
    same = [
        name
        for name, rows in sizes.items()
        if name in summary.sites
        and summary.sites[name].examples == rows - sum(int(rows * s + 0.5) for s in shares)
    ]
    if same:
        raise trained_on_error(
            f"{listing(same)} trained the model in {source.path.parent}, with just as many rows."
        )

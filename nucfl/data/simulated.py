"""The rows of each simulated site, and the test set that the server holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nucfl.config.data import BUILT_IN_DATA, DEFAULT_CLIENTS, Data
from nucfl.data import partitions
from nucfl.data.built_in import read_built_in
from nucfl.data.dataset import Dataset
from nucfl.data.reading import (
    limit_rows,
    read_dataset,
    read_part,
    read_test_set,
    read_training_rows,
)
from nucfl.errors import InputError, listing
from nucfl.runtime.seeds import derive_rng


@dataclass(frozen=True)
class SimulatedData:
    sites: dict[str, Dataset]
    test: Dataset | None


def read_simulated_data(data: Data, seed: int) -> SimulatedData:
    reading = data.reading()
    test = None
    if data.sites:
        paths = _name_sites([Path(site) for site in data.sites])
        sites = {name: read_dataset(path, reading) for name, path in paths.items()}
    else:
        if data.source in BUILT_IN_DATA:
            source, test = read_built_in(data.source, data.emnist_split)
            source, test = source.relabel(data.label_map), test and test.relabel(data.label_map)
        else:
            source = read_training_rows(Path(data.source), reading)
            test = None if data.test_source else read_part(Path(data.source), reading, "test")
        sites = _partition(limit_rows(source, data.limit, seed), data, seed)
    if data.test_source:
        test = read_test_set(Path(data.test_source), reading)
        trained_on = sites.values() if data.sites else [source]
        if test.fingerprint() in {r.fingerprint() for r in trained_on if len(r) == len(test)}:
            raise InputError(
                f"data.test_source: {data.test_source} holds the rows that are trained on. "
                "Name other rows, or remove it so that each site keeps some back."
            )
    return SimulatedData(sites, test)


def _name_sites(paths: Sequence[Path]) -> dict[str, Path]:
    """Each path by its stem, or by its folder and stem where stems clash."""
    stems = [path.name if path.is_dir() else path.stem for path in paths]
    names = [
        stem if stems.count(stem) == 1 else f"{path.absolute().parent.name}-{stem}"
        for path, stem in zip(paths, stems, strict=True)
    ]
    for keys in ([str(path.resolve()) for path in paths], names):
        if clash := [path for path, key in zip(paths, keys, strict=True) if keys.count(key) > 1]:
            advice = "List each file once, under a name of its own."
            raise InputError(f"data.sites: {listing(clash)} would be the same site. {advice}")
    return dict(zip(names, paths, strict=True))


def _partition(source: Dataset, data: Data, seed: int) -> dict[str, Dataset]:
    rng = derive_rng(seed, "partition")
    clients = data.clients or DEFAULT_CLIENTS
    if data.partition == "natural" or data.site_column:
        if source.owners is None:
            raise InputError(
                f"{source.origin} does not say whose each row is, which a natural partition needs: "
                "data.site_column in a table, `writer` in an .npz, or writers.npz in an idx folder."
            )
        present = np.unique(source.owners)
        if data.clients is None:
            shares = partitions.by_group(source.owners)
            if data.site_column:
                names = [re.sub(r"[/\\]", "-", source.owner_names[group]) for group in present]
                if len(set(names)) == len(names):
                    return {n: source.take(rows) for n, rows in zip(names, shares, strict=True)}
        elif clients > len(present):
            raise InputError(
                f"data.clients = {clients}, but the rows come from only {len(present)} writers or "
                "sites. Lower it, or leave it out to get one site for each."
            )
        else:
            shares = partitions.natural(source.owners, clients, rng)
    elif clients > len(source):
        raise InputError(
            f"data.clients = {clients}, but there are only {len(source)} rows to share. "
            f"Lower data.clients{' or raise data.limit' if data.limit else ''}."
        )
    elif data.partition == "iid":
        shares = partitions.iid(len(source), clients, rng)
    else:
        shares = partitions.dirichlet(source.y, clients, data.alpha, rng)
    source = replace(source, owners=None, owner_names=())
    return {f"site-{number}": source.take(rows) for number, rows in enumerate(shares)}

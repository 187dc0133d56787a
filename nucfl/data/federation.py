"""The sites of a simulation, and each site's split into training, holdout and test rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nucfl.config.data import BUILT_IN_DATA, DEFAULT_CLIENTS, Data
from nucfl.data import partitions
from nucfl.data.built_in import read_built_in
from nucfl.data.dataset import Dataset
from nucfl.data.reading import limited, read_dataset, read_source, read_test_set
from nucfl.data.schema import Schema, agree
from nucfl.errors import InputError, listing
from nucfl.runtime.seeds import derive_rng


@dataclass(frozen=True)
class Federation:
    sites: dict[str, Dataset]
    test: Dataset | None


@dataclass(frozen=True)
class SiteData:
    train: Dataset
    holdout: Dataset
    test: Dataset


def simulated_federation(data: Data, seed: int) -> Federation:
    reading = data.reading()
    test = None
    if data.sites:
        paths = _named([Path(site) for site in data.sites])
        sites = {name: read_dataset(path, reading) for name, path in paths.items()}
    else:
        if data.source in BUILT_IN_DATA:
            source, test = read_built_in(data.source, data.emnist_split)
            source = source.relabelled(data.label_map)
            test = None if test is None else test.relabelled(data.label_map)
        else:
            source, test = read_source(Path(data.source), reading, with_test=not data.test_source)
        sites = _partition(limited(source, data.limit, seed), data, seed)
    if data.test_source:
        test = read_test_set(Path(data.test_source), reading)
        trained_on = sites.values() if data.sites else [source]
        if any(
            len(rows) == len(test) and rows.fingerprint() == test.fingerprint()
            for rows in trained_on
        ):
            raise InputError(
                f"data.test_source: {data.test_source} holds the rows that are trained on. "
                "Name other rows, or remove it so that each site keeps some back."
            )
    if data.augment and any(site.x.ndim < 3 for site in sites.values()):
        raise InputError(
            "data.augment crops and flips images, which these rows are not. Remove it."
        )
    return Federation(sites, test)


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """Each path by its stem, or by its folder and stem where stems clash."""
    stems = [path.name if path.is_dir() else path.stem for path in paths]
    uses = Counter(stems)
    names = [
        stem if uses[stem] == 1 else f"{path.absolute().parent.name}-{stem}"
        for path, stem in zip(paths, stems, strict=True)
    ]
    for keys in ([path.resolve() for path in paths], names):
        key, count = Counter[object](keys).most_common(1)[0]
        if count > 1:
            clash = listing(path for path, own in zip(paths, keys, strict=True) if own == key)
            raise InputError(
                f"data.sites: {clash} would be the same site. List each file once, "
                "under a name of its own."
            )
    return dict(zip(names, paths, strict=True))


def _partition(source: Dataset, data: Data, seed: int) -> dict[str, Dataset]:
    rng = derive_rng(seed, "partition")
    clients = data.clients or DEFAULT_CLIENTS
    if data.partition == "natural" or data.site_column:
        if source.groups is None:
            raise InputError(
                f"{source.origin} does not say whose each row is, which a natural partition needs: "
                "data.site_column in a table, `writer` in an .npz, or writers.npz in an idx folder."
            )
        present = np.unique(source.groups)
        if data.clients is None:
            shares = partitions.by_group(source.groups)
            if data.site_column:
                names = [re.sub(r"[/\\]", "-", source.group_names[group]) for group in present]
                if len(set(names)) == len(names):
                    return {n: source.take(rows) for n, rows in zip(names, shares, strict=True)}
        elif clients > len(present):
            raise InputError(
                f"data.clients = {clients}, but the rows come from only {len(present)} writers or "
                "sites. Lower it, or leave it out to get one site for each."
            )
        else:
            shares = partitions.natural(source.groups, clients, rng)
    elif clients > len(source):
        raise InputError(
            f"data.clients = {clients}, but there are only {len(source)} rows to share. "
            f"Lower data.clients{' or raise data.limit' if data.limit else ''}."
        )
    elif data.partition == "iid":
        shares = partitions.iid(len(source), clients, rng)
    else:
        shares = partitions.dirichlet(source.y, clients, data.alpha, rng)
    source = replace(source, groups=None, group_names=())
    return {f"site-{number}": source.take(rows) for number, rows in enumerate(shares)}


def split_site(dataset: Dataset, name: str, seed: int, holdout: float, test: float) -> SiteData:
    """Three disjoint parts, each in random order. Training always keeps a row."""
    rows = len(dataset)
    order = derive_rng(seed, "split", name).permutation(rows)
    held = min(int(rows * holdout + 0.5), rows - 1)
    tested = min(int(rows * test + 0.5), rows - 1 - held)
    kept_back, for_test, for_training = np.split(order, [held, held + tested])
    return SiteData(dataset.take(for_training), dataset.take(kept_back), dataset.take(for_test))


def describe(site: SiteData) -> Schema:
    """Classes and categories of all the site's rows, and moments of its training rows."""
    return site.train.description([site.holdout, site.test])


def pooled(parts: Sequence[Dataset]) -> Dataset:
    """All rows as one data set, for centralised training."""
    first = parts[0]

    def layout(part: Dataset) -> object:
        return part.kind, part.x.shape[1:], list(part.classes), list(part.columns)

    if any(layout(part) != layout(first) for part in parts):
        # From the files' vocabularies alone, so that any rows of the same files pool alike.
        blank = [p.take([]).description().model_copy(update={"columns": p.columns}) for p in parts]
        schema = agree({part.origin: own for part, own in zip(parts, blank, strict=True)})
        parts = [part.fitted(schema) for part in parts]
    x, y = np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts])
    return replace(parts[0], x=x, y=y, groups=None, group_names=())

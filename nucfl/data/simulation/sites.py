"""The rows of each simulated site, and the test set that the server holds."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nucfl.config.data import BUILT_IN_DATA, DEFAULT_CLIENTS, IN_MEMORY, Data, ReadOptions
from nucfl.data.checks.repeats import compare_sites, compare_with_test
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, Note, raise_stops
from nucfl.data.memory import InMemory
from nucfl.data.reading import Preparer, has_test_split, read
from nucfl.data.schema.declared import apply_declarations
from nucfl.data.simulation import partitions
from nucfl.data.simulation.built_in import read_built_in
from nucfl.errors import InputError, listing
from nucfl.runtime.seeds import derive_rng

_COLUMN_KEYS = ("label", "columns", "ignore", "categorical", "numeric", "missing", "image")
_OWN_FILES = "To train on your own files, name them in data.source or data.sites."


@dataclass(frozen=True)
class SimulatedData:
    sites: dict[str, Dataset]
    test: Dataset | None
    notes: Sequence[str] = ()  # the findings, for the run's notes


def read_simulated_data(
    data: Data,
    seed: int,
    backbone: Preparer | None = None,
    *,
    given: Sequence[InMemory] = (),
    subgroups: Sequence[str] = (),
) -> SimulatedData:
    """`given` are the rows that the config says are in memory."""
    _check_given(data, given)
    # The files are compared as they are, so data.limit and the backbone are applied afterwards.
    options = data.read_options(subgroups).model_copy(update={"limit": None})
    read_whole = partial(read, options=options, backbone=_Unprepared() if backbone else None)

    def prepare(rows: Dataset) -> Dataset:
        return backbone.prepare(rows, options) if backbone else rows

    test, is_built_in = None, not data.sites and data.source in BUILT_IN_DATA
    if data.sites:
        in_memory = {str(rows.site): rows for rows in given}
        files = _read_sites(in_memory or _name_sites([Path(s) for s in data.sites]), read_whole)
        sites = {name: prepare(rows.limit(data.limit, seed=0)) for name, rows in files.items()}
    else:
        path = given[0] if given else Path(data.source)
        if is_built_in:
            if data.group:
                raise InputError(f"{data.source} has no groups. Remove data.group. {_OWN_FILES}")
            source, test = read_built_in(data.source, data.emnist_split)
            source = apply_declarations(source.relabel(data.label_map), options, not backbone)
            test = test and apply_declarations(test.relabel(data.label_map), options, not backbone)
        else:
            source = read_whole(path)
            if not data.test_source and has_test_split(path, options):
                test = read_whole(path, test=True)
        files = {path.name: source}
        sites = _partition(prepare(source.limit(data.limit, seed)), data, seed)
    if data.test_source:
        test = read_whole(Path(data.test_source), test=True)
    test = test and prepare(test)

    findings = list(compare_sites(files)) if data.sites else []
    if is_built_in:
        findings += _check_column_keys(data)
    if test and (data.test_source or not is_built_in):
        findings += compare_with_test(list(files.values()), test, named=bool(data.test_source))
    raise_stops(findings, "The data")
    notes = [f"{name}: {note}" for name, rows in files.items() for note in rows.notes]
    return SimulatedData(sites, test, [*notes, *map(str, findings)])


class _Unprepared:
    """Stands in for a backbone, so that texts and image files are left for it to prepare later."""

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        return dataset


def _check_column_keys(data: Data) -> list[Finding]:
    keys = [f"data.{key}" for key in _COLUMN_KEYS if getattr(data, key) != getattr(Data(), key)]
    unused = f"This run trains on the built-in {data.source}, which has no use for {listing(keys)}."
    return [Note(f"{unused} {_OWN_FILES}")] if keys else []


def _check_given(data: Data, given: Sequence[InMemory]) -> None:
    if not given and any(name.startswith(IN_MEMORY) for name in data.sites or [data.source]):
        raise InputError(
            "This run's rows were given to nucfl.run, and a run folder keeps none. Pass them again "
            f"as data=, or name files that hold them in data.{'sites' if data.sites else 'source'}."
        )


def _read_sites(
    paths: Mapping[str, Path | InMemory], read_one: Callable[[Path | InMemory], Dataset]
) -> dict[str, Dataset]:
    """Every file is read before any error is raised, so that one run shows them all."""
    sites, errors = {}, []
    for name, path in paths.items():
        try:
            sites[name] = read_one(path)
        except InputError as error:
            errors.append(error)
    if messages := list(dict.fromkeys(str(error) for error in errors)):
        more = [f"{len(messages) - 5} more files have problems."] if len(messages) > 5 else []
        raise InputError("\n\n".join(messages[:5] + more)) from errors[0]
    return sites


def _name_sites(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each site by its path's stem, or by its folder and stem where stems clash."""
    stems = [
        p.name if p.is_dir() else Path(re.sub(r"\.(gz|bz2|xz)$", "", p.name)).stem for p in paths
    ]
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
        if source.site_ids is None:
            raise InputError(
                f"{source.origin} does not say whose each row is, which a natural partition needs: "
                "data.site_column in a table, `writer` in an .npz, or writers.npz in an idx folder."
            )
        present = np.unique(source.site_ids)
        if data.clients is None:
            shares = partitions.by_group(source.site_ids)
            if data.site_column:
                names = [re.sub(r"[/\\]", "-", source.site_names[group]) for group in present]
                if len(set(names)) == len(names):
                    return {n: source.take(rows) for n, rows in zip(names, shares, strict=True)}
        elif clients > len(present):
            raise InputError(
                f"data.clients = {clients}, but the rows come from only {len(present)} writers or "
                "sites. Lower it, or leave it out to get one site for each."
            )
        else:
            shares = partitions.natural(source.site_ids, clients, rng)
    else:
        shares = _deal(source, data, clients, rng)
    source = replace(source, site_ids=None, site_names=())
    return {f"site-{number}": source.take(rows) for number, rows in enumerate(shares)}


def _deal(
    source: Dataset, data: Data, clients: int, rng: np.random.Generator
) -> list[partitions.Indices]:
    """Deal rows, or else whole groups, at random. A group counts under its commonest label."""
    group, labels = None, source.y
    if source.groups is not None:
        group = np.unique_inverse(source.groups).inverse_indices
        labels = partitions.commonest_labels(group, source.y)
    if clients > len(labels):
        raise InputError(
            f"data.clients = {clients}, but there are only {len(labels)} "
            f"{'rows' if group is None else 'groups'} to share. "
            f"Lower data.clients{' or raise data.limit' if data.limit else ''}."
        )
    if data.partition == "iid":
        shares = partitions.iid(len(labels), clients, rng)
    else:
        shares = partitions.dirichlet(labels, clients, data.alpha, rng)
    if group is None:
        return shares
    members = partitions.by_group(group)
    return [np.concatenate([members[number] for number in share]) for share in shares]

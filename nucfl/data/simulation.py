"""The rows of each simulated site and the server's test set, from files or built-in data sets."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from nucfl.config.data import BUILT_IN_DATA, IN_MEMORY, Data, ReadOptions
from nucfl.data.arrays import from_arrays
from nucfl.data.dataset import UNLIMITED, Dataset, Limited
from nucfl.data.dictionary.absent import check_unfound
from nucfl.data.dictionary.names import name_file, own_site
from nucfl.data.findings import (
    Finding,
    Mend,
    Note,
    Stop,
    merge_errors,
    raise_stops,
    unconfirmed,
)
from nucfl.data.memory import InMemory
from nucfl.data.partitions import partition
from nucfl.data.people.overlap import find_equal_sites, join_sites, separate_test_set
from nucfl.data.reading import Preparer, find_test_split, read_labelled
from nucfl.data.schema.declared import apply_declarations
from nucfl.errors import InputError, listing

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "emnist": "EMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_COLUMN_KEYS = (
    *("label", "columns", "ignore", "categorical", "numeric", "missing", "image", "text"),
    *("inputs", "units", "map", "site_map", "sheet", "decimal", "encoding"),
)
_OWN_FILES = "To train on your own files, name them in data.source or data.sites."


@dataclass(frozen=True)
class SimulatedData:
    sites: dict[str, Dataset]
    test: Dataset | None
    notes: Sequence[str] = ()  # the findings, for the run's notes
    own_names: Sequence[str] = ()  # of the sites that are real ones, which data.site_map may name
    limited: Limited = UNLIMITED  # what data.limit left out of one source, before it had sites


def read_simulated_data(
    data: Data,
    seed: int,
    backbone: Preparer | None = None,
    *,
    given: Sequence[InMemory] = (),
    options: ReadOptions | None = None,
) -> SimulatedData:
    """`given` are the rows that the config says are in memory. `options` are the whole config's."""
    if not given and any(name.startswith(IN_MEMORY) for name in data.sites or [data.source]):
        raise InputError(
            "This run's rows were given to nucfl.run, and a run folder keeps none. Pass them again "
            f"as data=, or name files that hold them in data.{'sites' if data.sites else 'source'}."
        )
    # The files are compared as they are, so data.limit and the backbone are applied afterwards.
    options = (options or data.read_options()).model_copy(update={"limit": None})

    def read_whole(path: Path | InMemory, site: str | None = None, test: bool = False) -> Dataset:
        own = options.for_site(site)
        return read_labelled(path, own, own, not backbone, test)

    def prepare(rows: Dataset) -> Dataset:
        return backbone.prepare(rows, options) if backbone else rows

    limited = UNLIMITED
    test, is_built_in = None, not data.sites and data.source in BUILT_IN_DATA
    findings = _check_column_keys(data) if is_built_in else []
    raise_stops(findings := unconfirmed(findings, options), "The data", options)
    if data.sites:
        in_memory = {str(rows.site): rows for rows in given}
        paths = in_memory or name_sites([Path(s) for s in data.sites])
        files = dict(zip(paths, _read_files(paths.items(), read_whole, options), strict=True))
        findings += find_equal_sites(files)
        files, mends = join_sites(files, options)
        findings += mends
        sites = {name: prepare(rows.limit(data.limit, seed=0)) for name, rows in files.items()}
    else:
        path = given[0] if given else Path(data.source)
        if is_built_in:
            if data.named_group:
                raise InputError(f"{data.source} has no groups. Remove data.group. {_OWN_FILES}")
            source, test = read_built_in(data.source, data.emnist_split)
            source = apply_declarations(source.relabel(data.label_map), options, not backbone)
            test = test and apply_declarations(test.relabel(data.label_map), options, not backbone)
        else:
            [source] = _read_files([(None, path)], read_whole, options)
            if not data.test_source and (split := find_test_split(path, options)):
                test = read_whole(path, test=True)
                if split == "val":
                    findings.append(Mend(f"{path} has no test set, so its validation set is used."))
        files = {path.name: source}
        limited = (kept := source.numbered().limit(data.limit, seed)).limited
        sites = partition(prepare(replace(kept, limited=UNLIMITED)), data, seed)
        if data.site_column and source.columns:
            findings += find_equal_sites(sites)
    if data.test_source:
        test = read_whole(Path(data.test_source), own_site(data.test_source, options), test=True)
    if test and (data.test_source or not is_built_in):
        test, found = separate_test_set([*files.values()], test, options, bool(data.test_source))
        findings += found
    findings += check_unfound([*files.values(), *([test] if test and data.test_source else [])])
    raise_stops(findings := unconfirmed(findings, options), "The data", options)
    noted = {**files, "The test set": test} if test and not is_built_in else files
    notes = [f"{name}: {note}" for name, rows in noted.items() for note in rows.notes]
    own_names = list(files) if data.sites else source.site_names if data.site_column else ()
    notes += map(str, findings)
    return SimulatedData(sites, test and prepare(test), notes, own_names, limited)


def _check_column_keys(data: Data) -> list[Finding]:
    keys = [f"data.{key}" for key in _COLUMN_KEYS if getattr(data, key) != getattr(Data(), key)]
    unused = f"This run trains on the built-in {data.source}, which has no use for {listing(keys)}."
    # Any other built-in set was asked for by name, so it is the one that was meant.
    ending = Stop if data.source == Data().source else Note
    return [ending(f"{unused} {_OWN_FILES}", subject=data.source)] if keys else []


def _read_files(
    paths: Collection[tuple[str | None, Path | InMemory]],
    read_one: Callable[[Path | InMemory, str | None], Dataset],
    options: ReadOptions,
) -> list[Dataset]:
    """Every site's file is read before any error is raised, so that one run shows them all."""
    files, errors = [], dict[str | None, InputError]()
    for site, path in paths:
        try:
            files.append(read_one(path, site))
        except InputError as error:
            errors[site] = error
    if errors:
        first = next(iter(errors.values()))
        # It keeps its kind, which says whether settings can settle it.
        first.args = (merge_errors(errors, len(paths), options),)
        raise first
    return files


def name_sites(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each site by its path's stem, or by its folder and stem where stems clash."""
    stems = [name_file(path) for path in paths]
    names = [
        stem if stems.count(stem) == 1 else f"{path.absolute().parent.name}-{stem}"
        for path, stem in zip(paths, stems, strict=True)
    ]
    for keys in ([str(path.resolve()) for path in paths], names):
        if clash := [path for path, key in zip(paths, keys, strict=True) if keys.count(key) > 1]:
            advice = "List each file once, under a name of its own."
            raise InputError(f"data.sites: {listing(clash)} would be the same site. {advice}")
    return dict(zip(names, paths, strict=True))


def read_built_in(name: str, emnist_split: str) -> tuple[Dataset, Dataset | None]:
    """The training rows and any test set of scikit-learn's digits, or of a torchvision set."""
    if name == "digits":
        return _read_digits(), None
    return _fetch(name, emnist_split, train=True), _fetch(name, emnist_split, train=False)


def declare_digits(digits: Dataset) -> Dataset:
    """The digits' classes and range are published, so a private run need not be told them."""
    return replace(digits, declared=True, bounds=digits.bounds or {"0": (0.0, 16.0)})


def _read_digits() -> Dataset:
    """Read scikit-learn's own file, since importing that package takes seconds."""
    package = Path(str(getattr(find_spec("sklearn"), "origin", ""))).parent
    rows = np.loadtxt(package / "datasets" / "data" / "digits.csv.gz", delimiter=",")
    return from_arrays(rows[:, :-1].reshape(-1, 8, 8), rows[:, -1].astype(np.int64), "digits")


def _fetch(name: str, emnist_split: str, train: bool) -> Dataset:
    from torchvision import datasets

    options: dict[str, Any] = {"split": emnist_split} if name == "emnist" else {}
    folder = Path(os.environ.get("NUCFL_DATA") or "~/.cache/nucfl").expanduser()
    fetch = getattr(datasets, _TORCHVISION[name])
    try:
        source = fetch(folder, train=train, download=True, **options)
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(
            f"Cannot download {name} into {folder} ({cause}). Connect to the network, or set "
            "NUCFL_DATA to a folder where torchvision has saved it, or give data.source the path "
            "of an idx folder or an .npz file."
        ) from error
    x, y, classes = np.asarray(source.data), np.asarray(source.targets), list(source.classes)
    if name == "mnist":
        classes = [str(digit) for digit in range(10)]
    if name == "emnist":
        # Its files hold each image transposed, and count the letters from 1.
        x = np.ascontiguousarray(x.swapaxes(1, 2))
        if emnist_split == "letters":
            y, classes = y - 1, classes[1:]
    return from_arrays(x, y, name, classes)

"""The one reader: any supported file, folder or object in memory as a Dataset."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, overload

from nucfl.config.data import BUILT_IN_DATA, ReadOptions
from nucfl.config.outcomes import WORDS
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data import arrays
from nucfl.data.arrays import NamedArrays, label_new_arrays, load_inputs, read_arrays
from nucfl.data.checks import (
    ParsedSource,
    declarations,
    identifiers,
    images,
    labels,
    leakage,
    missing_codes,
    owner,
    reader,
    risks,
    spellings,
    units,
    values,
)
from nucfl.data.dataset import Dataset, Keep, NewDataset, SourceSplit
from nucfl.data.dictionary import remedies
from nucfl.data.dictionary.names import dump_mapping
from nucfl.data.findings import (
    Finding,
    Note,
    data_error,
    does_not_fit,
    is_confirmed,
    malformed,
    raise_stops,
    unconfirmed,
)
from nucfl.data.identity import Checksums
from nucfl.data.images.files import conform_files
from nucfl.data.images.folders import ImageFolder, read_images, read_new_images
from nucfl.data.images.pictures import is_image_file
from nucfl.data.memory import NEW_INPUT, InMemory, as_array
from nucfl.data.people import grouping
from nucfl.data.schema.conform import conform_pixels, conform_shape
from nucfl.data.schema.naming import column_key
from nucfl.data.schema.schema import LABELS, Schema
from nucfl.data.tables.header import Header, model_header, training_header
from nucfl.errors import suggestion

if TYPE_CHECKING:
    from nucfl.data.tables.table import Table

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".p")
_VALIDATION_UNREAD = (
    "Its validation set (val) is not read, since a site holds out some of its own training rows. "
    "To use those rows, add them to the training set."
)
Check = Callable[[ParsedSource], Iterable[Finding]]

VALUE_CHECKS: list[Check] = [
    spellings.check_case,
    spellings.check_na_answers,
    spellings.check_none_answers,
    missing_codes.check_missing_codes,
    units.check_mixed_units,
    declarations.check_categories_fit,
    declarations.check_bounds_fit,
]
CHECKS: list[Check] = [
    reader.check_table,
    values.check_header,
    values.check_hidden_header,
    # A column's first stop is the one that is told, so these go before the one for identifiers.
    labels.check_continuous_outcome,
    labels.check_several_findings,
    identifiers.check_label_names,
    labels.check_numbers_among_words,
    grouping.check_groups,
    identifiers.check_categories,
    identifiers.check_numbers,
    identifiers.check_subgroups,
    owner.check_owner_allows,
    owner.check_owner_allows_label,
    owner.check_owner_ignores,
    remedies.check_is_table,
    remedies.check_classes_match,
    risks.check_risks,
    *VALUE_CHECKS,
    spellings.check_class_spellings,
    labels.check_stray_labels,
    leakage.check_leakage,
    values.check_array_scales,
    images.check_scan_contrast,
    identifiers.check_class_names,
]
# A server's test set is not split, and nothing of it is sent, so most checks do not concern it.
TEST_SET_CHECKS: list[Check] = [
    reader.check_table,
    labels.check_numbers_among_words,
    risks.check_risks,
    *VALUE_CHECKS,
    images.check_scan_contrast,
]

log = logging.getLogger("nucfl")


class Preparer(Protocol):
    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        """Turn texts, image files or pixels into the rows that the model takes."""


class CheckOnly:
    """Stands in for a backbone that is not on this machine, to find the faults in the files."""

    def prepare(self, dataset: Dataset, options: ReadOptions) -> Dataset:
        if dataset.kind == "images":
            dataset.image_files(options).verify()
        return dataset


@overload
def read(
    source: Path | InMemory,
    options: ReadOptions,
    *,
    backbone: Preparer | None = None,
    test: bool = False,
    own: ReadOptions | None = None,
    at_site: bool = False,
) -> Dataset: ...
@overload
def read(
    source: Any,
    options: ReadOptions,
    schema: Schema,
    *,
    backbone: Preparer | None = None,
    keep: Keep = "labels",
) -> NewDataset: ...
def read(
    source: Any,
    options: ReadOptions,
    schema: Schema | None = None,
    *,
    backbone: Preparer | None = None,
    test: bool = False,
    own: ReadOptions | None = None,
    at_site: bool = False,
    keep: Keep = "labels",
) -> Dataset:
    """Read a source, run the checks, and raise one InputError that lists their stops.

    Args:
        source: A path, or rows in memory. With `schema`, also a DataFrame or an array.
        options: How to read it.
        schema: A finished model's. The rows then take its layout, and may have no labels.
            Without one, the source itself decides the columns and classes.
        backbone: Turns texts and images into the model's inputs.
        test: Read a server's test set: the source's test split, or all of it if it has none.
        own: What the data's owner has set, where `options` came from a server.
        at_site: Keep the checksums by which a real site knows its rows from study to study.
        keep: With `schema`, what to read beside the inputs.
    """
    if schema is None:
        dataset = read_labelled(source, options, own or options, not backbone, test, at_site)
    else:
        dataset = images.check_new_scans(_read_new(source, options, schema, keep), options)
        if backbone is None:
            dataset = _conform(dataset, options, schema)
    return backbone.prepare(dataset, options) if backbone else dataset


def read_site(
    path: Path,
    options: ReadOptions,
    backbone: Preparer | None = None,
    own: ReadOptions | None = None,
) -> Dataset:
    """`read` at a real site. It logs the findings, and without `own` the owner allows nothing."""
    own = own or ReadOptions()
    dataset = read(path, options.with_own(own), backbone=backbone, own=own, at_site=True)
    for note in dataset.notes:
        log.warning(f"{path}: {note}")
    return dataset


def find_test_split(source: Path | InMemory, options: ReadOptions) -> SourceSplit | None:
    """A source's own test set, or else its validation set, which would otherwise go unread."""
    if isinstance(source, InMemory) or (source.is_file() and source.suffix.lower() != ".npz"):
        return None
    splits: list[SourceSplit] = ["test"] if is_confirmed("val", options) else ["test", "val"]
    with open_source(source, training_header(options), options) as opened:
        if not isinstance(opened, NamedArrays | ImageFolder):
            return None
        return next(filter(opened.has, splits), None)


def read_labelled(
    source: Path | InMemory,
    options: ReadOptions,
    own: ReadOptions,
    decode: bool,
    test: bool = False,
    at_site: bool = False,
) -> Dataset:
    """Without `decode`, texts and image files are left for a backbone to prepare."""
    split: SourceSplit = (find_test_split(source, options) if test else None) or "train"
    parsed = ParsedSource(options, own, decode, FEWEST_PEOPLE if at_site else 1)
    with open_source(source, training_header(options), options) as opened:
        if options.outcome_kind and isinstance(opened, NamedArrays | ImageFolder):
            problem = f"is no table or manifest, so it cannot hold {WORDS[options.outcome_kind]}."
            raise does_not_fit(str(source), problem)
        if isinstance(opened, NamedArrays):
            parsed.arrays, parsed.dataset = opened, read_arrays(opened, split, options)
        elif isinstance(opened, ImageFolder):
            parsed.dataset = read_images(opened, split, options)
        else:
            from nucfl.data.tables.labelled import read_table

            read_table(opened, parsed)
        if not test and isinstance(opened, NamedArrays | ImageFolder):
            # Only a simulation's one source lends its validation set, in place of a test set.
            is_lent = options.site is None and not at_site and not opened.has("test")
            if opened.has("val") and not is_lent:
                parsed.findings.append(Note(_VALIDATION_UNREAD))
        parsed.signs = grouping.read_signs(parsed, split)
        for check in TEST_SET_CHECKS if test else CHECKS:
            parsed.findings += unconfirmed(check(parsed), options)
        raise_stops(parsed.findings, parsed.dataset.origin, options)
        dataset = replace(parsed.finished, findings=(*parsed.findings, *parsed.finished.findings))
        dataset = grouping.group_rows(parsed, dataset, is_test=test).numbered()
        if at_site:
            names = {column_key(name) for name in options.confirm}
            names |= {LABELS} if is_confirmed(options.label, options) else set()
            dataset = replace(dataset, confirmed=names)
            if isinstance(opened, NamedArrays | ImageFolder):
                checksums = Checksums.of_rows(parsed.dataset.x)
            else:  # a row is known by the file's own cells, whatever is made of them
                known = Checksums.of_table(opened)
                known = known[parsed.risks.kept.nonzero()[0]] if parsed.risks else known
                checksums = replace(known, renamed=parsed.renamed, mapping=dump_mapping(options))
            dataset = replace(dataset, checksums=checksums)
    # The limit takes no run's seed, so that a site holds the same rows in every run.
    return dataset if test else dataset.limit(options.limit, seed=0)


def _read_new(source: Any, options: ReadOptions, schema: Schema, keep: Keep) -> NewDataset:
    import pandas as pd

    from nucfl.data.tables.new_rows import read_new_array, read_new_frame, read_new_table

    labelled = keep == "labels"
    if isinstance(source, pd.DataFrame):
        rows = read_new_frame(source, options, schema, keep)
        return grouping.group_new_rows(rows, options) if labelled else rows
    if not isinstance(source, str | os.PathLike):
        return read_new_array(as_array(source, NEW_INPUT), NEW_INPUT, options, schema)
    path = Path(source).expanduser()
    with open_source(path, model_header(schema, options), options, schema) as opened:
        if isinstance(opened, NamedArrays):
            x, split = load_inputs(opened)
            rows = read_new_array(x, str(opened.path), options, schema)
            rows = label_new_arrays(rows, opened, split, options, schema) if labelled else rows
        elif isinstance(opened, ImageFolder):
            rows = read_new_images(opened, options, schema, labelled)
        else:
            rows = read_new_table(opened, options, schema, labelled)
            rows = reader.check_new_table(opened, rows, options, schema)
        if labelled:
            rows = grouping.group_new_rows(rows, options, opened)
    return rows


def _conform(rows: Dataset, options: ReadOptions, schema: Schema) -> Dataset:
    """Bring images and arrays to the schema's shape. A table was read by its columns already."""
    if rows.kind == "table":
        return rows
    if rows.kind == "images":
        return replace(rows, x=conform_files(rows.image_files(options), schema))
    x: Any = rows.x
    if options.text and x.dtype == object:
        raise does_not_fit(rows.origin, "holds text, but the model does not take text.")
    is_pixels = x.dtype == "uint8" and x.ndim > 2 and x.shape[3:] in ((), (3,))
    conform = conform_pixels if is_pixels and schema.kind == "images" else conform_shape
    return replace(rows, x=conform(x, schema, rows.origin))


@contextmanager
def open_source(
    source: Path | InMemory, header: Header, options: ReadOptions, schema: Schema | None = None
) -> Iterator["NamedArrays | ImageFolder | Table"]:
    """What the source holds. Arrays and images are read later, so use them inside the block."""
    if isinstance(source, InMemory):
        yield source.open(options)
        return
    try:
        if not source.exists():
            beside = [p.name for p in source.parent.iterdir()] if source.parent.is_dir() else []
            hint = suggestion(source.name, [*beside, *BUILT_IN_DATA], otherwise="Check the path.")
            raise data_error("unreadable", f"{source} does not exist. {hint}")
        yield _open(source, header, options, schema)
    except MemoryError as error:
        problem = "needs more memory than this process can get. Give it more, or use a part of it."
        raise data_error("unusable", problem, origin=source) from error
    except OSError as error:
        message = f"Cannot read {error.filename or source}: {error.strerror or error}."
        raise data_error("unreadable", message) from error


def _open(
    path: Path, header: Header, options: ReadOptions, schema: Schema | None
) -> "NamedArrays | ImageFolder | Table":
    suffix = path.suffix.lower()
    if path.is_dir():
        return arrays.open_folder(path) or ImageFolder(path)
    if is_image_file(path):
        return ImageFolder(path)
    if suffix == ".npz":
        return arrays.open_npz(path)
    if suffix == ".npy":
        return NamedArrays(path, {"x": partial(arrays.load_array, path)})
    if re.search(r"[-.]idx\d", path.name):
        return NamedArrays(path, {"x": partial(arrays.read_idx, path)})
    if suffix in _PICKLES:
        raise malformed(path, "is a pickle, which is never opened. Save it with numpy.savez.")
    # pandas is slow to load and only tables need it, so the table modules are imported late.
    from nucfl.data.tables.formats import open_table

    return open_table(path, header, options, schema)

"""Checks for identifiers and free text, since the names of categories and classes leave a site."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.data.checks import screening
from nucfl.data.checks.source import ParsedSource
from nucfl.data.findings import Finding, Note, Remedy, Stop
from nucfl.data.images import dicom, pictures
from nucfl.data.schema.names import MISSING_LEVEL, column_key, is_listed, is_number
from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.data.tables.roles import Roles
    from nucfl.data.tables.table import Cells, Table

_ADVICE = {
    "data.label": "Set data.label to the column of classes.",
    "data.ignore": "List it in data.ignore.",
    "data.categorical": "List it in data.ignore, or in data.categorical if its values are "
    "categories that other sites may see.",
    "data.numeric": "List it in data.ignore, in data.categorical if it holds codes for a few "
    "kinds, or in data.numeric if it is a measurement.",
}


def check_label_names(source: ParsedSource) -> Iterator[Finding]:
    if not (parsed := source.table) or not (label := parsed.label):
        return
    if screening.identifies_people(label.counts):
        yield identifier_stop(parsed.table, parsed.roles, label.cells, "data.label", source.options)
    elif not source.options.classes:
        yield from _note_rare_names(label.cells, label.counts)


def check_categories(source: ParsedSource) -> Iterator[Finding]:
    if not (parsed := source.table):
        return
    options = source.options
    for cells, counts in parsed.categories.items():
        declared = is_listed(cells.name, options.categorical, options.categories)
        if screening.identifies_people(counts) or (
            not declared and screening.looks_personal(cells.name, counts)
        ):
            yield identifier_stop(parsed.table, parsed.roles, cells, "data.ignore", options)
        elif not declared and screening.may_identify(cells.name, counts):
            yield identifier_stop(parsed.table, parsed.roles, cells, "data.categorical", options)
        elif not is_listed(cells.name, options.categories):
            yield from _note_rare_names(cells, counts)


def check_numbers(source: ParsedSource) -> Iterator[Finding]:
    if not (parsed := source.table):
        return
    options = source.options
    for cells, distinct in parsed.numbers.items():
        if is_listed(cells.name, options.numeric, options.codes):
            continue
        values = distinct[cells.index]
        if screening.numbers_identify(cells.name, values):
            yield identifier_stop(parsed.table, parsed.roles, cells, "data.numeric", options)
        elif screening.numbers_may_identify(cells.name, values):
            role = "data.group" if screening.repeats_like_people(cells) else "data.ignore"
            yield Note(
                f"The input {cells.heading} looks like an identifier, which teaches a model "
                f"nothing true. Name it in {role}, or in data.numeric if it is a measurement."
            )


def check_subgroups(source: ParsedSource) -> Iterator[Finding]:
    for name, levels in source.dataset.side_columns.items():
        cells = source.table.table.find(name) if source.table else None
        assert cells
        found = np.unique_counts(levels[levels != MISSING_LEVEL])
        counts = dict(zip(found.values.tolist(), found.counts.tolist(), strict=True))
        if (
            screening.identifies_people(counts)
            or screening.looks_personal(cells.name, counts)
            or screening.may_identify(cells.name, counts)
            or screening.has_one_off_values(counts)
        ):
            key, prefix = "evaluation.subgroups", f"{source.dataset.origin}, "
            problem = f"column {cells.heading} looks like an identifier. Remove it from {key}."
            yield Stop(problem, "identifier", key, prefix=prefix)


def check_owner_allows(source: ParsedSource) -> Iterator[Finding]:
    """Values that look personal leave only if the owner's own settings name their column."""
    if not (parsed := source.table):
        return
    options, own = source.options, source.own
    sent = {
        cells: counts
        for cells, counts in parsed.categories.items()
        if is_listed(cells.name, options.categorical)
        and not is_listed(cells.name, options.categories)
    }
    if parsed.label and not options.classes:
        sent = {parsed.label.cells: parsed.label.counts, **sent}
    if refused := [
        cells
        for cells, counts in sent.items()
        if screening.looks_personal(cells.name, counts)
        and not screening.identifies_people(counts)  # no setting allows those
        and cells.name not in map(column_key, (own.label, *own.categorical))
    ]:
        yield Stop(
            f"has values in {listing(cells.name for cells in refused)} that look like identifiers "
            "or free text, and the server's settings would send them. To allow that, give nucfl "
            "client the same data.label and data.categorical with --config. Or else ask for "
            "data.ignore.",
            "identifier",
            "data.ignore",
            tuple(cells.position for cells in refused),
            prefix=f"{source.dataset.origin} ",
        )


def check_class_names(source: ParsedSource) -> Iterator[Finding]:
    """Arrays or images may be labelled with a name for each row, or nearly so."""
    dataset = source.dataset
    if dataset.kind == "table" or dataset.declared or source.options.classes:
        return
    words = [name for name in dataset.classes if not is_number(name)]
    unique = len(words) > 10 and 3 * len(words) > 2 * len(dataset)
    if unique or any(map(screening.has_email, words)):
        yield Note(
            "The labels look like identifiers, and they leave the site as the names of the "
            "classes. Label each row with its class."
        )


def _note_rare_names(cells: "Cells", counts: dict[str, int]) -> Iterator[Finding]:
    one_off = len(cells.index) >= 20 and screening.has_one_off_values(counts)
    if one_off or screening.looks_personal(cells.name, counts):
        yield Note(
            f"The values of {cells.heading} leave the site by name, and some may each belong to "
            "one person. If they do, take the column out of the study."
        )


def identifier_stop(
    table: "Table", roles: "Roles", cells: "Cells", key: str, options: ReadOptions
) -> Stop:
    """`key` is the setting that would let the column through, or else take it out."""
    message = (
        f"has a column, {cells.heading}, that looks like an identifier or free text "
        f"({len(cells.values):,} different values in {len(table):,} rows). {_ADVICE[key]}"
    )
    keys = []
    if key != "data.label":
        keys += _guess_only_input(cells, len(roles.inputs))
        if screening.repeats_like_people(cells):
            message += " If rows with one value are one patient's, name it in data.group."
            keys += [] if options.group else ["group"]
        is_code = screening.names_id(cells.name) and not screening.names_person(cells.name)
        is_code &= cells.has_few_values and key != "data.ignore"
        keys.append("categorical" if is_code else "ignore")
    remedies = [Remedy(each, [cells.heading]) for each in keys]
    return Stop(message, "identifier", key, (cells.position,), remedies, f"{table.origin} ")


def _guess_only_input(cells: "Cells", inputs: int) -> list[str]:
    """File names suggest data.image and sentences data.text, unless there are many other inputs."""
    texts = cells.spellings.str.lower()
    if texts.str.endswith((*pictures.SUFFIXES, *dicom.SUFFIXES)).mean() > 0.5:
        return ["image"] if inputs <= 8 else []
    return ["text"] if inputs <= 2 and texts.str.count(" ").median() >= 5 else []

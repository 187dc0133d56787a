"""A table of training or test rows as a Dataset."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.checks import LabelColumn, ParsedSource
from nucfl.data.checks.identifiers import identifier_stop
from nucfl.data.checks.labels import many_labels_stop
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.absent import find_absences
from nucfl.data.dictionary.mapping import map_table, take_rows
from nucfl.data.dictionary.names import find_near, headings_of
from nucfl.data.dictionary.remedies import find_remedies, offer_blank_label
from nucfl.data.dictionary.units import check_units
from nucfl.data.findings import (
    DataError,
    Remedy,
    Stop,
    collecting,
    data_error,
    malformed,
    unconfirmed,
)
from nucfl.data.people.columns import set_ids_aside
from nucfl.data.schema.features import Column
from nucfl.data.schema.naming import (
    column_key,
    is_listed,
    keep_apart,
    map_labels,
    matches,
    merge_spellings,
)
from nucfl.data.schema.schema import LABELS, MAX_CATEGORIES
from nucfl.data.tables import values
from nucfl.data.tables.header import training_header
from nucfl.data.tables.outcomes import add_outcomes
from nucfl.data.tables.risks import find_risks
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import ColumnReader, Values, find_column, refuse_missing
from nucfl.errors import suggestion

_KEYS_OF_ONE_COLUMN = ("label", "time", "image", "text", "site_column", "group")
_ROLES = (*_KEYS_OF_ONE_COLUMN, "ignore", "categorical", "categories", "numeric", "codes")
_COMPATIBLE = (
    {"site_column", "group", "ignore"},
    {"image", "text", "group"},
    {"label", "categorical"},
    {"categorical", "categories"},
    {"numeric", "codes"},
)
_LABEL_NAMES = re.compile(r"(^|_)(label|lable|target|class|outcome|result|diagnosis|y)s?($|_)")
# Reading more spellings than this value by value is slow, and no setting would let them through.
_MAX_SPELLINGS = 20 * MAX_CATEGORIES


def read_table(table: Table, source: ParsedSource) -> None:
    """Fill in `source`. A column that cannot be read adds a Stop, and the others are still read."""
    if not len(table):
        raise data_error("too-few-rows", f"{table.origin} has a header but no rows.", "data.label")
    options, findings = source.options, source.findings
    _check_settings(options)
    mapped = map_table(table, options)
    absences = find_absences(table, mapped.table, options, at_site=source.floor > 1)
    table, source.renamed = mapped.table, mapped.sources
    of_names = [*absences.findings, *check_units(table.origin, mapped.sources, options)]
    findings += unconfirmed(of_names, options)
    if options.risk_column:
        source.risks = find_risks(table, options, at_site=source.floor > 1)
        table = take_rows(table, source.risks.kept)
    named = (options.label, options.site_column, options.named_group, options.image or options.text)
    label, site, group, content = (table.find(name) if name else None for name in named)
    source.table, outcome_columns = table, options.outcome_columns
    _choose_inputs(table, source, label, [site, group, content, *map(table.find, outcome_columns)])
    set_ids_aside(source)
    reader = ColumnReader(table, [*source.inputs, *filter(None, (label, site))], options)
    x, columns, levels = np.empty((len(table), len(source.inputs)), np.float32), [], {}
    dataset = Dataset(x, np.zeros(len(table), np.int64), (), table.origin, "table")
    source.dataset = dataset = replace(dataset, absent=absences.inputs, unfound=absences.unfound)
    spellings = {}
    if options.outcome_kind:
        with collecting(findings):
            dataset = add_outcomes(dataset, table, options)
    elif label:
        with collecting(findings):
            y, classes = _read_labels(source, reader, label)
            dataset = replace(dataset, y=y, classes=classes)
            if not options.classes:
                spellings[LABELS] = reader.padded_codes(label)
    for place, cells in enumerate(source.inputs):
        try:
            column, x[:, place] = _read_input(source, reader, cells)
            columns.append(column)
        except DataError as error:
            remedies = error.stop.remedies or find_remedies(reader, cells, error.stop)
            findings.append(replace(error.stop, remedies=remedies))
    spellings |= {cells.name: reader.padded_codes(cells) for cells in source.categories}
    if content:
        with collecting(findings):
            if options.image:
                paths, mends = values.read_paths(table, content, options)
                dataset = replace(dataset, x=paths, kind="images")
                findings += mends
            else:
                refuse_missing(table, content, [""], "holds no text")
                dataset = replace(dataset, x=values.read_texts(content), kind="array")
    if site:
        with collecting(findings):
            refuse_missing(table, site, ["", "?"], "names no site")
            site_ids, names = merge_spellings(reader.names(site), site.index)
            dataset = replace(dataset, site_ids=site_ids, site_names=names)
    for name in options.subgroups:
        with collecting(findings):
            cells = find_column(table, name, "evaluation.subgroups")
            levels[name] = values.read_levels(table, cells, options)
    source.dataset = replace(dataset, side_columns=levels, columns=columns, spellings=spellings)


def _read_labels(
    source: ParsedSource, reader: ColumnReader, cells: Cells
) -> tuple[NDArray[np.int64], list[str]]:
    if len(cells.values) > _MAX_SPELLINGS:
        raise many_labels_stop(source, cells, reader.is_number(cells)).error()
    label_map, kept = source.options.label_map, keep_apart(source.options.classes, source.options)
    try:
        written = reader.labels(cells, allowed_missing=[*label_map, *kept])
    except DataError as error:
        raise offer_blank_label(error.stop, reader, cells).error() from None
    y, classes = merge_spellings(map_labels(written, label_map), cells.index, kept)
    counts = dict(zip(classes, np.bincount(y).tolist(), strict=True))
    source.label = LabelColumn(cells, written, counts)
    return y, classes


def _read_input(source: ParsedSource, reader: ColumnReader, cells: Cells) -> tuple[Column, Values]:
    options = source.options
    categorical = is_listed(cells.name, options.categorical, options.categories)
    numeric = is_listed(cells.name, options.numeric, options.codes)
    if categorical or (not numeric and reader.holds_text(cells)):
        if len(cells.values) > _MAX_SPELLINGS:
            raise identifier_stop(source, cells, "data.ignore").error()
        column, codes = reader.categories(cells)
        rows = np.unique_counts(codes[~np.isnan(codes)]).counts.tolist()
        source.categories[cells] = dict(zip(column.categories, rows, strict=True))
        return column, codes
    source.numbers[cells] = distinct = reader.distinct_numbers(cells)
    column = Column(name=cells.name, kind="empty" if np.isnan(distinct).all() else "number")
    return column, distinct.astype(np.float32)[cells.index]


def _choose_inputs(
    table: Table, source: ParsedSource, label: Cells | None, taken: list[Cells | None]
) -> None:
    """Sort the columns that have no other role. Absent and nameless ones add to the findings."""
    options, findings = source.options, source.findings
    if label is None and not options.outcome_kind:
        label = _guess_label(table, options)
        headings = [cells.heading for cells in table.columns]
        stop = training_header(options).not_found(table.origin, headings).stop
        findings.append(_offer_label(stop, label.heading, source) if label else stop)
    names = {cells.name for cells in table.columns}
    for key in ("image", "text"):
        absent = (name for name in _named(options, key) if column_key(name) not in names)
        findings += [table.lacks_column(name, f"data.{key}").stop for name in absent]
    others = [cells for cells in table.columns if cells not in (label, *taken)]
    if options.risk_column:
        others = [cells for cells in others if cells.name != column_key(options.risk_column)]
    if options.image or options.text or (options.risk_column and not options.inputs):
        source.ignored = others
        return
    left_out = {column_key(name) for name in options.ignore}
    if places := {column_key(name): place for place, name in enumerate(options.inputs)}:
        left_out |= names - places.keys()
        others = sorted((c for c in others if c.name), key=lambda c: places.get(c.name, 0))
    for cells in others:
        if cells.name and cells.name in left_out:
            source.ignored.append(cells)
        elif cells.name and not re.fullmatch(r"unnamed: \d+", cells.name):
            with collecting(findings):
                table.find(cells.heading)  # refuses a name that is used twice
                source.inputs.append(cells)
        elif (cells.spellings != "").any() and not _is_row_index(cells):
            problem = f"has values but no name in column {cells.position}. Name it or remove it."
            findings.append(malformed(table.origin, problem, "data.columns").stop)
    if not (source.inputs or options.risk_column):
        problem = "has no column to learn from beside the label."
        findings.append(malformed(table.origin, problem, "data.ignore").stop)


def _named(options: ReadOptions, key: str) -> list[str]:
    value = options.labels if key == "label" else getattr(options, key)
    return [value] if isinstance(value, str) else list(value or [])


def _check_settings(options: ReadOptions) -> None:
    roles: dict[str, str] = {}
    for key in _ROLES:
        for name in _named(options, key):
            other = roles.setdefault(column_key(name), key)
            if other != key and not any({other, key} <= pair for pair in _COMPATIBLE):
                message = f"{name} is in both data.{other} and data.{key}. Keep one."
                raise data_error("bad-setting", message, f"data.{key}")
    for name in options.inputs:
        if (other := roles.get(column_key(name), "")) in (*_KEYS_OF_ONE_COLUMN, "ignore"):
            message = f"{name} is in both data.{other} and data.inputs. Keep one."
            raise data_error("bad-setting", message, "data.inputs")
    if (other := roles.get(column_key(options.risk_column or ""), "numeric")) != "numeric":
        message = f"{options.risk_column} is in both data.{other} and model.risk_column. Keep one."
        raise data_error("bad-setting", message, "model.risk_column")
    if options.inputs and (options.image or options.text):
        message = "With data.image or data.text, that column is the only input. Remove data.inputs."
        raise data_error("bad-setting", message, "data.inputs")
    labels = map(column_key, headings_of([options.label], options))
    if options.columns and not any(is_listed(name, options.columns) for name in labels):
        problem = f"data.label = {options.label!r} is not among data.columns."
        hint = suggestion(options.label, options.columns)
        raise data_error("bad-setting", f"{problem} {hint}", "data.label")


def _guess_label(table: Table, options: ReadOptions) -> Cells | None:
    """A column with nearly the label's name, or one of few values that is named like a label or
    is the last."""
    taken = {column_key(name) for key in (*_ROLES, "inputs") for name in _named(options, key)}
    free = {cells.name: cells for cells in table.columns if cells.name and cells.name not in taken}
    few = [cells for cells in free.values() if 2 <= len(cells.values) <= 50]
    named = [cells for cells in few if _LABEL_NAMES.search(cells.name)]
    # A manifest's findings may be many, and its last column a measurement of the picture.
    many = (cells for cells in free.values() if 50 < len(cells.values) < len(table) / 2)
    named = named or [cells for cells in many if "label" in cells.name]
    last = [cells for cells in few if cells is table.columns[-1]]
    last = [cells for cells in last if not matches(cells.spellings, r"-?\d*\.\d*[1-9]0*").any()]
    if options.label != ReadOptions().label and (near := find_near(options.label, free)):
        return free[near]
    return next(reversed(named or last), None)


def _offer_label(stop: Stop, heading: str, source: ParsedSource) -> Stop:
    """Where the study has several files, this one gives way, unless all have that heading."""
    options, for_study = source.options, Remedy("label", heading)
    is_named = options.label != ReadOptions().label
    is_agreed = is_named and (options.inputs or options.label != source.own.label)
    if not is_agreed and options.site is None:
        return replace(stop, remedies=[for_study])
    own = Remedy(("map", options.label, "from"), heading)
    return replace(stop, remedies=[own], study_remedy=None if is_agreed else for_study)


def _is_row_index(cells: Cells) -> bool:
    """Whether this is the unnamed first column that pandas and R write."""
    unique = len(cells.values) == len(cells.index)
    return cells.position == 1 and unique and bool(matches(cells.spellings, "[0-9]+").all())

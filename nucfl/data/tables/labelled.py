"""A table of training or test rows as a Dataset."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.checks.identifiers import identifier_stop
from nucfl.data.dataset import Dataset
from nucfl.data.findings import DataError, Finding, Remedy, Stop, collecting, data_error
from nucfl.data.schema.features import Column
from nucfl.data.schema.names import is_listed, map_labels, merge_spellings
from nucfl.data.schema.schema import LABELS, MAX_CATEGORIES
from nucfl.data.tables.roles import (
    Roles,
    find_column,
    find_roles,
    read_groups,
    read_levels,
    read_paths,
    read_texts,
    refuse_missing,
)
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import ColumnReader, Values

# Reading more spellings than this value by value is slow, and no setting would let them through.
_MAX_SPELLINGS = 20 * MAX_CATEGORIES


class LabelColumn(NamedTuple):
    cells: Cells
    written: list[str]  # each distinct value, before data.label_map
    counts: dict[str, int]  # the rows of each class


@dataclass(eq=False)
class ParsedTable:
    """What the checks need to know of the columns that could be read."""

    table: Table
    roles: Roles
    label: LabelColumn | None = None
    categories: dict[Cells, dict[str, int]] = field(default_factory=dict)  # the rows of each
    numbers: dict[Cells, NDArray[np.float64]] = field(default_factory=dict)  # by distinct value


def read_table(table: Table, options: ReadOptions) -> tuple[Dataset, ParsedTable]:
    """A column that cannot be read is a Stop among the findings, and the others are still read."""
    if not len(table):
        raise data_error("too-few-rows", f"{table.origin} has a header but no rows.", "data.label")
    reader = _TableReader(table, options)
    return reader.read(), reader.parsed


class _TableReader:
    def __init__(self, table: Table, options: ReadOptions) -> None:
        self._table, self._options = table, options
        self._findings: list[Finding] = []
        self._roles = roles = find_roles(table, options, self._findings)
        self.parsed = ParsedTable(table, roles)
        used = [*roles.inputs, *filter(None, (roles.label, roles.site))]
        self._reader = ColumnReader(table, used, options)
        self._spellings: dict[str, list[str]] = {}

    def read(self) -> Dataset:
        table, roles, options, findings = self._table, self._roles, self._options, self._findings
        x, columns, levels = np.empty((len(table), len(roles.inputs)), np.float32), [], {}
        dataset = Dataset(x, np.zeros(len(table), np.int64), (), table.origin, kind="table")
        if roles.label:
            with collecting(findings):
                y, classes = self._read_labels(roles.label)
                dataset = replace(dataset, y=y, classes=classes)
        for place, cells in enumerate(roles.inputs):
            try:
                column, x[:, place] = self._read_input(cells)
                columns.append(column)
            except DataError as error:
                remedies = error.stop.remedies or [self._find_remedy(cells, error.stop)]
                findings.append(replace(error.stop, remedies=remedies))
        if roles.content:
            with collecting(findings):
                if options.image:
                    dataset = replace(dataset, x=read_paths(table, roles.content), kind="images")
                else:
                    refuse_missing(table, roles.content, [""], "holds no text")
                    dataset = replace(dataset, x=read_texts(roles.content), kind="array")
        if roles.site:
            with collecting(findings):
                refuse_missing(table, roles.site, ["", "?"], "names no site")
                site_ids, names = merge_spellings(self._reader.names(roles.site), roles.site.index)
                dataset = replace(dataset, site_ids=site_ids, site_names=names)
        if roles.group:
            with collecting(findings):
                dataset = replace(dataset, groups=read_groups(table, roles.group))
        for name in options.subgroups:
            with collecting(findings):
                cells = find_column(table, name, "evaluation.subgroups")
                levels[name] = read_levels(table, cells, options)
        dataset = replace(dataset, side_columns=levels, columns=columns, spellings=self._spellings)
        return dataset.with_findings(*findings)

    def _read_labels(self, cells: Cells) -> tuple[NDArray[np.int64], list[str]]:
        self._refuse_too_many(cells, "data.label")
        label_map = self._options.label_map
        written = self._reader.labels(cells, allowed_missing=list(label_map))
        y, classes = merge_spellings(map_labels(written, label_map), cells.index)
        counts = dict(zip(classes, np.bincount(y).tolist(), strict=True))
        self.parsed.label = LabelColumn(cells, written, counts)
        if not self._options.classes:
            self._spellings[LABELS] = self._reader.padded_codes(cells)
        return y, classes

    def _read_input(self, cells: Cells) -> tuple[Column, Values]:
        options, reader = self._options, self._reader
        categorical = is_listed(cells.name, options.categorical, options.categories)
        numeric = is_listed(cells.name, options.numeric, options.codes)
        if categorical or (not numeric and reader.holds_text(cells)):
            self._refuse_too_many(cells, "data.ignore")
            column, codes = reader.categories(cells)
            rows = np.unique_counts(codes[~np.isnan(codes)]).counts.tolist()
            self.parsed.categories[cells] = dict(zip(column.categories, rows, strict=True))
            self._spellings[cells.name] = reader.padded_codes(cells)
            return column, codes
        self.parsed.numbers[cells] = distinct = reader.distinct_numbers(cells)
        column = Column(name=cells.name, kind="empty" if np.isnan(distinct).all() else "number")
        return column, distinct.astype(np.float32)[cells.index]

    def _refuse_too_many(self, cells: Cells, key: str) -> None:
        if len(cells.values) > _MAX_SPELLINGS:
            raise identifier_stop(self._table, self._roles, cells, key, self._options).error()

    def _find_remedy(self, cells: Cells, stop: Stop) -> Remedy:
        words = self._reader.stray_words(cells) if stop.key == "data.missing" else []
        # A value such as <5 or 7O is a measurement to mend, and calling it missing would hide it.
        if 0 < len(words) <= 3 and not re.search(r"[<>]|[1-9]", "".join(words)):
            return Remedy("missing", words)
        if stop.key == "data.decimal":
            return Remedy("decimal", ["," if self._table.delimiter == ";" else "."])
        is_mixed = stop.key == "data.categorical" and cells.has_few_values
        return Remedy("categorical" if is_mixed else "ignore", [cells.heading])

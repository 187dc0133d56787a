"""A table of training or test rows as a Dataset."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.checks import screening
from nucfl.data.dataset import Dataset
from nucfl.data.findings import data_error
from nucfl.data.groups import Ids, hash_ids
from nucfl.data.schema.features import Column
from nucfl.data.schema.names import (
    column_key,
    is_alphabet,
    is_number,
    map_labels,
    merge_spellings,
    normalize_value,
)
from nucfl.data.schema.schema import LABELS, Kind
from nucfl.data.tables.contents import guess_content_key, read_paths, read_texts
from nucfl.data.tables.identifiers import find_repeated_ids, refuse_identifier, repeats_like_people
from nucfl.data.tables.problems import Problems
from nucfl.data.tables.roles import find_roles
from nucfl.data.tables.subgroups import find_column, read_levels
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import MISSING, ColumnReader, Values
from nucfl.errors import InputError, listing

# A text column with more spellings than this is not examined value by value.
_MAX_SPELLINGS = 20 * screening.MAX_CATEGORIES


def read_table(table: Table, options: ReadOptions, at_site: bool) -> Dataset:
    """With `at_site`, names that could identify a person are refused."""
    if not len(table):
        raise data_error("too-few-rows", f"{table.origin} has a header but no rows.", "data.label")
    return _LabelledTable(table, options, at_site).read()


class _LabelledTable:
    def __init__(self, table: Table, options: ReadOptions, at_site: bool) -> None:
        self._table, self._options, self._at_site = table, options, at_site
        self._problems = Problems(table.origin, options)
        self._roles = roles = find_roles(table, options, at_site, self._problems)
        read = [*roles.inputs, *filter(None, (roles.label, roles.site))]
        self._reader = ColumnReader(table, read, options)
        self._notes: list[str] = []
        self._personal: dict[str, int] = {}
        self._spellings: dict[str, list[str]] = {}

    def read(self) -> Dataset:
        table, roles, problems = self._table, self._roles, self._problems
        x, columns = np.empty((len(table), len(roles.inputs)), np.float32), []
        dataset = Dataset(x, np.zeros(0, np.int64), (), table.origin, kind="table")
        if roles.label:
            with problems.collecting():
                y, classes = self._read_labels(roles.label)
                dataset = replace(dataset, y=y, classes=classes)
        for place, cells in enumerate(roles.inputs):
            try:
                column, x[:, place] = self._read_input(cells)
                columns.append(column)
            except InputError as error:
                problems.add(error)
                self._suggest_remedy(cells, error)
        if roles.content:
            with problems.collecting():
                read = read_paths if self._options.image else read_texts
                kind: Kind = "images" if self._options.image else "array"
                dataset = replace(dataset, x=read(table, roles.content), kind=kind)
        if roles.site:
            with problems.collecting():
                self._refuse_gaps(roles.site, ["", "?"], "site")
                site_ids, names = merge_spellings(self._reader.names(roles.site), roles.site.index)
                dataset = replace(dataset, site_ids=site_ids, site_names=names)
        if roles.group:
            with problems.collecting():
                dataset = replace(dataset, groups=self._read_groups(roles.group))
        levels = {}
        for name in self._options.subgroups:
            with problems.collecting():
                cells = find_column(table, name, "evaluation.subgroups")
                levels[name] = read_levels(table, cells, self._options, self._at_site)
        problems.raise_any()
        dataset = replace(dataset, side_columns=levels, columns=columns)
        dataset = replace(dataset, spellings=self._spellings, personal=self._personal)
        return dataset.note(*self._notes, *self._note_ignored()) if self._at_site else dataset

    def _read_input(self, cells: Cells) -> tuple[Column, Values]:
        options, reader, table = self._options, self._reader, self._table
        categorical = cells.name in map(column_key, (*options.categorical, *options.categories))
        numeric = cells.name in map(column_key, (*options.numeric, *options.codes))
        if categorical or (not numeric and reader.holds_text(cells)):
            if len(cells.values) > _MAX_SPELLINGS:
                raise refuse_identifier(table, cells, "data.ignore")
            column, codes = reader.categories(cells)
            rows = np.unique_counts(codes[~np.isnan(codes)]).counts
            counts = dict(zip(column.categories, rows.tolist(), strict=True))
            if self._at_site:
                self._screen_categories(cells, counts, categorical)
            self._spellings[cells.name] = reader.padded_codes(cells)
            return column, codes
        values = reader.numbers(cells)
        if self._at_site and not numeric and screening.numbers_identify(cells.name, values):
            raise refuse_identifier(table, cells, "data.numeric")
        if not numeric and screening.numbers_may_identify(cells.name, values):
            role = "data.group" if repeats_like_people(cells) else "data.ignore"
            self._notes.append(
                f"The input {cells.heading} looks like an identifier, which teaches a model "
                f"nothing true. Name it in {role}, or in data.numeric if it is a measurement."
            )
        column = Column(name=cells.name, kind="empty" if np.isnan(values).all() else "number")
        return column, values.astype(np.float32)

    def _screen_categories(self, cells: Cells, counts: dict[str, int], declared: bool) -> None:
        is_personal = screening.looks_personal(cells.name, counts)
        if screening.identifies_people(counts) or (is_personal and not declared):
            raise refuse_identifier(self._table, cells, "data.ignore")
        if not declared and screening.may_identify(cells.name, counts):
            raise refuse_identifier(self._table, cells, "data.categorical")
        if cells.name not in map(column_key, self._options.categories):
            self._note_names(cells, counts, is_personal)

    def _note_names(self, cells: Cells, counts: dict[str, int], is_personal: bool) -> None:
        if is_personal:
            self._personal[cells.name] = cells.position
        if is_personal or (len(self._table) >= 20 and screening.has_one_off_values(counts)):
            self._notes.append(
                f"The values of {cells.heading} leave the site by name, and some may each belong "
                "to one person. If they do, take the column out of the study."
            )

    def _suggest_remedy(self, cells: Cells, error: InputError) -> None:
        problems, fault = self._problems, error.public
        few_codes = len(cells.values) <= min(len(self._table) / 5, 100)
        words = self._reader.stray_words(cells) if fault.key == "data.missing" else []
        if fault.code == "identifier" and (key := self._guess_only_input(cells)):
            problems.suggest(key, cells.heading)
        # A value such as <5 or 7O is a measurement to mend, and calling it a gap would hide it.
        elif 0 < len(words) <= 3 and not re.search(r"[<>]|[1-9]", "".join(words)):
            problems.suggest("missing", *words)
        elif fault.key == "data.decimal":
            problems.suggest("decimal", "," if self._table.delimiter == ";" else ".")
        elif fault.code != "identifier":
            is_mixed = fault.key == "data.categorical" and few_codes
            problems.suggest("categorical" if is_mixed else "ignore", cells.heading)
        elif repeats_like_people(cells) and not (
            self._options.group or problems.has_suggested("group")
        ):
            problems.suggest("group", cells.heading)
        else:
            is_code = few_codes and fault.key != "data.ignore" and screening.names_id(cells.name)
            is_code &= not screening.names_person(cells.name)
            problems.suggest("categorical" if is_code else "ignore", cells.heading)

    def _guess_only_input(self, cells: Cells) -> str | None:
        """Among many other inputs, a column of notes or file names is more likely a remark."""
        is_taken = any(map(self._problems.has_suggested, ("image", "text")))
        key = None if is_taken else guess_content_key(cells)
        return key if len(self._roles.inputs) <= (2 if key == "text" else 8) else None

    def _read_labels(self, cells: Cells) -> tuple[NDArray[np.int64], list[str]]:
        table, label_map = self._table, self._options.label_map
        if len(cells.values) > _MAX_SPELLINGS:
            raise refuse_identifier(table, cells, "data.label")
        written = self._reader.labels(cells, allowed_gaps=list(label_map))
        names = map_labels(written, label_map)
        y, classes = merge_spellings(names, cells.index)
        counts = dict(zip(classes, np.bincount(y).tolist(), strict=True))
        if self._at_site and screening.identifies_people(counts):
            raise refuse_identifier(table, cells, "data.label")
        if self._options.classes:
            return y, classes
        self._note_names(cells, counts, screening.looks_personal(cells.name, counts))
        if len(classes) > 20 and any(is_number(name) and "." in name for name in classes):
            problem = f"{table.origin} has measurements, not classes, in {cells.heading}."
            advice = "Set data.label to the column of classes, or list them in data.classes."
            raise data_error("bad-labels", f"{problem} {advice}", "data.label", (cells.position,))
        unmapped = ~np.isin(
            [normalize_value(name) for name in written], [normalize_value(key) for key in label_map]
        )
        numbers = unmapped & np.array([is_number(name) for name in names])
        words = unmapped & ~numbers
        if numbers.any() and words.any() and not is_alphabet(classes):
            rarer = min(words, numbers, key=lambda mask: mask[cells.index].sum())
            problem = "stands among labels that are partly numbers and partly words. Mend it, or"
            advice = "say in data.label_map which class it is."
            raise table.bad_cell(cells, rarer, f"{problem} {advice}", "data.label_map")
        self._spellings[LABELS] = self._reader.padded_codes(cells)
        return y, classes

    def _read_groups(self, cells: Cells) -> Ids:
        self._refuse_gaps(cells, list(MISSING), "group")
        return hash_ids(cells.spellings)[cells.index]

    def _refuse_gaps(self, cells: Cells, gaps: list[str], what: str) -> None:
        if (blank := np.array(cells.spellings.str.lower().isin(gaps), dtype=bool)).any():
            problem = f"names no {what}. Fill it in, or remove the row."
            raise self._table.bad_cell(cells, blank, problem)

    def _note_ignored(self) -> list[str]:
        names = {cells.name for cells in self._table.columns}
        absent = [name for name in self._options.ignore if column_key(name) not in names]
        notes = (
            [f"There is no column {listing(absent)}, which data.ignore lists."] if absent else []
        )
        return notes + ([] if self._roles.group else find_repeated_ids(self._roles.ignored))

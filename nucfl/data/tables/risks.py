"""The column of model.risk_column: a risk from 0 to 1, which is read as it is or not at all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.names import find_near
from nucfl.data.findings import Finding, Mend, Remedy, Stop, data_error
from nucfl.data.schema.features import SUREST, Column
from nucfl.data.schema.floors import word_count
from nucfl.data.schema.naming import column_key
from nucfl.data.tables import numbers as written
from nucfl.data.tables.table import Cells, Mask, Table
from nucfl.data.tables.values import ColumnReader

KEY = "model.risk_column"
_PERCENT = "[ \xa0\u202f]*[%\uff05]$"
_ROUNDING = 1e-6  # a risk that was worked out in single precision may pass 1 by this much


@dataclass(frozen=True)
class RiskColumn:
    cells: Cells
    kept: Mask  # the file's rows that have a risk
    risks: NDArray[np.float64]  # of those rows
    findings: list[Finding]

    def add_to(self, rows: Dataset) -> Dataset:
        """It goes in after the checks and declarations of the other columns, so none changes it."""
        x = np.column_stack([self.risks.astype(np.float32), np.asarray(rows.x)])
        columns = [Column(name=self.cells.name, kind="number"), *rows.columns]
        rows = replace(rows, x=x, columns=columns, risk_column=self.cells.name)
        return replace(rows, without_risk=int(np.count_nonzero(~self.kept)))


def find_risks(table: Table, options: ReadOptions, at_site: bool) -> RiskColumn:
    """`table` has been mapped."""
    name = str(options.risk_column)
    if (cells := table.find(name)) is None:
        raise _lacks(table, name).error()
    risks, findings = read_risks(table, cells, options)
    if not (kept := ~np.isnan(risks)).any():
        problem = f"has no value in {cells.heading}, which {KEY} names."
        raise data_error("bad-values", problem, KEY, origin=table.origin)
    if gaps := int(np.count_nonzero(~kept)):
        count = f"{gaps:,}" if at_site else word_count(gaps).capitalize()
        findings.append(Mend(f"{count} rows have no {cells.heading}, and are left out."))
    if np.isin(risks, (0, 1)).any():
        message = f"In {cells.heading}, a risk of exactly 0 or 1 has no log-odds."
        findings.append(Mend(f"{message} It counts as {SUREST:f} or {1 - SUREST:f}."))
    return RiskColumn(cells, kept, risks[kept], findings)


def read_risks(
    table: Table, cells: Cells, options: ReadOptions
) -> tuple[NDArray[np.float64], list[Finding]]:
    """Each row's number or NaN. A percent sign is plain, and any other scale is checked later."""
    is_percent = cells.matches(f".*[0-9]{_PERCENT}")
    if is_percent.any():
        values = np.array(cells.values.to_numpy(object, na_value=""), dtype=object)
        values[is_percent] = cells.texts[is_percent].str.replace(_PERCENT, "", regex=True)
        cells = replace(cells, values=pd.Series(values, dtype=object))
    reader = ColumnReader(table, [cells], _with_decimal(cells, options))
    if (limits := written.is_limit(cells) & ~reader.is_missing(cells)).any():
        problem = "is a limit and not a risk. Give it a number under `values` in data.map."
        raise table.bad_cell(cells, limits, problem, "data.map")
    numbers = reader.distinct_numbers(cells) / np.where(is_percent, 100, 1)
    numbers = np.where(abs(numbers - 0.5) < 0.5 + _ROUNDING, numbers.clip(0, 1), numbers)
    mend = Mend(f"In {cells.heading}, a number before % is read as a percent.")
    return numbers[cells.index], [mend] if is_percent.any() else []


def _with_decimal(cells: Cells, options: ReadOptions) -> ReadOptions:
    """No risk has a thousands mark, so 12,500 can only be twelve and a half."""
    mark = "," if cells.matches("[0-9]*,[0-9]+").any() else "."
    return options.model_copy(update={"decimal": options.decimal or mark})


def _lacks(table: Table, name: str) -> Stop:
    stop = table.lacks_column(name, KEY).stop
    headings = {cells.name: cells.heading for cells in table.columns if cells.name}
    near = find_near(column_key(name), headings)
    advice = f" If this file has another name for it, give that as data.map.{name}.from."
    remedies = [Remedy(("map", name, "from"), headings[near])] if near else []
    return replace(stop, message=stop.message.rstrip() + advice, remedies=remedies)


def check_range(
    risks: NDArray[np.float64], heading: str, path: tuple[str, ...], where: str = ""
) -> Iterator[Stop]:
    """`path` is that of the column's entry in the config. No confirmation makes these risks."""
    if not len(risks := risks[~np.isnan(risks)]) or 0 <= risks.min() <= risks.max() <= 1:
        return
    outside = risks[(risks < 0) | (risks > 1)]
    start = f"{heading}{where} has {len(outside):,} of {len(risks):,} values outside 0 to 1"
    codes = np.unique(outside)
    if len(codes) <= 2 and not (codes % 1).any() and len(np.unique(risks)) > 10:
        names = [f"{code:.0f}" for code in codes]
        advice = f"{start}, all {' or '.join(names)}. If that marks a missing risk, say so."
        yield Stop(advice, "bad-values", "data.map", remedies=[Remedy((*path, "missing"), names)])
    elif risks.min() >= 0 and risks.max() <= 100:
        remedy = Remedy((*path, "factor"), 0.01)
        yield Stop(
            f"{start}. If they are percents, give them a factor of 0.01. If they are a score's "
            "points, give each its published risk under `values` in data.map, or let "
            'model.name = "regression" fit one with the column in data.inputs.',
            "bad-values",
            "data.map",
            remedies=[remedy],
            study_remedy=None if where else remedy,
        )
    else:
        yield Stop(
            f"{start}, from {risks.min():g} to {risks.max():g}, so it is no risk. Turn log-odds x "
            "into 1 / (1 + exp(-x)) in the file, and list any code for a missing value under "
            '`missing` in data.map. For a score\'s points, let model.name = "regression" fit the '
            "risks, with the column in data.inputs.",
            "bad-values",
            "data.map",
        )

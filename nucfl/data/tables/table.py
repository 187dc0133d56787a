"""A table as text cells, and errors that point into it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.data.fitting import misfit
from nucfl.data.names import column_key
from nucfl.errors import InputError

MAX_FILE_BYTES = 4 * 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 300_000_000

Mask = NDArray[np.bool_]
_BLANKS = " \t\r\n\xa0\u2009\u202f\u3000\u200b\ufeff\x1a"
_FULL_WIDTH_NUMBER = "[-.,\uff0b-\uff0e\uff10-\uff19]+"


@dataclass(frozen=True, eq=False)
class Cells:
    """One column, as its distinct texts and each row's place among them."""

    heading: str
    values: pd.Series
    index: NDArray[np.int32]

    @classmethod
    def of(cls, heading: str, texts: pd.Series) -> "Cells":
        index, distinct = pd.factorize(texts.fillna("").str.strip(_BLANKS))
        values = pd.Series(distinct, dtype="str")
        if (wide := values.str.fullmatch(_FULL_WIDTH_NUMBER)).any():
            values = values.mask(wide, values.str.normalize("NFKC"))
        return cls(heading.strip(_BLANKS), values, index.astype(np.int32))

    @cached_property
    def name(self) -> str:
        return column_key(self.heading)

    def first_row(self, among: Mask) -> int:
        """The first row whose text is one of `values[among]`."""
        return int(among[self.index].argmax())


@dataclass(frozen=True, eq=False)
class Table:
    """`lines` are the rows' numbers in the file. A `delimiter` of None means typed cells."""

    origin: str
    columns: Sequence[Cells]
    lines: NDArray[np.int64]
    delimiter: str | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str) -> Cells | None:
        key = column_key(name)
        if self._uses[key] > 1:
            raise misfit(self.origin, f"has two columns named {key}. Rename or remove one.")
        return self._by_name.get(key)

    def bad_cell(self, cells: Cells, among: Mask, problem: str) -> InputError:
        """An error about the first such cell. Only `problem` and the place may leave the site."""
        row = cells.first_row(among)
        text = cells.values.iloc[cells.index[row]]
        shown = repr(text[:40] + "..." * (len(text) > 40)) if text else "the empty cell"
        place = f"row {self.lines[row]}, column {cells.heading}"
        return InputError(
            f"{self.origin}, {place}: {shown} {problem}", public=f"The value in {place} {problem}"
        )

    @cached_property
    def _uses(self) -> Counter[str]:
        return Counter(cells.name for cells in self.columns)

    @cached_property
    def _by_name(self) -> dict[str, Cells]:
        return {cells.name: cells for cells in self.columns}


def check_size(origin: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise misfit(
            origin,
            f"is past the limit of {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells for a table. "
            "Use a part of it, or save its numbers as an .npz file.",
        )

"""The column that is a table's only input: `data.image` names files, and `data.text` is prose."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nucfl.data.images import dicom, pictures
from nucfl.data.tables.table import Cells, Table


def guess_content_key(cells: Cells) -> str | None:
    """Only ever a suggestion: "image" for names of image files, and "text" for sentences."""
    texts = cells.spellings.str.lower()
    if texts.str.endswith((*pictures.SUFFIXES, *dicom.SUFFIXES)).mean() > 0.5:
        return "image"
    return "text" if texts.str.count(" ").median() >= 5 else None


def read_paths(table: Table, cells: Cells) -> NDArray[np.object_]:
    """Relative to the table's own folder, or to the working folder for a DataFrame."""
    _refuse_blanks(table, cells, "names no image")
    folder = Path(table.origin).parent if Path(table.origin).is_file() else Path()
    # A manifest that was written on Windows has backslashes.
    paths = [str(folder / name.replace("\\", "/")) for name in cells.spellings]
    return np.array(paths, dtype=object)[cells.index]


def read_texts(table: Table, cells: Cells, blanks_allowed: bool = False) -> NDArray[np.object_]:
    if not blanks_allowed:
        _refuse_blanks(table, cells, "holds no text")
    # Programs differ in how they save a line break, a space and an accent, and tokenizers can tell.
    texts = cells.spellings.str.replace("\r\n", "\n").str.replace("\xa0", " ").str.normalize("NFC")
    return np.array(texts.tolist(), dtype=object)[cells.index]


def _refuse_blanks(table: Table, cells: Cells, problem: str) -> None:
    if (blank := np.array(cells.spellings == "", dtype=bool)).any():
        others = int(blank[cells.index].sum()) - 1
        more = f" So too in {others:,} more rows." if others else ""
        raise table.bad_cell(cells, blank, f"{problem}. Fill it in, or remove the row.{more}")

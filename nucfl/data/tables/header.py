"""Finding a table's header among titles and blank rows."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from nucfl.config.data import ReadOptions
from nucfl.data.dictionary.names import headings_of
from nucfl.data.findings import DataError, data_error
from nucfl.data.schema.naming import column_key, tidy
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing, suggestion

# A row's number in the file, and its cells: text, and in a workbook also numbers.
Line = tuple[int, list[Any]]
HEAD_ROWS = 100


@dataclass(frozen=True)
class Header:
    """The `names` that mark the header, and the `layouts` that a file without one may have."""

    names: Sequence[str]
    problem: str  # what to say of a file that has neither
    layouts: Sequence[Sequence[str]] = ()
    # Whether to read on under any row of words, so that the other problems are found too.
    may_guess: bool = False
    # Whether a cell may hold prose, whose lines can look like rows of the table.
    prose: bool = False
    # How many of `names` a whole header has, where some are two headings of one column.
    columns: int | None = None

    def guess(self, head: Sequence[Line]) -> "Header | None":
        rows = [cells for _, cells in head if self.may_guess and _count_filled(cells)]
        width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
        full = [cells for cells in rows if len(cells) == width and 2 * _count_filled(cells) > width]
        if width < 2 or 2 * len(full) < len(rows):
            return None
        words = [str(cell) for cell in full[0] if str(cell).strip()]
        has_numbers = any(re.fullmatch(r"[-+0-9.,: ]+", word) for word in words)
        return None if has_numbers else Header(words, self.problem, prose=self.prose)

    def not_found(self, origin: object, seen: Sequence[object]) -> DataError:
        cells = [tidy(str(cell))[:30] for cell in seen if str(cell).strip()]
        widest_row = f"Its widest top row has {len(cells)} values: {listing(cells)}."
        hint = widest_row if self.layouts else suggestion(self.names[0], cells, widest_row)
        key = "data.columns" if self.layouts else "data.label"
        return data_error("missing-column", f"{self.problem} {hint}", key, origin=origin)


def training_header(options: ReadOptions) -> Header:
    if options.columns:
        problem = f"does not have the {len(options.columns)} columns that data.columns names."
        return Header(options.columns, problem, [options.columns], prose=bool(options.text))
    advice = "Set data.label to the column of classes, and data.columns if there is no header."
    names = headings_of([options.label], options)
    if len(names) > 1:
        advice = f"It is the `from` of the label, {options.label}, in data.map."
    problem = f"has no column named {names[0]}. {advice}"
    return Header(names, problem, may_guess=True, prose=bool(options.text))


def model_header(schema: Schema, options: ReadOptions) -> Header:
    """The header of a table of new rows for a finished model."""
    label = column_key(headings_of([options.label], options)[0])
    # A file with no header is laid out like the training files, with or without their label.
    inputs = [name for name in options.columns if column_key(name) != label]
    layouts = [options.columns, inputs] if options.columns else ()
    if options.image or options.text or schema.backbone:
        key, name = ("text", options.text) if options.text else ("image", options.image)
        problem = f"has no column named {name}." if name else "is a table."
        advice = f"Name the column of {'texts' if options.text else 'image files'} with --set"
        problem = f"{problem} {advice} data.{key}=NAME."
        return Header(
            headings_of([name or key], options), problem, layouts, prose=bool(options.text)
        )
    if schema.kind != "table":
        numbering = [str(place) for place in range(math.prod(schema.shape))]
        problem = f"does not have the {len(numbering)} columns that the model takes."
        return Header([options.label], problem, [numbering])
    names = [column.name for column in schema.columns]
    problem = f"has no header with the model's columns ({listing(names)}). Add one."
    return Header(headings_of(names, options), problem, layouts, columns=len(names))


@dataclass(frozen=True)
class HeaderMatch:
    """Where a table's header was found, or which layout a file without one has."""

    headings: list[str]
    after_line: int  # the last line before the data
    score: tuple[int, ...]  # a higher score is a likelier match
    # How many full rows stand above the header, or None if the file has no header.
    rows_above: int | None = None


def filled_width(cells: Sequence[Any]) -> int:
    """The number of cells up to the last that is filled."""
    return max((place + 1 for place, cell in enumerate(cells) if str(cell).strip()), default=0)


def widest(head: Sequence[Line]) -> list[Any]:
    return max((cells for _, cells in head), key=_count_filled, default=[])


def match_header(head: Sequence[Line], header: Header) -> HeaderMatch | None:
    rows = [(line, [str(cell) for cell in cells]) for line, cells in head if _count_filled(cells)]
    if not rows:
        return None
    widths = [_count_filled(cells) for _, cells in rows]
    usual = median(widths[len(rows) // 2 :])
    names = {column_key(name) for name in header.names}
    best, whole = None, header.columns or len(names)
    for place, (line, cells) in enumerate(rows):
        hits = len(names.intersection(column_key(cell) for cell in cells if not cell.isdigit()))
        # A title may mention a name too, but it is narrower than the table.
        score = (hits, int(2 * widths[place] > usual))
        if hits and (best is None or score > best.score[:2]):
            above = sum(width >= max(3, usual) for width in widths[:place])
            best = HeaderMatch(cells[: filled_width(cells)], line, (*score, widths[place]), above)
        if best and best.score[:2] == (len(names), 1):
            break
    if not header.layouts or (best and 2 * best.score[0] > whole and best.score[1]):
        return best
    return _match_by_width(rows, header)


def _match_by_width(rows: Sequence[Line], header: Header) -> HeaderMatch | None:
    wide = [(line, cells) for line, cells in rows if _count_filled(cells) > 1] or rows
    [(length, agreeing)] = Counter(len(cells) for _, cells in wide).most_common(1)
    # 1,5;2,5;0 has three cells at its commas too, but they hold the true separator.
    unmixed = sum(not any(re.search(r"[;\t|]", cell) for cell in cells) for _, cells in wide)
    for width in (length, max(filled_width(cells) for _, cells in wide)):
        for names in header.layouts:
            if len(names) == width:
                return HeaderMatch(list(names), wide[0][0] - 1, (0, agreeing, unmixed, width))
    return None


def _count_filled(cells: Sequence[Any]) -> int:
    return len([*filter(str.strip, map(str, cells))])

"""The lines that settle a column or a label that cannot be read. None of them erases an answer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from nucfl.data.checks import ParsedSource
from nucfl.data.dictionary.answers import is_no_answer, match_values
from nucfl.data.findings import Finding, Remedy, Stop
from nucfl.data.schema import naming
from nucfl.data.schema.schema import MAX_CATEGORIES
from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells
    from nucfl.data.tables.values import ColumnReader

_FLAG = ("0", "1")
# A diagnosis or a procedure, such as V57 or E11.9.
_CODE = r"[a-z]{1,3}[0-9]+(\.[0-9a-z]+)?"


def find_remedies(reader: "ColumnReader", cells: "Cells", stop: Stop) -> list[Remedy]:
    """Only a column that no model can use is offered to data.ignore."""
    if stop.key == "data.decimal":
        return [Remedy("decimal", "," if reader.table.delimiter == ";" else ".")]
    words, numbers = reader.stray_words(cells), cells.spellings[reader.is_number(cells)]
    if words and all(map(is_no_answer, words)):
        return [Remedy(("map", cells.heading, "missing"), words)]
    answers = [word for word in words if not is_no_answer(word)]
    is_flag = len(numbers) <= 10 and {*map(naming.tidy, numbers)} <= {*_FLAG}
    if answers and is_flag and (values := match_values(answers, _FLAG)):
        entry: dict[str, object] = {"values": {k: int(value) for k, value in values.items()}}
        entry |= {"missing": others} if (others := sorted({*words} - {*answers})) else {}
        return [Remedy(("map", cells.heading), entry)]
    if 2 * cells.matches(naming.DATE).sum() > len(words) > 0:
        return [Remedy("ignore", [cells.heading])]
    is_coded = cells.matches(_CODE).sum() == len(answers) > 0
    has_kinds = cells.has_few_values and len(numbers) <= max(10, len(answers))
    if stop.key != "data.ignore" and (is_coded or has_kinds) and _may_be_categories(cells):
        return [Remedy("categorical", [cells.heading])]
    # Free text is of no use, but numbers with a unit are.
    amounts = len(numbers) + cells.matches(r"[^a-z]*[0-9].*")[~reader.is_number(cells)].sum()
    is_text = 2 * amounts < len(cells.values) and not cells.has_few_values
    return [Remedy("ignore", [cells.heading])] if is_text else []


def _may_be_categories(cells: "Cells") -> bool:
    return len(cells.values) <= max(10, min(MAX_CATEGORIES, 2 * len(cells.index) / 3))


def offer_blank_label(stop: Stop, reader: "ColumnReader", cells: "Cells") -> Stop:
    """Removing the rows would be wrong if a blank means no, and only a person knows if it does."""
    names = [naming.normalize_value(name) for name in reader.names(cells)]
    if (blank := next((name for name in names if name in naming.MISSING), None)) is None:
        return stop
    classes = naming.in_order(name for name in names if name not in naming.MISSING)
    negative = next((k for k, v in match_values(classes, _FLAG).items() if v == "0"), "0")
    example = f'label_map = {{ "{blank}" = "{negative}" }}'
    return replace(stop, message=f"{stop.message} If it stands for a class, say which: {example}.")


def check_classes_match(source: ParsedSource) -> Iterator[Finding]:
    """Labels of 0 and 1, where the study has no and yes.

    The server is told just what it is told of any label that data.classes lacks.
    """
    label, options = source.label, source.options
    if not label or not options.classes:
        return
    mapped = naming.map_labels(label.written, options.label_map)
    is_unlisted = naming.match_classes(mapped, options.classes) < 0
    unlisted = naming.in_order(np.array(label.written, object)[is_unlisted])
    if unlisted and (values := match_values(unlisted, options.classes)):
        yield Stop(
            f"has the labels {listing(unlisted)}, which data.classes ({listing(options.classes)}) "
            "lacks. Add them, or rename them with data.label_map or in data.map.",
            "bad-labels",
            "data.classes",
            remedies=[Remedy(("map", label.cells.heading, "values"), values)],
            prefix=f"{source.dataset.origin} ",
        )


def check_is_table(source: ParsedSource) -> Iterator[Finding]:
    options = source.options
    site_map = options.site_map if options.site is not None or options.site_column else {}
    keys = {"data.inputs": options.inputs, "data.map": options.map, "data.site_map": site_map}
    for key in (key for key, value in keys.items() if value and not source.table):
        problem = f"is no table, so {key} would do nothing. Labels are renamed by data.label_map."
        yield Stop(problem, "bad-setting", key, prefix=f"{source.dataset.origin} ")

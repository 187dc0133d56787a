"""Spellings that the reader takes as one value or as none, but that may be answers of their own."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nucfl.data.checks import ParsedSource
from nucfl.data.checks.features import are_several
from nucfl.data.findings import Finding, Remedy, Stop
from nucfl.data.schema import naming
from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

# Short answers, sides and stages, which people write in either case.
_WORDS = {*"ynmftjxlruiv", "no", "ok", "si", "ja", "ii", "iv", "ia", "ib", "nd", "nk"}
_ALLELES = re.compile(r"(?:([a-z])[/|]?\1 ?)+")
_NOT_APPLICABLE = ("na", "n/a")
_OTHER_SITES = "Add any values that only other sites have."


def check_case(source: ParsedSource) -> Iterator[Finding]:
    """A site could not keep AA and Aa apart by itself, since another may hold only one of them."""
    options, dataset, label = source.options, source.dataset, source.label
    for cells in source.categories:
        kept = naming.keep_apart(naming.declared_categories(cells.name, options), options)
        if len(cells.values) > len(source.categories[cells]) and (
            merged := _find_merged(source, list(cells.spellings), cells.index, kept)
        ):
            remedy = Remedy(("categories", cells.heading), _answers(source, cells, merged))
            yield _case_stop(source, cells, merged, remedy, "data.categories")
    if label and not naming.is_alphabet(dataset.classes):
        names = naming.map_labels(label.written, options.label_map)
        kept = naming.keep_apart(options.classes, options)
        if merged := _find_merged(source, names, label.cells.index, kept):
            keys = set(map(naming.normalize_value, merged))
            others = (name for name in dataset.classes if naming.normalize_value(name) not in keys)
            remedy = Remedy("classes", naming.in_order([*merged, *others]))
            yield _case_stop(source, label.cells, merged, remedy, "data.classes")


def find_telling_case(counts: Mapping[str, int]) -> list[str]:
    """The spellings whose case seems to carry meaning. `counts` holds the rows of each.

    They are short and each common, and the column's other values do not vary as they do.
    """
    groups: dict[str, dict[str, int]] = {}
    for name, rows in counts.items():
        if (key := naming.normalize_value(name)) not in naming.MISSING:
            groups.setdefault(key, {})[name] = rows
    common = {
        key: [name for name, rows in own.items() if rows >= max(2, sum(own.values()) / 50)]
        for key, own in groups.items()
    }
    varied = [key for key, names in common.items() if len({n.rstrip(".") for n in names}) > 1]
    is_style = 2 * len(varied) > max(len(groups), 2) and not naming.is_alphabet(list(counts))

    def is_telling(key: str) -> bool:
        if key != "ii" and _ALLELES.fullmatch(key) and not _differ_throughout(common[key]):
            return True
        return len(key) <= 2 and key not in _WORDS and not is_style

    return [name for key in varied if is_telling(key) for name in groups[key]]


def _differ_throughout(names: list[str]) -> bool:
    return all(name.isupper() or name.islower() for name in names)


def _find_merged(
    source: ParsedSource, names: list[str], index: NDArray[Any], kept: frozenset[str]
) -> list[str]:
    distinct, places = np.unique_inverse(np.array([naming.tidy(name) for name in names]))
    rows = places[index]
    counts = dict(zip(distinct.tolist(), np.bincount(rows).tolist(), strict=False))
    telling = [n for n in find_telling_case(counts) if naming.normalize_value(n) not in kept]
    held = [name for name in telling if are_several(source, (distinct == name)[rows])]
    return naming.in_order(telling) if naming.case_matters(held) else []


def _case_stop(
    source: ParsedSource, cells: "Cells", merged: list[str], remedy: Remedy, key: str
) -> Stop:
    message = (
        f"has {listing(merged)} in {cells.heading}, which differ only by case and would be read as "
        f"one. If they are different, list them in {key}. {_OTHER_SITES}"
    )
    prefix = f"{source.dataset.origin} "
    return Stop(
        message, "bad-values", key, (cells.position,), [remedy], prefix, False, cells.heading
    )


def _answers(source: ParsedSource, cells: "Cells", kept: list[str]) -> list[str]:
    """The column's categories, with `kept` spelt out. Declared ones are already in the config."""
    keys = {"", *map(naming.normalize_value, kept)}
    is_declared = naming.is_listed(cells.name, source.options.categories)
    others = [] if is_declared else source.categories[cells]
    return naming.in_order([*kept, *(name for name in others if name not in keys)])


def check_na_answers(source: ParsedSource) -> Iterator[Finding]:
    """NA is North America beside EU and AS, and "not applicable" beside empty cells."""
    for cells in source.categories:
        is_declared = naming.is_listed(cells.name, source.options.categories)
        if is_declared or not (name := _find_na_answer(source, cells)):
            continue
        # A program that writes NA for a missing value does so among numbers too.
        if any((other.spellings == name).any() for other in source.numbers):
            continue
        yield Stop(
            f"has {name} in {cells.heading}, which would be read as a missing value but seems to "
            f"be an answer. If it is, list it in data.categories. {_OTHER_SITES}",
            "bad-values",
            "data.categories",
            (cells.position,),
            [Remedy(("categories", cells.heading), _answers(source, cells, [name]))],
            f"{source.dataset.origin} ",
            subject=cells.heading,
        )


def _find_na_answer(source: ParsedSource, cells: "Cells") -> str | None:
    if len(cells.values) == len(source.categories[cells]):
        return None
    names = np.array(cells.spellings, dtype=object)
    is_blank = np.isin([name.lower() for name in names], naming.MISSING)
    marks, answers = [name for name in names[is_blank] if name], names[~is_blank]
    if len(marks) != 1 or marks[0].lower() not in _NOT_APPLICABLE:
        return None
    if marks[0].lower() in map(str.lower, source.options.missing):
        return None
    if not are_several(source, (names == marks[0])[cells.index]):
        return None
    # Genotypes are pairs of capitals too.
    is_code = [re.fullmatch("[A-Z]{2}", name) and name.strip("ACGT") for name in answers]
    beside_codes = marks[0] == "NA" and 2 * sum(map(bool, is_code)) > len(answers)
    beside_blanks = are_several(source, (names == "")[cells.index])
    return marks[0] if beside_codes or beside_blanks else None


def check_none_answers(source: ParsedSource) -> Iterator[Finding]:
    """None is the 0 of a short count that has no other, unless the file writes it elsewhere too."""
    if "none" in map(str.lower, source.options.missing):
        return
    numbers = {cells: own for cells, own in source.numbers.items() if np.isnan(own).any()}
    for cells, names in source.categories.items():
        if len(cells.values) > len(names) and all(map(naming.is_number, names)):
            numbers[cells] = np.array(list(names), float)
    nones = {
        cells: np.array(cells.spellings.str.lower() == "none", bool)
        for cells in (numbers if any(map(_counts_from_one, numbers.values())) else ())
    }
    nones = {cells: mask for cells, mask in nones.items() if mask.any()}
    if not all(_counts_from_one(numbers[cells]) for cells in nones):
        return
    for cells, mask in nones.items():
        if are_several(source, mask[cells.index]):
            name = cells.spellings[mask].iloc[0]
            yield Stop(
                f"has {name} among counts from 1 in {cells.heading}. It would be read as a missing "
                "value, but seems to mean 0. If it does not, list it under the column's `missing`.",
                "bad-values",
                "data.map",
                (cells.position,),
                [Remedy(("map", cells.heading, "values"), {name: 0})],
                f"{source.dataset.origin} ",
                subject=cells.heading,
            )


def _counts_from_one(numbers: NDArray[np.float64]) -> bool:
    known = numbers[~np.isnan(numbers)]
    return 1 in known and known.min() == 1 and known.max() <= 20 and not (known % 1).any()


def check_class_spellings(source: ParsedSource) -> Iterator[Finding]:
    """The labels of arrays and the names of folders are classes as they are spelt."""
    dataset, options = source.dataset, source.options
    if source.table or dataset.declared or options.classes or naming.is_alphabet(dataset.classes):
        return
    if not naming.case_matters(dataset.classes):
        return
    counts = dict(zip(dataset.classes, np.bincount(dataset.y).tolist(), strict=False))
    telling, usual = find_telling_case(counts), dict[str, str]()
    renamed = {
        name: first
        for name in sorted(counts, key=lambda name: -counts[name])
        if (first := usual.setdefault(naming.normalize_value(name), name)) != name
        and name not in telling
    }
    if renamed:
        pairs = listing(f"{name} and {first}" for name, first in renamed.items())
        yield Stop(
            f"has labels that differ only in spelling, and would be separate classes: {pairs}.",
            "bad-labels",
            "data.label_map",
            remedies=[Remedy("label_map", renamed)],
            prefix=f"{dataset.origin} ",
            subject=options.label,
        )

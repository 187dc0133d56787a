"""Checks for identifiers and free text, since the names of categories and classes leave a site."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nucfl.data.checks import LabelColumn, ParsedSource
from nucfl.data.findings import Finding, Note, Remedy, Stop
from nucfl.data.images.manifests import find_manifest, names_images
from nucfl.data.people.columns import (
    NUMBERED,
    names_patient,
    names_person,
    repeats_like_people,
    word_other_roles,
)
from nucfl.data.people.likeness import may_be_ids
from nucfl.data.people.signs import FEW_VALUES
from nucfl.data.schema import naming as names
from nucfl.data.schema.schema import MAX_CATEGORIES

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

_MAX_UNDECLARED = 50
_MAX_LENGTH = 200
_MOST_KINDS = 20 * MAX_CATEGORIES
_PERSON_ID = (
    r"(^|[_.])(mrn|ssn|uuid|guid)$|"
    r"^(patient|subject|participant|record|case|sample|customer|user|row)_?(id|no|nr|num|number)\.?$"
)
_ANY_ID = re.compile(rf"(^|[_.])id$|^id_|{_PERSON_ID}")
_PERSONAL = re.compile(
    rf"^((first|last|full|sur|patient)_?)?name$|{_PERSON_ID}|"
    r"(^|_)(e_?mail|phone|address|notes?|comments?|remarks?)$"
)
_REFERENCE = re.compile(
    r"(?<!copy)(?<!cell)(?<!atomic)[_.](no|nr|nbr|num|number|key)\.?$|"
    rf"(encounter|visit|admission|account|stay|order){NUMBERED}|"
    r"(^|_)((tele)?phone|tel|mobile|fax|iban|account|accession|barcode|zip|postcode)($|_)"
)
_CODE = re.compile(r"[_.](id|code|cd)$")
_LISTS = ("categorical", "ignore")
_EMAIL = re.compile(r"\S@\S+\.\S")
_ADVICE = {
    "data.label": "Set data.label to the column of classes.",
    "data.ignore": "List it in data.ignore.",
    "data.categorical": "List it in data.ignore, or in data.categorical if its values are "
    "categories that other sites may see.",
    "data.numeric": "List it in data.ignore, in data.categorical if it holds codes for a few "
    "kinds, or in data.numeric if it is a measurement.",
}


def check_label_names(source: ParsedSource) -> Iterator[Finding]:
    if not (label := source.label):
        return
    if identifies_people(label.counts) or identifies_people(count_written(label)):
        yield identifier_stop(source, label.cells, "data.label")
    elif not source.options.classes:
        yield from _note_rare_names(label.cells, label.counts)


def count_written(label: LabelColumn) -> dict[str, int]:
    """The rows of each label before data.label_map, which could pick one id out of many."""
    counts = Counter[str]()
    for name, rows in zip(label.written, np.bincount(label.cells.index).tolist(), strict=False):
        counts[name] += rows
    return counts


def check_categories(source: ParsedSource) -> Iterator[Finding]:
    options = source.options
    for cells, counts in source.categories.items():
        declared = names.is_listed(cells.name, options.categorical, options.categories)
        if identifies_people(counts) or (not declared and looks_personal(cells.name, counts)):
            yield identifier_stop(source, cells, "data.ignore")
        elif not declared and may_identify(cells.name, counts):
            yield identifier_stop(source, cells, "data.categorical")
        elif not names.is_listed(cells.name, options.categories):
            yield from _note_rare_names(cells, counts)


def check_numbers(source: ParsedSource) -> Iterator[Finding]:
    options = source.options
    for cells, distinct in source.numbers.items():
        if names.is_listed(cells.name, options.numeric, options.codes):
            continue
        values = distinct[cells.index]
        if numbers_identify(cells.name, values):
            yield identifier_stop(source, cells, "data.numeric")
        elif numbers_may_identify(cells.name, values):
            stop = identifier_stop(source, cells, "data.numeric")
            yield replace(stop, subject=cells.heading)
        elif numbers_are_codes(cells.name, values):
            key = "categorical" if len(cells.values) <= MAX_CATEGORIES else "ignore"
            yield Stop(
                f"has a column, {cells.heading}, whose numbers look like codes, and would be taken "
                f"for amounts. List it in data.{key}, or in data.numeric if it is a measurement.",
                "bad-values",
                f"data.{key}",
                (cells.position,),
                [Remedy(key, [cells.heading])],
                prefix=f"{source.dataset.origin} ",
                subject=cells.heading,
            )


def check_subgroups(source: ParsedSource) -> Iterator[Finding]:
    for name, levels in source.dataset.side_columns.items():
        cells = source.table.find(name) if source.table else None
        assert cells
        found = np.unique_counts(levels[levels != names.MISSING_LEVEL])
        counts = dict(zip(found.values.tolist(), found.counts.tolist(), strict=True))
        if (
            identifies_people(counts)
            or looks_personal(cells.name, counts)
            or may_identify(cells.name, counts)
            or has_one_off_values(counts)
        ):
            key, prefix = "evaluation.subgroups", f"{source.dataset.origin}, "
            problem = f"column {cells.heading} looks like an identifier. Remove it from {key}."
            yield Stop(problem, "identifier", key, prefix=prefix)


def check_class_names(source: ParsedSource) -> Iterator[Finding]:
    """Arrays or images may be labelled with a name for each row, or nearly so."""
    dataset = source.dataset
    if dataset.kind == "table" or dataset.declared or source.options.classes:
        return
    words = [name for name in dataset.classes if not names.is_number(name)]
    unique = len(words) > 10 and 3 * len(words) > 2 * len(dataset)
    if unique or any(map(_EMAIL.search, words)):
        yield Stop(
            "has labels that look like identifiers, from which nothing can be learnt about new "
            "rows. Label each row with its class, or list the classes in data.classes.",
            "identifier",
            "data.classes",
            prefix=f"{dataset.origin} ",
            subject=source.options.label,
        )


def _note_rare_names(cells: "Cells", counts: dict[str, int]) -> Iterator[Finding]:
    """The floor keeps back each name that few people hold, so no result is wrong for this."""
    one_off = len(cells.index) >= 20 and has_one_off_values(counts)
    if one_off or looks_personal(cells.name, counts):
        yield Note(
            f"The values of {cells.heading} leave the site by name if enough people hold them, and "
            "some may each belong to one person. If they do, take the column out of the study."
        )


def identifier_stop(source: ParsedSource, cells: "Cells", key: str) -> Stop:
    """`key` is the setting that would let the column through, or else take it out."""
    message = (
        f"has a column, {cells.heading}, that looks like an identifier or free text "
        f"({len(cells.values):,} different values in {len(cells.index):,} rows). {_ADVICE[key]}"
    )
    keys = []
    if key != "data.label":
        keys += _guess_only_input(source, cells)
        if keys == ["image"]:
            message += " If it names the images to learn from, give it in data.image."
        repeats = FEW_VALUES < len(cells.values) < len(cells.index) and may_be_ids(cells)
        if repeats or repeats_like_people(cells):
            message += " If rows with one value are one patient's, name it in data.group."
        # Such a column is no input either way, and data.ignore would part a patient's rows.
        is_lost = len(cells.values) > _MOST_KINDS or bool(_REFERENCE.search(cells.name))
        is_lost = is_lost and repeats and len(cells.index) < 15 * len(cells.values)
        if not source.options.group and (is_lost or repeats_like_people(cells)):
            keys.append("group")
        if key == "data.ignore" or "group" in keys:
            message += word_other_roles(cells.heading, source.options)
        keys.append("categorical" if key != "data.ignore" and _holds_codes(cells) else "ignore")
    remedies = [Remedy(k, [cells.heading] if k in _LISTS else cells.heading) for k in keys]
    return Stop(
        message, "identifier", key, (cells.position,), remedies, prefix=f"{source.dataset.origin} "
    )


def _holds_codes(cells: "Cells") -> bool:
    """Whether the values are kinds of thing, such as diagnoses, which `ignore` would lose."""
    if len(cells.values) > MAX_CATEGORIES or names_person(cells.name) or repeats_like_people(cells):
        return False
    if _ANY_ID.search(cells.name):
        return cells.has_few_values
    is_short = names.matches(cells.spellings, r"[A-Za-z]?[0-9.]{2,7}")
    return 5 * len(cells.values) <= len(cells.index) and is_short.mean() > 0.9


def _guess_only_input(source: ParsedSource, cells: "Cells") -> list[str]:
    """Names of images suggest data.image, and sentences among few other inputs data.text."""
    if names_images(cells.spellings.tolist(), find_manifest(source.dataset.origin)):
        return ["image"]
    is_worded = cells.spellings.str.count(" ").median() >= 5
    return ["text"] if len(source.inputs) <= 2 and is_worded else []


def identifies_people(counts: Mapping[str, int]) -> bool:
    """Whether a column's values must stay at the site, whatever the settings.

    `counts` holds the rows of each value.
    """
    distinct, rows = len(counts), sum(counts.values())
    return (
        distinct > MAX_CATEGORIES
        or (distinct > 10 and 3 * distinct > 2 * rows)
        or any(len(value) > _MAX_LENGTH for value in counts)
    )


def looks_personal(name: str, counts: Mapping[str, int]) -> bool:
    """Whether the values may leave only if their owner says so. A server's word is not enough."""
    distinct, rows = len(counts), sum(counts.values())
    once = [value for value, count in counts.items() if count == 1]
    return (
        (distinct > 3 and 4 * distinct > 3 * rows)
        or sum(map(_is_sentence, once)) > min(2, distinct / 2)
        or any(map(_EMAIL.search, counts))
        or bool(_PERSONAL.search(name) and (distinct > 10 or once))
    )


def has_one_off_values(counts: Mapping[str, int]) -> bool:
    """Whether many values, or all, belong to one row each. Rare diagnoses do, and so do names."""
    once = sum(count == 1 for count in counts.values())
    return (once > 10 and 3 * once > sum(counts.values())) or 1 < once == len(counts)


def may_identify(name: str, counts: Mapping[str, int]) -> bool:
    """Whether a text column is doubtful enough to need `data.categorical`."""
    once = [value for value, count in counts.items() if count == 1]
    named = bool(_ANY_ID.search(name) and (len(counts) > 10 or once))
    return named or len(counts) > _MAX_UNDECLARED or any(map(_is_sentence, once))


def numbers_identify(name: str, values: NDArray[np.float64]) -> bool:
    """Whether these are ids or row numbers, from which a model would learn the file's order."""
    values = values[~np.isnan(values)]
    if len(values) < 4 or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    if _ANY_ID.search(name):
        return distinct > 10 or distinct == len(values)
    return len(values) >= 20 and bool(distinct == len(values) == np.ptp(values) + 1)


def numbers_may_identify(name: str, values: NDArray[np.float64]) -> bool:
    """Whether whole numbers are named like a reference, or are long, many and never round."""
    distinct = np.unique(values := values[~np.isnan(values)])
    if (distinct % 1).any() or len(distinct) <= (1 if names_patient(name) else FEW_VALUES):
        return False
    if names_person(name) or (_REFERENCE.search(name) and distinct[-1] >= 1000):
        return True
    is_many = 10 * len(distinct) > len(values) and distinct[-1] < 10 * distinct[0]
    return bool(is_many and _are_long(distinct))


def numbers_are_codes(name: str, values: NDArray[np.float64]) -> bool:
    """Whether whole numbers are named like codes, or are long and recur as no amount would."""
    distinct = np.unique(values := values[~np.isnan(values)])
    if len(distinct) < 3 or (distinct % 1).any():  # a model takes two values alike either way
        return False
    return bool(_CODE.search(name)) or (5 * len(distinct) <= len(values) and _are_long(distinct))


def _are_long(distinct: NDArray[np.float64]) -> bool:
    """Whether most have seven digits or more, and were not rounded."""
    return bool(np.median(distinct) >= 1e6 and np.mean(distinct % 10 > 0) > 0.5)


def _is_sentence(text: str) -> bool:
    return text.count(" ") >= 5

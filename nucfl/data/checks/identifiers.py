"""Checks for identifiers and free text, since the names of categories and classes leave a site."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nucfl.data.checks import LabelColumn, ParsedSource
from nucfl.data.findings import Finding, Note, Remedy, Stop
from nucfl.data.images import dicom, pictures
from nucfl.data.schema import naming as names
from nucfl.data.schema.schema import MAX_CATEGORIES
from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

_MAX_UNDECLARED = 50
_MAX_LENGTH = 200
_MAX_NUMBERED, _MANY_RARE = 20, 10  # past both, a label's numbers may be a measurement
_PERSON_ID = (
    r"(^|[_.])(mrn|ssn|uuid|guid)$|"
    r"^(patient|subject|participant|record|case|sample|customer|user|row)_?(id|no|nr|num|number)\.?$"
)
_ANY_ID = re.compile(rf"(^|[_.])id$|^id_|{_PERSON_ID}")
_PERSONAL = re.compile(
    rf"^((first|last|full|sur|patient)_?)?name$|{_PERSON_ID}|"
    r"(^|_)(e_?mail|phone|address|notes?|comments?|remarks?)$"
)
# These patterns are wider, and only ever lead to a warning or a suggestion.
_NUMBERED = r"_?(id|no|nr|nbr|num|number|code|key)\.?$"
_PERSON = re.compile(
    r"^(pat|pt|patient|subj|subject|participant|person|member|customer|user|donor|child|case|"
    rf"volunteer|speaker|animal)({_NUMBERED}|$)|(^|[_.])(mrn|ssn|pid|nhs|patient_?id)({_NUMBERED}|$)|"
    r"^((full|patient)_?)?name$|^(usubjid|ptid|eid|rid|pseudonym|pseudo_?id)$"
)
_REFERENCE = re.compile(
    r"(?<!copy)(?<!cell)(?<!atomic)[_.](no|nr|nbr|num|number|key)\.?$|"
    rf"(encounter|visit|admission|account|stay|order){_NUMBERED}|"
    r"(^|_)((tele)?phone|tel|mobile|fax|iban|account|accession|barcode|zip|postcode)($|_)"
)
_PLACE = re.compile(
    r"(^|_)(site|hospital|clinic|cent(re|er)|ward|unit|department|region|country|city)"
    rf"({_NUMBERED}|_name$|$)"
)
_SERIAL = r"[a-z]+[-_ ]?\d{3,}|[0-9a-f-]{16,}"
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
    if identifies_people(label.counts) or identifies_people(_count_written(label)):
        yield identifier_stop(source, label.cells, "data.label")
    elif not source.options.classes:
        yield from _note_rare_names(label.cells, label.counts)


def _count_written(label: LabelColumn) -> dict[str, int]:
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
            role = "data.group" if repeats_like_people(cells) else "data.ignore"
            yield Note(
                f"The input {cells.heading} looks like an identifier, which teaches a model "
                f"nothing true. Name it in {role}, or in data.numeric if it is a measurement."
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


def check_owner_allows(source: ParsedSource) -> Iterator[Finding]:
    """Values that look personal leave only if the owner's own settings name their column."""
    options, own = source.options, source.own
    sent = {
        cells: counts
        for cells, counts in source.categories.items()
        if names.is_listed(cells.name, options.categorical)
        and not names.is_listed(cells.name, options.categories)
    }
    if source.label:  # under data.classes too, where an error would show who is a patient
        sent = {source.label.cells: _count_written(source.label), **sent}
    if refused := [
        cells
        for cells, counts in sent.items()
        if looks_personal(cells.name, counts)
        and not identifies_people(counts)  # no setting allows those
        and cells.name not in map(names.column_key, (own.label, *own.categorical))
    ]:
        yield Stop(
            f"has values in {listing(cells.name for cells in refused)} that look like identifiers "
            "or free text, and the server's settings would send them. To allow that, give nucfl "
            "client the same data.label and data.categorical with --config. Or else ask for "
            "data.ignore.",
            "identifier",
            "data.ignore",
            tuple(cells.position for cells in refused),
            prefix=f"{source.dataset.origin} ",
        )


def check_owner_allows_label(source: ParsedSource) -> Iterator[Finding]:
    """Whether a list of labels fits a measurement would show each value that one person has.

    So this stop does not depend on what the list holds, and it hides any stop that does.
    """
    label, options = source.label, source.options
    if not label or not (options.label_map or options.classes):
        return
    if identifies_people(counts := _count_written(label)):  # no setting allows those
        return
    numbers = [rows for name, rows in counts.items() if names.is_number(name)]
    is_fine = len(numbers) > _MAX_NUMBERED and sum(n < source.floor for n in numbers) >= _MANY_RARE
    if is_fine and label.cells.name != names.column_key(source.own.label):
        yield Stop(
            f"has many rare numbers in {label.cells.heading}, which the server names as the label, "
            "so its list of labels could search for one person's value. To allow that, give nucfl "
            "client the same data.label with --config or --set.",
            "setting-differs",
            "data.label",
            prefix=f"{source.dataset.origin} ",
            is_root_cause=True,
        )


def check_owner_ignores(source: ParsedSource) -> Iterator[Finding]:
    """A column that its owner keeps out of the model must not be read in another role instead."""
    options, own = source.options, source.own
    roles: dict[str, tuple[Sequence[str | None], Sequence[str | None]]] = {
        "data.label": ([options.label], [own.label]),
        "data.group": ([options.group], [own.group]),
        "data.image": ([options.image], [own.image]),
        "data.text": ([options.text], [own.text]),
        "evaluation.subgroups": (options.subgroups, own.subgroups),
    }
    for key, (asked, allowed) in roles.items():
        # Where images or texts are the only input, the owner has had no need of data.ignore.
        all_unread = key == "evaluation.subgroups" and (own.image or own.text)
        for name in filter(None, asked):
            column = names.column_key(name)
            is_unread = all_unread or names.is_listed(column, own.ignore)
            if is_unread and not names.is_listed(column, filter(None, allowed)):
                yield Stop(
                    f"The server's {key} names {name}, which this site's settings leave unread. "
                    f"To allow that, give nucfl client the same {key} with --config or --set.",
                    "setting-differs",
                    key,
                    is_root_cause=True,
                )


def check_class_names(source: ParsedSource) -> Iterator[Finding]:
    """Arrays or images may be labelled with a name for each row, or nearly so."""
    dataset = source.dataset
    if dataset.kind == "table" or dataset.declared or source.options.classes:
        return
    words = [name for name in dataset.classes if not names.is_number(name)]
    unique = len(words) > 10 and 3 * len(words) > 2 * len(dataset)
    if unique or any(map(_EMAIL.search, words)):
        yield Note(
            "The labels look like identifiers, and they leave the site as the names of the "
            "classes. Label each row with its class."
        )


def _note_rare_names(cells: "Cells", counts: dict[str, int]) -> Iterator[Finding]:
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
        keys += _guess_only_input(cells, len(source.inputs))
        if repeats_like_people(cells):
            message += " If rows with one value are one patient's, name it in data.group."
            keys += [] if source.options.group else ["group"]
        is_code = _names_id(cells.name) and not names_person(cells.name)
        is_code &= cells.has_few_values and key != "data.ignore"
        keys.append("categorical" if is_code else "ignore")
    remedies = [Remedy(k, [cells.heading] if k in _LISTS else cells.heading) for k in keys]
    return Stop(
        message, "identifier", key, (cells.position,), remedies, f"{source.dataset.origin} "
    )


def _guess_only_input(cells: "Cells", inputs: int) -> list[str]:
    """File names suggest data.image and sentences data.text, unless there are many other inputs."""
    texts = cells.spellings.str.lower()
    if texts.str.endswith((*pictures.SUFFIXES, *dicom.SUFFIXES)).mean() > 0.5:
        return ["image"] if inputs <= 8 else []
    return ["text"] if inputs <= 2 and texts.str.count(" ").median() >= 5 else []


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
    """Whether whole numbers are named like a reference, or are long and never round."""
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    if len(distinct) <= 10 or (distinct % 1).any():
        return False
    if names_person(name) or (_REFERENCE.search(name) and distinct[-1] >= 1000):
        return True
    long = distinct[0] >= 1e6 and distinct[-1] < 10 * distinct[0]
    return bool(long and 10 * len(distinct) > len(values) and (distinct % 10).any())


def names_person(name: str) -> bool:
    return bool(_PERSON.search(name))


def _names_id(name: str) -> bool:
    return bool(_ANY_ID.search(name)) or name.endswith(("_uid", "instanceuid"))


def repeats_like_people(cells: "Cells") -> bool:
    """Whether a column seems to say which rows are one person's."""
    texts = cells.spellings.str.lower()
    filled = ~np.array(texts.isin(names.MISSING), dtype=bool)
    index = cells.index[filled[cells.index]]
    distinct, rows = int(filled.sum()), len(index)
    if distinct < 4 or rows - distinct < max(2, rows / 100) or 2 * rows < len(cells.index):
        return False
    if names_person(cells.name):
        return True
    if distinct < 10 or rows >= 15 * distinct or _PLACE.search(cells.name):
        return False
    if names.matches(texts[filled], names.DATE).any():
        return False
    # Under any other heading, it takes serial numbers, or whole values whose rows come in runs.
    in_runs = np.count_nonzero(np.diff(index)) + 1 == distinct and rows >= 2 * distinct
    whole = not names.matches(texts[filled], r".*\d[.,]\d*[1-9].*").any()
    serial = bool(names.matches(texts[filled], _SERIAL).all())
    # A few values that are scattered over many rows are codes for kinds of thing.
    named = _names_id(cells.name) and (in_runs or distinct > min(rows / 5, 30))
    return named or serial or (in_runs and whole)


def _is_sentence(text: str) -> bool:
    return text.count(" ") >= 5

"""The rules that tell categories and measurements from identifiers and free text."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nucfl.data.schema.names import DATE, MISSING, matches
from nucfl.data.schema.schema import MAX_CATEGORIES

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

_MAX_UNDECLARED = 50
_MAX_LENGTH = 200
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
_EMAIL = re.compile(r"\S@\S+\.\S")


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
        or any(map(has_email, counts))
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


def names_id(name: str) -> bool:
    return bool(_ANY_ID.search(name)) or name.endswith(("_uid", "instanceuid"))


def names_place(name: str) -> bool:
    return bool(_PLACE.search(name))


def has_email(text: str) -> bool:
    return bool(_EMAIL.search(text))


def repeats_like_people(cells: "Cells") -> bool:
    """Whether a column seems to say which rows are one person's."""
    texts = cells.spellings.str.lower()
    filled = ~np.array(texts.isin(MISSING), dtype=bool)
    index = cells.index[filled[cells.index]]
    distinct, rows = int(filled.sum()), len(index)
    if distinct < 4 or rows - distinct < max(2, rows / 100) or 2 * rows < len(cells.index):
        return False
    if names_person(cells.name):
        return True
    if distinct < 10 or rows >= 15 * distinct or names_place(cells.name):
        return False
    if matches(texts[filled], DATE).any():
        return False
    # Under any other heading, it takes serial numbers, or whole values whose rows come in runs.
    in_runs = np.count_nonzero(np.diff(index)) + 1 == distinct and rows >= 2 * distinct
    whole = not matches(texts[filled], r".*\d[.,]\d*[1-9].*").any()
    serial = bool(matches(texts[filled], _SERIAL).all())
    # A few values that are scattered over many rows are codes for kinds of thing.
    named = names_id(cells.name) and (in_runs or distinct > min(rows / 5, 30))
    return named or serial or (in_runs and whole)


def _is_sentence(text: str) -> bool:
    return text.count(" ") >= 5

"""Telling categories from identifiers and free text, since category and class names leave."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dataset import Dataset
from nucfl.data.faults import data_error
from nucfl.data.names import is_number

MAX_CATEGORIES = 1000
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
# Wider patterns, which only ever lead to a warning or a suggestion.
_NUMBERED = r"_?(id|no|nr|nbr|num|number|code|key)\.?$"
_PERSON = re.compile(
    r"^(pat|pt|patient|subj|subject|participant|person|member|customer|user|donor|child|case)"
    rf"({_NUMBERED}|$)|(^|[_.])(mrn|ssn|pid|nhs|patient_?id)({_NUMBERED}|$)|"
    r"^((full|patient)_?)?name$"
)
_REFERENCE = re.compile(
    r"[_.](no|nr|nbr|num|number|key)\.?$|(encounter|visit|admission|account|stay|order)_?id$|"
    r"(^|_)((tele)?phone|tel|mobile|fax|iban|account|accession|barcode|zip|postcode)($|_)"
)
_EMAIL = re.compile(r"\S@\S+\.\S")


def identifies_people(name: str, counts: Mapping[str, int]) -> bool:
    """Whether a column's values must stay at the site. Settings come from the server, so no
    setting lifts this. `counts` holds the rows of each value."""
    distinct, rows = len(counts), sum(counts.values())
    once = [value for value, count in counts.items() if count == 1]
    return (
        distinct > MAX_CATEGORIES
        or (distinct > 3 and 4 * distinct > 3 * rows)
        or (distinct > 10 and 3 * distinct > 2 * rows)
        or (len(once) > 10 and 3 * len(once) > rows)
        or sum(map(_is_sentence, once)) > min(2, distinct / 2)
        or any(len(value) > _MAX_LENGTH or _EMAIL.search(value) for value in counts)
        or bool(_PERSONAL.search(name) and (distinct > 10 or once))
    )


def may_identify(name: str, counts: Mapping[str, int]) -> bool:
    """Whether a text column is doubtful enough to need `data.categorical`."""
    once = [value for value, count in counts.items() if count == 1]
    named = bool(_ANY_ID.search(name) and (len(counts) > 10 or once))
    return named or len(counts) > _MAX_UNDECLARED or any(map(_is_sentence, once))


def numbers_identify(name: str, values: NDArray[np.float64]) -> bool:
    """Only sums of these would leave, but a model would learn the order of the file from them."""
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
    return bool(_ANY_ID.search(name))


def screen_classes(dataset: Dataset) -> None:
    """Refuse arrays or images that have a name of their own as a label, or nearly so."""
    words = [name for name in dataset.classes if not is_number(name)]
    unique = len(words) > 10 and 3 * len(words) > 2 * len(dataset)
    if unique or any(_EMAIL.search(name) for name in words):
        problem = "has labels that look like identifiers. Label each row with its class."
        raise data_error("identifier", f"{dataset.origin} {problem}")


def _is_sentence(text: str) -> bool:
    return text.count(" ") >= 5

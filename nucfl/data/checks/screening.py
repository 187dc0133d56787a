"""Telling categories from identifiers and free text, since category and class names leave."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.findings import data_error
from nucfl.data.schema.names import column_key, is_number
from nucfl.errors import listing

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
        or any(_EMAIL.search(value) for value in counts)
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
    return bool(_ANY_ID.search(name)) or name.endswith(("_uid", "instanceuid"))


def names_place(name: str) -> bool:
    return bool(_PLACE.search(name))


def note_personal_classes(dataset: Dataset) -> Dataset:
    """Point out arrays or images that have a name of their own as a label, or nearly so."""
    words = [name for name in dataset.classes if not is_number(name)]
    unique = len(words) > 10 and 3 * len(words) > 2 * len(dataset)
    if not (unique or any(_EMAIL.search(name) for name in words)):
        return dataset
    return dataset.note(
        "The labels look like identifiers, and they leave the site as the names of the classes. "
        "Label each row with its class."
    )


def refuse_personal(dataset: Dataset, own: ReadOptions | None) -> None:
    """`own` are the settings of the data's owner, where the others came from a server."""
    named = {column_key(name) for name in (own.label, *own.categorical)} if own else set()
    if refused := {n: place for n, place in dataset.personal.items() if n not in named}:
        raise data_error(
            "identifier",
            f"{dataset.origin} has values in {listing(refused)} that look like identifiers or free "
            "text, and the server's settings would send them. To allow that, give nucfl client "
            "the same data.label and data.categorical with --config. Or else ask for data.ignore.",
            "data.ignore",
            tuple(refused.values()),
        )


def _is_sentence(text: str) -> bool:
    return text.count(" ") >= 5

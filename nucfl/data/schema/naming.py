"""How values are spelt: when two spellings are one name, and which mark a missing value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import EVERY_INPUT, ReadOptions
from nucfl.errors import InputError, suggestion
from nucfl.runtime.seeds import derive_seed

if TYPE_CHECKING:
    import pandas as pd

MISSING = ("", "?", "na", "n/a", "n.a.", "n.a", "nan", "null", "#n/a", "<na>", "\\n")
# Among words these can be answers, but among numbers they can only be missing values.
MISSING_NUMBER = ("none", "missing", "unknown", "-", "--", ".", "\u2013", "\u2014")
# The subgroup of rows that have no value in its column.
MISSING_LEVEL = "(missing)"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[.]?"
DATE = (
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}([ t].*)?|\d{{1,2}}:\d\d.*|\d{{4}}-[01]\d"
    r"|-?\d+ days?,? \+?\d+:.*"
    rf"|\d{{1,2}}[.]?[ -]{_MONTH}([ ,-].*)?|{_MONTH}[ -]\d{{1,4}}([ ,].*)?"
)
_NUMBER = re.compile(r"[+-]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})?")
_AMOUNT = re.compile(
    r"(^|[_.])(dos(e|age)|cost|charge|price|income|salary|wage|spend|amount|payment|count|"
    r"duration|length_of_stay|los|stay|day|hour|minute|week|month)s?($|[_.\d])"
)
_VITAL = re.compile(
    r"((serum|blood|body|total|systolic|diastolic|mean|rest|trest)_?)*(bmi|weight|height|"
    r"temp(erature)?|pressure|[sd]?bps?|pulse|gluc(ose)?|chol(esterol)?|crea(t|tinine)?|sodium|ph|"
    r"albumin|ha?emoglobin)( ?[(\[].*|_(m?g|[mu]mol|mmhg|kg|cm|[cf])(_.*)?)?"
)
_PLAIN_ID = re.compile(r"[1-9][0-9]*|[A-Za-z][A-Za-z0-9_-]*")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad\x1a"))
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u2014", "''\"\"---")
MERGED_CODES = (
    "Are they one value? Then write them alike. If they are different codes, put a letter before "
    "each code."
)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def matches(texts: "pd.Series", pattern: str) -> NDArray[np.bool_]:
    return np.array(texts.str.fullmatch(f"(?:{pattern})"), dtype=bool)


def tidy(text: str) -> str:
    """Text without stray spaces or invisible marks, and a number in its shortest form."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    if not is_number(text):
        return text
    digits = f"{Decimal(text):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def code_forms(texts: Sequence[str]) -> list[str]:
    """Numbers with the zeros that can tell codes apart (038.9, 250.10), but not those of 1.0."""
    whole = not any("." in tidy(text) for text in texts if is_number(text))
    padded = [re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) is not None for text in texts]
    ending = re.compile(r"\.0+$" if whole else r"\.0$")
    return [ending.sub("", t) if p else tidy(t) for t, p in zip(texts, padded, strict=True)]


def find_merged_codes(texts: Sequence[str]) -> tuple[int, int] | None:
    """The indices of two texts that are one number, but may be two codes."""
    first: dict[str, int] = {}
    forms = code_forms(texts)
    for place, form in enumerate(forms):
        if forms[other := first.setdefault(tidy(form), place)] != form:
            return other, place
    return None


@lru_cache(maxsize=4096)  # every site and every prediction normalises the same few names
def normalize_value(text: str) -> str:
    """The form in which values are compared."""
    text = tidy(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)).casefold()
    return text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text


@lru_cache(maxsize=2**15)  # more than a table may have
def column_key(name: str) -> str:
    """The form in which column names are compared: `Blood pressure` is `blood_pressure`."""
    # numpy.savetxt writes its header as a comment.
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", "_", normalize_value(name).removeprefix("# "))


def is_listed(key: str, *settings: Iterable[str]) -> bool:
    """Whether any of these lists of column names holds the column with this key."""
    return any(key in _column_keys(tuple(names)) for names in settings)


@lru_cache(maxsize=64)  # each of a wide table's columns is looked up in the same long lists
def _column_keys(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(column_key, names))


def names_amount(key: str) -> bool:
    """Whether a column is named as a quantity of something, of which one can have none."""
    return _AMOUNT.search(key) is not None


def names_vital(key: str) -> bool:
    """Whether a column is named as just a measurement that is never 0 in a living person."""
    return _VITAL.fullmatch(key) is not None


def declared_categories(key: str, options: ReadOptions) -> list[str]:
    return next((own for name, own in options.categories.items() if column_key(name) == key), [])


def keep_apart(declared: Sequence[str], options: ReadOptions) -> frozenset[str]:
    """The values, normalised, that a declared list makes count as they are spelt.

    They are those that it spells in several ways, as AA and Aa, or that would be missing, as NA.
    """
    if EVERY_INPUT in options.confirm:  # a run of an earlier release reads as it did then
        return frozenset()
    spellings = Counter(map(normalize_value, set(map(tidy, declared))))
    return frozenset(key for key, n in spellings.items() if key and (n > 1 or key in MISSING))


def name_value(text: str, kept: frozenset[str]) -> str:
    """The name of a category. `kept` comes from `keep_apart`."""
    return tidy(text) if (key := normalize_value(text)) in kept else key


def name_categories(key: str, options: ReadOptions) -> list[str]:
    """A column's declared categories, by the names that a schema gives them."""
    kept = keep_apart(declared := declared_categories(key, options), options)
    return in_order(name_value(text, kept) for text in declared)


def hash_ids(names: Iterable[str]) -> NDArray[np.int64]:
    """Numbers for identifiers, equal at every site however its program wrote them (012, 12.0)."""
    # Most ids are plain, and a table may have a million.
    forms = (n.lower() if _PLAIN_ID.fullmatch(n) else normalize_value(n) for n in names)
    return np.array([derive_seed(0, "group", form) for form in forms], np.int64)


def in_order(names: Iterable[str]) -> list[str]:
    """Distinct names: numbers by value, then words alphabetically."""
    return sorted(
        set(names),
        key=lambda n: (0, Decimal(n), "", n) if is_number(n) else (1, 0, normalize_value(n), n),
    )


def case_matters(classes: Sequence[str]) -> bool:
    return len({normalize_value(name) for name in classes}) < len(classes)


def is_alphabet(names: Sequence[str]) -> bool:
    return len(set(names)) > 12 and all(len(name) == 1 for name in names)


def match_classes(names: Iterable[str], classes: Sequence[str]) -> NDArray[np.int64]:
    """The index of each label in `classes`, or -1."""
    key = tidy if case_matters(classes) else normalize_value
    places = {key(name): place for place, name in enumerate(classes)}
    return np.array([places.get(key(name), -1) for name in names], dtype=np.int64)


def find_class(name: str, classes: Sequence[str], setting: str) -> int:
    if (place := int(match_classes([name], classes)[0])) < 0:
        raise InputError(f"{setting}: there is no class {name}. {suggestion(name, classes)}")
    return place


def merge_spellings(
    names: list[str], rows: NDArray[Any], kept: frozenset[str] = frozenset()
) -> tuple[NDArray[np.int64], list[str]]:
    """The class of each of `names[rows]`, and the classes, each in its commonest spelling.

    Yes and yes are one class. A and a are two if the labels are an alphabet's letters.
    """
    counts = Counter[str]()
    for name, count in zip(names, np.bincount(rows), strict=True):
        counts[name] += count
    is_exact = is_alphabet(names)
    keys = {name: name if is_exact else name_value(name, kept) for name in counts}
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    classes = in_order({keys[name]: name for name in rarest_first}.values())
    places = {keys[name]: place for place, name in enumerate(classes)}
    return np.array([places[keys[name]] for name in names], dtype=np.int64)[rows], classes


def map_labels(names: Iterable[str], label_map: Mapping[str, str]) -> list[str]:
    """Each name after `data.label_map`, where an exact spelling goes before a normalised one."""
    exact = {tidy(old): tidy(new) for old, new in label_map.items()}
    loose = {normalize_value(old): new for old, new in exact.items()}
    return [exact.get(tidy(name), loose.get(normalize_value(name), tidy(name))) for name in names]

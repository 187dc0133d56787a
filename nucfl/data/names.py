"""When two spellings name the same column, category or class."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][+-]?[0-9]{1,2})?")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\u00ad\x1a"))
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u2014", "''\"\"---")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def tidy(text: str) -> str:
    """Text without stray spaces or invisible marks, and a number in its shortest form."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    if not is_number(text):
        return text
    digits = f"{Decimal(text):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def fold(text: str) -> str:
    """The form in which values are compared."""
    text = tidy(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)).casefold()
    return text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text


def column_key(name: str) -> str:
    """The form in which column names are compared: `Blood pressure` is `blood_pressure`."""
    # numpy.savetxt writes its header as a comment.
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", "_", fold(name).removeprefix("# "))


def in_order(names: Iterable[str]) -> list[str]:
    """Distinct names: numbers by value, then words alphabetically."""
    return sorted(
        set(names), key=lambda n: (0, Decimal(n), "", n) if is_number(n) else (1, 0, fold(n), n)
    )


def case_matters(classes: Sequence[str]) -> bool:
    return len({fold(name) for name in classes}) < len(classes)


def positions(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Where each name stands among `classes`, or -1."""
    key = tidy if case_matters(classes) else fold
    index = {key(name): position for position, name in enumerate(classes)}
    return [index.get(key(name), -1) for name in names]


def mapped(names: Iterable[str], label_map: Mapping[str, str]) -> list[str]:
    """Each name after `data.label_map`, where an exact spelling goes before a folded one."""
    exact = {tidy(old): tidy(new) for old, new in label_map.items()}
    loose = {fold(old): new for old, new in exact.items()}
    return [exact.get(tidy(name), loose.get(fold(name), tidy(name))) for name in names]

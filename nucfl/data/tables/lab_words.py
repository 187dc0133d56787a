"""What the words among a laboratory's results are likely to mean, as a mapping to propose."""

import re
from collections.abc import Sequence

from nucfl.config.data import ReadOptions
from nucfl.config.mapping import ColumnMap
from nucfl.data.dictionary.answers import is_no_answer
from nucfl.data.dictionary.names import mapping_of
from nucfl.data.findings import Remedy
from nucfl.data.tables.numbers import BEYOND
from nucfl.data.tables.table import Cells

_MOST_WORDS = 500
_FLAG = r"[(\[]?(h{1,2}|l{1,2}|high|low|[*!\u2191\u2193]+)[)\]]?"
# 1,234 is left out, since its mark may be either kind.
_NUMBER = r"(?![1-9]\d{0,2},\d{3}(?!\d))(?P<number>-?\d+([.,]\d+)?)"
_RESULT = re.compile(
    rf"({BEYOND}|[~\u2248*] ?|(ca|approx)\.? ?)?{_NUMBER} ?"
    rf"({_FLAG}|(?P<unit>[a-z%\xb0\xb5\u03bc/][^ ]*)( {_FLAG})?)?"
)
_ABSENT = re.compile(r"neg(\.|ativ[eo]?)?|n\xe9gatif|nil|absent")
_BELOW = re.compile(
    r"[<\u2264].*|below .*|n\.?d\.?|not detect(ed|able)|undetect(ed|able)|bdl|bl{1,2}o?[dq]|"
    r"l?lo[dq]|traces?"
)
_ABOVE = re.compile(r"[>\u2265].*|above .*|alo?q|uloq|tntc")
# Bands, grades, stages and titres.
_LEVEL = re.compile(rf"\d[\d.,]* ?([-\u2013]|to) ?\d.*|\d* ?\++|\d+[a-fA-F]|{BEYOND}?1 ?: ?\d+")
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?[-\u2013] ?(\d+(?:\.\d+)?)")
_MISTYPED = re.compile(r"(?<=\d)[Oo](?![A-Za-z])|^[Oo](?=[.,]\d)")


def propose_remedies(
    cells: Cells, words: Sequence[str], numbers: Sequence[float], options: ReadOptions
) -> list[Remedy]:
    """A mapping that keeps each result, if some of the words are results in one unit.

    `numbers` are the column's other values. A word such as "haemolysed" becomes missing.
    """
    if cells.has_few_values and any(map(_LEVEL.fullmatch, words)):
        return [Remedy("categorical", [cells.heading])]
    typed = {word: _MISTYPED.sub("0", word).lower() for word in words}
    results = {word: found for word in words if (found := _RESULT.fullmatch(typed[word]))}
    units = {found["unit"] for found in results.values()} - {None}
    if len(units) > 1 or len(words) > _MOST_WORDS:
        return []
    # A mapping's values are in the study's unit, as `numbers` are by now.
    entry = mapping_of(options).get(cells.name, ColumnMap())
    values = {word: float(found["number"].replace(",", ".")) for word, found in results.items()}
    values |= {w: (float(s[1]) + float(s[2])) / 2 for w in words if (s := _SPAN.fullmatch(w))}
    values = {word: n * (entry.factor or 1) + (entry.offset or 0) for word, n in values.items()}
    # Among a few codes, a word such as "negative" is one more spelling of a code.
    if len(measured := {*numbers, *values.values()}) > 2:
        ends = (_ABSENT, min(0, *measured)), (_BELOW, min(measured)), (_ABOVE, max(measured))
        for pattern, end in ends:
            values = {word: end for word in words if pattern.fullmatch(word.lower())} | values
    if not values:
        return []
    # Any other word is left for a person to give a number, and stops the run again until then.
    written: dict[str, object] = {word: _shorten(values[word]) for word in words if word in values}
    written |= {word: "" for word in words if word not in values and is_no_answer(word)}
    return [Remedy(("map", cells.heading, "values"), written)]


def _shorten(number: float) -> float:
    return int(number) if float(number).is_integer() else float(f"{number:.12g}")

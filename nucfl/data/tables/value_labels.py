"""The words that Stata, SAS and SPSS keep for a column's codes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from nucfl.config.data import ReadOptions
from nucfl.config.mapping import ColumnMap
from nucfl.data.dictionary.names import mapping_of
from nucfl.data.findings import Finding, Mend, Remedy, Stop, is_confirmed
from nucfl.data.schema.naming import column_key, is_listed, is_number, normalize_value
from nucfl.data.schema.schema import Schema
from nucfl.data.tables.table import Cells

# Codes, spelt as values are compared, and their labels.
Labels = Mapping[str, str]

_NO_ANSWER = re.compile(
    r"(-?\d+[.:) =]+)?(missing( value| data)?|unknown|refus(ed|al)( to answer)?|declined|"
    r"(do not|don'?t|does not|doesn'?t) know|dk|n/?a|inapplicable|no (answer|response|data)|"
    r"not (known|asked|answered|applicable|available|ascertained|done|measured|recorded|stated))"
)
# The numbers that surveys and registries set aside for answers that are no measurement.
_SPECIAL = re.compile(r"-\d+|[89]|([6-9])\1+|9+[5-8]|99+\d|9+\.9+")
# Surveys also give such a number to a count of nothing, as in 88 for no drinks.
_NOTHING = re.compile(
    r"(-?\d+[.:) =]+)?((none|never|zero|nothing|no|non-?\w+|not at all|kein\w*|nie|aucun\w*|"
    r"jamais|ningun\w*|nunca|geen)\b|(did|do|does)( not|n'?t) ).*"
)
_NO_REPLY = re.compile(
    r"answer|respon|reply|opinion|know|idea|sure|remember|recall|want|wish|appl|data|info|record|"
    r"result|sample|test|measur|value|angabe|antwort|ahnung|r\xe9ponse|respuesta|antwoord"
)


def apply_labels(
    cells: Cells,
    given: Mapping[Any, str],
    options: ReadOptions,
    schema: Schema | None,
    findings: list[Finding],
) -> Cells:
    """A column is its labels if every value has one. A measurement with a few stays a number."""
    is_text = cells.values.dtype == "str"
    # Among numbers, a code that is a letter is a missing value, and those are blank by now.
    labels = {
        normalize_value(str(code)): label.strip()
        for code, label in given.items()
        if label.strip() and isinstance(code, str) == is_text
    }
    codes = [normalize_value(spelling) for spelling in cells.spellings.tolist()]
    present, (name, entry) = set(codes) - {""}, _find_entry(cells, options)
    if not present & labels.keys() or is_listed(name, filter(None, [options.group])):
        return cells
    named, is_numeric = _expected(name, entry, options, schema)
    is_label = name == column_key(options.label)
    words = set(map(normalize_value, [*entry.missing, *(() if is_label else options.missing)]))
    blank = {code for code, label in labels.items() if {code, normalize_value(label)} & words}
    unanswered = {code for code in labels if _NO_ANSWER.fullmatch(normalize_value(labels[code]))}
    if len(labels.keys() - unanswered) == 1 and labels.keys() & {"0", "1", "2"} > {"1"}:
        unanswered -= {"0", "1", "2"}  # "not done" is the other answer to "done"
    answers = labels.keys() - unanswered - blank
    by_label = len(named & set(map(normalize_value, labels.values())))
    by_code = len(named & labels.keys()) > by_label
    is_declared = bool(by_label) or is_listed(name, options.categorical) or is_text
    unlabelled = present - labels.keys() - words
    # A label that repeats its code, as on a scale of "no pain", 1, 2 and so on, names no category.
    is_scale = any(normalize_value(labels[code]) == code for code in answers)
    is_whole = len(answers) > 1 and not unlabelled and not is_scale
    if not is_numeric and not by_code and (is_declared or is_whole):
        return _relabel(cells, codes, {**labels, **dict.fromkeys(blank, "")})
    is_category = is_label or is_text or is_listed(name, options.categorical, options.categories)
    if not is_category and not is_confirmed(name, options):
        if gaps := (unanswered & present) - blank - named:
            message = 'codes with a label such as "refused" or "unknown" are read as missing.'
            findings.append(Mend(message, columns=(cells.position,)))
            blank |= gaps
        answered = {code: labels[code] for code in answers - named}
        doubted = set() if is_numeric else unlabelled - named
        findings += _doubt(cells, name, answered, present - blank, doubted)
    return _relabel(cells, codes, dict.fromkeys(blank, ""))


def _find_entry(cells: Cells, options: ReadOptions) -> tuple[str, ColumnMap]:
    """The study's name for this column, and its mapping."""
    entries = mapping_of(options).items()
    own = (pair for pair in entries if column_key(pair[1].source or pair[0]) == cells.name)
    return next(own, (cells.name, ColumnMap()))


def _expected(
    name: str, entry: ColumnMap, options: ReadOptions, schema: Schema | None
) -> tuple[set[str], bool]:
    """The values that the settings or the model name for a column, and whether it is a number."""
    if entry.values or entry.converts:  # the rest speak of the values that the mapping gives
        return set(map(normalize_value, entry.values)), entry.converts or bool(entry.intervals)
    named = [v for key, own in options.categories.items() if column_key(key) == name for v in own]
    is_numeric = is_listed(name, options.numeric, options.codes, options.bounds)
    if name == column_key(options.label):
        named += options.label_map or options.classes or (schema.classes if schema else ())
    elif schema and schema.kind != "table":
        is_numeric = not (options.text or options.image)
    elif schema and (column := next((c for c in schema.columns if c.name == name), None)):
        named, is_numeric = column.categories, column.kind == "number"
    return set(map(normalize_value, named)), is_numeric


def _doubt(
    cells: Cells, name: str, answers: Labels, present: set[str], unlabelled: set[str]
) -> list[Stop]:
    """Stop at a column of numbers whose labels suggest that some or all are no measurement."""
    known = {float(code) for code in present | answers.keys() if is_number(code)}
    special = {
        code: label
        for code, label in answers.items()
        if code in present and _SPECIAL.fullmatch(code) and not _is_on_scale(code, label, known)
    }
    heading, place = cells.heading if name == cells.name else name, (cells.position,)
    scale = [float(code) for code in answers if is_number(code) and code not in special]
    outside = [c for c in unlabelled if scale and not min(scale) < float(c) < max(scale)]
    if outside and len(present & answers.keys()) > max(1, len(unlabelled)):
        problem = f"column {heading}: most codes have a label, but {min(outside)} has none."
        advice = "List the column in data.categorical, or in data.numeric if it is a measurement."
        remedy = Remedy("categorical", [heading])
    elif special:
        code = min(special, key=float)
        problem = f"column {heading}: {code} has the label {special[code]!r} among measurements."
        advice = "In data.map, give the number that it stands for, or say that it is missing."
        zeros = {code: 0 for code, label in special.items() if _is_nothing(label)}
        entry = {"values": zeros, "missing": sorted(special.keys() - zeros, key=float)}
        remedy = Remedy(("map", heading), {key: own for key, own in entry.items() if own})
    else:
        return []
    key = "data.categorical" if remedy.key == "categorical" else "data.map"
    return [Stop(f"{problem} {advice}", "bad-values", key, place, [remedy], subject=heading)]


def _is_nothing(label: str) -> bool:
    return bool(_NOTHING.fullmatch(normalize_value(label))) and not _NO_REPLY.search(label.lower())


def _is_on_scale(code: str, label: str, known: set[float]) -> bool:
    """Whether a labelled code is its own number, as in "99 or older" or at the end of a scale."""
    number = float(code)
    if re.search(rf"(?<![\d.]){re.escape(code)}(?![\d.:)=]| =)", label):
        return True
    neighbours = {0, -number} if number < 0 else {number - 1, number - 2}
    return abs(number) < 10 and neighbours <= known


def _relabel(cells: Cells, codes: list[str], labels: Labels) -> Cells:
    if not labels:
        return cells
    values = [labels.get(code, value) for code, value in zip(codes, cells.values, strict=True)]
    merged = Cells.of(cells.heading, cells.position, pd.Series(values, dtype=object))
    return replace(merged, index=merged.index[cells.index])

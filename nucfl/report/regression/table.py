"""A regression's coefficients as a table, for the page and the terminal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nucfl.runs.records import Coefficient, Summary
from nucfl.tasks.wording import TextTable, label, quote

_MOST_IN_TERMINAL = 20


@dataclass(frozen=True)
class Line:
    term: str
    outcome: str
    column: str | None  # None for the intercept
    coefficient: Coefficient | None = None  # None for a reference level


def list_lines(summary: Summary) -> list[Line]:
    """Every coefficient, with each column's reference level before its other levels."""
    assert summary.regression
    levels = summary.regression.reference_levels
    by_column: dict[tuple[str, str | None], list[Line]] = {}
    for own in summary.coefficients:
        lines = by_column.setdefault((own.outcome, own.column), [])
        if not lines and own.column in levels:
            lines.append(Line(f"{own.column} = {levels[own.column]}", own.outcome, own.column))
        lines.append(Line(own.term, own.outcome, own.column, own))
    return [line for lines in by_column.values() for line in lines]


def shorten(lines: Sequence[Line], most: int) -> list[Line]:
    """About so many terms but the intercept, in their order, with their reference levels.

    They are those farthest from 0 in standard errors. Estimates in different units cannot be
    ranked, so where there are no errors they are simply the first.
    """
    terms = [own for line in lines if (own := line.coefficient) and line.column is not None]
    kept = sorted(terms, key=lambda own: -abs(own.estimate / own.se) if own.se else 0.0)[:most]
    columns = {(own.outcome, own.column) for own in kept}
    # One piece of a spline would mislead without the others.
    pieces = [own for own in terms if own.term == own.column or is_bend(own)]
    numbers = {(own.outcome, own.column) for own in kept if own in pieces}
    kept += [own for own in pieces if (own.outcome, own.column) in numbers]
    return [
        line
        for line in lines
        if (line.outcome, line.column) in columns and line.coefficient in (None, *kept)
    ]


def word_shortening(shown: Sequence[Line], lines: Sequence[Line]) -> str:
    kept, every = (
        [line.coefficient for line in own if line.coefficient and line.column is not None]
        for own in (shown, lines)
    )
    if len(kept) == len(every):
        return ""
    if any(own.se for own in every):
        return f"These are {len(kept)} of {len(every):,} terms, chosen as most clearly not 1."
    return f"These are the first {len(kept)} of {len(every):,} terms."


def tabulate_coefficients(summary: Summary) -> TextTable | None:
    if not (summary.regression and summary.coefficients):
        return None
    has_errors, has_outcomes = (
        _has_errors(summary),
        len({c.outcome for c in summary.coefficients}) > 1,
    )
    headings = [
        "Term",
        *["Outcome"] * has_outcomes,
        name_ratio(summary),
        *["95% interval"] * has_errors,
    ]
    headings += ["Coefficient", *["Standard error"] * has_errors]
    rows = []
    for line in list_lines(summary):
        ratio, interval = _word_ratio(line)
        own = line.coefficient
        estimate = f"{own.estimate:.4g}" if own else ""
        error = f"{own.se:.3g}" if own and own.se is not None else ""
        cells = [line.term, *[label(line.outcome)] * has_outcomes, ratio, *[interval] * has_errors]
        rows.append([*cells, estimate, *[error] * has_errors])
    return TextTable(headings, rows, _caption(summary), _footnote(summary))


def tabulate_briefly(summary: Summary) -> TextTable | None:
    """The odds ratios alone, in as many lines as suit a terminal."""
    if not (summary.regression and summary.coefficients):
        return None
    has_errors, has_outcomes = (
        _has_errors(summary),
        len({c.outcome for c in summary.coefficients}) > 1,
    )
    shown = shorten(lines := list_lines(summary), _MOST_IN_TERMINAL)
    rows = [
        [
            label(line.term, 36),
            *[label(line.outcome, 16)] * has_outcomes,
            *_word_ratio(line)[: 1 + has_errors],
        ]
        for line in shown
    ]
    if shortening := word_shortening(shown, lines):
        shortening += " The report has them all."
    return TextTable(
        ["Term", *["Outcome"] * has_outcomes, name_ratio(summary), *["95% interval"] * has_errors],
        rows,
        _caption(summary),
        f"{shortening} {_footnote(summary)}".strip(),
    )


def name_ratio(summary: Summary) -> str:
    is_cox = summary.regression and summary.regression.family == "cox"
    return "Hazard ratio" if is_cox else "Odds ratio"


def _has_errors(summary: Summary) -> bool:
    return any(own.se is not None for own in summary.coefficients)


def is_bend(own: Coefficient) -> bool:
    return own.term.startswith(f"{own.column} above ")


def is_missing_flag(own: Coefficient) -> bool:
    return own.term == f"{own.column} is missing"


def _word_ratio(line: Line) -> tuple[str, str]:
    if (own := line.coefficient) is None:
        return "1 (reference)", ""
    if line.column is None:  # its ratio is the odds of a row of zeros, which is nobody
        return "", ""
    # A ratio for each of many small units is close to 1, and needs more digits to differ from it.
    scale = max(abs(own.estimate), own.se or 0) or 1
    digits = min(12, max(3, 2 - math.floor(math.log10(scale))))

    def word(ratio: float) -> str:
        return f"{ratio:#.{digits}g}".rstrip(".")

    ratio = "too large" if own.ratio is None else word(own.ratio)
    if own.se is None:
        return ratio, "none"
    return ratio, " to ".join(map(word, own.ratio_interval)) if own.ratio_interval else "unbounded"


def _caption(summary: Summary) -> str:
    assert summary.regression
    outcome = quote(summary.coefficients[0].outcome) if len(summary.classes) == 2 else "each class"
    reference = quote(summary.regression.reference_class)
    subject = {
        "multinomial": f"Odds ratios of {outcome} against {reference}",
        "separate": "Odds ratios of each finding",
        "cox": "Hazard ratios, with each site as a stratum",
    }[summary.regression.family]
    return (
        f"{subject}, from "
        f"{summary.regression.rows:,} training rows. A number's is for one more of its own units, "
        "with the other inputs held fixed."
    )


def _footnote(summary: Summary) -> str:
    assert summary.regression
    regression, sentences = summary.regression, []
    if any(map(is_bend, summary.coefficients)):
        sentences.append(
            'Where a number has terms with "above", its own ratio holds below the first, and each '
            "multiplies it from that value on."
        )
    if any(map(is_missing_flag, summary.coefficients)):
        sentences.append("A missing number is compared with one that is at the mean.")
    if regression.penalty:
        sentences.append(
            "There are no intervals: a penalty has shrunk the ratios toward 1, so the usual ones "
            "would not hold the truth 95% of the time. For intervals, set model.penalty = 0."
        )
    elif any(own.se is None for own in summary.coefficients):
        sentences.append(
            "A term with no interval rests on a penalty: its rows alone give no finite estimate, "
            "as when they all have one outcome."
        )
    if _has_errors(summary):
        sentences.append(
            "The errors and intervals allow for several rows from one person."
            if regression.is_clustered
            else "The errors and intervals take every row as independent."
        )
    return " ".join(sentences)

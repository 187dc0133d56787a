"""A regression as an equation, from which a reader can work out the risk that it delivers."""

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.calibration.posthoc import posthoc_method
from nucfl.report.regression.table import is_bend, is_missing_flag
from nucfl.runs.model import Card
from nucfl.runs.records import Summary
from nucfl.runtime.seeds import derive_rng
from nucfl.tasks.wording import quote

_NEGLIGIBLE = 1e-9


def write_equation(summary: Summary, calibrator: Calibrator | None) -> str:
    """With no calibrator, it is the equation before any calibration."""
    assert summary.regression
    if summary.regression.family != "multinomial":
        return _write_risks(summary)
    reference = summary.regression.reference_class
    outcomes = [name for name in summary.classes if name != reference]
    numbers = [""] if len(outcomes) == 1 else [str(k + 1) for k in range(len(outcomes))]
    scores, blocks = [f"z{number}" for number in numbers], []
    for score, outcome in zip(scores, outcomes, strict=True):
        own = [each for each in summary.coefficients if each.outcome == outcome]
        terms = [(each.estimate, "" if each.column is None else f"[{each.term}]") for each in own]
        heading = f"The log-odds of {quote(outcome)} against {quote(reference)}:"
        blocks.append(f"{heading}\n{score} = " + _add(terms, "\n    "))

    method, affine = "any calibration", None
    if calibrator:
        method = posthoc_method(calibrator.method).title
        affine = _find_affine(calibrator, len(summary.classes), summary.classes.index(reference))
    if affine is not None and not np.allclose(affine, np.eye(len(affine) + 1)[1:], 0, _NEGLIGIBLE):
        raw, scores = scores, [f"c{number}" for number in numbers]
        lines = []
        for score, row in zip(scores, affine.tolist(), strict=True):
            terms = [
                pair for pair in zip(row, ["", *raw], strict=True) if abs(pair[0]) > _NEGLIGIBLE
            ]
            lines.append(f"{score} = {_add(terms, ' ')}")
        blocks.append("\n".join([f"After {method}:", *lines]))

    if len(outcomes) == 1:
        risks = [f"risk of {quote(outcomes[0])} = 1 / (1 + exp(-{scores[0]}))"]
    else:
        risks = ["total = 1 + " + " + ".join(f"exp({score})" for score in scores)]
        risks += [f"risk of {quote(reference)} = 1 / total"]
        pairs = zip(outcomes, scores, strict=True)
        risks += [f"risk of {quote(outcome)} = exp({score}) / total" for outcome, score in pairs]
    blocks.append("\n".join(risks))
    if affine is None:
        why = ", which has no short formula" if calibrator else ""
        blocks.append(
            f"That is the risk before {method}{why}. The model's file holds that step, and nucfl "
            "predict applies it."
        )
    return "\n\n".join(blocks)


def _add(terms: list[tuple[float, str]], separator: str) -> str:
    parts = []
    for place, (factor, name) in enumerate(terms):
        sign = ("- " if factor < 0 else "+ ") if place else "-" * (factor < 0)
        parts.append(f"{sign}{abs(factor):.9g}" + (f" * {name}" if name else ""))
    return separator.join(parts) or "0"


def _find_affine(calibrator: Calibrator, classes: int, reference: int) -> Floats | None:
    """Each class's calibrated log-odds, as a constant and a factor on each class's raw ones.

    The calibrator is probed, so that any method which is such a map gets its formula.
    """

    def calibrate(scores: Floats) -> Floats:
        probs = np.maximum(calibrator(np.insert(scores, reference, 0, axis=1)), 1e-300)
        return np.delete(np.log(probs / probs[:, [reference]]), reference, axis=1)

    probed = calibrate(np.eye(classes, classes - 1, -1))
    constant, factors = probed[0], probed[1:] - probed[0]
    trials = derive_rng(0, "equation").normal(0, 2, (50, classes - 1))
    is_affine = np.allclose(calibrate(trials), constant + trials @ factors, 0, 1e-7)
    return np.column_stack([constant, factors.T]) if is_affine else None


def _write_risks(summary: Summary) -> str:
    """Of Cox's model, or of each finding."""
    assert summary.regression and summary.outcome
    blocks, baseline = [], summary.regression.baseline
    for outcome in dict.fromkeys(each.outcome for each in summary.coefficients):
        own = [each for each in summary.coefficients if each.outcome == outcome]
        terms = [(each.estimate, "" if each.column is None else f"[{each.term}]") for each in own]
        heading = "The log hazard ratio" if baseline else f"The log-odds of {quote(outcome)}"
        blocks.append(f"{heading}:\nz = " + _add(terms, "\n    "))
    pairs = zip(summary.outcome.grid, baseline, strict=True)
    risks = [f"risk by {time:g} = 1 - exp(-{hazard:.9g} * exp(z))" for time, hazard in pairs]
    blocks.append("\n".join(risks or ["risk = 1 / (1 + exp(-z))"]))
    blocks.append(
        "That is the risk before any recalibration. The model's file holds that step, and nucfl "
        "predict applies it."
    )
    return "\n\n".join(blocks)


def explain_terms(summary: Summary, card: Card | None) -> list[str]:
    """What each kind of term in the equation stands for."""
    assert summary.regression
    levels, fills = summary.regression.reference_levels, summary.regression.fills
    key = ["A column's name stands for its value, in the file's own units."]
    if levels or any(map(is_missing_flag, summary.coefficients)):
        key.append('A term with "=" or "is missing" is 1 where that is true, and otherwise 0.')
    if any(map(is_bend, summary.coefficients)):
        key.append('A term with "above" is the excess over that value, or 0 if there is none.')
    if levels:
        named = "; ".join(f"{column} = {level}" for column, level in levels.items())
        key.append(f"The reference levels add nothing: {named}.")
        key.append(
            'A blank or an unlisted category is "missing or other". In a column that has no such '
            "term, it adds nothing."
        )
    if fills:
        named = "; ".join(f"{column} = {value:.9g}" for column, value in fills.items())
        key.append(f"A missing number counts as about its training mean: {named}.")
    if card and (bounds := card.data_schema.bounds):
        named = "; ".join(f"{name}, {low:g} to {high:g}" for name, (low, high) in bounds.items())
        key.append(f"It was fitted to numbers within these bounds: {named}.")
    return key

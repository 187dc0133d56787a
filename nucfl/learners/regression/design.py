"""The terms of a named regression: reference levels, splines, and the columns' own units."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import ndtri

from nucfl.calibration.metrics import Floats
from nucfl.core import Arrays
from nucfl.data.schema.encoder import Encoder, list_encoded_inputs
from nucfl.data.schema.naming import column_key
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, suggestion
from nucfl.learners.regression.bending import find_quantiles, measure_spread
from nucfl.learners.regression.newton import Fit
from nucfl.models.regression import FAR, Terms
from nucfl.runs.records import Coefficient

KNOTS, _QUARTILES = 3, slice(2, 5)
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Term:
    name: str
    column: str | None
    parts: dict[int, float]  # it is the sum of these terms of the sites', with these signs
    # It is its value in the column's units times `unit`, plus `shift`.
    unit: float = 1.0
    shift: float = 0.0
    spread: float = 1.0


@dataclass
class Design:
    terms: list[Term] = field(default_factory=lambda: [Term("intercept", None, {0: 1})])
    reference_levels: dict[str, str] = field(default_factory=dict)
    fills: dict[str, float] = field(default_factory=dict)
    hidden: list[int] = field(default_factory=list)  # as in `NewtonSums`

    def coding(self, size: int) -> Floats:
        coding = np.zeros((size, len(self.terms)))
        for place, term in enumerate(self.terms):
            coding[list(term.parts), place] = list(term.parts.values())
        return coding


def find_splined(schema: Schema, names: list[str]) -> list[int]:
    """The encoded inputs that model.splines names."""
    numbers = [schema.input_names[place] for place in schema.numeric_features]
    places = {column_key(name): place for place, name in enumerate(numbers)}
    for name in names:
        if column_key(name) not in places:
            hint = suggestion(name, numbers)
            raise InputError(f"model.splines: {name} is not an input that holds numbers. {hint}")
    return sorted({places[column_key(name)] for name in names})


def place_knots(terms: Terms, schema: Schema, sums: Arrays, names: list[str]) -> None:
    """A linear spline, whose slope changes at round values near the quartiles."""
    quantiles, encoder = find_quantiles(schema, sums), Encoder(schema)
    for place in find_splined(schema, names):
        mean, deviation = float(encoder.mean[place]), float(encoder.deviation[place])
        knots = np.zeros(0)
        if place in quantiles and (span := np.ptp(own := quantiles[place] * deviation + mean)) > 0:
            knots = np.unique(own[_QUARTILES].round(-math.floor(math.log10(span / 10))))
            knots = knots[(own[0] < knots) & (knots < own[-1])]
        if not len(knots):
            name = schema.input_names[schema.numeric_features[place]]
            raise InputError(f"model.splines: {name} has too few different values to bend.")
        terms.starts[place, : len(knots)] = torch.from_numpy((knots - mean) / deviation)
        terms.ends[place, : len(knots)], terms.gains[place, : len(knots)] = FAR, 1


def lay_out(terms: Terms, schema: Schema, sums: Arrays) -> Design:
    """Each category is compared with its column's commonest."""
    design, encoder, inputs = Design(), Encoder(schema), list_encoded_inputs(schema)
    quantiles = find_quantiles(schema, sums)
    lines = (1 + np.cumsum([0, *terms.used.sum(1).tolist()])).tolist()
    for column in schema.feature_order:
        name = schema.input_names[column]
        own = [place for place, each in enumerate(inputs) if each.place == column]
        if own and inputs[own[0]].kind == "category":
            reference = max(own, key=sums["holders"].__getitem__)
            design.reference_levels[name] = inputs[reference].category
            for place in (place for place in own if place != reference):
                design.terms.append(
                    Term(f"{name} = {inputs[place].category}", name, {lines[place]: 1})
                )
            if (
                0
                < (lacking := sums["classes"].sum() - sums["holders"][own].sum())
                < schema.min_rows
            ):
                design.hidden.append(column)
            elif lacking:
                parts = {0: 1.0} | {lines[place]: -1.0 for place in own}
                design.terms.append(Term(f"{name} is missing or other", name, parts))
            continue
        for place in own:
            if inputs[place].kind == "missing":
                design.terms.append(Term(f"{name} is missing", name, {lines[place]: 1}))
            elif column not in schema.unused_features:
                mean, deviation = float(encoder.mean[place]), float(encoder.deviation[place])
                design.fills[name] = mean
                spread = measure_spread(quantiles[place]) if place in quantiles else 1.0
                design.terms.append(
                    Term(name, name, {lines[place]: 1}, 1 / deviation, -mean / deviation, spread)
                )
                for count, start in enumerate(
                    terms.starts[place][terms.gains[place] != 0].tolist(), 1
                ):
                    # Adding 0 makes 0 of -0.
                    knot = (
                        round(start * deviation + mean, 5 - math.floor(math.log10(deviation))) + 0
                    )
                    above = f"{name} above {knot:.10g}", name, {lines[place] + count: 1.0}
                    design.terms.append(Term(*above, 1 / deviation, min(start, 0), spread))
    return design


def list_coefficients(
    design: Design, fit: Fit, covariance: Floats | None, outcomes: list[str]
) -> list[Coefficient]:
    """`covariance` is None for a penalised fit, and `outcomes` lack the reference class."""
    size, z = len(design.terms), float(ndtri(0.975))
    to_units = np.diag([term.unit for term in design.terms])
    to_units[0] += [term.shift for term in design.terms]
    coefficients = []
    for k, outcome in enumerate(outcomes):
        own, errors = slice(k * size, (k + 1) * size), np.full(size, np.nan)
        if covariance is not None:
            errors = np.sqrt(np.diag(to_units @ covariance[own, own] @ to_units.T).clip(0))
        # The intercept in the columns' units takes in the estimates of the terms that are shifted.
        errors[(to_units != 0) @ fit.is_separated] = np.nan
        rows = zip(
            design.terms, to_units @ fit.coefficients[k], errors, fit.is_collinear, strict=True
        )
        for term, estimate, se, is_left_out in rows:
            low, high = _ratio(estimate - z * se), _ratio(estimate + z * se)
            coefficients += [
                Coefficient(
                    term=term.name,
                    estimate=estimate,
                    se=None if np.isnan(se) else se,
                    ratio=_ratio(estimate),
                    ratio_interval=None if low is None or high is None else (low, high),
                    outcome=outcome,
                    column=term.column,
                )
            ] * (not is_left_out)
    return coefficients


def _ratio(log_odds: float) -> float | None:
    return math.exp(log_odds) if log_odds < _LARGEST_EXPONENT else None

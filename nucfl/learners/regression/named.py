"""The regression that model.name names: exact unless it has a penalty, and with coefficients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.core import Arrays, Request
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing
from nucfl.learners.regression import design
from nucfl.learners.regression.choice import why_too_wide, why_withheld
from nucfl.learners.regression.learner import Newton, NewtonState, regression_in
from nucfl.learners.regression.newton import INTERCEPT, NUMBER, Fit, Problem
from nucfl.learners.regression.sums import ROWS_PER_TERM
from nucfl.models.regression import Terms
from nucfl.runs.records import Coefficient, RegressionResult
from nucfl.server.run import Run

_EVENTS_PER_TERM = 10


class NamedRegression(Newton):
    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        schema, model = run.model.schema, self.config.model
        pieces = design.KNOTS * len(design.find_splined(schema, model.splines))
        reason = why_withheld(run.federation) or why_too_wide(schema, pieces)
        if reason and not run.state.restore(self.name, self.init()).is_finished:
            raise InputError(
                f"The regression cannot be fitted, because {reason}. The model linear is a "
                "regression that SGD trains."
            )
        terms = 1 + schema.encoded_shape[0] + pieces
        if model.penalty == 0 and schema.rows < ROWS_PER_TERM * terms:
            raise InputError(
                f"The regression has too many terms for its rows: {terms:,} for {schema.rows:,}, "
                f"and it takes {ROWS_PER_TERM} rows for each. Use fewer columns (data.ignore), or "
                'set model.penalty = "auto".'
            )
        return {}

    def place_terms(self, terms: Terms, schema: Schema, first: Arrays) -> None:
        if self.config.model.penalty == 0 and not first["classes"].all():
            raise InputError(
                f"No training row has the class {schema.classes[first['classes'].argmin()]}, so "
                "its odds have no estimate. Take it out of data.classes, and start a new run."
            )
        design.place_knots(terms, schema, first, self.config.model.splines)

    def pose(self, terms: Terms, schema: Schema, first: Arrays) -> Problem:
        laid_out, penalty = design.lay_out(terms, schema, first), self.config.model.penalty
        kinds = np.array([INTERCEPT] + [NUMBER] * (len(laid_out.terms) - 1))
        return Problem(
            coding=laid_out.coding(1 + int(terms.used.sum())),
            kinds=kinds,
            groups=kinds,
            spreads=np.array([term.spread for term in laid_out.terms]),
            penalty=None if penalty == "auto" else penalty,
            counts=first["classes"],
            people=first["people"],
            hidden=laid_out.hidden,
        )

    def explain(self, run: Run, state: NewtonState, result: RegressionResult) -> list[Coefficient]:
        schema = run.model.schema
        problem = self.pose(regression_in(run).terms, schema, state.first)
        # The fit's reference is the first class, and the report's is never the outcome of interest.
        reference = int(run.task.guarantees(self.config).positive == 0)
        by_class = np.eye(len(schema.classes))[:, 1:]
        contrast = np.delete(by_class - by_class[reference], reference, 0)
        result.reference_class = schema.classes[reference]
        outcomes = [name for name in schema.classes if name != result.reference_class]
        fit, sums = Fit(**state.fit), (state.first, state.by_person)
        return explain_fit(run, result, problem, fit, *sums, outcomes, contrast)


def explain_fit(
    run: Run,
    result: RegressionResult,
    problem: Problem,
    fit: Fit,
    first: Arrays,
    by_person: Arrays,
    outcomes: list[str],
    contrast: Floats | None = None,
) -> list[Coefficient]:
    """Complete the `result`. `contrast` takes the fit's classes to the `outcomes`."""
    schema, contrast = run.model.schema, np.eye(1) if contrast is None else contrast
    laid_out = design.lay_out(regression_in(run).terms, schema, first)
    result.is_clustered = bool(by_person)
    result.reference_levels, result.fills = laid_out.reference_levels, laid_out.fills
    if hidden := [schema.input_names[place] for place in laid_out.hidden]:
        run.state.note(
            f"Under {schema.min_rows} rows in all lack a named category in {listing(hidden)}. "
            "They count as their site's commonest, so the fit differs a little from pooling."
        )
    covariance = None
    if problem.penalty == 0:
        about = f"For {outcomes[0]}: " * (len(run.task.risks) > 1)
        _note_trouble(lambda sentence: run.state.note(about + sentence), laid_out, problem, fit)
        change = np.kron(contrast, np.eye(len(laid_out.terms)))
        covariance = change @ _allow_for_groups(problem, fit, by_person) @ change.T
    fit = replace(fit, coefficients=contrast @ fit.coefficients)
    return design.list_coefficients(laid_out, fit, covariance, outcomes)


def _allow_for_groups(problem: Problem, fit: Fit, by_person: Arrays) -> Floats:
    """The sandwich covariance, with the usual correction for few groups."""
    if not by_person:
        return fit.covariance
    people, rows, size = problem.people, problem.rows, problem.others * (~fit.is_collinear).sum()
    correction: float = people / (people - 1) * (rows - 1) / (rows - size)
    return correction * fit.covariance @ problem.read(by_person)[1] @ fit.covariance


def _note_trouble(
    note: Callable[[str], object], laid_out: design.Design, problem: Problem, fit: Fit
) -> None:
    names = np.array([term.name for term in laid_out.terms])
    if fit.is_collinear.any():
        note(
            f"The regression leaves out {listing(names[fit.is_collinear].tolist())}, which is "
            "constant or collinear: it follows from the terms before it."
        )
    if separated := names[1:][fit.is_separated[1:]].tolist():
        # The intercept is the reference levels' own odds.
        pairs = zip(laid_out.terms, fit.is_separated, strict=True)
        sound = {term.column for term, is_separated in pairs if not is_separated}
        levels = laid_out.reference_levels.items() if fit.is_separated[0] else ()
        causes = [f"the reference {name} = {level}" for name, level in levels if name not in sound]
        note(
            f"There is separation by {listing(causes + separated)}: some rows' outcomes follow "
            "from it, so that a plain estimate is infinite. Those terms have a weak penalty "
            "instead, and no interval."
        )
    if problem.counts.min() < _EVENTS_PER_TERM * (terms := (~fit.is_collinear).sum() - 1):
        note(
            f"The rarest class has under {_EVENTS_PER_TERM} rows for each of the regression's "
            f"{terms} terms, so its ratios may be too far from 1. For prediction, "
            'model.penalty = "auto" is sounder.'
        )

"""Logistic and multinomial regression, by Newton's method on the sites' summed derivatives.

Its steps are not rounds. They are in the checkpoint, and not in the history.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, Field

from nucfl.calibration.metrics import Floats
from nucfl.config.sections import REGRESSION
from nucfl.core import Arrays, Request, UnansweredError
from nucfl.errors import InputError, QuorumLostError, RunError, listing
from nucfl.learners.regression import bending, odds_ratios
from nucfl.learners.regression.choice import why_too_wide, why_withheld
from nucfl.learners.regression.newton import INTERCEPT, NUMBER, Fit, Problem, take_step
from nucfl.learners.regression.sums import (
    MOST_STEPS,
    ROWS_PER_TERM,
    InputQuantiles,
    NewtonSums,
)
from nucfl.models.regression import Regression, regression_of
from nucfl.protocol.records import to_record
from nucfl.runs.records import RegressionResult
from nucfl.server.learner import Learner, Step
from nucfl.server.run import Run

log = logging.getLogger("nucfl")

# Each blurred sum that the server sees lets it average a little of the noise away.
_MOST_INEXACT_STEPS = 12
_EVENTS_PER_TERM = 10
_KNOTS = 3


class NewtonState(BaseModel, frozen=True):
    cohort: list[str] = Field(default_factory=list)
    steps: int = 0
    is_finished: bool = False
    first: Arrays = Field(default_factory=dict, exclude=True)  # the sums of `InputQuantiles`
    fit: Arrays = Field(default_factory=dict, exclude=True)
    clustered: Arrays = Field(default_factory=dict, exclude=True)  # the sums by person


class Newton(Learner[NewtonState]):
    name = "newton"
    requests = (InputQuantiles, NewtonSums)

    @property
    def _is_named(self) -> bool:
        """Whether the config asks for this regression. Otherwise it is auto's, which bends."""
        return self.config.model.name == REGRESSION

    @property
    def _penalty(self) -> float | None:
        penalty = self.config.model.penalty
        return penalty if self._is_named and penalty != "auto" else None

    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        schema = run.model.schema
        pieces = _KNOTS * len(odds_ratios.find_splined(schema, self.config.model.splines))
        is_fitted = run.state.restore(self.name, self.init()).is_finished
        if not is_fitted and (
            reason := why_withheld(run.federation) or why_too_wide(schema, pieces)
        ):
            raise InputError(
                f"The regression cannot be fitted, because {reason}. The model linear is a "
                "regression that SGD trains."
            )
        terms = 1 + schema.encoded_shape[0] + pieces
        if self._penalty == 0 and schema.rows < ROWS_PER_TERM * terms:
            raise InputError(
                f"The regression has too many terms for its rows: {terms:,} for {schema.rows:,}, "
                f"and it takes {ROWS_PER_TERM} rows for each. Use fewer columns (data.ignore), or "
                'set model.penalty = "auto".'
            )
        return {}

    def init(self) -> NewtonState:
        return NewtonState()

    def is_finished(self, run: Run, state: NewtonState) -> bool:
        return state.is_finished

    def step(self, run: Run, state: NewtonState, number: int) -> Step[NewtonState]:
        if not state.cohort:  # it is saved before any site is asked
            return Step(state.model_copy(update={"cohort": sorted(run.state.sites)}))
        changes = self._advance(run, state) if state.first else self._begin(run, state)
        run.model.adopt(to_record(run.model.network.arrays()))
        return Step(state.model_copy(update=changes))

    def export(self, run: Run, state: NewtonState) -> dict[str, Any]:
        schema, fit, reference = run.model.schema, Fit(**state.fit), _reference_class(run)
        if late := sorted(run.state.sites.keys() - set(state.cohort)):
            run.state.note(f"The regression is not fitted to {listing(late)}, which joined later.")
        result = RegressionResult(
            rows=int(state.first["classes"].sum()),
            terms=int((~fit.is_collinear).sum()),
            steps=state.steps,
            reference_class=schema.classes[reference],
            penalty="auto" if self._penalty is None else self._penalty,
            is_clustered=bool(state.clustered),
        )
        if not self._is_named:
            return {"regression": result.model_dump(mode="json")}
        design = odds_ratios.lay_out(_regression(run).terms, schema, state.first)
        result.reference_levels, result.fills = design.reference_levels, design.fills
        covariance = self._covariance(run, state) if self._penalty == 0 else None
        outcomes = [name for name in schema.classes if name != result.reference_class]
        if covariance is not None:
            _note_trouble(run, design, fit, state.first)
        coefficients = odds_ratios.list_coefficients(design, fit, covariance, outcomes)
        return {
            "regression": result.model_dump(mode="json"),
            "coefficients": [own.model_dump(mode="json") for own in coefficients],
        }

    def _begin(self, run: Run, state: NewtonState) -> dict[str, Any]:
        schema, terms = run.model.schema, _regression(run).terms
        first = _ask(run, state, InputQuantiles(inputs=schema.encoded_shape[0]))
        if self._is_named:
            odds_ratios.place_knots(terms, schema, first, self.config.model.splines)
        else:
            bending.place_pieces(terms, schema, first)
        problem, reference = self._pose(run, first), _reference_class(run)
        if self._penalty == 0 and not first["classes"].all():
            raise InputError(
                f"No training row has the class {schema.classes[first['classes'].argmin()]}, so "
                "its odds have no estimate. Take it out of data.classes, and start a new run."
            )
        logs = np.log(first["classes"].clip(0.5))
        fit = Fit.start(problem, np.delete(logs - logs[reference], reference))
        return {"first": first, "fit": vars(fit)}

    def _advance(self, run: Run, state: NewtonState) -> dict[str, Any]:
        problem, fit, reference = (
            self._pose(run, state.first),
            Fit(**state.fit),
            _reference_class(run),
        )
        weights = (fit.coefficients @ problem.coding.T).ravel().tolist()
        request = NewtonSums(
            coefficients=weights, reference=reference, by_person=bool(fit.has_converged)
        )
        sums = _ask(run, state, request)
        if request.by_person:
            return {"clustered": sums, "is_finished": True}
        fit, steps = take_step(problem, fit, sums), state.steps + 1
        log.info("Regression, step %d: log loss %.4f", steps, sums["loss"] / problem.rows)
        _store(_regression(run), fit.coefficients @ problem.coding.T, reference)
        is_finished = bool(fit.has_converged) and not (
            self._penalty == 0 and self.config.data.group
        )
        if self._penalty is None or sums["noise"]:
            if not is_finished and steps == _MOST_INEXACT_STEPS:
                is_finished, fit = True, replace(fit, coefficients=fit.accepted)
                _store(_regression(run), fit.coefficients @ problem.coding.T, reference)
        elif steps == MOST_STEPS and not fit.has_converged:
            raise RunError(
                f"The regression has not converged in {steps} steps. Look for extreme values, or "
                'start a new run with model.penalty = "auto".'
            )
        return {"fit": vars(fit), "steps": steps, "is_finished": is_finished}

    def _pose(self, run: Run, first: Arrays) -> Problem:
        schema, terms, rows = run.model.schema, _regression(run).terms, first["classes"].sum()
        size = 1 + int(terms.used.sum())
        coding, spreads, (kinds, groups) = (
            np.eye(size),
            np.ones(size),
            bending.group_terms(terms, schema),
        )
        if self._is_named:
            design = odds_ratios.lay_out(terms, schema, first)
            coding, spreads = design.coding(size), np.array([term.spread for term in design.terms])
            kinds = groups = np.where(np.arange(coding.shape[1]), NUMBER, INTERCEPT)
        others = len(schema.classes) - 1
        return Problem(
            coding, kinds, groups, spreads, self._penalty, others, rows, first["people"] / rows
        )

    def _covariance(self, run: Run, state: NewtonState) -> Floats:
        """With groups it is the sandwich, with the usual correction for few of them."""
        fit, problem = Fit(**state.fit), self._pose(run, state.first)
        if not state.clustered:
            return fit.covariance
        people, size = state.first["people"], problem.others * (~fit.is_collinear).sum()
        correction: float = people / (people - 1) * (problem.rows - 1) / (problem.rows - size)
        return correction * fit.covariance @ problem.read(state.clustered)[1] @ fit.covariance


def _ask(run: Run, state: NewtonState, request: Request) -> Arrays:
    """A sum over fewer sites, taken from the one before, would be the missing site's own."""
    if gone := sorted(set(state.cohort) - run.state.sites.keys()):
        raise InputError(
            f"The regression began with {listing(gone)}, and cannot go on with other sites. "
            "Start a new run."
        )
    try:
        total = run.federation.ask(request, state.cohort)
    except UnansweredError as cause:
        raise QuorumLostError(f"The regression cannot go on, because {cause}.") from cause
    if silent := sorted(set(state.cohort) - set(total.sites)):
        raise QuorumLostError(f"The regression cannot go on without the sums of {listing(silent)}.")
    return total.sums


def _regression(run: Run) -> Regression:
    regression = regression_of(run.model.network.module)
    assert regression is not None
    return regression


def _reference_class(run: Run) -> int:
    """The first that is not the one whose risk is reported."""
    return int(run.task.guarantees(run.config).positive == 0)


def _store(regression: Regression, weights: Floats, reference: int) -> None:
    by_term = torch.from_numpy(np.insert(weights, reference, 0.0, axis=0).T).float()
    with torch.no_grad():
        regression.intercept.copy_(by_term[0])
        regression.slopes[regression.terms.used] = by_term[1:].to(regression.slopes.device)


def _note_trouble(run: Run, design: odds_ratios.Design, fit: Fit, first: Arrays) -> None:
    names, note = np.array([term.name for term in design.terms]), run.state.note
    if fit.is_collinear.any():
        note(
            f"The regression leaves out {listing(names[fit.is_collinear].tolist())}, which is "
            "constant or collinear: it follows from the terms before it."
        )
    if fit.is_separated.any():
        note(
            f"There is separation by {listing(names[fit.is_separated].tolist())}: some rows' "
            "outcomes follow from it, so that its plain estimate is infinite. It has a weak "
            "penalty instead, and no interval."
        )
    if first["classes"].min() < _EVENTS_PER_TERM * (terms := (~fit.is_collinear).sum() - 1):
        note(
            f"The rarest class has under {_EVENTS_PER_TERM} rows for each of the regression's "
            f"{terms} terms, so its odds ratios may be too far from 1. For prediction, "
            'model.penalty = "auto" is sounder.'
        )

"""The steps of a regression. They are not rounds: the checkpoint has them, and the history not."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from nucfl.core import Arrays, Request, UnansweredError
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, QuorumLostError, listing
from nucfl.learners.regression.newton import Fit, Problem, StepLimits, advance
from nucfl.learners.regression.sums import MOST_STEPS, InputQuantiles, NewtonSums
from nucfl.models.regression import Regression, Terms, regression_of
from nucfl.protocol.records import to_record
from nucfl.runs.records import Coefficient, RegressionResult
from nucfl.server.learner import Learner, Step
from nucfl.server.run import Run

log = logging.getLogger("nucfl")

STEP_LIMITS = StepLimits(exact=MOST_STEPS, blurred=15)


class NewtonState(BaseModel, frozen=True):
    cohort: list[str] = Field(default_factory=list)
    steps: int = 0
    is_finished: bool = False
    first: Arrays = Field(default_factory=dict, exclude=True)  # the sums of `InputQuantiles`
    fit: Arrays = Field(default_factory=dict, exclude=True)
    by_person: Arrays = Field(default_factory=dict, exclude=True)  # the last sums, with groups


class Newton(Learner[NewtonState]):
    """A subclass says what the terms and the penalty are."""

    name = "newton"
    requests = (InputQuantiles, NewtonSums)

    @abstractmethod
    def place_terms(self, terms: Terms, schema: Schema, first: Arrays) -> None: ...

    @abstractmethod
    def pose(self, terms: Terms, schema: Schema, first: Arrays) -> Problem: ...

    def explain(self, run: Run, state: NewtonState, result: RegressionResult) -> list[Coefficient]:
        """Complete the `result`, and list the coefficients if they mean something one by one."""
        return []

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
        schema = run.model.schema
        if late := sorted(run.state.sites.keys() - set(state.cohort)):
            run.state.note(f"The regression is not fitted to {listing(late)}, which joined later.")
        problem = self.pose(regression_in(run).terms, schema, state.first)
        result = RegressionResult(
            rows=int(problem.rows),
            terms=int((~Fit(**state.fit).is_collinear).sum()),
            steps=state.steps,
            reference_class=schema.classes[0],
            penalty="auto" if problem.penalty is None else problem.penalty,
        )
        coefficients = [own.model_dump(mode="json") for own in self.explain(run, state, result)]
        return {"regression": result.model_dump(mode="json"), "coefficients": coefficients}

    def _begin(self, run: Run, state: NewtonState) -> dict[str, Any]:
        schema, terms = run.model.schema, regression_in(run).terms
        first = ask_cohort(run, state.cohort, InputQuantiles(inputs=schema.encoded_shape[0]))
        self.place_terms(terms, schema, first)
        return {"first": first, "fit": vars(Fit.start(self.pose(terms, schema, first)))}

    def _advance(self, run: Run, state: NewtonState) -> dict[str, Any]:
        regression, fit = regression_in(run), Fit(**state.fit)
        problem = self.pose(regression.terms, run.model.schema, state.first)
        weights = problem.weights(fit).ravel().tolist()
        counts, hidden = problem.counts.tolist(), list(problem.hidden)
        request = partial(NewtonSums, coefficients=weights, class_rows=counts, hidden=hidden)
        if fit.has_converged:
            sums = ask_cohort(run, state.cohort, request(by_person=True))
            return {"by_person": sums, "is_finished": True}
        sums = ask_cohort(run, state.cohort, request())
        steps = state.steps + 1
        log.info("Regression, step %d: log loss %.4f", steps, sums["loss"] / problem.rows)
        fit, is_unsettled = advance(problem, fit, sums, steps, STEP_LIMITS)
        if is_unsettled:
            run.state.note(f"The regression is its best of {steps} steps, and had not settled.")
        regression.set_weights(problem.weights(fit))
        needs_errors = problem.penalty == 0 and run.task.guarantees(self.config).grouped
        is_finished = bool(fit.has_converged and not needs_errors)
        return {"fit": vars(fit), "steps": steps, "is_finished": is_finished}


def regression_in(run: Run) -> Regression:
    regression = regression_of(run.model.network.module)
    assert regression is not None
    return regression


def ask_cohort(run: Run, cohort: Sequence[str], request: Request) -> Arrays:
    """A sum over fewer sites, taken from the one before, would be the missing site's own."""
    if gone := sorted(set(cohort) - run.state.sites.keys()):
        raise InputError(
            f"The regression began with {listing(gone)}, and cannot go on with other sites. "
            "Start a new run."
        )
    try:
        total = run.federation.ask(request, cohort)
    except UnansweredError as cause:
        raise QuorumLostError(f"The regression cannot go on, because {cause}.") from cause
    if silent := sorted(set(cohort) - set(total.sites)):
        raise QuorumLostError(f"The regression cannot go on without the sums of {listing(silent)}.")
    return total.sums

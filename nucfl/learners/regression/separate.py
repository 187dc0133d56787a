"""A regression for each of a model's risks, all stepping together: Cox's, or one for each finding.

The terms and the penalty are those of a `Newton`, and the likelihood is the task's.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from nucfl.calibration.metrics import Floats
from nucfl.config.sections import REGRESSION, Config
from nucfl.core import Arrays, Request, add_prefix, select_prefix
from nucfl.errors import InputError, listing
from nucfl.learners.regression import sums as site
from nucfl.learners.regression.learner import STEP_LIMITS, Newton, ask_cohort, regression_in
from nucfl.learners.regression.named import explain_fit
from nucfl.learners.regression.newton import Fit, Problem, advance
from nucfl.learners.regression.separate_sums import SeparateSums, outputs_of
from nucfl.protocol.records import to_record
from nucfl.runs.records import RegressionResult
from nucfl.server.learner import Learner, Step
from nucfl.server.run import Run
from nucfl.tasks.outputs.queries import Cases

log = logging.getLogger("nucfl")


class SeparateState(BaseModel, frozen=True):
    cohort: list[str] = Field(default_factory=list)
    steps: int = 0
    is_finished: bool = False
    first: Arrays = Field(default_factory=dict, exclude=True)  # of `InputQuantiles` and `Cases`
    fits: Arrays = Field(default_factory=dict, exclude=True)  # by risk, as are the next
    by_person: Arrays = Field(default_factory=dict, exclude=True)
    weights: Arrays = Field(default_factory=dict, exclude=True)  # the finished model's, by output


class SeparateRegressions(Learner[SeparateState]):
    name = "separate"
    requests = (site.InputQuantiles, SeparateSums)

    def __init__(self, config: Config, layout: Newton) -> None:
        super().__init__(config)
        self._layout = layout

    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        is_finished = run.state.restore(self.name, self.init()).is_finished
        return {} if is_finished else self._layout.needs(run)

    def init(self) -> SeparateState:
        return SeparateState()

    def is_finished(self, run: Run, state: SeparateState) -> bool:
        return state.is_finished

    def step(self, run: Run, state: SeparateState, number: int) -> Step[SeparateState]:
        if not state.cohort:  # it is saved before any site is asked
            return Step(state.model_copy(update={"cohort": sorted(run.state.sites)}))
        changes = self._advance(run, state) if state.first else self._begin(run, state)
        run.model.adopt(to_record(run.model.network.arrays()))
        return Step(state.model_copy(update=changes))

    def export(self, run: Run, state: SeparateState) -> dict[str, Any]:
        task, problems = outputs_of(run.task), self._pose(run, state.first)
        if late := sorted(run.state.sites.keys() - set(state.cohort)):
            run.state.note(f"The regression is not fitted to {listing(late)}, which joined later.")
        fits, penalty = _read_fits(state, problems), next(iter(problems.values())).penalty
        result = RegressionResult(
            rows=int(state.first["classes"].sum()),
            terms=max(int((~fit.is_collinear).sum()) for fit in fits.values()),
            steps=state.steps,
            reference_class=task.classes[0],
            penalty="auto" if penalty is None else penalty,
            family=task.family,
        )
        coefficients = []
        for output, fit in fits.items() if self.config.model.name == REGRESSION else ():
            by_person = select_prefix(str(output), state.by_person)
            name = task.names[-len(task.risks) :][output]
            own = explain_fit(run, result, problems[output], fit, state.first, by_person, [name])
            added = state.weights["all"][:, 0] - problems[output].weights(fit)[0, 0]
            coefficients += task.publish_coefficients(own, added, result)
        dumped = [own.model_dump(mode="json") for own in coefficients]
        return {"regression": result.model_dump(mode="json"), "coefficients": dumped}

    def _pose(self, run: Run, first: Arrays) -> dict[int, Problem]:
        task, rows = outputs_of(run.task), first["classes"].sum()
        problem = self._layout.pose(regression_in(run).terms, run.model.schema, first)
        return {
            output: replace(problem, counts=counts, people=problem.people * counts.sum() / rows)
            for output, counts in enumerate(first["cases"])
            if task.is_fitted(output)
        }

    def _begin(self, run: Run, state: SeparateState) -> dict[str, Any]:
        schema, terms = run.model.schema, regression_in(run).terms
        first = ask_cohort(run, state.cohort, site.InputQuantiles(inputs=schema.encoded_shape[0]))
        first["cases"] = ask_cohort(run, state.cohort, Cases(risks=len(run.task.risks)))["cases"]
        if not first["cases"][:, 1].any():
            raise InputError("No training row has the event. Check data.label.")
        self._layout.place_terms(terms, schema, first | {"classes": np.ones(2)})
        fits = {output: Fit.start(own) for output, own in self._pose(run, first).items()}
        return {"first": first, "fits": _store_fits(fits)}

    def _advance(self, run: Run, state: SeparateState) -> dict[str, Any]:
        problems = self._pose(run, state.first)
        fits, steps = _read_fits(state, problems), state.steps + 1
        if not (unfinished := [output for output, fit in fits.items() if not fit.has_converged]):
            return self._finish(run, state, problems, fits)
        request = _ask_about(unfinished, problems, fits, state)
        for output, sums in request.read(ask_cohort(run, state.cohort, request)).items():
            problem = problems[output]
            fits[output], is_unsettled = advance(problem, fits[output], sums, steps, STEP_LIMITS)
            if is_unsettled:
                run.state.note(f"A regression is its best of {steps} steps, and had not settled.")
        done = sum(bool(fit.has_converged) for fit in fits.values())
        log.info("Regression, step %d: %d of %d fitted", steps, done, len(fits))
        return {"fits": _store_fits(fits), "steps": steps}

    def _finish(
        self,
        run: Run,
        state: SeparateState,
        problems: Mapping[int, Problem],
        fits: Mapping[int, Fit],
    ) -> dict[str, Any]:
        regression, task, by_person = regression_in(run), outputs_of(run.task), Arrays()
        is_grouped = task.is_grouped or bool(self.config.data.named_group)
        if is_grouped and next(iter(problems.values())).penalty == 0:
            request = _ask_about(list(fits), problems, fits, state)
            by_person = ask_cohort(
                run, state.cohort, request.model_copy(update={"by_person": True})
            )

        def ask(weights: Floats, request: Request) -> Arrays:
            regression.set_weights(weights)
            run.model.adopt(to_record(run.model.network.arrays()))
            return ask_cohort(run, state.cohort, request)

        fitted = {output: problems[output].weights(fit)[0] for output, fit in fits.items()}
        weights = task.spread_weights(fitted, 1 + int(regression.terms.used.sum()), ask)
        regression.set_weights(weights)
        return {"by_person": by_person, "weights": {"all": weights}, "is_finished": True}


def _ask_about(
    outputs: list[int],
    problems: Mapping[int, Problem],
    fits: Mapping[int, Fit],
    state: SeparateState,
) -> SeparateSums:
    return SeparateSums(
        coefficients={k: problems[k].weights(fits[k])[0].tolist() for k in outputs},
        class_rows=state.first["cases"].tolist(),
        hidden=list(problems[outputs[0]].hidden),
    )


def _read_fits(state: SeparateState, problems: Mapping[int, Problem]) -> dict[int, Fit]:
    return {output: Fit(**select_prefix(str(output), state.fits)) for output in problems}


def _store_fits(fits: Mapping[int, Fit]) -> Arrays:
    return {
        k: v for output, fit in fits.items() for k, v in add_prefix(str(output), vars(fit)).items()
    }

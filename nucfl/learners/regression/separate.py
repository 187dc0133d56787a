"""A regression for each of a model's risks, all stepping together: Cox's, or one for each finding.

The terms and the penalty are those of a `Newton`, and the likelihood is the task's.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from nucfl.calibration.metrics import Floats
from nucfl.client.gate import Job
from nucfl.config.sections import REGRESSION, Config
from nucfl.core import Answer, Arrays, Disclosure, Request, Shapes, add_prefix, select_prefix
from nucfl.errors import Fault, InputError, listing
from nucfl.learners.regression import sums as site
from nucfl.learners.regression.learner import Newton, ask_cohort, regression_in
from nucfl.learners.regression.named import explain_fit
from nucfl.learners.regression.newton import Fit, Problem, take_step
from nucfl.protocol.records import to_record
from nucfl.runs.records import RegressionResult
from nucfl.runtime.seeds import derive_rng
from nucfl.server.learner import Learner, Step
from nucfl.server.run import Run
from nucfl.tasks import Task
from nucfl.tasks.outputs import BinaryOutputs
from nucfl.tasks.outputs.queries import Cases

log = logging.getLogger("nucfl")

_MOST_INEXACT_STEPS = 15


class SeparateSums(site.RegressionRequest):
    """The sums of `NewtonSums` for each risk that is named, under its number."""

    name = "separate-sums"
    wording = "for a table's regression of each risk, its loss, gradient and Hessian"
    most_answers = site.MOST_STEPS + 1

    coefficients: dict[NonNegativeInt, list[float]] = Field(min_length=1)
    class_rows: list[tuple[NonNegativeInt, NonNegativeInt]]  # by risk, at all the sites
    hidden: list[NonNegativeInt] = Field(default_factory=list)
    by_person: bool = False

    @classmethod
    def disclose(cls, config: Config) -> Disclosure:
        is_exact = config.model.name == REGRESSION
        return site.NewtonSums.disclose(config) if is_exact else super().disclose(config)

    def check_parameters(self, classes: int, inputs: int) -> None:
        sizes = {len(own) for own in self.coefficients.values()}
        if len(sizes) > 1 or max(sizes) > site.most_coefficients(len(self.coefficients)):
            raise ValueError("the risks' coefficients are too many, or differ in number")

    def shapes(self, classes: int) -> Shapes:
        shapes: Shapes = {}
        for output, own in self.coefficients.items():
            one = site.NewtonSums(coefficients=own, class_rows=[0, 0])
            shapes |= add_prefix(str(output), one.shapes(classes))
        return shapes

    def is_possible(self, answer: Arrays) -> bool:
        parts = self.read(answer).values()
        return all(own["loss"] >= 0 and (own["noise"] >= 0).all() for own in parts)

    def read(self, total: Arrays) -> dict[int, Arrays]:
        return {output: select_prefix(str(output), total) for output in self.coefficients}

    def answer(self, job: Job) -> Answer:
        rows, task, outcomes = (
            job.rows(),
            _outputs_of(job.model().task),
            job.rows().outcomes("train"),
        )
        is_known = all(
            output in task.risks and task.is_fitted(output) for output in self.coefficients
        )
        if outcomes is None or not is_known or len(self.class_rows) != len(task.risks):
            problem = "The server asks for the sums of a risk that the plan's model does not fit."
            raise InputError(problem, public=Fault("bad-request"))
        weights = np.array([*self.coefficients.values()])
        design, total = site.SiteDesign(job, weights, self.hidden), rows.plan.agreed.rows
        blurs = site.is_blurred(rows.plan.config, job.floor, total, weights.shape[1])
        x, counts = np.concatenate([x for _, x in design.chunks()]), design.count_rows(blurs)
        answer: Arrays = {}
        for output, own in zip(self.coefficients, weights, strict=True):
            found = task.differentiate(x, own, outcomes, counts, output)
            square = found.hessian
            if self.by_person:
                np.add.at(scores := np.zeros_like(x), design.person, found.scores())
                square = scores.T @ scores
            squares = np.square([found.errors, found.curvatures]) @ (
                found.labels[:, None] == [0, 1]
            )
            known, class_rows = found.labels[found.labels >= 0], list(self.class_rows[output])
            sums = {
                "loss": np.array(found.loss),
                "noise": blurs * site.noise_variances(squares, class_rows, known, job),
                "gradient": found.errors @ x,
                "hessian": square[np.triu_indices(len(own))],
            }
            rng = derive_rng(rows.training_seed(0), design.name_point(own), total, output)
            site.add_noise(sums, sums["noise"], 1, rng)
            answer |= add_prefix(str(output), sums)
        return Answer(answer)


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
        task, problems = _outputs_of(run.task), self._pose(run, state.first)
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
        task, rows = _outputs_of(run.task), first["classes"].sum()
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
            fit = fits[output] = take_step(problems[output], fits[output], sums)
            most = site.MOST_STEPS if problems[output].is_exact(sums) else _MOST_INEXACT_STEPS
            if not fit.has_converged and steps >= most:
                run.state.note(f"A regression is its best of {steps} steps, and had not settled.")
                fits[output] = replace(fit, coefficients=fit.accepted, has_converged=np.array(True))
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
        regression, task, by_person = regression_in(run), _outputs_of(run.task), Arrays()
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


def _outputs_of(task: Task) -> BinaryOutputs:
    assert isinstance(task, BinaryOutputs)
    return task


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

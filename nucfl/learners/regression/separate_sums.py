"""A site's sums for one step of each risk's own regression."""

import numpy as np
from pydantic import Field, NonNegativeInt

from nucfl.client.gate import Job
from nucfl.config.sections import REGRESSION, Config
from nucfl.core import Answer, Arrays, Disclosure, Shapes, add_prefix, select_prefix
from nucfl.errors import Fault, InputError
from nucfl.learners.regression import sums as site
from nucfl.runtime.seeds import derive_rng
from nucfl.tasks.outputs import BinaryOutputs
from nucfl.tasks.task import Task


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
            outputs_of(job.model().task),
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


def outputs_of(task: Task) -> BinaryOutputs:
    assert isinstance(task, BinaryOutputs)
    return task

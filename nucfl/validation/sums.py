"""What the folds' fits ask of the sites, with the sites' half."""

from typing import ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt

from nucfl.calibration.metrics import Floats
from nucfl.client.gate import Job
from nucfl.config.sections import BY_SITE, Config
from nucfl.core import Answer, Arrays, Disclosure, Shapes, add_answers, add_prefix, select_prefix
from nucfl.learners.regression.sums import (
    MOST_VALUES,
    NewtonSums,
    RegressionRequest,
    SiteDesign,
    add_noise,
    noise_variances,
    sum_derivatives,
)
from nucfl.runtime.seeds import derive_rng

MOST_STEPS = 30


def count_values(folds: int, coefficients: int) -> int:
    return folds * coefficients * (coefficients + 1) // 2


class FoldSums(RegressionRequest):
    """For each fold, `NewtonSums` over the rows outside it.

    The final fit's sums less these are one fold's, in which one person may be the only holder of a
    category. So under a floor they are always blurred, even where the final fit is exact.
    """

    name = "fold-sums"
    wording = "for cross-validation, the regression's loss, gradient and Hessian without each fold"
    most_answers: ClassVar[int | None] = MOST_STEPS

    coefficients: dict[str, list[float]] = Field(min_length=1)  # by the name of the fold
    class_rows: list[NonNegativeInt]
    hidden: list[NonNegativeInt] = Field(default_factory=list)

    @classmethod
    def disclose(cls, config: Config) -> Disclosure:
        if config.evaluation.folds == BY_SITE:
            return Disclosure(
                "for cross-validation, the regression's loss, gradient and Hessian without each "
                "site, from which the server can work out each site's own"
            )
        return super().disclose(config)

    def of_fold(self, fold: str) -> NewtonSums:
        own = self.coefficients[fold]
        return NewtonSums(coefficients=own, class_rows=self.class_rows, hidden=self.hidden)

    def read(self, total: Arrays) -> dict[str, Arrays]:
        """Each fold's sums. They travel under its place, since a site's name may be any text."""
        return {fold: select_prefix(str(at), total) for at, fold in enumerate(self.coefficients)}

    def check_parameters(self, classes: int, inputs: int) -> None:
        sizes = {len(own) for own in self.coefficients.values()}
        if len(sizes) > 1 or count_values(len(self.coefficients), max(sizes)) > MOST_VALUES:
            raise ValueError("the folds' coefficients are too many, or differ in number")
        self.of_fold(next(iter(self.coefficients))).check_parameters(classes, inputs)

    def shapes(self, classes: int) -> Shapes:
        own = self.of_fold(next(iter(self.coefficients))).shapes(classes)
        places = range(len(self.coefficients))
        return {f"{at}/{name}": shape for at in places for name, shape in own.items()}

    def is_possible(self, answer: Arrays) -> bool:
        parts = (own for name, own in answer.items() if name.endswith(("/loss", "/noise")))
        return all((own >= 0).all() for own in parts)

    def answer(self, job: Job) -> Answer:
        rows, folds = job.rows(), job.rows().folds
        assert folds is not None
        count = rows.plan.config.evaluation.folds
        if isinstance(count, int) and rows.plan.agreed.rows < count * job.floor:
            return Answer(withheld=f"a fold would have under {job.floor} people")
        if count == BY_SITE and rows.people["train"] < job.floor:
            folds = np.full(len(folds), "")  # its own sums must not show, so no fit leaves it out
        others = len(self.class_rows) - 1
        weights = {fold: np.reshape(own, (others, -1)) for fold, own in self.coefficients.items()}
        design = SiteDesign(job, next(iter(weights.values())), self.hidden)
        counts, sums = design.count_rows(job.floor > 1), dict[str, Arrays]()
        for chunk, x in design.chunks():
            for fold, own in weights.items():
                kept = folds[chunk] != fold
                rest = design.labels[chunk][kept], own, counts[chunk][kept]
                sums[fold] = add_answers(sums.get(fold), sum_derivatives([x[kept]], *rest, None))
        answer: Arrays = {}
        for at, (fold, total) in enumerate(sums.items()):
            variances = noise_variances(total.pop("squares"), self.class_rows, design.labels, job)
            _blur(total, variances * (job.floor > 1), weights[fold], fold, job)
            answer |= add_prefix(str(at), total)
        return Answer(answer)


def _blur(sums: Arrays, variances: Floats, weights: Floats, fold: str, job: Job) -> None:
    """Each fold has noise of its own, or two folds could be subtracted. All of them also share
    one draw, or the mean of many folds would be nearly exact."""
    rows = job.rows()
    for purpose in (("every fold",), (fold, SiteDesign.name_point(weights))):
        rng = derive_rng(rows.training_seed(0), "folds", *purpose, rows.plan.agreed.rows)
        add_noise(sums, variances, len(weights), rng)
    sums["noise"] = 2 * variances

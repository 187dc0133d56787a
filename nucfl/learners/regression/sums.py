"""What a regression asks of the sites, with the sites' half. Real sites mask all of it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from scipy.special import log_softmax

from nucfl.calibration.metrics import Floats, Labels
from nucfl.client.gate import Job, SiteRequest
from nucfl.config.sections import REGRESSION, Config
from nucfl.core import Answer, Arrays, Disclosure, Shapes, Split, are_counts
from nucfl.data.schema.encoder import Encoder
from nucfl.data.splits import people_of
from nucfl.errors import Fault, InputError
from nucfl.models.regression import regression_of
from nucfl.runtime.seeds import derive_rng

LEVELS = np.array([0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97])
MOST_COEFFICIENTS = 1000
MOST_VALUES = 2**22  # in one answer
MOST_STEPS = 40
# With fewer rows than this for each term, exact sums of products could be solved for the rows.
ROWS_PER_TERM = 3
# In blurred sums a person counts as no more rows than this, or they would stand out of the noise.
MOST_VISITS = 10
_BLOCK, _MOST_BLOCKS = 5, 50
_VALUES_PER_CHUNK = 2**21


def most_coefficients(fits: int = 1) -> int:
    """Of each of so many regressions, whose Hessians travel in one answer."""
    return min(MOST_COEFFICIENTS, math.isqrt(2 * MOST_VALUES // fits) - 1)


class RegressionRequest(SiteRequest):
    split: ClassVar[Split] = "train"
    is_update = True
    has_one_cohort = True


class InputQuantiles(RegressionRequest):
    """Where the pieces of each input should begin, and which class and category are commonest.

    A site's quantile is the mean of a block of neighbours, and never of the first or last block,
    where an outlier would be. The sum is of each site's quantiles times its people.
    """

    name = "input-quantiles"
    wording = "for a table's regression, each input's quantiles and the counts of each category"
    most_answers = 1

    inputs: NonNegativeInt

    def check_parameters(self, classes: int, inputs: int) -> None:
        if self.inputs != inputs:
            raise ValueError(f"it has {inputs} inputs")

    def shapes(self, classes: int) -> Shapes:
        by_input: Shapes = {"holders": (self.inputs,), "weights": (self.inputs,)}
        by_input["quantiles"] = (self.inputs, len(LEVELS))
        return {"classes": (classes,), "people": (), **by_input}

    def is_possible(self, answer: Arrays) -> bool:
        return all(are_counts(answer[key]) for key in answer.keys() - {"quantiles"})

    def answer(self, job: Job) -> Answer:
        schema, (raw, encoded, labels) = job.rows().plan.agreed, _read_rows(job)
        sums = {key: np.zeros(shape) for key, shape in self.shapes(len(schema.classes)).items()}
        firsts = np.unique(people_of(job.rows().data.train), return_index=True)[1]
        numbers, block = schema.numeric_features, max(_BLOCK, job.floor)
        for place, column in enumerate(numbers):
            values = np.sort(encoded[firsts, place][~np.isnan(raw[firsts, column])])
            if (count := min(len(values) // block, _MOST_BLOCKS)) >= 3:
                means = np.array([own.mean() for own in np.array_split(values, count)])
                sums["quantiles"][place] = (
                    len(values) * means[(LEVELS * count).astype(int).clip(1, count - 2)]
                )
                sums["weights"][place] = len(values)
        if job.rows().plan.config.model.name == REGRESSION:  # only it has reference levels
            sums["holders"][len(numbers) :] = encoded[:, len(numbers) :].sum(0)
        sums["classes"] += np.bincount(labels, minlength=len(schema.classes))
        sums["people"] += len(firsts)
        return Answer(sums)


class NewtonSums(RegressionRequest):
    """The log loss at these coefficients, its gradient, and the upper triangle of its Hessian.

    The terms are the intercept, and then those that the model which was sent has in use. The
    first class is the reference.
    """

    name = "newton-sums"
    wording = "for a table's regression, its loss, gradient and Hessian"
    most_answers = MOST_STEPS + 1

    coefficients: list[float] = Field(max_length=MOST_COEFFICIENTS)  # by class, and then by term
    class_rows: list[NonNegativeInt]  # at all the sites, which says what this one's share is
    # The columns whose category so few people lack, at all the sites, that a term would be theirs.
    hidden: list[NonNegativeInt] = Field(default_factory=list)
    # In place of the Hessian, the products of each person's gradient, for errors by group.
    by_person: bool = False

    @classmethod
    def disclose(cls, config: Config) -> Disclosure:
        if config.model.name == REGRESSION:
            return Disclosure(
                "a regression's exact loss, gradient and Hessian, whose total can show the row of "
                "a person whom no other resembles, as in which values they lack"
            )
        return super().disclose(config)

    def check_parameters(self, classes: int, inputs: int) -> None:
        if len(self.coefficients) % (classes - 1) or len(self.class_rows) != classes:
            raise ValueError(f"it has {classes} classes")

    def shapes(self, classes: int) -> Shapes:
        size = len(self.coefficients)
        pairs = size * (size + 1) // 2
        return {"loss": (), "noise": (2,), "gradient": (size,), "hessian": (pairs,)}

    def is_possible(self, answer: Arrays) -> bool:
        return bool(answer["loss"] >= 0 and (answer["noise"] >= 0).all())

    def answer(self, job: Job) -> Answer:
        rows, weights = job.rows(), np.reshape(self.coefficients, (len(self.class_rows) - 1, -1))
        design, total = SiteDesign(job, weights, self.hidden), rows.plan.agreed.rows
        blurs = is_blurred(rows.plan.config, job.floor, total, weights.shape[1])
        terms, person = (x for _, x in design.chunks()), design.person if self.by_person else None
        sums = sum_derivatives(terms, design.labels, weights, design.count_rows(blurs), person)
        variances = noise_variances(sums.pop("squares"), self.class_rows, design.labels, job)
        sums["noise"] = blurs * variances
        rng = derive_rng(rows.training_seed(0), design.name_point(weights), total)
        add_noise(sums, sums["noise"], len(weights), rng)
        return Answer(sums)


class SiteDesign:
    """A site's training rows, as the terms of the regression that it was sent."""

    def __init__(self, job: Job, weights: Floats, hidden: Sequence[int]) -> None:
        rows, regression = job.rows(), regression_of(job.model().network.module)
        has_columns = all(place < len(rows.plan.agreed.columns) for place in hidden)
        if not (regression and has_columns) or weights.shape[1] != 1 + regression.terms.used.sum():
            problem = "The server asks for the sums of a regression that is not the plan's model."
            raise InputError(problem, public=Fault("bad-request"))
        _, self._encoded, self.labels = _read_rows(job, hidden)
        self._terms = deepcopy(regression.terms).cpu().double()
        self.person = np.unique_inverse(people_of(rows.data.train)).inverse_indices

    def chunks(self) -> Iterator[tuple[slice, Floats]]:
        """Some rows at a time, with their terms."""
        terms = self._terms
        size = max(1, _VALUES_PER_CHUNK // terms.used.numel())
        for start in range(0, len(self.labels), size):
            tamed = terms.tame(torch.from_numpy(self._encoded[start : start + size]))
            x = np.insert(terms(tamed)[:, terms.used].numpy(), 0, 1.0, axis=1)
            yield slice(start, start + size), x

    def count_rows(self, blurs: bool) -> Floats:
        """How much each row counts."""
        most = MOST_VISITS if blurs else np.inf
        return np.asarray(np.minimum(1, most / np.bincount(self.person))[self.person])

    @staticmethod
    def name_point(weights: Floats) -> str:
        """It seeds the noise. It is rounded, as masked and plain totals differ in last digits."""
        return np.rint(weights * 1e5).astype(int).tobytes().hex()


def noise_variances(squares: Floats, class_rows: list[int], labels: Labels, job: Job) -> Floats:
    """This site's share of the noise in each cell of the gradient, and of the Hessian.

    The gradient's is one typical row's of each class, since a rare case adds far more than any
    other row. The Hessian's is that of as many typical rows as the floor.
    """
    totals = np.maximum(class_rows, np.bincount(labels, minlength=len(class_rows)))
    errors, curvatures = squares
    return np.array([(errors / totals.clip(1)).sum(), job.floor * curvatures.sum() / totals.sum()])


def add_noise(sums: Arrays, variances: Floats, others: int, rng: np.random.Generator) -> None:
    """The intercept's gradient gets none. It tells nothing that the classes' counts do not."""
    blurred = sums["gradient"].reshape(others, -1)[:, 1:], sums["hessian"]
    for own, variance in zip(blurred, variances, strict=True):
        own += rng.normal(0, math.sqrt(variance), own.shape)


def is_blurred(config: Config, floor: int, rows: int, terms: int) -> bool:
    """A Hessian has a cell for each pair of terms, so an exact one can isolate one person's row.

    Only a regression that was asked for by name needs it exact.
    """
    return floor > 1 and (config.model.name != REGRESSION or rows < ROWS_PER_TERM * terms)


def sum_derivatives(
    design: Iterable[Floats], labels: Labels, weights: Floats, counts: Floats, person: Labels | None
) -> Arrays:
    """`design` gives the terms of some rows at a time, and `counts` how much each row counts.

    "squares" has the rows' squared errors and their squared curvatures, summed by class.
    """
    others, terms = weights.shape
    loss, squares, gradient, start = 0.0, np.zeros((2, others + 1)), np.zeros(weights.shape), 0
    hessian = np.zeros((others, terms, others, terms))
    scores = np.zeros((0 if person is None else person.max() + 1, weights.size))
    for x in design:
        chunk, start = slice(start, start + len(x)), start + len(x)
        logs = log_softmax(np.insert(x @ weights.T, 0, 0.0, axis=1), axis=1)
        is_label = labels[chunk, None] == np.arange(others + 1)
        probs = np.exp(logs[:, 1:])
        errors = (probs - is_label[:, 1:]) * counts[chunk, None]
        loss -= logs[is_label] @ counts[chunk]
        squares += np.square([probs - is_label[:, 1:], probs * (1 - probs)]).mean(2) @ is_label
        gradient += errors.T @ x
        if person is not None:
            np.add.at(scores, person[chunk], (errors[:, :, None] * x[:, None]).reshape(len(x), -1))
            continue
        for j, k in zip(*np.triu_indices(others), strict=True):
            curvature = counts[chunk] * probs[:, j] * ((j == k) - probs[:, k])
            hessian[j, :, k] += x.T @ (x * curvature[:, None])
    square = hessian.reshape(weights.size, -1) if person is None else scores.T @ scores
    upper = square[np.triu_indices(weights.size)]
    return {
        "loss": np.array(loss),
        "squares": squares,
        "gradient": gradient.ravel(),
        "hessian": upper,
    }


def _read_rows(job: Job, hidden: Sequence[int] = ()) -> tuple[Floats, Floats, Labels]:
    """Raw and encoded, on the CPU, since an exact fit needs float64 and not every device has it."""
    rows = job.rows()
    raw, labels = rows.pooled_tensors(hidden) if job.is_pooled else rows.tensors("train")
    values = torch.cat([chunk.cpu() for chunk in raw.split(4096)]).double()
    encoded = Encoder(rows.plan.agreed).double()(values)
    if not job.is_pooled and rows.blanked is not None:
        encoded[rows.blanked.cpu()] = 0
    return values.numpy(), encoded.numpy(), labels.cpu().numpy()

"""Newton's method on summed derivatives, with a ridge penalty that it may choose as it goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.core import Arrays
from nucfl.errors import RunError
from nucfl.learners.regression.sums import MOST_VISITS

_TOLERANCE = 1e-12  # the squared step in standard errors, where an exact fit ends
_NEGLIGIBLE = 1e-4  # twice the gain in mean log loss, where any other fit ends
_COLLINEAR = 1e-10  # the share of a term's variance that the terms before it leave
# One event gives a term an information of about 1. Under separation it falls towards 0.
_LEAST_INFORMATION, _COLLAPSE = 0.1, 10
_SEPARATION_PENALTY = 1 / 2.5**2  # the weakly informative scale of Gelman and others (2008)
INTERCEPT, NUMBER, INDICATOR, PIECE = range(4)  # the kinds of term
_FIRST_VARIANCES = np.array([np.inf, 0.25, 0.25, 0.05])  # of each kind, before any rows are seen
# A group's variance is drawn towards its kind's, as if by so many more terms.
_KIND_WEIGHTS = np.array([1.0, 12.0, 20.0, 1.5])
_FIRST_WEIGHT = 0.1  # the same, of a kind's variance towards its first
_EVIDENCE_STEPS = 10


@dataclass(frozen=True)
class Problem:
    """What stays the same through a fit."""

    coding: Floats  # the sites' terms, by the fit's terms
    kinds: Labels  # by term, like the next two
    groups: Labels  # the terms of one group share a penalty, and are of one kind
    spreads: Floats  # of most rows' values, which an outlier leaves far below 1
    penalty: float | None  # None if it is to be chosen
    counts: Floats  # the rows of each class. The first is the reference
    people: float
    hidden: Sequence[int] = ()  # as in `NewtonSums`

    @property
    def others(self) -> int:
        return len(self.counts) - 1

    @property
    def rows(self) -> float:
        return float(self.counts.sum())

    def is_exact(self, sums: Arrays) -> bool:
        return self.penalty is not None and not sums["noise"].any()

    def weights(self, fit: "Fit") -> Floats:
        """The fit's coefficients, for the sites' terms."""
        return fit.coefficients @ self.coding.T

    def read(self, sums: Arrays) -> tuple[Floats, Floats]:
        """The gradient and the Hessian, for the fit's terms."""
        coding = np.kron(np.eye(self.others), self.coding)
        upper = np.zeros((len(coding), len(coding)))
        upper[np.triu_indices(len(coding))] = sums["hessian"]
        hessian = upper + np.triu(upper, 1).T
        if least := self.least_curvature(sums):
            values, vectors = linalg.eigh(hessian)
            hessian = vectors * values.clip(least) @ vectors.T
        return coding.T @ sums["gradient"], coding.T @ hessian @ coding

    def least_curvature(self, sums: Arrays) -> float:
        """Noise alone gives eigenvalues of three times this, so a smaller curvature is unknown."""
        return math.sqrt(sums["noise"][1] * self.others * len(self.coding)) / 3

    def precision(self, penalties: Floats) -> Floats:
        """It treats the classes alike, whichever is the reference."""
        by_class = np.eye(self.others) - (self.others > 1) / (self.others + 1)
        return np.asarray(np.kron(by_class, np.diag(penalties)), np.float64)


@dataclass(frozen=True)
class Fit:
    """Every field is an array, so that a checkpoint holds it exactly."""

    coefficients: Floats  # by class and term: where the next sums are to be taken
    accepted: Floats  # the last ones that lowered the objective
    accepted_loss: Floats
    penalties: Floats  # by term, like the next two
    is_collinear: Mask
    is_separated: Mask
    first_variances: Floats
    covariance: Floats
    has_converged: Mask

    @classmethod
    def start(cls, problem: Problem) -> "Fit":
        """At zero the curvature is greatest. From a rare outcome's base rate, steps overshoot."""
        terms = len(problem.groups)
        coefficients, none = np.zeros((problem.others, terms)), np.zeros(terms, bool)
        first = 1 / _FIRST_VARIANCES[problem.kinds] if problem.penalty is None else problem.penalty
        penalties = np.where(problem.kinds == INTERCEPT, 0.0, first)
        empty, no = np.zeros(0), np.array(False)
        return cls(
            coefficients, coefficients, np.array(np.inf), penalties, none, none, empty, empty, no
        )


class StepLimits(NamedTuple):
    exact: int
    # Each blurred sum that the server sees lets it average a little of the noise away.
    blurred: int


def advance(
    problem: Problem, fit: Fit, sums: Arrays, step: int, limits: StepLimits
) -> tuple[Fit, bool]:
    """The next fit, and whether it is only the best that blurred sums gave within their limit."""
    fit, is_exact = take_step(problem, fit, sums), problem.is_exact(sums)
    if fit.has_converged or step < (limits.exact if is_exact else limits.blurred):
        return fit, False
    if is_exact:
        raise RunError(
            f"The regression has not converged in {step} steps. Look for extreme values, or "
            'start a new run with model.penalty = "auto".'
        )
    return replace(fit, coefficients=fit.accepted, has_converged=np.array(True)), True


def take_step(problem: Problem, fit: Fit, sums: Arrays) -> Fit:
    """`sums` are those at `fit.coefficients`."""
    now, before = fit.coefficients.ravel(), fit.accepted.ravel()
    noise = float(sums["noise"][0])  # the variance in each cell of the gradient
    # That alone can take a good step uphill by about this much.
    slack = noise * np.trace(fit.covariance) if fit.covariance.size else 0.0
    added = (now + before) @ problem.precision(fit.penalties) @ (now - before) / 2
    if sums["loss"] + added - fit.accepted_loss > 1e-9 * sums["loss"] + slack:
        return replace(fit, coefficients=(fit.coefficients + fit.accepted) / 2)
    gradient, hessian = problem.read(sums)
    if problem.penalty is None:
        fit = replace(fit, penalties=_choose_penalties(problem, fit, gradient, hessian, noise))
    elif not problem.penalty:
        fit = _find_trouble(problem, fit, hessian, sums)
    covariance = _invert(problem, fit, hessian)
    slope = gradient + problem.precision(fit.penalties) @ now
    step = -covariance @ slope
    enough = 3 * noise * np.trace(covariance) + _NEGLIGIBLE * problem.rows
    return replace(
        fit,
        coefficients=(now + step).reshape(problem.others, -1),
        accepted=fit.coefficients,
        accepted_loss=sums["loss"],
        covariance=covariance,
        has_converged=np.array(-slope @ step < (_TOLERANCE if problem.is_exact(sums) else enough)),
    )


def _invert(problem: Problem, fit: Fit, hessian: Floats) -> Floats:
    """The penalised Hessian's inverse, with zeros for the terms that are left out."""
    is_kept = np.tile(~fit.is_collinear, problem.others)
    kept, inverse = np.ix_(is_kept, is_kept), np.zeros_like(hessian)
    inverse[kept] = np.linalg.inv((hessian + problem.precision(fit.penalties))[kept])
    return inverse


def _choose_penalties(
    problem: Problem, fit: Fit, gradient: Floats, hessian: Floats, noise: float
) -> Floats:
    """Those under which the rows are likeliest, by MacKay's (1992) fixed point.

    One person's rows count as one, and what the gradient's `noise` adds to an estimate is no sign.
    """
    kinds, groups, weights = problem.kinds, problem.groups, _KIND_WEIGHTS[problem.kinds]
    target = hessian @ fit.coefficients.ravel() - gradient

    def pool(values: Floats, by: Labels) -> Floats:
        return np.bincount(by, values.reshape(problem.others, -1).sum(0))[by].astype(np.float64)

    for _ in range(_EVIDENCE_STEPS):
        covariance = _invert(problem, fit, hessian)
        estimate = covariance @ target
        freedom = 1 - (covariance * problem.precision(fit.penalties)).sum(1)
        squares = estimate * (problem.precision(np.ones(len(kinds))) @ estimate)
        squares = np.maximum(squares - noise * np.square(covariance).sum(1), squares / 10)
        usual = pool(squares, kinds) + _FIRST_WEIGHT * _FIRST_VARIANCES[kinds]
        usual /= pool(freedom, kinds) + _FIRST_WEIGHT
        variances = (pool(squares, groups) + weights * usual) / (pool(freedom, groups) + weights)
        visits = min(problem.rows / problem.people, MOST_VISITS if noise else np.inf)
        fit = replace(fit, penalties=visits / variances)
    return fit.penalties


def _find_trouble(problem: Problem, fit: Fit, hessian: Floats, sums: Arrays) -> Fit:
    """Leave collinear terms out, and penalise any whose estimate is on its way to infinity."""
    terms = len(problem.groups)
    if not fit.first_variances.size:
        # With no penalty, a term that the noise hides would get a coefficient of pure noise.
        hidden = problem.least_curvature(sums) + 2 * math.sqrt(sums["noise"][1])
        fit = replace(fit, is_collinear=_find_collinear(hessian[:terms, :terms], hidden))
    variances = np.diag(_invert(problem, fit, hessian)).reshape(-1, terms) * problem.spreads**2
    first = fit.first_variances if fit.first_variances.size else variances
    is_lost = (variances > 1 / _LEAST_INFORMATION) & (variances > _COLLAPSE * first)
    is_separated = fit.is_separated | is_lost.any(0)
    is_penalised = is_separated & (problem.kinds != INTERCEPT)
    penalties = np.where(is_penalised, _SEPARATION_PENALTY * problem.spreads**2, 0.0)
    return replace(fit, first_variances=first, is_separated=is_separated, penalties=penalties)


def _find_collinear(products: Floats, least: float) -> Mask:
    """The terms that follow from those before them, or add no more than `least` to them."""
    left, found = products.copy(), np.zeros(len(products), bool)
    for term, first in enumerate(np.diag(products)):
        found[term] = left[term, term] <= max(least, _COLLINEAR * max(first, 1e-3 * products[0, 0]))
        if not found[term]:
            left -= np.outer(left[term], left[term]) / left[term, term]
    return found

"""Vector and matrix scaling (Guo et al. 2017)."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from torch import Tensor

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.posthoc.method import PooledMethod
from nucfl.core import Arrays, Shapes


class VectorScaling(PooledMethod):
    title = "vector scaling"

    def fit_rows(self, logits: Floats, labels: Labels) -> Arrays:
        return _fit_affine(np.ones(logits.shape[1]), logits, labels)

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        return {"weight": (classes,), "bias": (classes,)}

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        return (logits * values["weight"] + values["bias"]).softmax(1)


class MatrixScaling(PooledMethod):
    title = "matrix scaling"

    def fit_rows(self, logits: Floats, labels: Labels) -> Arrays:
        return _fit_affine(np.eye(logits.shape[1]), logits, labels)

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        return {"weight": (classes, classes), "bias": (classes,)}

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        return (logits @ values["weight"].T + values["bias"]).softmax(1)


def _fit_affine(identity: Floats, logits: Floats, labels: Labels) -> Arrays:
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    classes, is_matrix = logits.shape[1], identity.ndim == 2

    def nll(packed: Floats, truth: Floats) -> tuple[float, Floats]:
        weight, bias = packed[:-classes].reshape(identity.shape), packed[-classes:]
        scaled = logits @ weight.T if is_matrix else logits * weight
        log_probs = log_softmax(scaled + bias, axis=1)
        residual = (np.exp(log_probs) - truth) / len(labels)
        slope = residual.T @ logits if is_matrix else (residual * logits).sum(0)
        return -(log_probs * truth).sum() / len(labels), np.append(slope, residual.sum(0))

    start, truth = np.append(identity, np.zeros(classes)), np.eye(classes)[labels]
    search = partial(minimize, nll, start, jac=True, method="L-BFGS-B", options={"maxiter": 1000})
    if (fit := search(args=(truth,))).fun * len(labels) < np.log(2):
        # No row is wrong, so the weights would grow without end. As in Platt's method, the targets
        # then leave room for the errors that so few rows could hide.
        fit = search(args=((len(labels) * truth + 1) / (len(labels) + classes),))
    best = fit.x
    return {"weight": best[:-classes].reshape(identity.shape), "bias": best[-classes:]}

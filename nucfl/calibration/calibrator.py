"""A calibrator is a post-hoc method's name and fitted arrays. It turns logits to probabilities."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field

from nucfl.calibration.metrics import Floats, softmax
from nucfl.calibration.posthoc import POSTHOC_METHODS, choose_method, posthoc_method
from nucfl.calibration.site_correction import SiteCorrection
from nucfl.config.settings import Settings
from nucfl.core import Arrays

if TYPE_CHECKING:
    from torch import Tensor

from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.query import Pool, Predictions, Query
from nucfl.config.sections import Config
from nucfl.core import Federation, Shapes, UnansweredError, are_counts

DONATED_ROWS = 5
_TRIAL_ROWS = (1, 2, 5)


class Calibrator(Settings):
    method: str = "none"
    values: dict[str, list[Any]] = Field(default_factory=dict)
    correction: SiteCorrection | None = None  # a site's own, which follows the method

    @classmethod
    def of(cls, method: str, arrays: Arrays) -> Self:
        return cls(method=method, values={name: array.tolist() for name, array in arrays.items()})

    @property
    def temperature(self) -> float | None:
        return float(self.values["temperature"][0]) if "temperature" in self.values else None

    @property
    def intercept(self) -> float | None:
        """What logistic recalibration adds to the log-odds of its one class."""
        return float(sum(self.values["bias"])) if self.method == "logistic" else None

    def tensors(self) -> dict[str, "Tensor"]:
        import torch  # late, so that a run can start Ray before it loads PyTorch

        return {k: torch.from_numpy(np.array(v, np.float64)) for k, v in self.values.items()}

    def __call__(self, logits: Floats) -> Floats:
        """Probabilities, with one row for each row of logits."""
        import torch

        probs = posthoc_method(self.method).apply(self.tensors(), torch.tensor(logits)).numpy()
        self._require_shape(probs, logits)
        return self._require_shape(self.correction(probs), logits) if self.correction else probs

    def uncalibrated(self, logits: Floats) -> Floats:
        """The probabilities of the model as it was trained."""
        return softmax(logits)

    def check(self, classes: int) -> None:
        """Raise ValueError, naming the cause, unless this is a calibrator of that many classes.

        It reads no row, so a site can call it on what a server sent before it uses its data. An
        array of the wrong shape could broadcast across rows, or fail only for certain rows.
        """
        if self.method not in POSTHOC_METHODS:
            raise ValueError(f"there is no post-hoc method {self.method!r}")
        try:
            values = self.tensors()
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"{self._name} holds values that are not arrays of numbers") from error
        found = {name: tuple(array.shape) for name, array in values.items()}
        declared = posthoc_method(self.method).shapes(classes, values)
        if declared is not None and found != declared:
            raise ValueError(
                f"{self._name} holds the shapes {found}, but {classes} classes take {declared}"
            )
        if not all(array.isfinite().all() for array in values.values()):
            raise ValueError(f"{self._name} holds NaN or infinity")
        if self.correction:
            self.correction.check(classes)
        # This trial is all that can test a method which declares no shapes.
        for rows in _TRIAL_ROWS:
            try:
                probs = self(np.linspace(-3, 3, rows * classes).reshape(rows, classes))
            except (LookupError, RuntimeError, TypeError) as error:
                raise ValueError(f"{self._name} fails on {classes} classes: {error!r}") from error
            if not np.isfinite(probs).all():
                raise ValueError(f"{self._name} gives NaN or infinity for ordinary logits")

    @property
    def _name(self) -> str:
        return f"the calibrator {self.method!r}"

    def _require_shape(self, probs: Floats, logits: Floats) -> Floats:
        if probs.shape != logits.shape:
            raise ValueError(
                f"{self._name} turns logits of shape {logits.shape} into shape {probs.shape}"
            )
        return probs


class Samples(Query):
    """The few rows that a site may donate, padded with zeros so that they always have one shape."""

    name = "samples"
    wording = f"logits and labels of up to {DONATED_ROWS} holdout rows"
    share = "samples"
    floored = "waived"
    blurred = None

    def compute(self, predictions: Predictions) -> Arrays:
        rows = min(DONATED_ROWS, len(predictions.labels))
        table = np.column_stack([predictions.labels[:rows], predictions.logits[:rows]])
        padded = np.pad(table, ((0, DONATED_ROWS - rows), (0, 0)))
        return {"rows": np.array(float(rows)), "labels": padded[:, 0], "logits": padded[:, 1:]}

    def shapes(self, classes: int) -> Shapes:
        return {"rows": (), "labels": (DONATED_ROWS,), "logits": (DONATED_ROWS, classes)}

    def is_possible(self, answer: Arrays) -> bool:
        known = np.isin(answer["labels"], np.arange(answer["logits"].shape[1])).all()
        return are_counts(answer["rows"], least=1) and bool(known)


def fit_calibrator(
    federation: Federation, config: Config, positive: int | None = None, is_calibrated: bool = False
) -> Fit:
    """Fit the method of [posthoc] on the calibration split, or on the rows donated from it.

    `positive` is the class whose risk is wanted. If none is named, it is the second of two.
    """
    if positive is None and federation.classes == 2:
        positive = 1
    name = choose_method(config.posthoc, is_risk=positive is not None)
    method = posthoc_method(name, positive, is_calibrated)
    if config.posthoc.source != "donated":
        return replace(method.fit(federation, config), method=name)
    if not (answers := dict(federation.each(Samples()))):  # donated rows are not a sum
        raise UnansweredError(federation.explain_silence(Samples()))
    logits, labels = (
        np.concatenate([answer[name][: int(answer["rows"])] for answer in answers.values()])
        for name in ("logits", "labels")
    )
    fit = method.fit(Pool.of(logits, labels.astype(np.int64), federation.note), config)
    return Fit(fit.values, fit.rows, tuple(answers), name)

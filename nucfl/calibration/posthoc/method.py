"""What every post-hoc method is: a fit to a federation's rows, and a map from logits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from nucfl.calibration.query import Pool, Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Federation, Shapes

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.calibration.metrics import Floats, Labels

FitSource = Literal["federated", "donated", "file"]


@dataclass(frozen=True)
class Fit:
    values: Arrays
    rows: int
    sites: tuple[str, ...]
    method: str = ""  # what posthoc.method came to. A method's own `fit` leaves it empty


@dataclass(frozen=True)
class PosthocMethod:
    """A method fits named arrays to held-out rows, and then applies them to logits."""

    title: ClassVar[str] = ""  # as it stands in a sentence
    sources: ClassVar[tuple[FitSource, ...]] = ("federated", "donated", "file")
    queries: ClassVar[tuple[type[Query], ...]] = ()  # a site answers no others for it
    most_requests: ClassVar[int | None] = None  # of each query. None stands for posthoc.rounds
    needs_float64: ClassVar[bool] = False  # in the ONNX file

    # What `fit` may know of the model.
    positive: int | None = None  # the class whose risk it gives, if it gives one
    is_calibrated: bool = False  # on its training rows, which outnumber the held-out ones

    def fit(self, federation: Federation, config: Config) -> Fit:
        return Fit({}, 0, ())

    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes | None:
        """The keys and shapes that `values` must have, or None if the method declares none."""
        return None

    def apply(self, values: Mapping[str, Tensor], logits: Tensor) -> Tensor:
        """Return probabilities. The same code runs at the sites, in `predict` and in ONNX."""
        return logits.softmax(1)


class NoCalibration(PosthocMethod):
    def shapes(self, classes: int, values: Mapping[str, Tensor]) -> Shapes:
        return {}


class PooledMethod(PosthocMethod):
    """A method that cannot be fitted from sums, and so needs a holdout file on the server."""

    sources = ("file",)

    def fit_rows(self, logits: Floats, labels: Labels) -> Arrays:
        raise NotImplementedError

    def fit(self, federation: Federation, config: Config) -> Fit:
        assert isinstance(federation, Pool)
        rows = federation.predict("calibration")
        return Fit(self.fit_rows(rows.logits, rows.labels), len(rows.labels), (federation.name,))

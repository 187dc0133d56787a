"""A federated statistic of the model's predictions.

NumPy is imported late here, so that a config can be checked at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from nucfl.config.data import SHARES, Share
from nucfl.config.sections import Config
from nucfl.config.settings import Settings
from nucfl.core.request import Arrays, Shapes, Split

if TYPE_CHECKING:
    from nucfl.calibration.metrics import Floats, Labels

_LARGEST_SUM = 1e100


class Predictions(Protocol):
    """The model's outputs on one part of a site's rows."""

    @property
    def labels(self) -> Labels: ...

    @property
    def logits(self) -> Floats: ...

    @property
    def groups(self) -> Labels | None:
        """Each row's id under data.group."""

    @property
    def side_columns(self) -> Mapping[str, Any]:
        """Each row's value, as text, in the columns of evaluation.subgroups."""

    def features(self) -> Floats:
        """The inputs of the model's last layer."""

    def inputs(self) -> Iterator[Floats]:
        """The model's own inputs, some rows at a time."""


class Query(Settings):
    """Its fields are its parameters. Its answer is named float64 arrays that add up over sites."""

    name: ClassVar[str]
    wording: ClassVar[str]  # for the site's log
    split: ClassVar[Split] = "calibration"
    share: ClassVar[Share] = "statistics"  # the least policy that allows it
    is_noised: ClassVar[bool] = False  # see NoisedQuery

    def compute(self, predictions: Predictions) -> Arrays:
        raise NotImplementedError

    def shapes(self, classes: int) -> Shapes:
        raise NotImplementedError

    def is_possible(self, answer: Arrays) -> bool:
        """Whether any rows could give this answer, which is known to have the right shapes."""
        return True

    def suppress(self, answer: Arrays, min_rows: int) -> Arrays | None:
        """The answer without any group of under `min_rows` rows, or None to withhold it all."""
        return answer

    def check(self, answer: Arrays, classes: int) -> None:
        """ValueError, with the reason, if a site's answer cannot be used."""
        if {name: array.shape for name, array in answer.items()} != self.shapes(classes):
            raise ValueError("its answer has the wrong shape")
        in_range = (
            a.dtype == "float64" and (abs(a) <= _LARGEST_SUM).all() for a in answer.values()
        )
        if not (all(in_range) and self.is_possible(answer)):
            raise ValueError("its answer holds impossible values")

    @classmethod
    def suits(cls, config: Config) -> bool:
        """A private run has only noised queries, and any other run has none."""
        return cls.is_noised == bool(config.privacy.epsilon)

    @classmethod
    def allowed_by(cls, share: Share) -> bool:
        return SHARES.index(share) >= SHARES.index(cls.share)

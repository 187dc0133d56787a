"""A federation of one, so that rows in memory are fitted and measured by the same code."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nucfl.calibration.metrics import Floats, Labels
from nucfl.calibration.query import Predictions, Query
from nucfl.core.request import Arrays, Federation, Split


@dataclass(frozen=True)
class StoredPredictions:
    logits: Floats
    labels: Labels
    groups: Labels | None = None
    side_columns: Mapping[str, Any] = field(default_factory=dict)

    def features(self) -> Floats:
        raise ValueError("stored predictions hold no features")

    def inputs(self) -> Iterator[Floats]:
        raise ValueError("stored predictions hold no inputs")


class Pool(Federation):
    def __init__(
        self,
        predict: Callable[[Split], Predictions],
        classes: int,
        note: Callable[[str], object],
        name: str = "pool",
    ) -> None:
        self.predict, self.classes, self.name, self._note = predict, classes, name, note

    @classmethod
    def of(cls, logits: Floats, labels: Labels, note: Callable[[str], object]) -> "Pool":
        """Rows that serve as every part, for a caller that asks about one part only."""
        return cls(lambda _: StoredPredictions(logits, labels), logits.shape[1], note)

    def each(self, query: Query) -> Iterator[tuple[str, Arrays]]:
        if len((predictions := self.predict(query.split)).labels):
            yield self.name, query.compute(predictions)

    def note(self, sentence: str) -> None:
        self._note(sentence)

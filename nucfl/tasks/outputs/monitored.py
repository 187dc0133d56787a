"""A classifier's measures for `nucfl monitor`, applied to one risk of a model's outputs."""

from collections.abc import Callable, Iterator, Sequence

from nucfl.evaluation.reference import Estimate
from nucfl.evaluation.spending import Excess, Limits, Measure, Window


class OfKnownRows(Measure):
    """`narrow` turns a window into that risk's known rows, of which there may be none."""

    def __init__(
        self, inner: Measure, narrow: Callable[[Window], Window], key: str = "", name: str = ""
    ) -> None:
        self._inner, self._narrow, self.needs_training = inner, narrow, inner.needs_training
        self.key, self.name = key + inner.key, name + inner.name
        self.meanings = name + inner.meanings[0], name + inner.meanings[1]

    def estimate(self, window: Window) -> Estimate | None:
        known = self._narrow(window)
        return self._inner.estimate(known) if len(known.people) else None

    def limits(self, window: Window) -> Limits:
        known = self._narrow(window)
        return self._inner.limits(known) if len(known.people) else (None, None)

    def excesses(self, window: Window) -> Iterator[Excess]:
        """Of a window that has been narrowed."""
        return self._inner.excesses(window) if len(window.people) else iter(())

    def find_departure(self, windows: Sequence[Window], level: float) -> tuple[int, int] | None:
        return super().find_departure([self._narrow(window) for window in windows], level)

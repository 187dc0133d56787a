"""Two ways to keep small groups out of a table: merge ordered cells, or withhold whole levels."""

from bisect import bisect, insort

import numpy as np

from nucfl.calibration.metrics import Floats, Labels

_ROUNDING = 1e-6  # a person's rows may weigh a fraction each


class Cuts:
    """The places at which ordered people may be divided, counted in people from the lowest.

    Each two are at least `floor` apart. So curves that divide the people only at the same cuts are
    all sums of one merged histogram, and no two can be subtracted to a smaller cell.
    """

    def __init__(self, total: float, floor: int) -> None:
        self.places, self._floor = [0.0, float(total)], floor

    def allows(self, place: float) -> bool:
        gap = self._gap(place)
        return gap < _ROUNDING or gap > self._floor - _ROUNDING

    def admit(self, place: float) -> bool:
        """Cut there if it is allowed. Earlier cuts stay, so the most wanted should come first."""
        if (is_allowed := self.allows(place)) and self._gap(place) >= _ROUNDING:
            insort(self.places, place)
        return is_allowed

    def merge(self, people: Floats) -> Labels:
        """Cut between these cells wherever it is allowed, and number the merged cells."""
        return np.cumsum([0, *map(self.admit, people.cumsum()[:-1].tolist())])

    def _gap(self, place: float) -> float:
        after = bisect(self.places, place)
        return min(abs(place - near) for near in self.places[max(0, after - 1) : after + 1])


def choose_withheld(sizes: Floats, fewest: float) -> list[int]:
    """Choose the levels to withhold. `sizes` is levels x the counts that must be large.

    The withheld levels' sum is the whole less the rest. So the next smallest levels join them,
    until there are two and their sum is large enough to be shown.
    """
    present = [int(at) for at in np.argsort(sizes.min(1), kind="stable") if sizes[at].any()]
    count = sum(sizes[at].min() < fewest for at in present)
    while 0 < count < len(present) and (count < 2 or sizes[present[:count]].sum(0).min() < fewest):
        count += 1
    return sorted(present[:count])

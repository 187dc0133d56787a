"""Faults that outrank calibration: a class that is never predicted, or no skill at all."""

from collections.abc import Sequence

from nucfl.calibration.classes import BaseRate, ClassFigures
from nucfl.errors import listing
from nucfl.report.names import quote

_MOST_NAMED = 3
# On fewer rows than this, a lead that could be chance is no news.
_FEWEST_ROWS = 30


def state_faults(by_class: Sequence[ClassFigures], base: BaseRate, accuracy: float) -> str | None:
    """One sentence, or None where the model has neither fault."""
    present = sorted((each for each in by_class if each.rows), key=lambda each: -each.rows)
    faults = []
    if missed := [each for each in present if not each.predicted]:
        names = listing((quote(each.name) for each in missed), most=_MOST_NAMED)
        rows = sum(each.rows for each in missed)
        count = f"all {rows:,} such rows" if rows > 1 else "the one such row"
        faults.append(f"never predicts {names} (it missed {count})")
    # Where the rows hold one class only, no model could beat the base rate.
    if len(present) > 1:
        rival = f"the base rate: always answering {quote(base.name)} is right {base.accuracy:.1%}"
        rival += f" of the time, and the model {accuracy:.1%}"
        if accuracy <= base.accuracy + 1e-12:
            faults.append(f"is no better than {rival}")
        elif base.p_value >= 0.05 and sum(each.rows for each in present) >= _FEWEST_ROWS:
            faults.append(f"may be no better than {rival}")
    return f"The model {', and '.join(faults)}." if faults else None

"""From times of follow-up to yes-or-no outcomes: in each interval, and by the horizon."""

from collections.abc import Sequence

import numpy as np

from nucfl.calibration.metrics import Floats, Labels, Mask

# With a smaller chance of being followed to the horizon, a few people would stand for all.
LEAST_FOLLOWED = 0.1


def split_intervals(times: Floats, events: Mask, grid: Sequence[float]) -> tuple[Floats, Floats]:
    """Whether the event fell in each interval, and the share of it for which the row counts.

    An event's interval counts whole, so nothing depends on when in it the event came.
    """
    ends = np.array(grid)
    starts = np.append(0, ends[:-1])
    labels = events[:, None] & (np.searchsorted(ends, times)[:, None] == np.arange(len(ends)))
    followed = ((times[:, None] - starts) / (ends - starts)).clip(0, 1)
    return labels.astype(np.float64), np.where(labels, 1.0, followed)


def weigh_by_censoring(times: Floats, events: Mask, horizon: float) -> tuple[Mask, Floats]:
    """Which rows had the event by the horizon, and each row's inverse chance of being seen.

    The chance is the Kaplan-Meier estimate for censoring, in which a tied event comes first. So the
    weights sum to the rows, and their share of cases is the Kaplan-Meier risk. A row that was
    censored sooner has no weight, and none has any if too few were followed so long.
    """
    cases = events & (times <= horizon)
    moments, censored = np.unique_counts(times[~events & (times < horizon)])
    later = len(times) - np.searchsorted(np.sort(times), moments, side="right")
    staying = np.append(1, np.cumprod(later / (later + censored)))
    if staying[-1] < LEAST_FOLLOWED:
        return cases, np.zeros(len(times))
    chances = staying[np.searchsorted(moments, np.minimum(times, horizon))]
    return cases, (cases | (times >= horizon)) / chances


def repeat_by_weight(cases: Mask, weights: Floats, keys: Sequence[Floats]) -> Labels:
    """The rows, each repeated about as often as its weight, in their first order.

    The running total of each outcome's weights is rounded, in the order of `keys`, of which the
    last is the first to sort by. So the rows below any risk are within half a row of their summed
    weights, and no count shows the weight of one person's time.
    """
    order, copies = np.lexsort(keys), np.zeros(len(cases), np.int64)
    for rows in (order[cases[order]], order[~cases[order]]):
        copies[rows] = np.diff(np.floor(weights[rows].cumsum() + 0.5), prepend=0)
    return np.repeat(np.arange(len(cases)), copies)

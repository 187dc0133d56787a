"""Sites that stand far apart from the others. These are warnings: no site is left out for them."""

from collections.abc import Callable, Mapping

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.core import Arrays
from nucfl.data.checks.comparison import compare_columns
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing
from nucfl.protocol.records import EFFECTIVE_STEPS, UPDATE_NORM
from nucfl.protocol.requests import Description

_ROWS_RATIO = 200
_NORM_RATIO = 8
# In standard deviations of one row's score, and in standard errors of the site's mean.
_SCORE_GAP, _SCORE_ERRORS = 1.0, 5.0


def compare_descriptions(
    schema: Schema, descriptions: Mapping[str, Description], schemas: Mapping[str, Schema]
) -> list[str]:
    """`schemas` are the sites' own, with any moments that the server has seen."""
    warnings, copies = [], dict[str, list[str]]()
    rows = {site: own.examples for site, own in sorted(descriptions.items())}
    largest = max(rows, key=rows.__getitem__)
    if 0 < _ROWS_RATIO * (rest := sum(rows.values()) - rows[largest]) < rows[largest]:
        warnings.append(
            f"{largest} claims {rows[largest]:,} training rows, and the other sites {rest:,} in "
            "all, so the model will be that site's alone. Check its count."
        )
    for site in rows:
        if rows_hash := descriptions[site].rows_hash:
            copies.setdefault(rows_hash, []).append(site)
    warnings += [
        f"{listing(sites)} hold the same rows. One's test rows are another's training rows, so the "
        "figures and promises are too good. Check each site's file."
        for sites in copies.values()
        if len(sites) > 1
    ]
    return [*warnings, *map(str, compare_columns(schema, schemas))]


def compare_updates(
    accepted: Mapping[str, Mapping[str, float]], noise: Callable[[str], float] = lambda site: 1.0
) -> list[str]:
    """More steps and more `noise` in each make a longer update, so the others' are first stretched
    to the site's."""
    sites = [site for site, own in accepted.items() if UPDATE_NORM in own]
    if len(sites) < 2:
        return []
    norms, steps = (
        np.array([accepted[s][key] for s in sites]) for key in (UPDATE_NORM, EFFECTIVE_STEPS)
    )
    warnings, spread = [], np.sqrt(steps) * [noise(s) for s in sites]
    for place in np.flatnonzero(norms > _NORM_RATIO * np.quantile(norms, 0.5, method="lower")):
        others = np.delete(norms * np.maximum(1, spread[place] / spread), place)
        if norms[place] > _NORM_RATIO * np.quantile(others, 0.75, method="lower"):
            warnings.append(
                f"{sites[place]} sent an update over {_NORM_RATIO} times as large as the other "
                "sites'. Check its data and its software."
            )
    return warnings


class HeldOutScores:
    """The probability that the model gives each site's true classes, from the bins that it sends.

    Each class is compared with the same class at the other sites, since their mixes differ.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Floats] = {}  # rows, scores and squared scores, by class

    def observe(self, site: str, answer: Arrays, floor: int = 1) -> None:
        """Under a floor, a rare class shares its blocks with others, and so seems to score low."""
        if (bins := answer.get("by_class", answer.get("raw/by_class"))) is not None:
            middles = (np.arange(bins.shape[2]) + 0.5) / bins.shape[2]
            hits = bins[2] * (bins[2].sum(1, keepdims=True) >= floor)
            self._sums[site] = np.stack([hits @ middles**power for power in range(3)])

    def compare(self, note: Callable[[str], object]) -> None:
        """Judge what has been observed since the last call."""
        sums, self._sums = self._sums, {}
        total = sum(sums.values())
        poor = [site for site, own in sums.items() if _scores_far_lower(own, total - own)]
        if 2 * len(poor) > len(sums) > len(poor):  # one large site has pulled the model its way
            poor = [site for site in sums if site not in poor]
        for site in poor:
            note(
                f"The held-out results of {site} stand far apart from the other sites', class for "
                "class. Check that its labels and columns mean the same as theirs."
            )


def _scores_far_lower(own: Floats, rest: Floats) -> bool:
    shared = (own[0] > 0) & (rest[0] >= 10)
    if own[0, shared].sum() < 10:
        return False
    (rows, scores, _), (other_rows, other_scores, other_squares) = own[:, shared], rest[:, shared]
    means = other_scores / other_rows
    # The floor stands for the width of a bin, and keeps a model that is always sure from alarming.
    variances = np.maximum(other_squares / other_rows - means**2, 0.1**2)
    shortfall = rows @ means - scores.sum()
    error = np.sqrt((rows * (1 + rows / other_rows)) @ variances)
    deviation = np.sqrt(rows @ variances / rows.sum())
    return bool(shortfall > max(_SCORE_ERRORS * error, _SCORE_GAP * deviation * rows.sum()))

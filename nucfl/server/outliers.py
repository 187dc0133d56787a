"""Sites that stand far apart from the others. These are warnings: no site is left out for them."""

from collections.abc import Callable, Mapping

import numpy as np

from nucfl.protocol.records import EFFECTIVE_STEPS, UPDATE_NORM
from nucfl.protocol.requests import Description

_ROWS_RATIO = 200
_NORM_RATIO = 8


def compare_descriptions(descriptions: Mapping[str, Description]) -> list[str]:
    warnings = []
    rows = {site: own.examples for site, own in sorted(descriptions.items())}
    largest = max(rows, key=rows.__getitem__)
    if 0 < _ROWS_RATIO * (rest := sum(rows.values()) - rows[largest]) < rows[largest]:
        warnings.append(
            f"{largest} claims {rows[largest]:,} training rows, and the other sites {rest:,} in "
            "all, so the model will be that site's alone. Check its count."
        )
    return warnings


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

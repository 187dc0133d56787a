"""One site's part in Cox's partial likelihood, with Breslow's ties. The site is a stratum."""

import numpy as np

from nucfl.calibration.metrics import Floats, Mask
from nucfl.tasks.outputs import Derivatives


def differentiate(
    x: Floats, weights: Floats, times: Floats, events: Mask, counts: Floats
) -> Derivatives:
    """The first term is an intercept, which the likelihood lacks. It is given a curvature of its
    own, so that Newton's method leaves it alone."""
    scores = x @ weights
    scores -= scores.max()
    rates, place = counts * np.exp(scores.clip(-600)), np.unique_inverse(times).inverse_indices
    deaths = np.bincount(place, counts * events)
    totals = np.zeros((len(deaths), x.shape[1]))
    np.add.at(totals, place, rates[:, None] * x)
    totals = totals[::-1].cumsum(0)[::-1]  # over those who are still at risk
    at_risk, means = totals[:, 0], totals / totals[:, :1]
    steps = deaths / at_risk  # of Breslow's baseline hazard
    expected = rates * steps.cumsum()[place]
    hessian = x.T @ (x * expected[:, None]) - means.T @ (means * deaths[:, None])
    hessian[0, 0] = deaths.sum()

    def score_rows() -> Floats:
        """Lin and Wei's (1989) score residuals."""
        passed = (means * steps[:, None]).cumsum(0)[place]
        own = (counts * events)[:, None] * (x - means[place])
        return np.asarray(expected[:, None] * x - rates[:, None] * passed - own)

    loss = deaths @ np.log(at_risk) - (counts * events) @ scores
    errors, labels = expected - counts * events, events.astype(np.int64)
    return Derivatives(max(0.0, float(loss)), errors, expected, hessian, labels, score_rows)

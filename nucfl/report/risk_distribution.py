"""The distribution of the risks by outcome, from the bands of the calibration curve.

Those bands keep to the floors already, so the plot shows nothing that the curve does not.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from nucfl.evaluation.risk_metrics import Agreement
from nucfl.report.drawing import AFTER, BEFORE, canvas


def plot_risks_by_outcome(bands: Sequence[Agreement]) -> Figure | None:
    cases = np.array([band.observed for band in bands])
    others = np.array([band.rows for band in bands]) - cases
    if len(bands) < 2 or not (cases.any() and others.any()):
        return None
    figure, axes = canvas()
    places = np.arange(len(bands))
    for shift, counts, name, colour in (
        (-0.2, others, "Others", AFTER),
        (0.2, cases, "Cases", BEFORE),
    ):
        label = f"{name} ({counts.sum():,})"
        axes.bar(places + shift, 100 * counts / counts.sum(), 0.4, color=colour, label=label)
    risks = (float(f"{100 * band.mean_risk:.2g}") for band in bands)
    axes.set_xticks(places, [f"{max(risk, 0.01):g}" for risk in risks], fontsize=9)
    axes.set(xlabel="Mean predicted risk of each band (%)", ylabel="Percent of the group")
    axes.xaxis.grid(False)
    figure.legend(loc="outside upper center", ncols=2)
    return figure

"""Everything measured on the evaluation rows at the end of a run, as arrays that add up."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import EDGES, at_or_above, histograms
from nucfl.calibration.metrics import Floats, Labels, Totals, softmax
from nucfl.calibration.uncertainty import ece_uncertainty

Sums = Mapping[str, Floats]


def bin_sums(probs: Floats, labels: Labels, bins: int) -> dict[str, Floats]:
    return dict(vars(Totals.of(probs, labels, bins)))


def assess(
    logits: Floats, labels: Labels, bins: int, calibrator: Calibrator, thresholds: Floats
) -> dict[str, Floats]:
    """`thresholds` are those for accepting a prediction and for joining a set."""
    raw, calibrated = softmax(logits), calibrator(logits)
    sums = {}
    for stage, probs in (("raw", raw), ("calibrated", calibrated)):
        staged = {**bin_sums(probs, labels, bins), "risk": histograms(probs, labels)[:2]}
        sums.update({f"{stage}/{name}": value for name, value in staged.items()})
    accepted, members = calibrated.max(1) >= thresholds[0], calibrated >= thresholds[1]
    counts = {
        "changed": calibrated.argmax(1) != raw.argmax(1),
        "accepted": accepted,
        "accepted_errors": accepted & (calibrated.argmax(1) != labels),
        "covered": members[np.arange(len(labels)), labels],
        "members": members,
    }
    return sums | {name: np.array(float(flags.sum())) for name, flags in counts.items()}


def added(parts: Sequence[Sums]) -> dict[str, Floats]:
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}


def metrics_of(sums: Sums) -> dict[str, float]:
    return Totals(sums["top"], sums["by_class"], sums["losses"]).metrics()


def described(sums: Sums) -> dict[str, Any]:
    """The metrics, their uncertainty and, where it was counted, error against coverage."""
    result: dict[str, Any] = metrics_of(sums) | ece_uncertainty(sums["top"])
    if "risk" in sums:
        occupied = sums["risk"][0] > 0
        accepted, errors = at_or_above(sums["risk"])[:, occupied].astype(int).tolist()
        threshold = EDGES[occupied].tolist()
        result["risk_curve"] = {"threshold": threshold, "accepted": accepted, "errors": errors}
    return result

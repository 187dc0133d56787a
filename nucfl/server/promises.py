"""The accept-or-refer threshold and the prediction sets, from the sites' reserved rows."""

from typing import Any

import numpy as np

from nucfl.calibration import decisions
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats
from nucfl.protocol.questions import given_calibrator
from nucfl.server.model import ServerModel
from nucfl.server.sites import Sites


def make_promises(
    sites: Sites, model: ServerModel, calibrator: Calibrator
) -> dict[str, Any] | None:
    """A threshold is None where it was not asked for or, with a note, cannot be promised."""
    wanted = sites.config.decision
    if not wanted.wanted:
        return None
    asked = sites.ask(model.record, ["promise"], given_calibrator(calibrator))
    parts = [answer["promise"]["counts"] for _, answer in asked if answer]
    counts = np.sum(parts, axis=0) if parts else np.zeros((3, len(decisions.EDGES)))
    rows = int(counts[0].sum())
    result = {"rows": rows, **wanted.model_dump(), "accept_threshold": None, "set_threshold": None}
    if not sites.willing("promise"):
        sites.note("No promise is given, because no site consents to send holdout statistics.")
        return result
    if wanted.max_error is not None:
        result["accept_threshold"] = _accept_threshold(sites, counts, wanted.max_error)
    if wanted.coverage is not None:
        needed = decisions.rows_for_sets(wanted.coverage, max(1, len(parts)))
        if rows >= needed:
            result["set_threshold"] = decisions.set_threshold(counts, wanted.coverage, len(parts))
        if result["set_threshold"] is None:
            sites.note(
                f"No prediction sets are promised: {100 * wanted.coverage:g}% coverage takes "
                f"{needed} reserved rows, and there are {rows}. Raise data.holdout."
            )
    return result


def _accept_threshold(sites: Sites, counts: Floats, max_error: float) -> float | None:
    rows, needed = int(counts[0].sum()), decisions.rows_for_threshold(max_error)
    threshold = decisions.accept_threshold(counts, max_error) if rows >= needed else None
    if threshold is None:
        cause = f"the holdout is too small (it takes {needed} reserved rows, and there are {rows})"
        if rows >= needed:
            cause = f"the {rows} reserved rows hold too many errors, even among the most confident"
        sites.note(
            f"No accept threshold is promised for an error of at most {100 * max_error:g}%: "
            f"{cause}. Raise data.holdout or decision.max_error."
        )
    return threshold

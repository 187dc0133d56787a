"""The final evaluation: of the whole federation, and of each site."""

from typing import Any

import numpy as np

from nucfl.calibration.assessment import added, assess, described, metrics_of
from nucfl.calibration.calibrator import Calibrator
from nucfl.protocol.questions import Question, given_calibrator, under
from nucfl.protocol.records import Arrays
from nucfl.server.model import ServerModel
from nucfl.server.posthoc import Fit
from nucfl.server.sites import Sites

# With more sites than this, nobody reads each one's interval, and they take seconds to compute.
_SITES_IN_DETAIL = 100


def evaluate(
    sites: Sites, model: ServerModel, fit: Fit | None, decision: dict[str, Any] | None
) -> dict[str, Any]:
    """The summary's measured part."""
    config = sites.config
    calibrator = fit.calibrator if fit else Calibrator.none()
    thresholds = np.array(
        [(decision or {}).get(key) or 0.0 for key in ("accept_threshold", "set_threshold")]
    )
    by_site, sums = _ask_sites(sites, model, calibrator, thresholds)
    if model.test:
        logits, labels = model.outputs(model.test)
        sums = assess(logits, labels, config.evaluation.bins, calibrator, thresholds)
    elif not sums:
        sites.note(
            "Nothing was evaluated: the server has no test set, and no site sent sums over test "
            "rows. Set data.test_source, or data.test and the sites' share."
        )
    posthoc = None
    if fit:
        posthoc = {"method": calibrator.method, "source": config.posthoc.source, "rows": fit.rows}
        posthoc["changed_predictions"] = int(sums["changed"]) if sums else None
    return {
        "temperature": calibrator.fitted_temperature,
        "evaluated_on": ("server" if model.test else "sites") if sums else None,
        "raw": described(under("raw", sums)) if sums else None,
        "calibrated": described(under("calibrated", sums)) if sums and fit else None,
        "posthoc": posthoc,
        "decision": decision
        and {**decision, "measured": _measured(decision, sums) if sums else None},
        "sites": by_site,
    }


def _ask_sites(
    sites: Sites, model: ServerModel, calibrator: Calibrator, thresholds: Any
) -> tuple[dict[str, Any], Arrays]:
    by_site: dict[str, Any] = {
        name: {"examples": member.examples, "rows": None, "raw": None, "calibrated": None}
        for name, member in sites.members.items()
    }

    def measure(sums: Arrays) -> dict[str, Any]:
        bins = {name: value for name, value in sums.items() if name != "risk"}
        return described(bins) if len(by_site) <= _SITES_IN_DETAIL else metrics_of(bins)

    question: Question = "holdout" if model.test or not sites.config.data.test else "assessment"
    total: Arrays = {}
    if question == "holdout" and not sites.config.data.holdout:
        return by_site, total
    given = {**given_calibrator(calibrator), "thresholds": thresholds}
    for name, answers in sites.ask(model.record, [question], given):
        if "holdout" in answers:  # these rows fitted the calibrator, so they cannot judge it
            by_site[name].update(rows="holdout", raw=measure(answers["holdout"]))
        elif sums := answers.get("assessment"):
            total = added([total, sums] if total else [sums])
            by_site[name].update(rows="test", raw=measure(under("raw", sums)))
            if calibrator.method != "none":
                by_site[name]["calibrated"] = measure(under("calibrated", sums))
    return by_site, total


def _measured(decision: dict[str, Any], sums: Arrays) -> dict[str, Any]:
    count, accepted = int(sums["raw/top"][0].sum()), float(sums["accepted"])
    accepts, sets = (decision[key] is not None for key in ("accept_threshold", "set_threshold"))
    return {
        "count": count,
        "accepted": accepted / count if accepts else None,
        "error": float(sums["accepted_errors"]) / accepted if accepts and accepted else None,
        "covered": float(sums["covered"]) / count if sets else None,
        "set_size": float(sums["members"]) / count if sets else None,
    }

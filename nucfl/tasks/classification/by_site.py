"""The measures by which sites are compared in a forest plot."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.intervals import wilson_interval
from nucfl.evaluation.validation import Estimate, Scale, SiteEstimates

if TYPE_CHECKING:
    from nucfl.runs.records import Summary

_OF_A_RISK: dict[str, tuple[str, Scale, float | None]] = {
    "observed_to_expected": ("O/E", "log", 1),
    "intercept": ("Intercept", "plain", 0),
    "slope": ("Slope", "plain", 1),
    "auroc": ("AUROC", "logit", None),
}


def estimate_by_site(metrics: Metrics, summary: Summary) -> dict[str, SiteEstimates]:
    """Only what is published of each site goes in, so the summary gives no withheld one away."""
    if not metrics.is_risk:
        return {"accuracy": SiteEstimates("Accuracy", "logit", None, _list_accuracies(summary))}
    sites = metrics.clinical.sites if metrics.clinical else {}
    measures = {}
    for key, (title, scale, ideal) in _OF_A_RISK.items():
        found = {
            name: Estimate(estimate=value, interval=interval)
            for name, own in sites.items()
            if own
            and (value := getattr(own, key)) is not None
            and (interval := getattr(own, f"{key}_interval"))
        }
        measures[key] = SiteEstimates(title, scale, ideal, found)
    return measures


def _list_accuracies(summary: Summary) -> dict[str, Estimate]:
    """One person's rows count as one in the interval, which errs on the wide side."""
    found = {}
    for name, site in summary.sites.items():
        if site.rows == "test" and (own := site.calibrated or site.raw):
            people = own.get("people") or own["count"]
            interval = wilson_interval(own["accuracy"] * people, people)
            found[name] = Estimate(estimate=own["accuracy"], interval=interval)
    return found

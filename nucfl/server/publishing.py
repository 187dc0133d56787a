"""Keeping small sites' own figures out of the run's folder, which a coordinator may publish."""

import numpy as np

from nucfl.calibration.merging import choose_withheld
from nucfl.runs.model import SiteSummary
from nucfl.runs.records import RoundRecord, SiteRound, Summary


def publish_round(record: RoundRecord, floor: int) -> RoundRecord:
    clients = {
        name: own if (own.examples or 0) >= floor else SiteRound(examples=None, beta=None)
        for name, own in record.clients.items()
    }
    return record.model_copy(update={"clients": clients})


def publish_sites(summary: Summary, floor: int) -> None:
    """Withhold small sites and their complement, and every site's bins, which could be subtracted
    from the overall ones."""
    if floor <= 1:
        return
    measured = [(site, site.raw) for site in summary.sites.values() if site.raw]
    people = np.array([raw.get("people", raw["count"]) for _, raw in measured], np.float64)
    for place in choose_withheld(people[:, None], floor):
        site = measured[place][0]
        site.raw, site.calibrated, site.withheld = None, None, True
    for site in summary.sites.values():
        site.examples = site.examples if (site.examples or 0) >= floor else None
        for stage in filter(None, (site.raw, site.calibrated)):
            stage.pop("bins", None)


def publish_own_metrics(own: SiteSummary, summary: Summary, site: str) -> None:
    """What the summary withholds of a simulated site must not show beside its own model."""
    if summary.floor <= 1:
        return
    if site in summary.sites and summary.sites[site].withheld:
        own.withhold_metrics()
    if own.own and not (summary.clinical and summary.clinical.sites.get(site)):
        own.own.clinical = None

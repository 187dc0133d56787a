"""Measuring a sweep's runs at one site, which may have trained alone, joined or been left out."""

from pathlib import Path
from typing import Any, Literal

from nucfl.config.sections import Evaluation
from nucfl.errors import InputError, suggestion
from nucfl.runs.records import Summary
from nucfl.runs.site_models import read_simulated_sites

# "member" is measured with the federation's model, and "own" with the site's correction of it.
Role = Literal["member", "own", "alone", "external"]


def list_external(site: str, role: Role, sites: list[str]) -> list[str]:
    """The evaluation.external that gives `site` this role."""
    if role == "alone":
        return [other for other in sites if other != site]
    return [site] if role == "external" else []


def measure_at_site(run: Path, summary: Summary, site: str, role: Role) -> dict[str, Any] | None:
    """The metrics of the run's final model there, or None if the site gave none."""
    names = [*summary.sites, *summary.external]
    name = next(filter(Evaluation(external=[site]).is_external, names), None)
    if name is None:
        raise InputError(f"sites: {run} has no site {site}. {suggestion(site, names)}")
    if role == "alone" and len(summary.sites) > 1:
        raise InputError(f"sites must list every site, or {site} does not train alone.")
    if role in ("member", "alone"):
        metrics = summary.sites[name].calibrated or summary.sites[name].raw
        clinical = summary.clinical
        risks = clinical and (
            clinical.sites.get(name) if summary.sites.keys() - {name} else clinical
        )
    else:
        own = read_simulated_sites(run).get(name) if role == "own" else None
        figures = own.summary.own if own else summary.external.get(name)
        metrics, risks = (figures.final, figures.clinical) if figures else (None, None)
    if metrics is None:
        return None
    gap = risks.mean_risk - risks.prevalence if risks else None
    return {**metrics, "site": name, "auroc": risks and risks.auroc, "risk_gap": gap}

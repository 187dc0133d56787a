"""The report.html of a site's own model."""

from pathlib import Path

from nucfl.report.calibration_plots import reliability
from nucfl.report.drawing import AFTER, BEFORE, Gallery
from nucfl.report.html import write_html
from nucfl.report.verdict import verdict
from nucfl.runs.folder import RunFolder, read_json
from nucfl.runs.site_models import FORMAT, SiteSummary


def write_site_page(out: Path) -> Path:
    summary = read_json(RunFolder(out).site_path, SiteSummary, FORMAT)
    before, after = (each and each.raw for each in (summary.federation, summary.own))
    with Gallery(out / "plots") as gallery:
        figures = {
            "reliability-before": before and reliability("The federation's", before, BEFORE),
            "reliability-after": after and reliability("This site's own", after, AFTER),
        }
        plots = {name: gallery.add(name, figure or None) for name, figure in figures.items()}
    return write_html(
        out / "report.html",
        "site.html",
        title=f"The model for {summary.site}",
        summary=summary,
        verdict=after and verdict(after, None, ""),
        plots=plots,
    )

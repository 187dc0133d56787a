"""Plots and the HTML page, from a run folder."""

from pathlib import Path


def write_report(run: Path) -> Path:
    """Write RUN/report.html and RUN/plots, and return the page's path."""
    from nucfl.report.pages import write_run_page, write_site_page  # Matplotlib is slow to import
    from nucfl.runs.folder import RunFolder
    from nucfl.runtime.files import writing

    with writing(run):
        return (write_site_page if RunFolder(run).site_path.exists() else write_run_page)(Path(run))

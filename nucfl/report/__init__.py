"""Plots and the HTML page, from a run folder."""

from pathlib import Path


def write_report(run: Path, shown_as: Path | None = None) -> Path:
    """Write RUN/report.html, RUN/plots and RUN/tables, and return the page's path.

    A site's folder that is being staged gives its final path as `shown_as`, for the commands.
    """
    from nucfl.report.pages import write_run_page, write_site_page  # Matplotlib is slow to import
    from nucfl.runs.folder import RunFolder
    from nucfl.runtime.files import writing

    with writing(run):
        if RunFolder(run).site_path.exists():
            return write_site_page(Path(run), Path(shown_as or run))
        return write_run_page(Path(run))

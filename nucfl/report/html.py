"""Writing a page from its template. Every value is escaped, so text from users stays text."""

import math
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nucfl.errors import listing
from nucfl.evaluation.risk_histogram import MAIN_THRESHOLDS
from nucfl.report.csv_tables import link_tables
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import write_atomically
from nucfl.tasks.wording import percent, quote


def threshold(fraction: float) -> str:
    """Show enough digits to tell a threshold near 0 or 1 from the end itself."""
    distance = min(fraction, 1 - fraction)
    return percent(fraction, max(2, math.ceil(-math.log10(distance))) if distance > 0 else 0)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("nucfl.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "threshold": threshold, "thousands": "{:,}".format}
    environment.filters |= {"quote": quote, "listing": listing, "zip": zip}
    environment.globals["main_thresholds"] = MAIN_THRESHOLDS.tolist()
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def write_html(path: Path, template: str, *, saves_tables: bool = False, **values: Any) -> Path:
    """Each table gains a link that saves it as CSV. `saves_tables` also writes them to tables/."""
    page, tables = link_tables(render(template, **values))
    if saves_tables:
        folder = RunFolder(path.parent)
        for name, content in tables.items():
            write_atomically(folder.tables_dir / name, content)
        for earlier in folder.list_tables():
            if earlier.name not in tables:
                earlier.unlink()
    write_atomically(path, page.encode(errors="replace"))
    return path

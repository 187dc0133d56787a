"""Writing a page from its template. Every value is escaped, so text from users stays text."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nucfl.errors import listing
from nucfl.evaluation.risk_histogram import MAIN_THRESHOLDS
from nucfl.runtime.files import write_atomically
from nucfl.tasks.wording import percent, quote


def threshold(fraction: float) -> str:
    """Show enough digits to tell a threshold near 0 or 1 from the end itself."""
    distance = min(fraction, 1 - fraction)
    return percent(fraction, max(2, math.ceil(-math.log10(distance))) if distance > 0 else 0)


def file_name(name: str) -> str:
    """Make a name safe for a file. Distinct names stay distinct even where case is ignored."""
    safe = re.sub(r"[^a-z0-9.=]+", "-", name.lower())[:80].strip(".-")
    if safe == name:
        return safe
    return f"{safe}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def write_html(path: Path, template: str, **values: Any) -> Path:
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
    page = environment.get_template(template).render(values)
    write_atomically(path, page.encode(errors="replace"))
    return path

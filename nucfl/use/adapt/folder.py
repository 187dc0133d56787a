"""A site's folder: its model, its summary and its report. It is opened like a run."""

import itertools
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.report.html import writing
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import write_atomically

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.runs.model import Card
    from nucfl.runs.site_models import SiteSummary

log = logging.getLogger("nucfl")


def check_site_folder(out: Path) -> None:
    """Refuse, before any work, a folder that cannot be written or holds another model or report."""
    folder = RunFolder(out)
    theirs = (folder.model_path, folder.summary_path, folder.checkpoint_dir, out / "report.html")
    if not folder.site_path.exists() and (taken := [p.name for p in theirs if p.exists()]):
        raise InputError(f"{out} holds {taken[0]}, and is not a site's folder. Name another --out.")
    with writing(out):
        tempfile.TemporaryFile(dir=next(p for p in (out, *out.parents) if p.exists())).close()


def write_site_folder(
    out: Path, weights: Mapping[str, "Tensor"], card: "Card", summary: "SiteSummary"
) -> None:
    from nucfl.runs.model import save_model

    folder = RunFolder(out)
    with writing(out):
        if folder.model_path.exists():
            _set_aside(folder)
        # First, because it marks the folder as a site's.
        write_atomically(folder.site_path, summary.model_dump_json(indent=1) + "\n")
        save_model(folder.model_path, weights, card)
    write_report(out)


def _set_aside(folder: RunFolder) -> None:
    """A site may be using its earlier model, so that is never overwritten."""
    names = (folder.path / f"earlier-{number}" for number in itertools.count(1))
    earlier = next(path for path in names if not path.exists())
    earlier.mkdir()
    for path in (folder.model_path, folder.path / "report.html", folder.site_path):
        if path.exists():
            path.rename(earlier / path.name)
    log.info("The model that was in %s is now in %s.", folder.path, earlier)

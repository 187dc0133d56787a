"""A site's folder: its model, its summary and its report. It is opened like a run."""

import filecmp
import itertools
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.report.html import writing
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import Output, has_json_keys, remove_partials, write_atomically

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.runs.model import Card
    from nucfl.runs.site_models import SiteSummary

log = logging.getLogger("nucfl")

_is_site_summary = has_json_keys("format", "site", "basis")


def check_site_folder(out: Path) -> None:
    """Refuse, before any work, a folder that cannot be written or holds another model or report."""
    folder = RunFolder(out)
    with writing(out):
        if not (folder.site_path.is_file() and _is_site_summary(folder.site_path)):
            theirs = (*_site_files(folder), folder.summary_path, folder.checkpoint_dir)
            if taken := [path.name for path in theirs if path.exists()]:
                raise InputError(
                    f"{out} holds {taken[0]}, and is not a site's folder. Name another --out."
                )
        tempfile.TemporaryFile(dir=next(p for p in (out, *out.parents) if p.exists())).close()


def write_site_folder(
    out: Path, weights: Mapping[str, "Tensor"], card: "Card", summary: "SiteSummary"
) -> None:
    """The folder's earlier model stays in service until the new one and its report are whole."""
    from nucfl.runs.model import save_model

    old, earlier = RunFolder(out), None
    output = Output("adapt", old.site_path, recognises=_is_site_summary, keeps_receipt=False)
    with writing(out):
        for path in _site_files(old):
            remove_partials(out, path.name)
        with output.replacing() as staged:
            new = RunFolder(staged)
            write_atomically(new.site_path, summary.model_dump_json(indent=1) + "\n")
            save_model(new.model_path, weights, card)
            write_report(staged)
            redrawn = {path.name for path in staged.glob("plots/*")}
            if old.model_path.exists() and not filecmp.cmp(old.model_path, new.model_path, False):
                earlier = _copy_earlier(old, staged)
        if earlier:
            log.info("The model that was in %s is now in %s.", out, out / earlier)
            for path in list(out.glob("plots/*")):
                if path.name not in redrawn and path.is_file():
                    path.unlink()


def _site_files(folder: RunFolder) -> tuple[Path, ...]:
    return folder.model_path, folder.path / "report.html", folder.site_path


def _copy_earlier(old: RunFolder, staged: Path) -> str:
    """Keep the model that a site may have relied on, and return the name of its new folder."""
    names = (f"earlier-{number}" for number in itertools.count(1))
    name = next(name for name in names if not (old.path / name).exists())
    (staged / name).mkdir()
    for path in filter(Path.exists, _site_files(old)):
        shutil.copy2(path, staged / name)
    if (old.path / "plots").is_dir():
        shutil.copytree(old.path / "plots", staged / name / "plots")
    return name

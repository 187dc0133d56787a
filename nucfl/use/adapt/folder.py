"""Writing a site's folder, which is opened like a run."""

import filecmp
import itertools
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from nucfl.errors import InputError
from nucfl.report import write_report
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, SiteSummary, save_model
from nucfl.runtime.files import Output, has_json_keys, remove_partials, write_atomically, writing
from nucfl.runtime.system import rename
from nucfl.use.adapt.place import read_held
from nucfl.use.adapt.trained import RECORD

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
    out: Path,
    weights: Mapping[str, Tensor],
    card: Card,
    summary: SiteSummary,
    others: Mapping[str, bytes] | None = None,
) -> None:
    """The folder's earlier model stays in service until the new one and its report are whole.

    `others` are more files that go with the model, by name.
    """
    check_site_folder(out)
    old, earlier, held = RunFolder(out), None, read_held(out)
    output = Output("adapt", old.site_path, recognises=_is_site_summary, keeps_receipt=False)
    with writing(out):
        for path in _site_files(old):
            remove_partials(out, path.name)
        with output.replacing() as staged:
            new = RunFolder(staged)
            write_atomically(new.site_path, summary.model_dump_json(indent=1) + "\n")
            save_model(new.model_path, weights, card)
            for name, content in (others or {}).items():
                write_atomically(staged / name, content)
            if summary.splits:
                write_atomically(new.splits_path, summary.splits)
            write_report(staged, shown_as=out)
            moving = old.list_tables()
            if old.model_path.exists() and not filecmp.cmp(old.model_path, new.model_path, False):
                moving = _list_belongings(old)
                earlier = _copy_earlier(out, moving, staged)
            outdated = [path for path in moving if not (staged / path.relative_to(out)).exists()]
        for path in outdated:
            path.unlink()
        if earlier:
            is_same = held and held.identity.model_id == card.identity.model_id
            if (out / "monitor").is_dir() and not is_same:
                rename(out / "monitor", out / earlier / "monitor")
            log.info("The model that was in %s is now in %s.", out, out / earlier)


def _site_files(folder: RunFolder) -> tuple[Path, ...]:
    named = (folder.path / name for name in ("report.html", RECORD))
    return folder.model_path, *named, folder.splits_path, folder.site_path


def _list_belongings(folder: RunFolder) -> list[Path]:
    """The files that describe the folder's model. Any others are the user's, and stay."""
    own = [*_site_files(folder), *folder.path.glob("plots/*")]
    return [path for path in own if path.is_file()] + folder.list_tables()


def _copy_earlier(out: Path, paths: list[Path], staged: Path) -> str:
    """Keep the model that a site may have relied on, and return the name of its new folder."""
    names = (f"earlier-{number}" for number in itertools.count(1))
    name = next(name for name in names if not (out / name).exists())
    for path in paths:
        (copy := staged / name / path.relative_to(out)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
    return name

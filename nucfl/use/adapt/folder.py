"""A site's folder: its model, its summary and its report. It is opened like a run."""

import filecmp
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nucfl.errors import Fault, InputError, RunError
from nucfl.report import write_report
from nucfl.report.site_gain import state_gain
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, save_model
from nucfl.runs.site_models import SiteSummary
from nucfl.runtime.files import Output, has_json_keys, remove_partials, write_atomically, writing
from nucfl.tasks import task_of

log = logging.getLogger("nucfl")

_AGAIN = "To get it, start the site again, and ask for the server to be run with --resume."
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
    out: Path, weights: Mapping[str, Tensor], card: Card, summary: SiteSummary
) -> None:
    """The folder's earlier model stays in service until the new one and its report are whole."""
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


@dataclass
class ModelKeeper:
    """Writes a real site's own model once the run has delivered the finished one."""

    out: Path
    data: Path | None = None
    was_sent: bool = False
    failure: InputError | None = None

    def __call__(self, weights: Mapping[str, Tensor], card: Card, summary: SiteSummary) -> None:
        self.was_sent, self.failure = True, None
        summary.data = str(self.data.resolve()) if self.data else None
        try:
            write_site_folder(self.out, weights, card, summary)
        except InputError as error:
            self.failure = error
            raise InputError(str(error), public=Fault("cannot-write")) from error
        for note in summary.notes:
            log.warning(note)
        faults = task_of(summary).state_faults(summary.own)
        where = f"This site's own model is in {self.out}, with its report.html."
        log.info(" ".join(filter(None, [where, *faults, state_gain(summary)])))


@contextmanager
def keeping_model(out: Path, data: Path) -> Iterator[ModelKeeper]:
    """Check the folder before a run, and at its end report a model that did not arrive."""
    check_site_folder(out)
    yield (keeper := ModelKeeper(out, data))
    if keeper.failure:
        raise RunError(f"This site did not get its model. {keeper.failure} {_AGAIN}")
    if not keeper.was_sent:
        causes = "none was sent, or an error above says why"
        log.warning("This site has written no model since it started: %s. %s", causes, _AGAIN)

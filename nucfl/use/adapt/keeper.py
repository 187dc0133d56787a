"""Keeping a real site's own model when a run delivers it, and saying so if that fails."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nucfl.client.rows import SiteRows
from nucfl.errors import Fault, InputError, RunError, visible
from nucfl.report.joining import state_joining
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, SiteSummary
from nucfl.tasks import task_of
from nucfl.tasks.wording import state_gain
from nucfl.use.adapt.folder import check_site_folder, write_site_folder
from nucfl.use.adapt.place import choose_place, explain_place
from nucfl.use.adapt.trained import record_training

log = logging.getLogger("nucfl")

_AGAIN = "To get it, start the site again, and ask for the server to be run with --resume."


@dataclass
class ModelKeeper:
    """Writes a real site's own model once the run has delivered the finished one."""

    out: Path
    data: Path | None = None
    kept: str = ""  # says where the last model went
    failure: Exception | None = None  # of the last delivery

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """A private run hides a failure from the server, so only the site can remember it."""
        try:
            yield
        except Exception as error:
            self.failure = error
            raise
        self.failure = None

    def __call__(
        self, weights: Mapping[str, Tensor], card: Card, summary: SiteSummary, rows: SiteRows
    ) -> None:
        summary.data = visible(self.data.resolve()) if self.data else None
        place = choose_place(self.out, card)
        try:
            others = record_training(rows, weights, card)
            write_site_folder(place, weights, card, summary, others)
        except InputError as error:
            raise InputError(str(error), public=Fault("cannot-write")) from error
        if moved := explain_place(self.out, place, card):
            log.warning("%s", visible(moved))
        for note in summary.notes:
            log.warning(note)
        verdict = task_of(summary).judge(summary.own, "") if summary.own else None
        told = (verdict.faults or [verdict.headline]) if verdict else []
        self.kept = f"This site's own model is in {place}, with its report.html."
        gains = state_gain(summary), state_joining(summary)
        log.info(" ".join(filter(None, [f"Wrote {place}. {card.identity}", *told, *gains])))


@contextmanager
def keeping_model(out: Path, data: Path) -> Iterator[ModelKeeper]:
    """Check the folder before a run, and at its end report a model that did not arrive."""
    check_site_folder(out)
    yield (keeper := ModelKeeper(out, data))
    if (error := keeper.failure) is not None:
        cause = str(error)
        if not isinstance(error, InputError):
            cause = f"Fitting or saving it failed with {type(error).__name__}: {error}."
        raise RunError(f"This site did not get its model. {cause} {_AGAIN}")
    if not keeper.kept:
        causes = "none was sent, or an error above says why"
        if not RunFolder(out).model_path.exists():
            raise RunError(f"The run has finished, and {out} holds no model: {causes}. {_AGAIN}")
        # It may have been started again after its model came.
        log.warning("This site has written no model since it started: %s. %s", causes, _AGAIN)

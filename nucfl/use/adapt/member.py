"""What a real site does with its own model, once the run has sent it the finished one."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from nucfl.errors import Fault, InputError, RunError
from nucfl.report.site_gain import state_gain
from nucfl.runs.model import Card
from nucfl.runs.site_models import SiteSummary
from nucfl.tasks import task_of
from nucfl.use.adapt.folder import check_site_folder, write_site_folder

log = logging.getLogger("nucfl")

_AGAIN = "To get it, start the site again, and ask for the server to be run with --resume."


@dataclass
class ModelKeeper:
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
    """For the length of a run. It checks the folder first, and at the end that the model came."""
    check_site_folder(out)
    yield (keeper := ModelKeeper(out, data))
    if keeper.failure:
        raise RunError(f"This site did not get its model. {keeper.failure} {_AGAIN}")
    if not keeper.was_sent:
        causes = "none was sent, or an error above says why"
        log.warning("This site has written no model since it started: %s. %s", causes, _AGAIN)

"""One message's work at a site, and the protections that stand between that work and the wire."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Context, Message
from torch import Tensor

from nucfl.calibration.metrics import Floats
from nucfl.client.model import LocalModel
from nucfl.client.rows import SiteRows
from nucfl.client.training import Trainer
from nucfl.core.request import Answer, Disclosure, Request
from nucfl.errors import DivergedError
from nucfl.models.network import Network
from nucfl.protocol.messages import Instruction
from nucfl.runs.model import Card
from nucfl.runs.site_models import SiteSummary

Trained = tuple[int, dict[str, float]]  # the steps taken, and the details that were measured
TrainingLoop = Callable[[Trainer], Trained]
Keep = Callable[[Mapping[str, Tensor], Card, SiteSummary], None]


def _refuse_overflow(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise DivergedError("the model gives NaN or infinity there, so training diverged")
    return logits


@dataclass(frozen=True)
class Job:
    """The rows and the model are loaded when they are first asked for."""

    message: Message
    instruction: Instruction
    context: Context
    rows: Callable[[], SiteRows]
    model: Callable[[], LocalModel]  # it holds the weights that were sent
    # A protection may replace these two.
    screen: Callable[[Floats], Floats] = _refuse_overflow
    train: Callable[[TrainingLoop, Trainer], Trained] = lambda loop, trainer: loop(trainer)
    memo: dict[str, Any] = field(default_factory=dict)  # what the message's requests share


Work = Callable[[Job], Answer]


class Protection:
    """One entry in a site's list of protections for a run. The defaults change nothing."""

    requests: tuple[type[Request], ...] = ()  # those that only a run with it makes

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        """What leaves once this protection is applied. `rows` is None where it is not known."""
        return so_far

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        """Do what `disclose` said. `work` gives the answer under the earlier protections."""
        return work(job)

    def admit(self, rows: SiteRows) -> None:
        """Called once the rows are read for a plan. It may refuse them, or replace their digest."""

    def check_model(self, network: Network, rows: SiteRows) -> None:
        """Refuse a model as it is built, before the server's weights could disguise it."""

    def annotate(self, summary: SiteSummary, rows: SiteRows) -> None:
        """Add to the site's own report, which stays there."""

"""How one run's values are made fit to leave a site. The default leaves them exact."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.calibration.objective import Objective
from nucfl.calibration.query import Predictions, Query
from nucfl.client.reply import Answer
from nucfl.client.training import Trainer
from nucfl.config.policy import SitePolicy
from nucfl.data.checks.repeats import fingerprint_rows
from nucfl.data.splits import SiteData, describe
from nucfl.errors import DivergedError
from nucfl.models.network import Network
from nucfl.protocol.messages import Description, Plan
from nucfl.runs.privacy import state_privacy
from nucfl.runs.site_models import SiteSummary

Trained = tuple[int, dict[str, float]]  # the steps taken, and the metrics that may leave
# Two sites may hold fewer rows than this in common by chance.
_FEWEST_HASHED_ROWS = 10
_NOT_INSISTED = (
    "This site was started without {}, so it would also have answered without that protection. "
    "This statement follows the server's last message; sent.log says what really left."
)


class Protection:
    """The gate chooses one for each plan. Masks, if any, go on what it gives."""

    def __init__(self, plan: Plan, data: SiteData, terms: SitePolicy, simulated: bool) -> None:
        self.plan, self.data, self.terms, self.simulated = plan, data, terms, simulated
        self._parts = (data.train, data.holdout, data.test)

    @cached_property
    def digest(self) -> str:
        text = "".join([self.plan.experiment, *(part.fingerprint() for part in self._parts)])
        return hashlib.sha256(text.encode()).hexdigest()

    def describe(self) -> Description:
        data, terms = self.data, self.terms
        return Description(
            data_schema=describe(data, terms.min_rows, self.simulated),
            examples=len(data.train) or len(data.test),  # an external site trains on none
            share=terms.share,
            digest=self.digest,
            rows_hash=self._hash_rows(),
            subgroups={} if terms.share == "none" else self._name_levels(),
        )

    def _hash_rows(self) -> str:
        is_few = sum(map(len, self._parts)) < _FEWEST_HASHED_ROWS
        if is_few or self.plan.config.privacy.secure_aggregation:
            return ""
        return fingerprint_rows(self._parts, self.plan.experiment)

    def _name_levels(self) -> dict[str, list[str]]:
        """Of each subgroup column: the levels that enough test rows have."""
        least = self.terms.min_rows
        found = {name: np.unique_counts(own) for name, own in self.data.test.side_columns.items()}
        return {name: own.values[own.counts >= least].tolist() for name, own in found.items()}

    def check_model(self, network: Network) -> None:
        """Refuse a model as it is built, before the server's weights could disguise it."""

    def screen(self, logits: Floats) -> Floats:
        if not np.isfinite(logits).all():
            raise DivergedError("the model gives NaN or infinity there, so training diverged")
        return logits

    def answer(self, query: Query, predictions: Predictions, network: Network) -> Answer:
        """A query that the site's terms allow, about `network`."""
        sums = query.suppress(query.compute(predictions), self.terms.min_rows)
        return Answer(query, sums, "" if sums else f"--min-rows {self.terms.min_rows}")

    def train(
        self,
        number: int,
        trainer: Trainer,
        network: Network,
        objective: Objective,
        run: Callable[[Trainer], Trained],
    ) -> Trained:
        """Train the network in place. `run` is the training loop, and `trainer` its plain parts."""
        return run(trainer)

    def local_work(self) -> AbstractContextManager[None]:
        """Surrounds work on the rows whose results stay at the site."""
        return nullcontext()

    def label(self, summary: SiteSummary) -> None:
        """Give a real site's own report a privacy statement of its own."""
        if self.simulated:
            return
        examples, share = {summary.site: len(self.data.train)}, self.terms.share
        sends_some = share != "none" or self.plan.config.privacy.epsilon
        statistics = ["the statistics that sent.log lists"] if sends_some else []
        summary.privacy = state_privacy(self.plan.config, examples, [share], statistics)
        if self.plan.config.privacy.epsilon and not self.terms.epsilon:
            summary.privacy.not_covered.insert(0, _NOT_INSISTED.format("--epsilon"))
        if self.plan.config.privacy.secure_aggregation and not self.terms.secure_aggregation:
            summary.privacy.not_covered.insert(0, _NOT_INSISTED.format("--secure-aggregation"))

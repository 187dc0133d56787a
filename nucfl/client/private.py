"""A site under differential privacy: what leaves is noised, and is paid for before it does."""

import hashlib
import hmac
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.calibration.noised import NoisedQuery
from nucfl.calibration.objective import Objective
from nucfl.calibration.query import Predictions, Query
from nucfl.client.model import choose_methods
from nucfl.client.private_training import private_trainer
from nucfl.client.protection import Protection, Trained
from nucfl.client.reply import Answer
from nucfl.client.training import Trainer
from nucfl.config.policy import SitePolicy
from nucfl.core.request import Arrays
from nucfl.data.private_schema import check_agreed, declared_schema
from nucfl.data.splits import SiteData
from nucfl.errors import InputError
from nucfl.models.network import PARAMETERS, Network, hash_arrays
from nucfl.privacy.accounting import SiteBudget, default_delta
from nucfl.privacy.ledger import Cap, Ledger, Run, SpentError
from nucfl.privacy.noise import noise_deviation, noised
from nucfl.protocol.messages import Description, Plan
from nucfl.protocol.records import pack, unpack
from nucfl.runs.site_models import SiteSummary
from nucfl.strategies.private_rules import check_private, check_private_model

log = logging.getLogger("nucfl")

# A site that caps its epsilon also holds the delta of all its runs to this many default ones.
_DELTAS = 10
# A server that resumes asks for the last round again, or at most for the one before.
_UPDATES_KEPT = 2
# The ledger stores these names, so they must never change.
_ACCOUNTS = {
    "train": "train rows",
    "calibration": "fit rows",
    "conformal": "reserved rows",
    "test": "test rows",
}
_OUTSIDE_EPSILON = (
    "This model and its figures are outside the run's epsilon: they were fitted to the site's rows "
    "without noise. Keep them at the site, and share the federation's model instead."
)


class Private(Protection):
    """A simulated site has no ledger, since its rows are the user's own."""

    def __init__(
        self, plan: Plan, data: SiteData, terms: SitePolicy, simulated: bool, ledger: Ledger | None
    ) -> None:
        super().__init__(plan, data, terms, simulated)
        assert ledger or simulated
        check_private(plan.config, choose_methods(plan)[0])
        if plan.data_schema:
            declared = declared_schema(data.train, plan.config.read_options())
            check_agreed(plan.data_schema, declared, data.train.origin)
        self._ledger, rows = ledger, len(data.train)
        self._budget = SiteBudget.of(plan.config, rows)
        self._cap = Cap(terms.epsilon, _DELTAS * default_delta(rows)) if terms.epsilon else Cap()
        # A row is in one part for the whole run only while the rows and the settings stand still.
        settings = plan.config.model_dump(mode="json", exclude={"training": {"device"}})
        fingerprints = (part.fingerprint() for part in self._parts)
        pinned = _hash(json.dumps(settings, sort_keys=True), *fingerprints)
        self._run = Run(plan.experiment, self._budget.epsilon, self._budget.delta, pinned)
        if ledger:
            ledger.admit(self._run, self._cap)

    @cached_property
    def digest(self) -> str:
        """Keyed, or a server that knew all rows but one could test its guesses against it.

        It covers the settings too, or equal hashes would show that a new bound moved no value.
        """
        key = self._ledger.secret() if self._ledger else b""
        return hmac.new(key, _hash(self._run.name, self._run.terms).encode(), "sha256").hexdigest()

    def describe(self) -> Description:
        schema = declared_schema(self.data.train, self.plan.config.read_options())
        return Description(
            data_schema=schema, examples=schema.rows, share=self.terms.share, digest=self.digest
        )

    def screen(self, logits: Floats) -> Floats:
        """An error would say that some row overflows."""
        return np.where(np.isfinite(logits).all(1, keepdims=True), logits, 0.0)

    def answer(self, query: Query, predictions: Predictions, network: Network) -> Answer:
        assert isinstance(query, NoisedQuery)
        portion = query.portion(self.plan.config)

        def compute() -> Arrays:
            exact, shapes = query.compute(predictions), query.cell_shapes()
            cells = sum(exact[name].size for name in shapes)
            rho = portion * self._budget.rho(query.split)
            deviation = noise_deviation(query.sensitivity(), cells, rho)
            sums = {k: noised(exact[k].ravel(), deviation).reshape(s) for k, s in shapes.items()}
            return {**sums, "rows": exact["rows"], "variance": np.array(deviation**2)}

        model = self.plan.agreed.model_dump_json(), hash_arrays(network.arrays(copy=False))
        request = _hash(query.name, query.model_dump_json(), *model)
        try:
            return Answer(query, self._release(_ACCOUNTS[query.split], portion, request, compute))
        except SpentError:
            return Answer(query, withheld="its budget is spent")

    def train(
        self,
        number: int,
        trainer: Trainer,
        network: Network,
        objective: Objective,
        run: Callable[[Trainer], Trained],
    ) -> Trained:
        """A round that was asked for before gets the same weights. The loss is never measured."""
        if not getattr(objective.penalty, "per_row", False):
            # The penalty comes with each message, so it may not be the one in the plan.
            objective = replace(objective, penalty=None)
        sent = network.arrays()

        def compute() -> Arrays:
            with private_trainer(trainer, network, objective, self._budget) as private:
                steps, measured = run(private)
            trained = network.to_arrays(network.weights.clone())
            return {**trained, "steps": np.array(steps), "beta": np.array(measured["beta"])}

        portion, request = 1 / self.plan.config.rounds, _hash(str(number), hash_arrays(sent))
        result = self._release("training", portion, request, compute, _UPDATES_KEPT)
        network.load({**sent, PARAMETERS: result[PARAMETERS]})  # buffers go back as they came
        return int(result["steps"]), {"beta": float(result["beta"])}

    @contextmanager
    def local_work(self) -> Iterator[None]:
        """It is exact, so even that it failed must not leave."""
        try:
            yield
        except (InputError, OSError):  # the server's message or the site's disk, not the rows
            raise
        except Exception:
            if self.simulated:
                raise
            log.exception("This site could not fit its own model. The server is not told.")

    def label(self, summary: SiteSummary) -> None:
        super().label(summary)
        summary.notes.insert(0, _OUTSIDE_EPSILON)
        if summary.privacy and self._ledger:
            epsilon, delta = self._ledger.spent()
            summary.privacy.headline += (
                f" This site's private runs have cost epsilon {epsilon:g} and delta {delta:.3g} "
                "in all."
            )

    def check_model(self, network: Network) -> None:
        check_private_model(self.plan.config.model.name, network, self.plan.agreed.encoded_shape)

    def _release(
        self,
        account: str,
        portion: float,
        request: str,
        compute: Callable[[], Arrays],
        keep: int | None = None,
    ) -> Arrays:
        if self._ledger is None:
            return compute()
        charge = (self._run, self._cap, account, portion, request)
        return unpack(self._ledger.release(*charge, lambda: pack(compute()), keep))


def _hash(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()

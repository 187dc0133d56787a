"""The gate's work in a private run: noise on what leaves, and the ledger charged before it does."""

import hashlib
import hmac
import json
from collections.abc import Callable
from functools import partial

import numpy as np

from nucfl.calibration.noised import NoisedQuery
from nucfl.calibration.query import Arrays, Predictions
from nucfl.data.splits import SiteData
from nucfl.models.network import Network, hash_arrays
from nucfl.privacy.accounting import SiteBudget, default_delta
from nucfl.privacy.ledger import Cap, Ledger, Run
from nucfl.privacy.noise import noise_deviation, noised
from nucfl.protocol.messages import Plan
from nucfl.protocol.records import pack, unpack

Noise = Callable[[NoisedQuery, Predictions], Arrays]
# A site that caps its epsilon also holds the delta of all its runs to this many default ones.
_DELTAS = 10
# A server that resumes asks for the last round again, or at most for the one before.
_UPDATES_KEPT = 2


class PrivateRun:
    """One run at one site. A simulated site has no ledger, since its rows are the user's own."""

    def __init__(
        self, plan: Plan, data: SiteData, ledger: Ledger | None, most_epsilon: float | None
    ) -> None:
        self._config, self._ledger, rows = plan.config, ledger, len(data.train)
        self.budget = SiteBudget.of(plan.config, rows)
        self._cap = Cap(most_epsilon, _DELTAS * default_delta(rows)) if most_epsilon else Cap()
        self._schema = plan.data_schema.model_dump_json() if plan.data_schema else ""
        # A row is in one part for the whole run only while the rows and the settings stand still.
        settings = plan.config.model_dump(mode="json", exclude={"training": {"device"}})
        fingerprints = [part.fingerprint() for part in (data.train, data.holdout, data.test)]
        terms = _hash(json.dumps(settings, sort_keys=True), *fingerprints)
        self._run = Run(plan.experiment, self.budget.epsilon, self.budget.delta, terms)
        if ledger:
            ledger.admit(self._run, self._cap)

    def hide(self, digest: str) -> str:
        """A server that knew all rows but one could otherwise test its guesses against the hash."""
        key = self._ledger.secret() if self._ledger else b""
        return hmac.new(key, digest.encode(), "sha256").hexdigest()

    def noise_for(self, network: Network) -> Noise:
        """What answers queries about these weights. Only the very same question is free again."""
        return partial(self._answer, hash_arrays(network.arrays(copy=False)))

    def _answer(self, model: str, query: NoisedQuery, predictions: Predictions) -> Arrays:
        portion = query.portion(self._config)

        def compute() -> Arrays:
            exact, shapes = query.compute(predictions), query.cell_shapes()
            cells = sum(exact[name].size for name in shapes)
            rho = portion * self.budget.rho(query.part)
            deviation = noise_deviation(query.sensitivity(), cells, rho)
            sums = {k: noised(exact[k].ravel(), deviation).reshape(s) for k, s in shapes.items()}
            return {**sums, "rows": exact["rows"], "variance": np.array(deviation**2)}

        request = _hash(query.name, query.model_dump_json(), self._schema, model)
        return self._release(f"{query.part} rows", portion, request, compute)

    def update(self, number: int, sent: Arrays, train: Callable[[], Arrays]) -> Arrays:
        """What `train` gives in this round, or gave when the round was first asked for."""
        portion, request = 1 / self._config.rounds, _hash(str(number), hash_arrays(sent))
        return self._release("training", portion, request, train, _UPDATES_KEPT)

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

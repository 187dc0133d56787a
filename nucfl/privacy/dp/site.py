"""A site under differential privacy: what leaves is noised, and is paid for before it does."""

import hashlib
import hmac
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nucfl.calibration.metrics import Floats
from nucfl.client.gate import Job, Protection, SiteRequest, Trained, TrainingLoop, Work
from nucfl.client.rows import SiteRows
from nucfl.client.training import Trainer
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Arrays, Detail, Disclosure, Request
from nucfl.data.dictionary.names import dump_mapping
from nucfl.data.splits import SiteData
from nucfl.errors import Fault, InputError
from nucfl.models.network import PARAMETERS, Network, hash_arrays
from nucfl.privacy.dp.accounting import SiteBudget, count_variance, default_delta, protects_people
from nucfl.privacy.dp.ledger import Cap, Ledger, PrivateRun, SpentError
from nucfl.privacy.dp.noise import noise_deviation, noised
from nucfl.privacy.dp.people import count_people, split_people
from nucfl.privacy.dp.query import NoisedBins, NoisedGap, NoisedQuery, TemperatureGaps
from nucfl.privacy.dp.scaling import NoisedScaling, check_agreed, declared_schema
from nucfl.privacy.rules import check_private_model
from nucfl.protocol.messages import Plan
from nucfl.protocol.records import EXAMPLES, pack, unpack
from nucfl.protocol.requests import BETA, LOSS, Delivery, Describe, Description, LocalTraining
from nucfl.runs.model import SiteSummary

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
_DECLARED = (
    "{} and policy, the names of its columns, the shape and type of its rows, and a keyed hash of "
    "its data"
)
_NOISED_COUNT = "its noised count of people"
# What a site gives as its size until it has paid for a count.
_UNCOUNTED = 1000
_OUTSIDE_EPSILON = (
    "This model and its metrics are outside the run's epsilon: they were fitted to the site's rows "
    "without noise. Keep them at the site, and share the federation's model instead."
)
_UNHASHED_DATA = ("confirm", "inputs", "units", "map", "site_map", "image_path")
# An earlier release's ledger was hashed without these keys.
_HASHED_IF_SET = {
    "model": ("penalty", "splines", "risk_column", "source", "source_hash", "architecture"),
    "data": ("label_separator", "time"),
    "evaluation": ("folds", "horizon"),
}


class Noise(Protection):
    requests = (NoisedScaling, NoisedGap, TemperatureGaps, NoisedBins)

    def __init__(self, config: Config, policy: SitePolicy, ledger: Ledger | None) -> None:
        self._config, self._policy, self._ledger = config, policy, ledger
        self.splits_rows = self._is_by_person = protects_people(config)

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        if request is Describe:
            return Disclosure(
                _DECLARED.format(_NOISED_COUNT if self._is_by_person else "its row count")
            )
        if request.split is None and not issubclass(request, SiteRequest):
            return so_far
        if not issubclass(request, NoisedQuery | LocalTraining):
            return so_far.withhold("it has no noised form")
        so_far = so_far.keep_details(lambda key, _: key != LOSS)
        if self._is_by_person and EXAMPLES in so_far.details:
            so_far = replace(so_far, details={**so_far.details, EXAMPLES: Detail(_NOISED_COUNT)})
        return replace(so_far, protections=(*so_far.protections, "noised"))

    def approve(self, plan: Plan, read: Callable[[], SiteData]) -> None:
        """A site refuses rows of a rare class, which would say for free whether it has any."""
        if plan.data_schema and (plan.data_schema.min_rows or plan.data_schema.rare_classes):
            raise InputError(
                "The server's schema has floors, and a private run's is declared without them.",
                public=Fault("does-not-fit"),
            )

    def divide(self, data: SiteData, plan: Plan) -> SiteData:
        if not self._is_by_person:
            return data
        return split_people(data.train, self._config, self._secret(plan.experiment))

    def admit(self, rows: SiteRows) -> None:
        config, ledger, train = self._config, self._ledger, rows.data.train
        assert ledger or self._policy.simulated
        if self._is_by_person:
            rows.sizes = dict.fromkeys(rows.sizes, _UNCOUNTED)
        if agreed := rows.plan.data_schema:
            own = declared_schema(train, config.read_options(), rows.sizes["train"])
            check_agreed(agreed, own, train.origin)
        # A refusal is free, so the price must not depend on a count that has yet to be paid for.
        usual_delta = default_delta(rows.sizes["train"])
        most_delta = max(_DELTAS * usual_delta, self._policy.pinned.get("privacy.delta") or 0)
        self._cap = Cap(self._policy.epsilon, most_delta) if self._policy.epsilon else Cap()
        # A row is in one split for the whole run only while the rows and the settings stand still.
        settings = json.dumps(_accounted_settings(config), sort_keys=True)
        terms = _hash(settings + dump_mapping(self._policy.own), *rows.fingerprints)
        epsilon, delta = config.privacy.epsilon or 0, config.privacy.delta or usual_delta
        self._run = run = PrivateRun(rows.plan.experiment, epsilon, delta, terms)
        if ledger:
            ledger.recognise(self._policy.read_options(config), run.name)
            ledger.admit(run, self._cap)
        # The digest has a key, or a server that knew all rows but one could test its guesses. It
        # covers the settings too, or equal digests would show that a new bound moved no value.
        key = ledger.digest_key(run) if ledger else b""
        rows.digest = hmac.new(key, _hash(run.name, terms).encode(), "sha256").hexdigest()
        if self._is_by_person and agreed:
            self._count(rows)
        rows.people = rows.sizes  # whether the floor withholds an answer must show no exact count
        self._budget = SiteBudget.of(config, rows.sizes["train"])

    def _count(self, rows: SiteRows) -> None:
        """A server sends the agreed schema only once the study has passed every check.

        From here on any reply may show the counts, even a refusal, so the run is paid for first.
        """
        if self._ledger:
            self._ledger.charge(self._run, self._cap)
        rows.sizes = count_people(rows, self._secret(self._run.name, self._run.terms, rows.name))
        if (count := rows.sizes["train"]) < self._policy.min_rows:
            raise InputError(
                f"By its noised count, this site has {count} people to train on, and it takes "
                f"part with no fewer than {self._policy.min_rows}.",
                public=Fault("too-few-rows"),
            )

    def _secret(self, *labels: str) -> int:
        """A simulated site has no key, but a run's name is random, and is not published."""
        key = self._ledger.secret() if self._ledger else b""
        return int.from_bytes(hmac.digest(key, _hash("people", *labels).encode(), "sha256"))

    def check_model(self, network: Network, rows: SiteRows) -> None:
        check_private_model(self._config.model.name, network, rows.plan.agreed.encoded_shape)

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        job = replace(job, screen=_zero_overflow, train=partial(self._train, job))
        match request:
            case Describe():
                return self._describe(job.rows())
            case NoisedQuery():
                return self._add_noise(request, job, work)
            case Delivery():
                return self._hide_errors(job, work)
        return work(job)

    def annotate(self, summary: SiteSummary, rows: SiteRows) -> None:
        summary.notes.insert(0, _OUTSIDE_EPSILON)
        if summary.privacy and self._ledger:
            epsilon, delta = self._ledger.spent()
            summary.privacy.headline += (
                f" The private runs on this data have cost epsilon {epsilon:g} and delta "
                f"{delta:.3g} in all."
            )

    def _describe(self, rows: SiteRows) -> Answer:
        examples = rows.sizes["train"]
        schema = declared_schema(rows.data.train, self._config.read_options(), examples)
        description = Description(
            data_schema=schema, examples=examples, share=self._policy.share, digest=rows.digest
        )
        return Answer(text=description.model_dump_json())

    def _add_noise(self, query: NoisedQuery, job: Job, work: Work) -> Answer:
        portion, shapes = query.portion(self._config), query.cell_shapes()

        def compute() -> Arrays:
            exact, rho = work(job).sums, portion * self._budget.rho(query.split)
            cells = sum(exact[name].size for name in shapes)
            deviation = noise_deviation(query.sensitivity(), cells, rho)
            sums = {k: noised(exact[k].ravel(), deviation).reshape(s) for k, s in shapes.items()}
            # Accuracy and confidence are centred sums over the count, so half its noise shows.
            of_count = count_variance(self._config, query.split) / 4 * (query.split == "test")
            rows = float(job.rows().sizes[query.split])
            return {**sums, "rows": np.array(rows), "variance": np.array(deviation**2 + of_count)}

        schema, arrays = job.instruction.plan.agreed, job.model().network.arrays(copy=False)
        request = _hash(
            query.name, query.model_dump_json(), schema.model_dump_json(), hash_arrays(arrays)
        )
        try:
            return Answer(self._release(_ACCOUNTS[query.split], portion, request, compute))
        except SpentError as error:
            return Answer(withheld="its budget is spent", refusal=error.public.code)

    def _train(self, job: Job, loop: TrainingLoop, trainer: Trainer) -> Trained:
        """A round that was asked for before gets the same weights. The loss is never measured."""
        from nucfl.privacy.dp.gradient import private_trainer  # Opacus is optional, and slow

        network, groups = job.model().network, job.rows().data.train.groups
        sent = network.arrays()

        def compute() -> Arrays:
            try:
                with private_trainer(trainer, network, self._budget, groups) as private:
                    steps, measured = loop(private)
            except torch.OutOfMemoryError as error:  # the ledger forgives the machine's failures
                raise MemoryError(str(error)) from error
            trained = network.to_arrays(network.weights.clone())
            return {**trained, "steps": np.array(steps), BETA: np.array(measured[BETA])}

        request = _hash(str(job.instruction.round), hash_arrays(sent))
        result = self._release("training", 1 / self._config.rounds, request, compute, _UPDATES_KEPT)
        network.load({**sent, PARAMETERS: result[PARAMETERS]})  # buffers go back as they came
        return int(result["steps"]), {BETA: float(result[BETA])}

    def _hide_errors(self, job: Job, work: Work) -> Answer:
        """The site's own model is fitted without noise, so its errors depend on the exact rows."""
        job.model()
        try:
            return work(job)
        except Exception:
            if self._policy.simulated:
                raise
            log.exception("This site could not fit or save its own model. The server is not told.")
            return Answer()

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


def _accounted_settings(config: Config) -> dict[str, Any]:
    """Ledgers hold a hash of these. Keys that the accounting ignores stand at fixed values."""
    ignored = {"training": {"device", "update_bits"}, "privacy": {"min_rows"}}
    settings = config.model_dump(mode="json", exclude=ignored)
    settings["privacy"]["secure_aggregation"] = config.privacy.secure_aggregation is True
    settings["strategy"] |= {"fraction": 1.0, "timeout": 600.0, "min_clients": None}
    for section, keys in _HASHED_IF_SET.items():
        settings[section] = {k: v for k, v in settings[section].items() if v or k not in keys}
    # The hash covers the rows too, so these keys, which only choose and read them, can stay out.
    settings["data"] = {k: v for k, v in settings["data"].items() if k not in _UNHASHED_DATA}
    settings["data"]["group"] = config.data.named_group
    del settings["decision"]["threshold"]  # it is applied to the finished model, and reads no row
    settings["decision"]["per_class"] = bool(config.decision.per_class)
    settings["evaluation"] |= {"bins": 20, "every": 1}
    posthoc = {"method": "temperature", "source": "federated", "shrink": True, "rounds": 20}
    return settings | {"posthoc": posthoc}


def _zero_overflow(logits: Floats) -> Floats:
    """An error would say that some row overflows."""
    return np.where(np.isfinite(logits).all(1, keepdims=True), logits, 0.0)


def _hash(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()

"""The rounds of training. Each takes the server's state one step on, and saves it."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord

from nucfl.calibration.metrics import bin_sums, compute_metrics, softmax
from nucfl.calibration.penalties import PENALTIES, PenaltyMethod
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.core.request import Arrays, UnansweredError
from nucfl.errors import DivergedError, listing
from nucfl.evaluation.bins import EvaluationBins
from nucfl.protocol.faults import check_quorum
from nucfl.protocol.messages import encode_queries
from nucfl.protocol.records import EXAMPLES, from_record
from nucfl.runs.checkpoint import save_checkpoint
from nucfl.runs.events import Listener, RoundEvaluated, RoundFinished
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import RoundMetrics, RoundRecord, SiteRound
from nucfl.server.best_round import track_best_round
from nucfl.server.federation import SiteFederation
from nucfl.strategies.algorithm import Algorithm
from nucfl.strategies.base import AlgorithmStrategy
from nucfl.strategies.interface import Outcome, Setup
from nucfl.strategies.nucfl import NUCFL


class Rounds:
    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        federation: SiteFederation,
        folder: RunFolder,
        emit: Listener,
    ) -> None:
        self._config, self._folder, self._emit = config, folder, emit
        self._federation = replace(federation, needs_quorum=False)
        self._transport, self._roster = federation.transport, federation.roster
        self._model, self._state = federation.model, federation.state
        self._penalty = PENALTIES.get(config.calibration.loss, PenaltyMethod())
        self._inner = inner = AlgorithmStrategy(
            algorithm,
            fraction_train=config.strategy.fraction,
            seed=config.seed,
            buffers=self._model.network.buffer_names,
        )
        has_penalty = config.calibration.loss in PENALTIES
        self._strategy = NUCFL._from_config(inner, config.calibration) if has_penalty else inner
        self._evaluation = EvaluationBins(bins=config.evaluation.bins)
        # If every site is about to get the new model anyway, it can evaluate it then.
        sends_one_model = type(algorithm).starts is Algorithm.starts
        self._evaluates_late = config.strategy.fraction == 1 and sends_one_model

    def run_round(self) -> None:
        transport, state, number = self._transport, self._state, self._state.round + 1
        started, sent, received = time.monotonic(), transport.bytes_sent, transport.bytes_received
        self._roster.admit_latecomers(self._model.schema)
        factor, attempt = self._penalty.factor(state.penalty), self._federation.name_attempt(number)
        queries = [query() for query in self._penalty.queries_in(self._config)]
        if self._evaluates_late and self._sites_evaluate(number - 1):
            queries.append(self._evaluation)
        arrays, outcome, sums = self._train(number, attempt, factor, queries)
        metrics = self._adopt(number, arrays, outcome)

        state.round, state.model = number, from_record(arrays)
        state.algorithm, state.previous_update = outcome.state, outcome.previous_update
        for name, token in outcome.tokens(attempt).items():
            state.sites[name].state = token
        for query in self._penalty.queries_in(self._config):
            if query.name in sums:
                state.penalty = self._penalty.update(state.penalty, sums[query.name])
        late = (
            compute_metrics(sums[self._evaluation.name]) if self._evaluation.name in sums else None
        )
        if self._sites_evaluate(number) and not self._evaluates_late:
            with suppress(UnansweredError):  # the final evaluation says why
                metrics = compute_metrics(self._federation.sum(self._evaluation).sums)

        if self._config.training.keep == "best":
            track_best_round(self._federation)

        record = RoundRecord(
            round=number,
            seconds=time.monotonic() - started,
            metrics=metrics,
            clients={
                name: SiteRound(
                    examples=int(own[EXAMPLES]), beta=own.get("beta"), loss=own.get("loss")
                )
                for name, own in sorted(outcome.accepted.items())
            },
            left_out={name: failure.text for name, failure in outcome.left_out.items()},
            bytes_sent=transport.bytes_sent - sent,
            bytes_received=transport.bytes_received - received,
            pressure=factor,
            mean_beta=outcome.mean_beta,
        )
        before = state.latest_records[-1:]
        if late:
            before = [before[0].model_copy(update={"metrics": late})]
        state.latest_records = [*before, record]
        self._folder.reopen()
        save_checkpoint(self._folder.checkpoint_path, state)
        self._federation.end_round()
        state.latest_records[-1] = record.model_copy(update={"seconds": time.monotonic() - started})
        if late:
            self._emit(RoundEvaluated(number - 1, late))
        self._emit(RoundFinished(state.latest_records[-1]))

    def _train(
        self, number: int, attempt: str, factor: float | None, queries: list[Query]
    ) -> tuple[ArrayRecord, Outcome, dict[str, Arrays]]:
        """The new model, what became of each site, and the summed answer to each query."""
        state, roster, encoded = self._state, self._roster, encode_queries(queries)
        if state.state_is_stale:
            self._reset_state(number)
        setup = Setup(
            nodes=roster.nodes,
            attempt=attempt,
            examples={name: member.examples for name, member in state.sites.items()},
            accepted={name: member.state for name, member in state.sites.items()},
            state=state.algorithm,
            previous_update=state.previous_update,
            penalty_factor=1.0 if factor is None else factor,
            layers=self._model.network.layer_sizes,
            envelope=lambda site: roster.envelope(site, number, encoded),
        )
        record, grid = self._model.record, self._transport.grid
        messages = self._strategy.configure_train(number, record, ConfigRecord(), grid, setup)
        quorum = roster.quorum(roster.sampled(len(roster.nodes)))
        aggregate_train = partial(self._strategy.aggregate_train, number)
        aggregate, sums = self._federation.collect(
            messages, quorum, queries, aggregate_train, self._inner.aggregation
        )

        outcome, failures = aggregate.outcome, aggregate.outcome.left_out
        if lost := [n for n, f in failures.items() if f.code == "state-lost" and setup.accepted[n]]:
            state.note(f"In round {number}, {listing(lost)} had lost its algorithm state.")
            state.state_is_stale = True
            return self._train(number, attempt, factor, queries)
        for name in (name for name, failure in failures.items() if failure.code == "data-changed"):
            state.note(
                f"The data of {name} changed during the run, so it was left out from then on."
            )
        check_quorum(f"Round {number}", "updates", len(outcome.accepted), quorum, failures)
        assert aggregate[0] is not None
        return aggregate[0], outcome, sums

    def _reset_state(self, number: int) -> None:
        # The server's state is a sum over the sites', and one site's share cannot be taken out.
        self._state.algorithm, self._state.state_is_stale = {}, False
        for member in self._state.sites.values():
            member.state = None
        self._state.note(
            f"All algorithm state was reset in round {number}, and the model kept. "
            "The result differs a little from an unbroken run's."
        )

    def _adopt(self, number: int, arrays: ArrayRecord, outcome: Outcome) -> RoundMetrics | None:
        """Take the new model if it works, and return its metrics on the server's test set."""
        model = self._model
        model.adopt(arrays)
        if model.test and self._is_due(number):
            logits, labels = model.predict(model.test)
            if np.isfinite(logits).all():
                return compute_metrics(bin_sums(softmax(logits), labels, self._evaluation.bins))
        elif not model.network.overflows():
            return None
        losses = {name: own["loss"] for name, own in outcome.accepted.items() if "loss" in own}
        worst = (
            f" (the highest loss was at {max(losses, key=losses.__getitem__)})" if losses else ""
        )
        raise DivergedError(
            f"Training diverged in round {number}: the model's outputs overflow{worst}."
        )

    def _is_due(self, number: int) -> bool:
        every = self._config.evaluation.every
        return every > 0 and number % every == 0

    def _sites_evaluate(self, number: int) -> bool:
        """The last round is evaluated with everything else, at the end."""
        is_between = 0 < number < self._config.rounds
        can_ask = self._model.test is None and self._evaluation.suits(self._config)
        return can_ask and is_between and self._is_due(number)

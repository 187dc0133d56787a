"""Rounds of local SGD under a Flower strategy, with NUCFL.

The site's half is client/local_round.py.
"""

import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field

from nucfl.calibration.penalties import PenaltyMethod
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.core import Arrays, Request, Total, UnansweredError
from nucfl.errors import DivergedError, RunError, listing
from nucfl.learners.selection import Selection, choose_selector
from nucfl.models.network import list_rounded
from nucfl.protocol.faults import check_quorum, quorum_error
from nucfl.protocol.messages import ENVELOPE, encode_requests
from nucfl.protocol.records import EXAMPLES, from_record, to_record
from nucfl.protocol.requests import BETA, LOSS, LocalTraining
from nucfl.runs.records import RoundMetrics, RoundRecord, SiteRound
from nucfl.server.learner import Learner, Step
from nucfl.server.outliers import compare_updates
from nucfl.server.run import Run
from nucfl.strategies.algorithms import choose_algorithm
from nucfl.strategies.base import AlgorithmStrategy, Setup
from nucfl.strategies.nucfl import NUCFL
from nucfl.strategies.updates import UpdateSum

log = logging.getLogger("nucfl")


class SGDState(Selection, frozen=True):
    algorithm: Arrays = Field(default_factory=dict, exclude=True)  # the server's half of its state
    tokens: dict[str, str] = Field(default_factory=dict)  # the names of the sites' halves
    previous_update: Arrays = Field(default_factory=dict, exclude=True)
    # Under training.update_bits = 8, the model before rounding. Small updates add up in it.
    unrounded: Arrays = Field(default_factory=dict, exclude=True)
    penalty: dict[str, float] = Field(default_factory=dict)  # of one that the server steers


class SGD(Learner[SGDState]):
    name = "sgd"
    requests = (LocalTraining,)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._algorithm = choose_algorithm(config.strategy)

    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        config = run.config
        self._algorithm.check_model(run.model.network)
        needs = {
            config.strategy.name: self._algorithm.queries,
            config.calibration.loss: _steering(run),
        }
        # The default gives way. A resume cannot tell it from a choice, as config.toml holds both.
        is_chosen = "keep" in config.training.model_fields_set and not run.state.model
        if is_chosen and config.training.keep == "best" and not run.model.holdout:
            needs['training.keep = "best"'] = [run.task.loss_query]
        return needs

    def init(self) -> SGDState:
        return SGDState()

    def is_finished(self, run: Run, state: SGDState) -> bool:
        return state.is_stopped or run.state.round >= run.config.rounds

    def step(self, run: Run, state: SGDState, number: int) -> Step[SGDState]:
        before = run.model.record
        try:
            return self._train(run, state, number)
        except DivergedError as error:
            state = choose_selector(run).survive(state, error)
        run.model.adopt(before)
        return Step(state)

    def _train(self, run: Run, state: SGDState, number: int) -> Step[SGDState]:
        if state.tokens.keys() - run.state.sites.keys():
            return _reset(run, state, number)
        config, federation, penalty = run.config, run.federation, _penalty(run)
        factor, steering = penalty.factor(state.penalty), [query() for query in _steering(run)]
        # If every site is about to get the last round's model anyway, it evaluates it now.
        evaluates_late = config.strategy.fraction == 1 and self._algorithm.sends_one_model
        evaluation = run.task.round_query(config)
        queries = steering + [evaluation] * (evaluates_late and _sites_evaluate(run, number - 1))
        selector, earlier = choose_selector(run), from_record(run.model.record)
        judges_late = evaluates_late and not run.model.holdout
        rider = selector.query if judges_late and selector.is_due(state, number - 1) else None
        queries += [rider] if rider else []

        inner = AlgorithmStrategy(
            self._algorithm,
            fraction_train=config.strategy.fraction,
            seed=config.seed,
            buffers=run.model.network.buffer_names,
        )
        nucfl = None
        if config.calibration.loss in run.task.penalties:
            nucfl = NUCFL.from_config(inner, config.calibration)
        strategy, setup = nucfl or inner, _make_setup(run, state, number, factor, queries)
        transport, roster = federation.aggregator.transport, federation.roster
        start = to_record(state.unrounded) if state.unrounded else run.model.record
        strategy.configure_train(number, start, ConfigRecord(), transport.grid, setup)
        updates, quorum = inner.updates, roster.quorum(roster.sampled(len(roster.nodes)))
        transport.doing = f"The sites are training round {number}."
        totals = federation.run_round(inner.messages, updates, queries, quorum)
        if lost := updates.lost_state:
            run.state.note(f"In round {number}, {listing(lost)} had lost its algorithm state.")
            return _reset(run, state, number)
        _check_updates(run, updates, number, quorum)
        arrays, _ = strategy.aggregate_train(number, updates)
        assert arrays is not None

        unrounded = from_record(arrays) if setup.rounded else {}
        arrays = to_record(unrounded, setup.rounded) if unrounded else arrays
        metrics = _adopt(run, arrays, updates, number)
        if _sites_evaluate(run, number) and not evaluates_late:
            with suppress(UnansweredError):  # the final evaluation says why
                metrics = run.task.round_metrics(federation.sum(evaluation).sums)
        tokens, steered = state.tokens | updates.tokens(), state.penalty
        for query in (query for query in steering if query.name in totals):
            steered = penalty.update(steered, totals[query.name].sums)
        changes = {
            "algorithm": inner.state,
            "tokens": {site: token for site, token in tokens.items() if token},
            "previous_update": nucfl.previous_update if nucfl else {},
            "unrounded": unrounded,
            "penalty": steered,
        }
        if rider:
            state = selector.judge(
                state, number - 1, earlier, partial(_take_rider, run, totals, rider)
            )
        if (number == config.rounds or not judges_late) and selector.is_due(state, number):
            state = selector.judge(state, number, from_record(arrays), selector.measure)
        late = totals.get(evaluation.name)
        return Step(
            state.model_copy(update=changes),
            _record(number, updates, metrics, factor),
            run.task.round_metrics(late.sums) if late else None,
        )

    def export(self, run: Run, state: SGDState) -> dict[str, Any]:
        selector, number = choose_selector(run), run.state.round
        # A resume with fewer rounds may have ended the run before this one had its turn.
        if selector.is_due(state, number) and not state.compares_raw_losses:
            state = selector.judge(state, number, from_record(run.model.record), selector.measure)
        betas = [beta for line in run.folder.history() for beta in line.betas]
        kept = selector.deliver(state, partial(self._after_training, run))
        if rounded := list_rounded(run.config):  # each later request sends the model too
            run.model.adopt(to_record(from_record(run.model.record), rounded))
        return kept | {"mean_beta": fmean(betas or [0.0])}

    def _after_training(self, run: Run) -> None:
        model = run.model
        try:
            self._algorithm.after_training(run.federation, model.network, run.config.seed)
        except UnansweredError as cause:
            raise RunError(f"{run.config.strategy.name} cannot finish, because {cause}.") from cause
        model.adopt(to_record(model.network.arrays()))


def _penalty(run: Run) -> PenaltyMethod:
    return run.task.penalties.get(run.config.calibration.loss, PenaltyMethod())


def _steering(run: Run) -> Sequence[type[Query]]:
    return run.analysis.steering(_penalty(run).queries)


def _make_setup(
    run: Run, state: SGDState, number: int, factor: float | None, queries: Sequence[Query]
) -> Setup:
    roster, encoded = run.federation.roster, encode_requests([*queries, LocalTraining()])
    return Setup(
        nodes=roster.nodes,
        attempt=f"{number}-{secrets.token_hex(4)}",
        examples={name: member.examples for name, member in run.state.sites.items()},
        tokens=state.tokens,
        state=state.algorithm,
        previous_update=state.previous_update,
        penalty_factor=1.0 if factor is None else factor,
        layers=run.model.network.layer_sizes,
        records=RecordDict({ENVELOPE: roster.envelope("", number, encoded)}),
        rounded=list_rounded(run.config),
        digests={name: member.digest for name, member in run.state.sites.items()},
    )


def _reset(run: Run, state: SGDState, number: int) -> Step[SGDState]:
    """The server's state is a sum over the sites', and one site's share cannot be taken out."""
    run.state.note(
        f"All algorithm state was reset in round {number}, and the model kept. "
        "The result differs a little from an unbroken run's."
    )
    return Step(state.model_copy(update={"algorithm": {}, "tokens": {}}))


def _check_updates(run: Run, updates: UpdateSum, number: int, quorum: int) -> None:
    for name, failure in updates.failures.items():
        if failure.code == "data-changed":
            run.state.note(
                f"The data of {name} changed during the run, so it was left out from then on."
            )
    if updates.why_empty:
        text = f"Round {number} has no update, because {updates.why_empty}."
        raise quorum_error(text, updates.failures)
    known = run.state.latest_records[-1].left_out if run.state.latest_records else {}
    check_quorum(
        f"Round {number}", "updates", len(updates.counted), quorum, updates.failures, known
    )
    if back := sorted(known.keys() & updates.metrics.keys()):
        log.info("Round %d has %s again.", number, listing(back))
    sites = run.state.sites
    for warning in compare_updates(
        updates.metrics, lambda site: run.analysis.update_noise(run.config, sites[site].examples)
    ):
        run.state.note(warning)


def _adopt(run: Run, arrays: ArrayRecord, updates: UpdateSum, number: int) -> RoundMetrics | None:
    """Take the new model if it works, and return its metrics on the server's test set."""
    model = run.model
    model.adopt(arrays)
    if model.test and _is_due(run, number):
        if np.isfinite((predictions := model.predict_test()).logits).all():
            sums = run.task.round_query(run.config).compute(run.task.view(predictions))
            return run.task.round_metrics(sums)
    elif not model.network.overflows():
        return None
    losses = {name: own[LOSS] for name, own in updates.metrics.items() if LOSS in own}
    worst = f" (the highest loss was at {max(losses, key=losses.__getitem__)})" if losses else ""
    raise DivergedError(
        f"Training diverged in round {number}: the model's outputs overflow{worst}."
    )


def _is_due(run: Run, number: int) -> bool:
    every = run.config.evaluation.every
    return every > 0 and number % every == 0


def _sites_evaluate(run: Run, number: int) -> bool:
    """The last round is evaluated with everything else, at the end."""
    kind = type(run.task.round_query(run.config))
    can_ask = (
        run.model.test is None and not run.federation.roster.disclose(kind, "samples").withheld
    )
    return can_ask and 0 < number < run.config.rounds and _is_due(run, number)


def _take_rider(run: Run, totals: Mapping[str, Total], query: Query) -> Total:
    if query.name not in totals:
        raise UnansweredError(run.federation.explain_silence(query))
    return totals[query.name]


def _record(
    number: int, updates: UpdateSum, metrics: RoundMetrics | None, factor: float | None
) -> RoundRecord:
    return RoundRecord(
        round=number,
        seconds=0,
        metrics=metrics,
        clients={
            name: SiteRound(examples=int(own[EXAMPLES]), beta=own.get(BETA), loss=own.get(LOSS))
            for name, own in sorted(updates.metrics.items())
        },
        left_out={name: failure.text for name, failure in updates.failures.items()},
        bytes_sent=0,
        bytes_received=0,
        pressure=factor,
        mean_beta=updates.mean_beta,
    )

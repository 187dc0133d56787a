"""Choosing among the rounds of SGD by held-out loss, and what a network may add to a regression.

Only the selection split is read, which no guarantee rests on.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from nucfl.config.sections import USUAL_RATES, Training
from nucfl.core import Arrays, Total, UnansweredError
from nucfl.errors import DivergedError
from nucfl.evaluation.selection_loss import SelectionLoss
from nucfl.models.network import hash_arrays
from nucfl.models.regression import RegressionAndNetwork
from nucfl.protocol.records import from_record, to_record
from nucfl.server.run import Run

# These three are in nats of summed log loss, so each is the logarithm of a likelihood ratio.
# Rows favour a wrong model over the true one by this much with a chance of at most 1 in 20.
NOISE = 3.0
# The best of a useless network's rounds and shares gains this much in about 1 run of 20.
CHANCE = 2.0
# More rows let the blur and many rounds gain more by chance, so each adds this much to the bar.
CHANCE_PER_ROW = 0.001
# A network that is ahead of another by less than this is no better than it.
PROGRESS = 1.0
# Small sites take few steps in a round, and an interaction shows only after some hundreds.
PATIENCE_ROUNDS, PATIENCE_STEPS = 3, 600

log = logging.getLogger("nucfl")


class KeptRound(BaseModel, frozen=True):
    round: int
    sites: list[str]  # whose rows the losses are of
    loss: float  # a network's is less that of the regression alone
    lowest: float | None = None  # of any round. None in a run that began by comparing raw losses
    share: float = 1.0


class Selection(BaseModel, frozen=True):
    """The part of SGD's state that chooses."""

    best: KeptRound | None = None
    best_model: Arrays = Field(default_factory=dict, exclude=True)
    judged: int = 0  # the last round that has had its turn
    gained: int = 0  # the last round whose network made progress
    gain: float = 0.0  # that round's, over the regression
    is_answered: bool = False  # some round has been measured
    is_stopped: bool = False

    @property
    def compares_raw_losses(self) -> bool:
        """A run of an earlier release goes on by the rule that it began with."""
        return self.best is not None and self.best.lowest is None


State = TypeVar("State", bound=Selection)


@dataclass(frozen=True)
class Selector:
    """For a model that SGD trains as a whole. Every round runs, and one of them is kept."""

    run: Run

    @property
    def query(self) -> SelectionLoss:
        return self.run.task.loss_query()

    def is_due(self, state: Selection, number: int) -> bool:
        return self.run.config.training.keep == "best" and number > state.judged

    def survive(self, state: State, error: DivergedError) -> State:
        """The state in which to finish, now that training cannot go on."""
        raise error

    def measure(self, sites: Sequence[str] = ()) -> Total:
        """The losses of the run's current model, at these sites or else at all."""
        run = self.run
        if pool := run.model.holdout_pool(run.state.note):
            return pool.sum(self.query)
        return run.federation.ask(self.query, sites) if sites else run.federation.sum(self.query)

    def judge(self, state: State, number: int, model: Arrays, losses: Callable[[], Total]) -> State:
        """Compare round `number`'s model with the best so far."""
        best = state.best
        try:
            now = self._score(state, number, self._check_people(losses()))
            # An earlier release's run has judged nothing on the selection split.
            if best and (best.sites != now.sites or not state.judged):
                best = self._score_again(state, best, now.sites)
            changes = self._choose(state, best, now, model) | {"is_answered": True}
        except UnansweredError as cause:
            changes = self._pass_over(state, cause)
        return state.model_copy(update={**changes, "judged": number})

    def deliver(self, state: Selection, after_training: Callable[[], None]) -> dict[str, Any]:
        """Leave the chosen model in the run, and return its fields of the summary."""
        kept = last = self.run.state.round
        if state.best:
            self.run.model.adopt(to_record(state.best_model))
            kept = state.best.round
        if kept < last:
            log.info("Keeping round %d, since the later ones did worse on held-out rows.", kept)
        after_training()
        return {"kept_round": kept}

    def _score(self, state: Selection, number: int, total: Total) -> KeptRound:
        sites = sorted(total.sites)
        if state.compares_raw_losses:
            return KeptRound(round=number, sites=sites, loss=self.query.raw_loss(total.sums))
        loss = self.query.calibrated_loss(total.sums)
        return KeptRound(round=number, sites=sites, loss=loss, lowest=loss)

    def _score_again(self, state: Selection, best: KeptRound, sites: list[str]) -> KeptRound:
        """Losses on different rows do not compare."""
        model, current = self.run.model, self.run.model.record
        model.adopt(to_record(state.best_model))
        try:
            again = self._score(state, best.round, self.measure(sites))
        finally:
            model.adopt(current)
        if again.sites != sites:
            raise UnansweredError("the sites that answered kept changing")
        return again.model_copy(update={"share": best.share})

    def _choose(
        self, state: Selection, best: KeptRound | None, now: KeptRound, model: Arrays
    ) -> dict[str, Any]:
        """Accuracy goes on rising after the loss has levelled, so a tie goes to the later round."""
        if best and best.lowest is not None:
            now = now.model_copy(update={"lowest": min(now.loss, best.lowest)})
        if best and now.loss >= (best.loss if best.lowest is None else best.lowest + NOISE):
            return {"best": best}
        return {"best": now, "best_model": model}

    def _pass_over(self, state: Selection, cause: UnansweredError) -> dict[str, Any]:
        """A round that nothing judges is kept, unless earlier ones were seen to overfit."""
        self.run.state.note(f"Not every round could be checked for overfitting, because {cause}.")
        best = state.best
        if best and (best.round < state.judged or state.compares_raw_losses):
            return {}
        return {"best": None, "best_model": {}}

    def _check_people(self, total: Total) -> Total:
        floor = 1 if self.run.model.holdout else self.run.federation.floor
        if total.sums["people"] < floor:
            raise UnansweredError(f"the rows that judge a round are of fewer than {floor} people")
        return total


class NetworkSelector(Selector):
    """For a network beside a regression. No round is kept unless it beats that alone."""

    @property
    def query(self) -> SelectionLoss:
        return self.run.task.loss_query(of_network=True)

    def is_due(self, state: Selection, number: int) -> bool:
        """Under keep = "last" only that round is a candidate, and its share is still judged."""
        config = self.run.config
        is_candidate = config.training.keep == "best" or number == config.rounds
        return is_candidate and number > state.judged and not state.is_stopped

    def survive(self, state: State, error: DivergedError) -> State:
        self.run.state.note(f"The network's training ended early. {error}")
        return state.model_copy(update={"is_stopped": True})

    def judge(self, state: State, number: int, model: Arrays, losses: Callable[[], Total]) -> State:
        state = super().judge(state, number, model, losses)
        training, sites = self.run.config.training, self.run.state.sites.values()
        # Where no site has ever had enough rows to answer, more rounds would change nothing.
        sizes = [site.examples for site in sites]
        wait = count_patience(training, sizes) if state.is_answered else PATIENCE_ROUNDS
        is_idle = training.keep == "best" and number - state.gained >= wait
        return state.model_copy(update={"is_stopped": is_idle})

    def deliver(self, state: Selection, after_training: Callable[[], None]) -> dict[str, Any]:
        run, best, kept, share = self.run, state.best, 0, 0.0
        network, takes_any = run.model.network, run.config.training.keep == "best"
        assert isinstance(network.module, RegressionAndNetwork)
        if (last := run.state.round) < run.config.rounds:
            log.info("Stopping after round %d, since the network is gaining nothing more.", last)
        if best and (takes_any or best.round == last):
            run.model.adopt(to_record(state.best_model))
            kept, share = best.round, self._judge_retrained(state, best, after_training)
            network.module.scale_network(share)
        else:
            network.weights.zero_()  # so that the file holds nothing that the network memorised
        run.model.adopt(to_record(network.arrays()))
        return {"kept_round": kept, "network_share": share}

    def _judge_retrained(
        self, state: Selection, best: KeptRound, after_training: Callable[[], None]
    ) -> float:
        """An algorithm's last step, such as CCVR's, stands only where held-out rows favour it."""
        model, before = self.run.model, hash_arrays(state.best_model)
        after_training()
        if hash_arrays(from_record(model.record)) == before:
            return best.share
        try:
            now = self._score(state, best.round, self._check_people(self.measure(best.sites)))
            if now.sites == best.sites and now.loss < best.loss:
                return now.share
            reason = "held-out rows do not favour it"
        except UnansweredError as cause:
            reason = str(cause)
        name = self.run.config.strategy.name
        self.run.state.note(f"The step that {name} takes after training is undone: {reason}.")
        model.adopt(to_record(state.best_model))
        return best.share

    def _score(self, state: Selection, number: int, total: Total) -> KeptRound:
        losses, sites = self.query.losses(total.sums), sorted(total.sites)
        loss, share = float(losses.min() - losses[0]), float(self.query.scales[losses.argmin()])
        # The share fades as the gain nears chance, so that a lucky network does little harm.
        bar = CHANCE + CHANCE_PER_ROW * float(total.sums["people"])
        share *= 1 - (bar / max(bar, -loss)) ** 2
        return KeptRound(round=number, sites=sites, loss=loss, lowest=loss, share=share)

    def _choose(
        self, state: Selection, best: KeptRound | None, now: KeptRound, model: Arrays
    ) -> dict[str, Any]:
        # Gains on other sites' rows do not compare, so then the best round's is the one to pass.
        gain = -best.loss if best and best != state.best else state.gain
        changes: dict[str, Any] = {"best": best, "gain": gain}
        if now.share and -now.loss > gain + PROGRESS:
            changes |= {"gain": -now.loss, "gained": now.round}
        lowest = (best.lowest or 0.0) if best and self.run.config.training.keep == "best" else 0.0
        if now.share and now.loss < lowest + PROGRESS:
            now = now.model_copy(update={"lowest": min(now.loss, lowest)})
            changes |= {"best": now, "best_model": model}
        return changes

    def _pass_over(self, state: Selection, cause: UnansweredError) -> dict[str, Any]:
        self.run.state.note(
            f"A network is kept only where held-out rows favour it, and not every round could be "
            f"checked, because {cause}."
        )
        return {}


def count_patience(training: Training, sizes: Sequence[int]) -> int:
    """The rounds without progress after which a network is given up, given the sites' rows."""
    batches = sum(rows * math.ceil(rows / training.batch_size) for rows in sizes) / sum(sizes)
    pace = min(1, training.highest_rate / USUAL_RATES[training.optimizer])  # a low rate needs more
    return max(PATIENCE_ROUNDS, math.ceil(PATIENCE_STEPS / (training.epochs * batches * pace)))


def choose_selector(run: Run) -> Selector:
    has_regression = isinstance(run.model.network.module, RegressionAndNetwork)
    return NetworkSelector(run) if has_regression else Selector(run)

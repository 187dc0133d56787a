"""The run's sites, as a federation that gives sums and nothing else."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from flwr.app import Message, RecordDict

from nucfl.calibration.query import Query
from nucfl.config.sections import Training
from nucfl.core.request import Arrays, Total, UnansweredError
from nucfl.errors import QuorumLostError, RunError
from nucfl.privacy.masking import encoding
from nucfl.privacy.masking.context import Slot
from nucfl.protocol.faults import check_quorum
from nucfl.protocol.masking import QUERY, UPDATE
from nucfl.protocol.messages import ASK, ENVELOPE, encode_queries
from nucfl.protocol.records import ARRAYS, EXAMPLES, KEEPS_STATE
from nucfl.runs.checkpoint import save_checkpoint
from nucfl.server.federation import SiteFederation
from nucfl.server.masked.adder import Adder, Wanted
from nucfl.server.masked.steps import MaskedSum
from nucfl.strategies.aggregation import Aggregation
from nucfl.strategies.algorithm import Sums
from nucfl.strategies.interface import Aggregate, PartialSum
from nucfl.strategies.masked_update import BETA, MaskedUpdate


@dataclass(kw_only=True)
class MaskedFederation(SiteFederation):
    adder: Adder
    training: Training
    checkpoint_path: Path
    _checkpointed: list[object] = field(default_factory=list)

    def each(self, query: Query) -> Iterator[tuple[str, Arrays]]:
        raise UnansweredError("secure aggregation hides each site's own values")

    def sum(self, query: Query, observe: Callable[[str, Arrays], object] | None = None) -> Total:
        """`observe` is never called."""
        sites = self.roster.consenting(type(query))
        try:
            return self._ask(query, sites, self.state.round)
        except UnansweredError as cause:
            if sites:  # a caller may go on without the result, and take it that nobody consents
                self.note(f"Some results are missing, because {cause}.")
            raise

    def name_attempt(self, number: int) -> str:
        """A resumed round may be finished from the journal, so its name must be the same."""
        return f"{number}-0"

    def collect(
        self,
        messages: Iterable[Message],
        quorum: int,
        queries: list[Query],
        aggregate_train: Callable[[Iterable[Message | PartialSum]], Aggregate],
        aggregation: Aggregation,
    ) -> tuple[Aggregate, dict[str, Arrays]]:
        work = {self.transport.names[sent.metadata.dst_node_id]: sent for sent in messages}
        number, members = aggregation.this.number, self.state.sites
        update = MaskedUpdate(aggregation.algorithm, aggregation.layout, self._most_steps())

        def lost_state(one: MaskedSum) -> bool:
            return any(f.code == "state-lost" and members[n].state for n, f in one.failures.items())

        self._save_members()
        wanted = [
            Wanted(UPDATE, list(work), lambda s: update.sections([members[n].examples for n in s])),
            *(
                self._want(q, [s for s in self.roster.consenting(type(q)) if s in work])
                for q in queries
            ),
        ]
        total, *riders = self.adder.add(
            work, wanted, quorum, lambda one: len(one.willing) >= quorum and not lost_state(one)
        )
        left_out = {name: failure for name, failure in total.failures.items() if name in work}
        if total.sums is None or total.layout is None:
            if lost_state(total):  # the caller resets every site's state, and begins again
                return aggregate_train([PartialSum(Sums(), {}, left_out)]), {}
            if not total.is_confirmed:
                needed = max(quorum, total.needed)
                check_quorum(f"Round {number}", "updates", len(total.willing), needed, left_out)
            raise QuorumLostError(f"Round {number} has no update, because {total.explain()}.")

        keeping, count = float(total.sums[KEEPS_STATE]), len(total.sites)
        if keeping not in (0, count):
            raise RunError("Under secure aggregation, all sites must keep state or none may.")
        accepted = {
            name: {EXAMPLES: members[name].examples, KEEPS_STATE: keeping / count}
            for name in total.sites
            if name in work
        }
        sums = update.to_sums(total.sums, total.layout, count)
        aggregate = aggregate_train([PartialSum(sums, accepted, left_out)])
        aggregate.outcome = replace(aggregate.outcome, mean_beta=float(total.sums[BETA]) / count)
        return aggregate, dict(self._read_riders(queries, riders, number))

    def end_round(self) -> None:
        journal, state = self.adder.journal, self.state
        journal.forget(Slot(run=state.experiment, round=state.round, question=UPDATE))
        journal.forget_before(state.round)

    def _read_riders(
        self, queries: list[Query], riders: list[MaskedSum], number: int
    ) -> Iterator[tuple[str, Arrays]]:
        for query, rider in zip(queries, riders, strict=True):
            try:
                if rider.sums is None and len(rider.willing) >= self.adder.identities.min_cohort:
                    yield query.name, self._ask(query, rider.willing, number).sums
                elif rider.asked:
                    yield query.name, self._read(query, rider).sums
            except UnansweredError as cause:
                self.note(f"Some rounds lack {query.wording}, because {cause}.")

    def _ask(self, query: Query, sites: Sequence[str], number: int) -> Total:
        if not sites:
            raise UnansweredError(self.explain_silence(query))
        encoded, work = encode_queries([query]), {}
        for site in sites:
            envelope = self.roster.envelope(site, number, encoded)
            content = RecordDict({ARRAYS: self.model.record, ENVELOPE: envelope})
            work[site] = Message(content, self.roster.nodes[site], ASK)
        quorum = self._quorum(len(sites))

        def is_acceptable(one: MaskedSum) -> bool:
            return len(sites) - len(one.failures) >= quorum

        (total,) = self.adder.add(work, [self._want(query, sites)], quorum, is_acceptable)
        if total.failures and (total.sums is not None or not is_acceptable(total)):
            self.report_failures(len(sites), total.failures)
        if total.sums is None and self.needs_quorum and total.lacks_only_absent:
            raise QuorumLostError(f"A question after training has no sum: {total.explain()}.")
        return self._read(query, total)

    def _want(self, query: Query, sites: Sequence[str]) -> Wanted:
        sections = (
            encoding.Section(name=name, shape=shape, kind="statistic")
            for name, shape in query.shapes(self.classes).items()
        )
        layout = encoding.Layout(sections=tuple(sections))
        return Wanted(QUERY + query.name, sites, lambda _: layout)

    def _read(self, query: Query, total: MaskedSum) -> Total:
        if total.sums is None:
            raise UnansweredError(total.explain())
        self.state.record_statistic(query.wording)
        try:
            query.check(total.sums, self.classes)
        except ValueError as error:
            raise UnansweredError("the sum is impossible, so some site's part is false") from error
        return Total(total.sums, total.sites)

    def _most_steps(self) -> float:
        training, rows = self.training, max(site.examples for site in self.state.sites.values())
        return training.epochs * math.ceil(rows / training.batch_size) / (1 - training.momentum)

    def _save_members(self) -> None:
        """A sum in the journal must meet the same sites and state again after a resume."""
        members = self.state.sites
        now: list[object] = [set(members), any(site.state for site in members.values())]
        if now != self._checkpointed:
            save_checkpoint(self.checkpoint_path, self.state)
            self._checkpointed = now

"""The run's sites, as a federation that can be asked about the server's current model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message

from nucfl.calibration.query import Query
from nucfl.core import Arrays, Federation, Observer, Request, Total, UnansweredError
from nucfl.data.schema.schema import Schema
from nucfl.errors import QuorumLostError, RunError, SitesError, list_reasons
from nucfl.protocol.answers import StatisticSum, Sum
from nucfl.protocol.faults import SUM_LOST, check_quorum, explain_failures, word_refusal
from nucfl.protocol.records import ARRAYS
from nucfl.runs.checkpoint import ServerState
from nucfl.server.aggregator import Aggregator
from nucfl.server.model import ServerModel
from nucfl.server.roster import Roster

_TOO_RARE = ("rare-class", "rare-values")


@dataclass
class SiteFederation(Federation):
    aggregator: Aggregator
    roster: Roster
    state: ServerState
    model: ServerModel | None = None  # None until the inputs' number is known
    round: int | None = None  # the one under way; otherwise requests belong to the last
    needs_quorum: bool = True  # a round's own evaluation does not
    floor: int = 1
    output: int | None = None
    notes: list[str] | None = None  # where those about one of several risks go

    def __post_init__(self) -> None:
        self.classes = len(self.schema.classes)

    @property
    def schema(self) -> Schema:
        assert self.state.data_schema is not None
        return self.state.data_schema

    def sum(self, request: Request, observe: Observer | None = None) -> Total:
        return self.ask(request, self.roster.consenting(type(request)), observe)

    def each(self, request: Request) -> Iterator[tuple[str, Arrays]]:
        answers: dict[str, Arrays] = {}
        self.sum(request, answers.__setitem__)
        return iter(answers.items())

    def ask(self, request: Request, sites: Sequence[str], observe: Observer | None = None) -> Total:
        """The sum over `sites`."""
        if not sites:
            raise UnansweredError(self.explain_silence(request))
        if isinstance(request, Query) and self.output is not None:
            request = request.model_copy(update={"output": self.output})
        content = {ARRAYS: self.model.record} if self.model else {}
        total = self._start_sum(request, sites, observe)
        quorum = min(len(sites), self.roster.quorum(len(sites))) if self.needs_quorum else 0
        quorum = len(sites) if request.has_one_cohort else quorum
        messages = self.roster.address(sites, self.round or self.state.round, request, content)
        self.aggregator.add_up(messages, [total], quorum)
        if failures := total.failures:
            # This shows only once the sites' names are merged, and waiting would not mend it.
            if rare := {s: f for s, f in failures.items() if f.code in _TOO_RARE}:
                by_site = {site: explain_failures({site: own}) for site, own in rare.items()}
                raise SitesError(explain_failures(rare), by_site)
            is_lost = any(own.code == SUM_LOST for own in failures.values())
            if is_lost and quorum:
                raise RunError(f"There is no sum of {request.wording}: {total.why_empty}.")
            if (valid := len(sites) - len(failures)) < quorum:
                step = f"The request for {request.wording}"
                check_quorum(step, "replies", valid, quorum, failures)
            if self.needs_quorum and total.awaits_sites:
                raise QuorumLostError(f"There is no sum of {request.wording}: {total.why_empty}.")
            self.note(f"Some sites did not send {request.wording}. {explain_failures(failures)}")
        if total.why_empty:  # a caller may go on, and take it that nobody consents
            self.note(f"Some results are missing, because {total.why_empty}.")
        return self._close_sum(total)

    def run_round(
        self, messages: Mapping[str, Message], first: Sum, queries: Sequence[Request], quorum: int
    ) -> dict[str, Total]:
        """Fill in `first`, and return by name the sums of the queries that share its messages."""
        sums, totals = [], {}
        for query in queries:
            sites = [site for site in self.roster.consenting(type(query)) if site in messages]
            sums.append(self._start_sum(query, sites))
        self.aggregator.add_up(messages, [first, *sums], quorum)
        for total in sums if len(first.counted) >= quorum and not first.must_restart else ():
            query = total.request
            if lacking := {s: f for s, f in total.failures.items() if s not in first.failures}:
                self.note(f"Some rounds' statistics lack some sites. {explain_failures(lacking)}")
            try:
                if total.why_empty and len(total.willing) >= self.aggregator.min_cohort:
                    totals[query.name] = self.ask(query, total.willing)
                elif total.counted or total.why_empty:
                    totals[query.name] = self._close_sum(total)
            except UnansweredError as cause:
                self.note(f"Some rounds lack {query.wording}, because {cause}.")
        return totals

    def explain_silence(self, request: Request) -> str:
        if request.split not in (None, "train", "test") and not self.roster.config.data.holdout:
            return "the sites hold no rows out (data.holdout is 0)"
        if reason := self.roster.disclose(type(request), "samples").withheld:
            return f"this run keeps {request.wording} at the sites, for their own models ({reason})"
        if self.roster.consenting(type(request)):
            key = "data.test" if request.split == "test" else "data.holdout"
            return f"no site has enough held-out rows to answer (see {key})"
        return f"no site consents to send {request.wording} (that takes share = {request.share})"

    def note(self, sentence: str) -> None:
        if self.notes is None:
            self.state.note(sentence)
        elif sentence not in self.notes:
            self.notes.append(sentence)

    def _start_sum(
        self, request: Request, sites: Sequence[str], observe: Observer | None = None
    ) -> StatisticSum:
        def see(site: str, answer: Arrays) -> None:
            self.state.record_statistic(request.wording)
            if observe:
                observe(site, answer)

        return StatisticSum(request, sites, self.classes, see)

    def _close_sum(self, total: StatisticSum) -> Total:
        request = total.request
        refused = {site: word_refusal(word) for site, word in total.withheld.items() if word}
        if not total.counted:
            cause = f"the sites withheld it. {list_reasons(refused)[:-1]}" if refused else ""
            raise UnansweredError(cause or total.why_empty or self.explain_silence(request))
        if refused:
            self.note(f"Some sites withheld {request.wording}. {list_reasons(refused)}")
        self.state.record_statistic(request.wording)  # a masked sum shows no single answer
        people = request.count_people(total.sums)
        if people is not None and round(people) < self.floor:
            cause = f"fewer than {self.floor} people are behind {request.wording}"
            self.note(f"Some results are missing, because {cause}.")
            raise UnansweredError(cause)
        return Total(total.sums, tuple(sorted(total.counted)))

"""The run's sites, as a federation that can be asked about the server's current model."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict

from nucfl.calibration.query import Query
from nucfl.core.request import Arrays, add_answers
from nucfl.protocol.answers import MessageFederation, read_answers
from nucfl.protocol.faults import Failure, check_quorum, explain_failures
from nucfl.protocol.messages import ASK, ENVELOPE, encode_queries
from nucfl.protocol.records import ARRAYS
from nucfl.runs.checkpoint import ServerState
from nucfl.server.model import ServerModel
from nucfl.server.outliers import HeldOutScores, compare_updates
from nucfl.server.roster import Roster
from nucfl.server.transport import Transport
from nucfl.strategies.aggregation import Aggregation
from nucfl.strategies.interface import Aggregate, PartialSum


@dataclass
class SiteFederation(MessageFederation):
    transport: Transport
    roster: Roster
    model: ServerModel
    state: ServerState
    needs_quorum: bool = True  # a round's own evaluation does not
    scores: HeldOutScores = field(default_factory=HeldOutScores)
    step_noise: Callable[[str], float] | None = None  # on a site's gradient, in a private run

    def __post_init__(self) -> None:
        self.classes = len(self.model.schema.classes)

    def exchange(self, query: Query) -> Iterator[tuple[str, Message]]:
        messages, queries = [], encode_queries([query])
        for site in self.roster.consenting(type(query)):
            envelope = self.roster.envelope(site, self.state.round, queries)
            content = RecordDict({ARRAYS: self.model.record, ENVELOPE: envelope})
            messages.append(Message(content, self.roster.nodes[site], ASK))
        quorum = self._quorum(len(messages))
        with closing(self.transport.exchange(messages, quorum)) as replies:
            for reply in replies:
                yield self.transport.names[reply.metadata.src_node_id], reply

    def each(self, query: Query) -> Iterator[tuple[str, Arrays]]:
        for site, answer in super().each(query):
            self.state.record_statistic(query.wording)
            self.scores.observe(site, answer)
            yield site, answer
        self.scores.compare(self.note)

    def collect(
        self,
        messages: Iterable[Message],
        quorum: int,
        queries: list[Query],
        aggregate_train: Callable[[Iterable[Message | PartialSum]], Aggregate],
        aggregation: Aggregation,
    ) -> tuple[Aggregate, dict[str, Arrays]]:
        """Send a round, and add up the updates and the answers that come with them."""
        answers: dict[str, dict[str, Arrays]] = {}

        def keep_answers(items: Iterable[Message | PartialSum]) -> Iterator[Message | PartialSum]:
            for item in items:
                for reply in item.answers if isinstance(item, PartialSum) else [item]:
                    name = self.transport.names[reply.metadata.src_node_id]
                    try:
                        if queries and reply.has_content():
                            answers[name] = read_answers(reply, queries, self.classes)
                    except ValueError as reason:
                        self.note(f"A round's statistics lack {name}: {reason}.")
                yield item

        with closing(self.transport.exchange_updates([*messages], quorum, aggregation)) as replies:
            aggregate = aggregate_train(keep_answers(replies))
        sums: dict[str, Arrays] = {}
        for site in sorted(answers.keys() & aggregate.outcome.accepted.keys()):
            sums |= {name: add_answers(sums.get(name), own) for name, own in answers[site].items()}
            for answer in answers[site].values():
                self.scores.observe(site, answer)
        for query in queries:
            if any(query.name in own for own in answers.values()):
                self.state.record_statistic(query.wording)
        self.scores.compare(self.note)
        accepted = aggregate.outcome.accepted
        for warning in compare_updates(accepted, self.step_noise):
            self.note(warning)
        return aggregate, sums

    def name_attempt(self, number: int) -> str:
        """The name under which the sites save their state of this round."""
        return f"{number}-{secrets.token_hex(4)}"

    def end_round(self) -> None:
        """Called once the round is in the checkpoint."""

    def report_failures(self, asked: int, failures: Mapping[str, Failure]) -> None:
        if (valid := asked - len(failures)) < (needed := self._quorum(asked)):
            check_quorum("A question after training", "replies", valid, needed, failures)
        self.note(f"Evaluation or calibration lacks some sites. {explain_failures(failures)}")

    def explain_silence(self, query: Query) -> str:
        if not query.suits(self.roster.config):
            return f"a private run keeps {query.wording} at the sites, for their own models"
        if self.roster.consenting(type(query)):
            return "no consenting site answered with held-out rows (see data.holdout)"
        return f"no site consents to send {query.wording} (that takes share = {query.share})"

    def note(self, sentence: str) -> None:
        self.state.note(sentence)

    def _quorum(self, asked: int) -> int:
        return min(asked, self.roster.quorum(asked)) if self.needs_quorum else 0

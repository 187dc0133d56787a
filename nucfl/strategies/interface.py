"""What a server tells one of our strategies about a round, and what it learns in return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord

from nucfl.protocol.faults import Failure
from nucfl.protocol.records import KEEPS_STATE, Arrays
from nucfl.strategies.algorithm import State, Sums, Vector


@dataclass(frozen=True)
class Setup:
    """The last argument of `configure_train`. Without one, a strategy keeps its own."""

    nodes: Mapping[str, int]  # every site that may be sampled, by name
    attempt: str
    examples: Mapping[str, int] = field(default_factory=dict)
    accepted: Mapping[str, str | None] = field(default_factory=dict)  # each site's state token
    state: State = field(default_factory=dict)
    previous_update: Arrays = field(default_factory=dict)
    penalty_factor: float = 1.0
    layers: Sequence[int] | None = None  # by default, each array is one
    envelope: Callable[[str], ConfigRecord] | None = None  # for a site's message


@dataclass(frozen=True)
class PartialSum:
    """Several sites' contributions, already added. It can stand among the replies of a round."""

    sums: Sums
    accepted: Mapping[str, Mapping[str, float]]  # each site's metrics, with at least its examples
    left_out: Mapping[str, Failure] = field(default_factory=dict)
    answers: Sequence[Message] = ()  # the sites' replies to the round's queries, without updates


@dataclass(frozen=True)
class Outcome:
    accepted: Mapping[str, Mapping[str, float]]  # the metrics of each site whose update counted
    left_out: Mapping[str, Failure]
    state: State
    mean_change: Vector | None = None
    previous_update: Arrays = field(default_factory=dict)
    mean_beta: float | None = None  # where each site's own is hidden

    def tokens(self, attempt: str) -> dict[str, str | None]:
        """The state that each accepted site is to start from next."""
        return {n: attempt if own.get(KEEPS_STATE) else None for n, own in self.accepted.items()}


class Aggregate(tuple[ArrayRecord | None, MetricRecord | None]):
    """What `aggregate_train` returns: Flower's pair, with the round's outcome beside it."""

    outcome: Outcome

    @classmethod
    def of(cls, arrays: ArrayRecord | None, metrics: MetricRecord | None, outcome: Outcome) -> Self:
        aggregate = cls((arrays, metrics))
        aggregate.outcome = outcome
        return aggregate

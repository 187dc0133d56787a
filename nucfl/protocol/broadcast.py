"""A round's training messages, as the records that they share and each site's own few fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from nucfl.protocol.messages import ENVELOPE, TRAIN, Assignment
from nucfl.protocol.records import ALGORITHM, ARRAYS, records_of


@dataclass(frozen=True)
class Turn:
    """One site's part in a round."""

    node: int
    assignment: Assignment
    digest: str = ""  # of the data that the site joined with
    start: ArrayRecord | None = None  # its model, unless all get the same


@dataclass(frozen=True)
class Broadcast(Mapping[str, Message]):
    """By site. Each is built when it is looked up, so a block of simulated sites needs none."""

    shared: RecordDict
    turns: Mapping[str, Turn]
    round: int

    def __getitem__(self, site: str) -> Message:
        turn, content = self.turns[site], self.shared.copy()
        content[ALGORITHM] = turn.assignment.to_record()
        if envelope := records_of(content, ConfigRecord).get(ENVELOPE):
            content[ENVELOPE] = envelope = envelope.copy()
            envelope["digest"] = turn.digest
        if turn.start is not None:
            content[ARRAYS] = turn.start
        return Message(content, turn.node, TRAIN, group_id=str(self.round))

    def __contains__(self, site: object) -> bool:
        return site in self.turns

    def __iter__(self) -> Iterator[str]:
        return iter(self.turns)

    def __len__(self) -> int:
        return len(self.turns)

    def among(self, sites: Sequence[str]) -> Self:
        return replace(self, turns={site: self.turns[site] for site in sites})

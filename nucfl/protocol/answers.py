"""How answers travel in a reply, and how the server adds them up."""

from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from nucfl.core import Answer, Arrays, Observer, Request
from nucfl.protocol.faults import Failure, failure_of, read_error
from nucfl.protocol.messages import ENVELOPE
from nucfl.protocol.records import METRICS, pack, size_of_arrays, size_of_values, to_record, unpack

_SUMS, _TEXT, _REFUSAL = "sums", "text", "refusal"


def encode_answers(answers: Mapping[str, Answer]) -> RecordDict:
    """By the request's name. Models and numbers go where Flower's own clients put them."""
    content, (fields, numbers) = RecordDict(), _list_values(answers)
    for answer in answers.values():
        content.update({k: to_record(own, answer.rounded) for k, own in answer.records.items()})
    if fields:
        content[ENVELOPE] = ConfigRecord({**fields})
    if numbers:
        content[METRICS] = MetricRecord({**numbers})
    return content


def size_of_answers(answers: Mapping[str, Answer]) -> int:
    """What `size_of` would give for their encoding, without making it."""
    sizes = (
        size_of_arrays(r, own.rounded) for own in answers.values() for r in own.records.values()
    )
    fields, numbers = _list_values(answers)
    return size_of_values(fields) + size_of_values(numbers) + sum(sizes)


def _list_values(answers: Mapping[str, Answer]) -> tuple[dict[str, str | bytes], dict[str, float]]:
    fields, numbers = dict[str, str | bytes](), dict[str, float]()
    for name, answer in answers.items():
        own = {_SUMS: answer.sums and pack(answer.sums), _TEXT: answer.text}
        for key, value in (*own.items(), (_REFUSAL, answer.refusal), *answer.details.items()):
            if isinstance(value, int | float):
                numbers[key] = value
            elif isinstance(value, str | bytes) and value:
                fields[f"{name}.{key}"] = value
    return fields, numbers


def read_answer(reply: Message, name: str) -> Answer:
    """All of one answer but its records and numbers. ValueError if the reply is unusable."""
    if reply.has_error():
        raise read_error(reply.error)
    record, start = reply.content.get(ENVELOPE), f"{name}."
    items = record.items() if isinstance(record, ConfigRecord) else ()
    fields = {key.removeprefix(start): value for key, value in items if key.startswith(start)}
    return Answer(
        sums=unpack(fields.pop(_SUMS)) if _SUMS in fields else {},
        text=str(fields.pop(_TEXT, "")),
        refusal=str(fields.pop(_REFUSAL, "")),
        details={key: str(value) for key, value in fields.items()},
    )


class Sum:
    """The server's half of one request: the answers so far, and what became of each site.

    An `Aggregator` fills it.
    """

    def __init__(self, request: Request, asked: Sequence[str]) -> None:
        self.request, self.asked = request, list(asked)
        self.counted: list[str] = []
        self.failures: dict[str, Failure] = {}
        self.withheld: dict[str, str] = {}  # with the site's word for the reason, if it gave one
        # An aggregator that could not add the answers it had says why here, as a clause.
        self.why_empty = ""
        self.awaits_sites = False  # there would be a total if the silent sites came back

    @property
    def willing(self) -> list[str]:
        return [s for s in self.asked if s not in self.failures and s not in self.withheld]

    @property
    def must_restart(self) -> bool:
        """Whether the caller will ask again whatever the total is, so none should be opened."""
        return False

    def take(self, site: str, reply: Message | Answer) -> None:
        """Count a site's reply, or record why not. Sites in a block give bare answers."""
        try:
            self.add(site, reply)
        except ValueError as error:
            self.failures[site] = failure_of(error)

    def add(self, site: str, reply: Message | Answer) -> None:
        raise NotImplementedError


class StatisticSum(Sum):
    def __init__(
        self, request: Request, asked: Sequence[str], classes: int, observe: Observer | None = None
    ) -> None:
        super().__init__(request, asked)
        self.classes, self._observe = classes, observe
        self.sums: Arrays = {}

    def add(self, site: str, reply: Message | Answer) -> None:
        answer = reply if isinstance(reply, Answer) else read_answer(reply, self.request.name)
        if not answer.sums:
            self.withheld[site] = answer.refusal
            return
        sums = {name: np.asarray(array) for name, array in answer.sums.items()}
        self.request.check(sums, self.classes)
        self.sums = self.request.add(self.sums, sums)
        self.counted.append(site)
        if self._observe:
            self._observe(site, sums)

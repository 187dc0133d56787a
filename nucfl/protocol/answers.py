"""Answers to queries, in a reply, and a federation that collects them by message."""

from collections.abc import Iterable, Iterator, Mapping

from flwr.app import Message

from nucfl.calibration.query import Query
from nucfl.core.request import Arrays, Federation, add_prefix, select_prefix
from nucfl.protocol.faults import Failure, failure_of, read_error
from nucfl.protocol.messages import read_field
from nucfl.protocol.records import pack, unpack


def pack_answers(answers: Mapping[str, Arrays]) -> bytes:
    return pack({k: v for name, own in answers.items() for k, v in add_prefix(name, own).items()})


def read_answers(reply: Message, queries: Iterable[Query], classes: int) -> dict[str, Arrays]:
    """By the query's name; one that the site withheld is absent. ValueError if one is unusable."""
    if reply.has_error():
        raise read_error(reply.error)
    arrays, answers = unpack(read_field(reply, "answers")), {}
    for query in queries:
        if answer := select_prefix(query.name, arrays):
            query.check(answer, classes)
            answers[query.name] = answer
    return answers


class MessageFederation(Federation):
    def exchange(self, query: Query) -> Iterator[tuple[str, Message]]:
        """Each asked site's name and reply. Silence is an error reply."""
        raise NotImplementedError

    def report_failures(self, asked: int, failures: Mapping[str, Failure]) -> None:
        """Called after an exchange in which some sites failed."""
        raise NotImplementedError

    def each(self, query: Query) -> Iterator[tuple[str, Arrays]]:
        asked, failures = 0, {}
        for site, reply in self.exchange(query):
            asked += 1
            try:
                answers = read_answers(reply, [query], self.classes)
            except ValueError as error:
                failures[site] = failure_of(error)
                continue
            if answers:
                yield site, answers[query.name]
        if failures:
            self.report_failures(asked, failures)

"""What a site can have to send, as a value, as a message's content and in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, MetricRecord, RecordDict

from nucfl.calibration.query import Query
from nucfl.core.request import Arrays
from nucfl.protocol import records
from nucfl.protocol.answers import pack_answers
from nucfl.protocol.masking import Replies
from nucfl.protocol.messages import ENVELOPE, Description
from nucfl.protocol.records import records_of, to_record
from nucfl.strategies.contribution import Contribution

_METRIC_WORDS = {records.EXAMPLES: "row count", records.EFFECTIVE_STEPS: "steps"}
_METRIC_WORDS[records.KEEPS_STATE] = "whether it keeps state"


@dataclass(frozen=True)
class Answer:
    query: Query
    sums: Arrays | None = None
    withheld: str = ""  # the reason, for the site's own log


@dataclass(frozen=True)
class Reply:
    """All that a site can have to send, other than an error."""

    description: Description | None = None
    contribution: Contribution | None = None  # of an additive algorithm
    update: Mapping[str, Arrays] = field(default_factory=dict)  # of any other, by record
    metrics: Mapping[str, float] = field(default_factory=dict)
    answers: Sequence[Answer] = ()
    own_model: str | None = None  # as JSON; only a simulated site lets it out
    masked: Replies | None = None  # if it is there, nothing else is sent


def encode_reply(reply: Reply) -> RecordDict:
    if reply.masked:
        return reply.masked.to_records()
    content = RecordDict({name: to_record(arrays) for name, arrays in reply.update.items()})
    if reply.contribution:
        content[records.CONTRIBUTION] = to_record(reply.contribution.arrays)
    if reply.metrics:
        content[records.METRICS] = MetricRecord({**reply.metrics})
    if reply.description:
        content[ENVELOPE] = ConfigRecord({"description": reply.description.to_json()})
    elif reply.own_model:
        content[ENVELOPE] = ConfigRecord({"own_model": reply.own_model})
    elif reply.answers:
        answers = {answer.query.name: answer.sums for answer in reply.answers if answer.sums}
        content[ENVELOPE] = ConfigRecord({"answers": pack_answers(answers)})
    return content


def list_content(content: RecordDict, reply: Reply, is_noised: bool) -> str:
    """In words. It is read back from the encoded message, so that the two cannot differ."""
    if reply.masked:
        return reply.masked.describe({a.query.name: a.query.wording for a in reply.answers})
    items, noised = [], ", noised" if is_noised else ""
    for name, record in content.items():
        if name in (records.CONTRIBUTION, records.ARRAYS):
            items.append(f"a model update{noised}")
        elif name in records_of(content, MetricRecord):
            items.append(", ".join(_METRIC_WORDS.get(key, key) for key in record))
        elif name != ENVELOPE:
            items.append(name)
        elif "description" in record:
            moments = reply.description.data_schema.moments if reply.description else []
            scaling = " scaling sums," if any(m.count or m.withheld for m in moments) else ""
            what = "declared schema, a keyed hash" if is_noised else f"schema,{scaling} hashes"
            items.append(f"the {what} of the data, the row count and the policy")
            if reply.description and reply.description.subgroups:
                items.append("the names of its subgroups")
        else:
            sent = {key.partition("/")[0] for key in records.unpack(record["answers"])}
            queries = [answer.query for answer in reply.answers if answer.query.name in sent]
            items += [query.wording + noised for query in queries]
    return "; ".join(items) or "nothing"

"""How secure aggregation's steps travel. Several sums may share each message.

Step 2 rides on the ordinary message that asks for the work. The other steps have their own.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from nucfl.privacy.masking.context import Slot
from nucfl.privacy.masking.encoding import Vector
from nucfl.privacy.masking.values import REASONS, Reason, Value, frame_list
from nucfl.protocol.messages import ENVELOPE, Assignment, Instruction
from nucfl.protocol.records import ALGORITHM, FROZEN, from_record, records_of, to_record

MASKING, VECTORS = "nucfl-masking", "nucfl-masked"
Step = Literal["advertise", "share", "mask", "confirm", "unmask"]
# The labels of sums. A query's is its name after QUERY.
UPDATE, SCALING, QUERY = "update", "scaling", "query."
_STEP_WORDS: dict[Step, str] = {
    "advertise": "public keys for the masks of",
    "share": "sealed shares for the masks of",
    "mask": "under masks:",
    "confirm": "its signature on the cohort of",
    "unmask": "the shares that open the cohort's sum of",
}


class Requests(Value):
    step: Step
    round: int
    by_label: dict[str, str]  # each as JSON

    def to_record(self) -> ConfigRecord:
        return ConfigRecord({"requests": self.to_bytes()})

    @classmethod
    def read(cls, message: Message) -> Self:
        return cls.model_validate_json(_read_bytes(message, "requests"))


class Refusal(Value):
    """A site leaves one sum's cohort. It never sends zeros in place of what it withholds."""

    reason: Reason | Literal["withheld"]
    min_cohort: int | None = None  # its own, if the cohort was too small


class _Parts(Value):
    step: Step
    values: dict[str, str]
    refusals: dict[str, Refusal]


@dataclass(frozen=True)
class Replies:
    """By label: a step's reply as JSON, a masked vector, or a refusal."""

    step: Step
    values: dict[str, str] = field(default_factory=dict)
    vectors: dict[str, Vector] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)

    def to_records(self) -> RecordDict:
        parts = _Parts(step=self.step, values=self.values, refusals=self.refusals)
        content = RecordDict({MASKING: ConfigRecord({"replies": parts.to_bytes()})})
        if self.vectors:
            content[VECTORS] = to_record(self.vectors)
        return content

    @classmethod
    def read(cls, reply: Message) -> Self:
        """ValueError if it is malformed."""
        parts = _Parts.from_bytes(_read_bytes(reply, "replies"))
        vectors = records_of(reply.content, ArrayRecord).get(VECTORS)
        return cls(parts.step, parts.values, from_record(vectors or ArrayRecord()), parts.refusals)

    def describe(self, queries: Mapping[str, str]) -> str:
        """For the site's log. `queries` has the wording of each, by its name."""
        words = {UPDATE: "a model update", SCALING: "the scaling sums"}
        words |= {QUERY + name: wording for name, wording in queries.items()}
        sent = ", ".join(words.get(label, label) for label in (*self.values, *self.vectors))
        items = [f"{_STEP_WORDS[self.step]} {sent}"] if sent else []
        for label, refusal in self.refusals.items():
            cause = "" if refusal.reason == "withheld" else f", because {REASONS[refusal.reason]}"
            items.append(f"word that it leaves the sum of {words.get(label, label)}{cause}")
        return "; ".join(items)


def hash_request(message: Message) -> bytes:
    """Of all that a site works from, less what is rightly its own.

    That is its data's hash, its place in the round and the name of its saved state. The frozen
    tensors are left out too, because the plan holds their hash.
    """
    digest = hashlib.sha256(frame_list(message.metadata.message_type))
    for name, record in sorted(message.content.items()):
        if name in (MASKING, FROZEN):
            continue
        fields: Mapping[str, object] = record
        if name == ENVELOPE:
            fields = {key: value for key, value in record.items() if key != "digest"}
        elif name == ALGORITHM:
            fields = Assignment.read(message).model_dump(exclude={"slot", "accepted"})
        digest.update(frame_list(name, type(record).__name__, len(fields)))
        # Arrays are flattened in their order, so that order is part of the model.
        for key in fields if isinstance(record, ArrayRecord) else sorted(fields):
            value = fields[key]
            content = value.data if isinstance(value, Array) else repr(value).encode()
            digest.update(frame_list(key, len(content)))
            digest.update(content)
    return digest.digest()


def name_slot(instruction: Instruction, label: str, request: bytes) -> Slot:
    """A round has one update, but may ask a query with several parameters or models."""
    question = f"{label} {request.hex()}" if label.startswith(QUERY) else label
    return Slot(run=instruction.plan.experiment, round=instruction.round, question=question)


def _read_bytes(message: Message, key: str) -> bytes:
    value = records_of(message.content, ConfigRecord).get(MASKING, ConfigRecord()).get(key)
    if not isinstance(value, bytes):
        raise ValueError("it is not a step of secure aggregation")
    return value

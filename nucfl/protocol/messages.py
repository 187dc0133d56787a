"""The three messages: describe your data, train, and answer questions."""

from functools import lru_cache
from typing import Annotated, Self

from flwr.app import ConfigRecord, Message, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from nucfl.config.data import Reading, Share
from nucfl.config.sections import Calibration, StrategyChoice, Training
from nucfl.data.schema import Schema
from nucfl.errors import shareable
from nucfl.protocol.questions import Question
from nucfl.protocol.records import Arrays, pack, unpack

VERSION = 1
DESCRIBE, TRAIN, ASK = "query.describe", "train", "query.ask"
ENVELOPE = "nucfl"
# Error codes of ours, clear of Flower's.
SITE_FAILED, BAD_INPUT, STATE_LOST, NO_REPLY = 100, 101, 102, 103

# These become file names on a site's disk.
ExperimentId = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{1,32}$")]


class Typed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Split(Typed):
    """How a site reads and divides its rows."""

    seed: int
    reading: Reading
    holdout: float = Field(ge=0, lt=1)
    test: float = Field(ge=0, lt=1)


class Plan(Typed):
    """All that stays the same through a run. Every message holds it, so a site can restart."""

    experiment: ExperimentId
    split: Split
    data_schema: Schema | None  # None until the sites have agreed on one
    model: str
    training: Training
    strategy: StrategyChoice
    calibration: Calibration
    augment: bool
    bins: int = Field(ge=1, le=1000)
    reserve: bool  # keep half of the holdout for the promises alone

    @property
    def agreed(self) -> Schema:
        if self.data_schema is None:
            raise shareable("The server sent work before the sites had agreed on a schema.")
        return self.data_schema


class Orders(Typed):
    """What differs from message to message."""

    round: int = 0
    questions: list[Question] = Field(default_factory=list)
    state_in: Token | None = None  # the state of the site's last accepted round
    state_out: Token | None = None  # names this attempt at the round
    pressure: float = 1.0  # global DCA's factor on the penalty


class Description(Typed):
    data_schema: Schema
    examples: int = Field(ge=1, le=10**12)
    share: Share
    digest: str = Field(max_length=64)  # of its rows and the experiment, to notice a change

    def content(self) -> RecordDict:
        return RecordDict({ENVELOPE: ConfigRecord({"description": self.model_dump_json()})})

    @classmethod
    def read(cls, reply: Message) -> Self:
        return cls.model_validate_json(str(field(reply, "description")))


def envelope(plan_json: str, orders: Orders, given: Arrays | None = None) -> ConfigRecord:
    record = ConfigRecord({"version": VERSION, "plan": plan_json})
    record["orders"] = orders.model_dump_json()
    if given:
        record["given"] = pack(given)
    return record


def field(message: Message, name: str) -> object:
    record = message.content.get(ENVELOPE)
    return record.get(name) if isinstance(record, ConfigRecord) else None


def read_plan(message: Message) -> Plan:
    if field(message, "version") != VERSION:
        raise shareable("The server and this site run different protocols. Install one nucfl.")
    return _parse_plan(str(field(message, "plan")))


def read_orders(message: Message) -> Orders:
    return Orders.model_validate_json(str(field(message, "orders")))


def read_given(message: Message) -> Arrays:
    """The arrays that a question comes with, such as a fitted calibrator."""
    return unpack(packed) if (packed := field(message, "given")) else {}


@lru_cache(maxsize=2)
def _parse_plan(text: str) -> Plan:
    return Plan.model_validate_json(text)

"""What a server sends to a site, and how a site describes its data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

from flwr.app import ConfigRecord, Message
from pydantic import Field, ValidationError

from nucfl.calibration.query import Query
from nucfl.config.data import Share
from nucfl.config.sections import Config
from nucfl.config.settings import Model, Settings
from nucfl.data.schema.schema import Schema
from nucfl.errors import Fault, InputError
from nucfl.protocol.records import ALGORITHM

VERSION = 2
DESCRIBE, TRAIN, ASK, MASK = "query.describe", "train", "query.ask", "query.mask"
DELIVER = "query.deliver"
MESSAGE_TYPES = DESCRIBE, TRAIN, ASK, MASK, DELIVER
ENVELOPE = "nucfl"
_QUERY = "query."
# Sites have no use for these keys, and some are paths on the server.
_SERVER_ONLY: dict[str, Any] = {
    "data": {"source", "sites", "test_source", "emnist_split", "clients", "partition", "alpha"}
    | {"share"},
    "strategy": {"fraction", "timeout", "min_clients"},
    "posthoc": True,
    "evaluation": {"bins", "every"},
}

# These become file names on a site's disk.
ExperimentId = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}(-[0-9a-f]{1,32})?$")]


class Wire(Settings):
    """Defaults are left out, so an older nucfl only meets the additions that a run uses."""

    def to_json(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class Plan(Wire):
    """All that stays the same through a run. Every message holds it, so a site can restart."""

    experiment: ExperimentId
    settings: dict[str, Any]
    data_schema: Schema | None = None  # None until the sites have agreed on one
    # Of the model's frozen tensors. None in a run that sends them every round, as buffers.
    frozen_hash: str | None = None
    backbone_hash: str | None = None  # of the files of model.backbone

    @staticmethod
    def settings_of(config: Config) -> dict[str, Any]:
        values = config.model_dump(mode="json", exclude=_SERVER_ONLY, exclude_defaults=True)
        return {section: keys for section, keys in values.items() if keys != {}}

    @cached_property
    def config(self) -> Config:
        return _parse(Config, self.settings)

    @property
    def agreed(self) -> Schema:
        if self.data_schema is None:
            raise InputError("The server sent work before the sites had agreed on a schema.")
        return self.data_schema


@dataclass(frozen=True)
class Instruction:
    """The envelope of every message that nucfl's own server sends."""

    plan_json: str = ""
    round: int = 0
    queries: Mapping[str, str] | None = None  # their parameters as JSON, by name
    digest: str = ""  # of the data that the site joined with

    def to_record(self) -> ConfigRecord:
        record = _shared_fields(self.plan_json, self.round, *(self.queries or {}).items()).copy()
        record["digest"] = self.digest
        return record

    @classmethod
    def read(cls, message: Message) -> Self:
        if read_field(message, "version") != VERSION:
            raise outdated("its protocol")
        fields = {key: str(value) for key, value in message.content[ENVELOPE].items()}
        queries = {k.removeprefix(_QUERY): v for k, v in fields.items() if k.startswith(_QUERY)}
        return cls(fields["plan"], int(fields["round"]), queries, fields["digest"])

    @property
    def plan(self) -> Plan:
        plan: Plan = _parse_json(Plan, self.plan_json)
        return plan

    def parse_queries(self, known: Mapping[str, type[Query]]) -> list[Query]:
        queries = self.queries or {}
        if queries.keys() - known.keys():
            raise outdated("a statistic that it asks for")
        return [_parse_json(known[name], text) for name, text in queries.items()]


@lru_cache(maxsize=1)  # Flower checks each field as it is set, and a round has many sites
def _shared_fields(plan_json: str, round_number: int, *queries: tuple[str, str]) -> ConfigRecord:
    asked = {_QUERY + name: text for name, text in queries}
    return ConfigRecord({"version": VERSION, "plan": plan_json, "round": round_number, **asked})


def encode_queries(queries: Iterable[Query]) -> dict[str, str]:
    return {query.name: query.model_dump_json(exclude_defaults=True) for query in queries}


class Assignment(Wire):
    """What a strategy tells one site about its round."""

    algorithm: str
    settings: str
    slot: int  # the site's place among those sampled
    mean_examples: float  # 0 while the sites' sizes are unknown
    attempt: Token  # the name under which to save the algorithm's state
    accepted: Token | None = None  # the state to start from

    def to_record(self) -> ConfigRecord:
        return ConfigRecord({"assignment": self.to_json()})

    @classmethod
    def read(cls, message: Message) -> Self:
        if ALGORITHM not in message.content:
            raise InputError("This message did not come from one of nucfl's strategies.")
        assignment: Self = _parse_json(cls, str(message.content[ALGORITHM]["assignment"]))
        return assignment


class Description(Wire):
    data_schema: Schema
    examples: int = Field(ge=1, le=10**12)
    share: Share
    digest: str = Field(max_length=64)  # of its rows and the experiment, to notice a change
    rows_hash: str = Field(default="", max_length=64)  # to notice a copy of another site's file
    # The levels of each column of evaluation.subgroups.
    subgroups: dict[str, Annotated[list[str], Field(max_length=100)]] = Field(default_factory=dict)


def read_field(message: Message, name: str) -> object:
    record = message.content.get(ENVELOPE)
    return record.get(name) if isinstance(record, ConfigRecord) else None


def outdated(what: str, key: str | None = None) -> InputError:
    return InputError(
        f"The server runs another nucfl, and this one does not know {what}. Update nucfl at this "
        "site, to the server's version.",
        public=Fault("update-nucfl", key),
    )


def _parse(kind: type[Model], value: str | dict[str, Any]) -> Model:
    """The server checked what it sent, so a value that fails here is from another version."""
    try:
        if isinstance(value, str):
            return kind.model_validate_json(value)
        return kind.model_validate(value)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise outdated(key or "these settings", key or None) from error


# The simulated sites of a process all get the same plan and queries.
_parse_json: Callable[[Any, str], Any] = lru_cache(maxsize=8)(_parse)

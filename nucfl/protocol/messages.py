"""What a server sends to a site."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

from flwr.app import ConfigRecord, Message
from pydantic import Field, ValidationError

from nucfl import __version__
from nucfl.config.sections import AUTO, AUTO_CHOICES, Config
from nucfl.config.settings import Model, Settings
from nucfl.config.values import check_values
from nucfl.core import Request
from nucfl.data.schema.schema import Schema
from nucfl.errors import Fault, InputError
from nucfl.models.given import Given
from nucfl.protocol.faults import UNNAMED_VERSION
from nucfl.protocol.records import ALGORITHM

VERSION = 3
# Flower's message types. A run begins with DESCRIBE in every version of the protocol, so that
# a server and a site can always tell each other that their versions differ.
DESCRIBE, ASK, TRAIN = "query.describe", "query.ask", "train"
ENVELOPE = "nucfl"
# Among so many training sites, what is rare at each is usually common in their sum.
MANY_SITES = 10
SMALLEST_SUM = MANY_SITES // 2 + 1  # of the updates of so many sites, by default
_REQUEST = "request."

# These become file names on a site's disk.
ExperimentId = Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}(-[0-9a-f]{1,32})?$")]


class Plan(Settings):
    """All that stays the same through a run. Every message holds it, so a site can restart."""

    experiment: ExperimentId
    settings: dict[str, Any]
    sites: tuple[str, ...] = ()  # all that the run may have. A simulation of many leaves them out
    # By site: the names of the columns that the server's copy of the study maps for it.
    mapped: dict[str, list[str]] = Field(default_factory=dict)
    data_schema: Schema | None = None  # None until the sites have agreed on one
    architecture: str | None = None  # what model.name came to, if that is auto
    given: Given | None = None  # of model.name = "given"
    # Of the model's frozen tensors. None in a run that sends them every round, as buffers.
    frozen_hash: str | None = None
    backbone_hash: str | None = None  # of the files of model.backbone

    @cached_property
    def config(self) -> Config:
        check_values(self.settings, "The server's study")
        return _parse(Config, self.settings)

    @property
    def model(self) -> str:
        """The name of the model to build. Only the config, which is approved, can name code."""
        if bool(self.given) == self.config.trains:
            raise outdated("the model that the server has given")
        if (name := self.config.model.architecture or self.config.model.name) != AUTO:
            return name
        if self.architecture not in AUTO_CHOICES:
            raise outdated("the model that the server has chosen")
        return self.architecture

    @property
    def has_few_sites(self) -> bool:
        return self._training_sites < MANY_SITES

    @property
    def has_small_sums(self) -> bool:
        """Whether a round may go on with a few sites, however many are listed."""
        strategy = self.config.strategy
        sampled = self._training_sites * strategy.fraction if self.sites else MANY_SITES
        return (strategy.min_clients or int(sampled + 0.5) // 2 + 1) < SMALLEST_SUM

    @cached_property
    def _training_sites(self) -> int:
        return sum(not self.config.evaluation.is_external(site) for site in self.sites)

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
    requests: Mapping[str, str] = field(default_factory=dict)  # their parameters as JSON, by name
    digest: str = ""  # of the data that the site joined with
    step: str = ""  # an aggregator's own JSON. A record of its own would cost a round trip

    def to_record(self) -> ConfigRecord:
        record = _shared_fields(self.plan_json, self.round, *self.requests.items()).copy()
        record["digest"], record["step"] = self.digest, self.step
        return record

    @classmethod
    def read(cls, message: Message) -> Self:
        if read_field(message, "version") != VERSION:
            theirs = read_field(message, "release") or UNNAMED_VERSION
            raise outdated(f"the protocol of the server's nucfl {theirs}")
        fields = {key: str(value) for key, value in message.content[ENVELOPE].items()}
        asked = {k.removeprefix(_REQUEST): v for k, v in fields.items() if k.startswith(_REQUEST)}
        return cls(fields["plan"], int(fields["round"]), asked, fields["digest"], fields["step"])

    @property
    def plan(self) -> Plan:
        plan: Plan = _parse_json(Plan, self.plan_json)
        return plan

    def parse_requests(self, known: Mapping[str, type[Request]]) -> list[Request]:
        if self.requests.keys() - known.keys():
            raise outdated("a request that the server makes")
        return [_parse_json(known[name], text) for name, text in self.requests.items()]


@lru_cache(maxsize=1)  # Flower checks each field as it is set, and a round has many sites
def _shared_fields(plan_json: str, round_number: int, *requests: tuple[str, str]) -> ConfigRecord:
    fields = {"plan": plan_json} | {_REQUEST + name: text for name, text in requests}
    return ConfigRecord(
        {"version": VERSION, "release": __version__, "round": round_number, **fields}
    )


def encode_requests(requests: Iterable[Request]) -> dict[str, str]:
    return {request.name: request.model_dump_json() for request in requests}


class Assignment(Settings):
    """What a strategy tells one site about its round."""

    algorithm: str
    settings: str
    slot: int  # the site's place among those sampled
    mean_examples: float  # 0 while the sites' sizes are unknown
    attempt: Token  # the name under which to save the algorithm's state
    accepted: Token | None = None  # the state to start from

    def to_record(self) -> ConfigRecord:
        return ConfigRecord({"assignment": self.model_dump_json()})

    @classmethod
    def read(cls, message: Message) -> Self:
        if ALGORITHM not in message.content:
            raise InputError("This message did not come from one of nucfl's strategies.")
        assignment: Self = _parse_json(cls, str(message.content[ALGORITHM]["assignment"]))
        return assignment


def read_field(message: Message, name: str) -> object:
    record = message.content.get(ENVELOPE)
    return record.get(name) if isinstance(record, ConfigRecord) else None


def outdated(what: str, key: str | None = None) -> InputError:
    return InputError(
        f"This site runs nucfl {__version__}, which does not know {what}. Install the same "
        "version of nucfl on the server and at every site.",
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
        raise outdated(f"the server's {key or 'settings'}", key or None) from error


# The simulated sites of a process all get the same plan and requests.
_parse_json: Callable[[Any, str], Any] = lru_cache(maxsize=16)(_parse)

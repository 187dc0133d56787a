"""One validated description of an experiment. docs/configuration.md explains each key."""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from nucfl.errors import suggestion
from nucfl.settings import Settings

Share = Literal["none", "statistics", "samples"]
SHARES: tuple[Share, ...] = get_args(Share)
SIMILARITIES = ("cosine", "linear-cka", "rbf-cka")
BUILT_IN_DATA = ("digits", "mnist", "fashion-mnist", "emnist", "cifar10", "cifar100")
BUILT_IN_MODELS = ("mlp", "cnn", "alexnet", "resnet34")  # named here, to check without torch
DEFAULT_CLIENTS = 10
SITE_SOURCES = ("federated", "donated")
POOLED_METHODS = ("vector", "matrix", "isotonic", "bbq")


def as_list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


Names = Annotated[list[str], BeforeValidator(as_list)]


class Reading(Settings):
    """How a site reads its files."""

    label: str = "label"
    columns: Names = Field(default_factory=list)
    ignore: Names = Field(default_factory=list)
    categorical: Names = Field(default_factory=list)
    numeric: Names = Field(default_factory=list)
    missing: Names = Field(default_factory=list)
    label_map: dict[str, str] = Field(default_factory=dict)
    site_column: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    image_size: int | None = Field(default=None, ge=1, le=1024)
    limit: int | None = Field(default=None, ge=1)


class Data(Reading):
    source: str = "digits"
    sites: Names = Field(default_factory=list)
    test_source: str | None = None
    emnist_split: Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"] = (
        "balanced"
    )
    clients: int | None = Field(default=None, ge=1)
    partition: Literal["iid", "dirichlet", "natural"] = "dirichlet"
    alpha: float = Field(default=0.5, gt=0)
    holdout: float = Field(default=0.1, ge=0, lt=1)
    test: float = Field(default=0.2, ge=0, lt=1)
    share: Share | dict[str, Share] = "statistics"
    augment: bool = False

    @field_validator("share", mode="before")
    @classmethod
    def _known_policy(cls, value: object) -> object:
        for policy in value.values() if isinstance(value, dict) else [value]:
            if policy not in SHARES:
                raise ValueError(f"data.share is none, statistics or samples, not {policy!r}")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.holdout + self.test >= 1:
            raise ValueError("data.holdout + data.test must be under 1, to leave rows to train on")
        if self.sites and self.source != "digits":
            raise ValueError("data.source and data.sites are both set; keep one")
        if self.site_column and self.sites:
            raise ValueError("data.site_column splits one data.source, so remove it or data.sites")
        if (
            self.site_column
            and "partition" in self.model_fields_set
            and self.partition != "natural"
        ):
            raise ValueError('data.site_column needs data.partition = "natural", or none')
        return self

    def reading(self) -> Reading:
        return Reading(**self.model_dump(include=set(Reading.model_fields)))


class ModelChoice(Settings):
    name: str = "mlp"


class Training(Settings):
    epochs: int = Field(default=5, ge=1)
    batch_size: int = Field(default=64, ge=1)
    lr: float = Field(default=0.01, gt=0, le=1e30)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=1e-4, ge=0, le=1e30)
    device: str = "auto"
    mixed_precision: bool = False

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
            raise ValueError("it should be auto, cpu, mps, cuda or cuda:N")
        return name


class MethodChoice(Settings):
    """A section whose other keys belong to the chosen method, which declares and checks them."""

    model_config = ConfigDict(extra="allow")

    @property
    def own_settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class StrategyChoice(MethodChoice):
    name: str = "fedavg"
    fraction: float = Field(default=1.0, gt=0, le=1)
    timeout: float = Field(default=600.0, gt=0)
    min_clients: int | None = Field(default=None, ge=1)


class Calibration(MethodChoice):
    loss: str = "dca"
    weight: float | str = "linear-cka"
    scale: float = Field(default=1.0, ge=0)
    reverse: bool = False

    @field_validator("weight", mode="before")
    @classmethod
    def _similarity_or_number(cls, value: object) -> object:
        if isinstance(value, str) and value not in SIMILARITIES:
            raise ValueError(
                f"it should be a number or a similarity. {suggestion(value, SIMILARITIES)}"
            )
        if not isinstance(value, str) and not (
            isinstance(value, int | float) and 0 <= value < math.inf
        ):
            raise ValueError("a constant weight should be a number from 0 up")
        return value

    @model_validator(mode="after")
    def _reversible(self) -> Self:
        if self.reverse and not isinstance(self.weight, str):
            raise ValueError("calibration.reverse needs a similarity as calibration.weight")
        return self


class Posthoc(Settings):
    method: Literal[
        "none",
        "temperature",
        "fedcal",
        "fedcal-temperature",
        "vector",
        "matrix",
        "histogram",
        "isotonic",
        "bbq",
    ] = "temperature"
    source: str = "federated"
    rounds: int = Field(default=20, ge=1)

    @model_validator(mode="after")
    def _source_suits_method(self) -> Self:
        if self.method in POOLED_METHODS and self.source in SITE_SOURCES:
            raise ValueError(
                f"posthoc.method = {self.method!r} needs pooled rows: "
                "set posthoc.source to a holdout file on the server"
            )
        if self.method == "histogram" and self.source == "donated":
            raise ValueError("histogram binning takes posthoc.source = 'federated' or a file")
        if self.method.startswith("fedcal") and self.source != "federated":
            raise ValueError("FedCal trains at the sites: set posthoc.source = 'federated'")
        return self


class Evaluation(Settings):
    bins: int = Field(default=20, ge=1, le=1000)
    every: int = Field(default=1, ge=0)


class Decision(Settings):
    max_error: float | None = Field(default=None, gt=0, lt=1)
    coverage: float | None = Field(default=None, gt=0, lt=1)

    @property
    def wanted(self) -> bool:
        return self.max_error is not None or self.coverage is not None


class Config(Settings):
    seed: int = Field(default=0, ge=0, lt=2**63)
    rounds: int = Field(default=30, ge=1)
    data: Data = Field(default_factory=Data)
    model: ModelChoice = Field(default_factory=ModelChoice)
    training: Training = Field(default_factory=Training)
    strategy: StrategyChoice = Field(default_factory=StrategyChoice)
    calibration: Calibration = Field(default_factory=Calibration)
    posthoc: Posthoc = Field(default_factory=Posthoc)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    decision: Decision = Field(default_factory=Decision)

    @model_validator(mode="after")
    def _holdout_where_needed(self) -> Self:
        if self.data.holdout == 0 and self.calibration.loss == "global-dca":
            raise ValueError("global-dca steers by the sites' holdouts: set data.holdout above 0")
        if self.data.holdout == 0 and self.decision.wanted:
            raise ValueError("[decision] rests on the sites' holdouts: set data.holdout above 0")
        return self

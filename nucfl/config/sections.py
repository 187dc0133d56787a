"""One validated description of an experiment. docs/configuration.md explains each key."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    TypeAdapter,
    field_validator,
    model_validator,
)

from nucfl.config.data import Data, ReadOptions
from nucfl.config.given import GIVEN, check_given, split_shares
from nucfl.config.outcomes import check_outcome
from nucfl.config.plugins import is_custom
from nucfl.config.settings import Names, Settings
from nucfl.errors import InputError, suggestion

SIMILARITIES = ("cosine", "linear-cka", "rbf-cka")
AUTO, REGRESSION, REGRESSION_AND_NETWORK = "auto", "regression", "regression+mlp"
# These are named here, so that a config can be checked without PyTorch.
BUILT_IN_MODELS = (AUTO, REGRESSION, GIVEN, "linear", "mlp", "cnn", "alexnet", "resnet34")
AUTO_CHOICES = (REGRESSION_AND_NETWORK, REGRESSION, "linear", "mlp")
# By optimiser. Without batch normalisation, as in a transformer, pretrained weights need the lower.
USUAL_RATES = {"sgd": 0.01, "adamw": 0.001}
_GENTLE_RATES = {"sgd": 0.001, "adamw": 0.00003}
_Rate = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False)]
_HEADS = ("linear", "mlp")
SITE_SOURCES = ("federated", "donated")
BY_SITE, _MOST_FOLDS = "sites", 50


class ModelChoice(Settings):
    name: str = AUTO
    backbone: str | None = Field(default=None, min_length=1)
    finetune: bool = False
    penalty: NonNegativeFloat | Literal["auto"] = 0.0
    splines: Names = Field(default_factory=list)
    risk_column: str | None = Field(default=None, min_length=1)
    source: str | None = Field(default=None, min_length=1)
    # These two are filled in from model.source, so that sites approve the model and not its path.
    source_hash: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    architecture: str | None = None

    @model_validator(mode="after")
    def _suits_the_model(self) -> Self:
        if (self.penalty or self.splines) and self.name != REGRESSION:
            key = "penalty" if self.penalty else "splines"
            raise ValueError(f'model.{key} is for model.name = "{REGRESSION}"')
        return self


class Training(Settings):
    epochs: int = Field(default=5, ge=1)
    batch_size: int = Field(default=64, ge=1)
    lr: float | Literal["auto"] = 0.01  # "auto" leaves it until a backbone's kind is known
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=1e-4, ge=0, le=1e30)
    optimizer: Literal["sgd", "adamw"] = "sgd"
    schedule: Literal["constant", "cosine"] = "constant"
    keep: Literal["last", "best"] = "best"
    device: str = "auto"
    mixed_precision: bool = False
    update_bits: Literal[8, 32] = 32

    @field_validator("device")
    @classmethod
    def _known_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
            raise ValueError("it should be auto, cpu, mps, cuda or cuda:N")
        return name

    @field_validator("lr", mode="before")
    @classmethod
    def _positive_rate(cls, value: object) -> object:
        """Checked here, so that an error is about a number and not about each kind of value."""
        is_number = value != AUTO and not isinstance(value, bool)
        return TypeAdapter(_Rate).validate_python(value) if is_number else value

    @property
    def highest_rate(self) -> float:
        return USUAL_RATES[self.optimizer] if self.lr == "auto" else self.lr

    def rate_in(self, number: int, rounds: int, is_delicate: bool = False) -> float:
        """`is_delicate` says that the model has pretrained weights that need a gentle rate."""
        is_gentle = is_delicate and self.lr == "auto"
        rate = _GENTLE_RATES[self.optimizer] if is_gentle else self.highest_rate
        if self.schedule == "constant":
            return rate
        return rate * (1 + math.cos(math.pi * (number - 1) / rounds)) / 2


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
        if isinstance(value, str):
            if value not in SIMILARITIES:
                hint = suggestion(value, SIMILARITIES)
                raise ValueError(f"it should be a number or a similarity. {hint}")
        elif not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ValueError("a constant weight should be a number from 0 up")
        return value

    @model_validator(mode="after")
    def _reversible(self) -> Self:
        if self.reverse and not isinstance(self.weight, str):
            raise ValueError("calibration.reverse needs a similarity as calibration.weight")
        return self


class Posthoc(Settings):
    method: str = AUTO
    source: str = "federated"
    shrink: bool = True
    rounds: int = Field(default=20, ge=1)


class Evaluation(Settings):
    bins: int = Field(default=20, ge=1, le=1000)
    every: int = Field(default=1, ge=0)
    positive: str | None = Field(default=None, min_length=1)
    subgroups: Names = Field(default_factory=list)
    external: Names = Field(default_factory=list)
    folds: int | Literal["sites"] | None = None
    horizon: float | None = Field(default=None, gt=0, lt=1e30)

    @field_validator("folds", mode="before")
    @classmethod
    def _count_or_sites(cls, value: object) -> object:
        if value not in (None, BY_SITE, *range(2, _MOST_FOLDS + 1)):
            raise ValueError(f'it should be "{BY_SITE}", or a whole number from 2 to {_MOST_FOLDS}')
        return value

    def is_external(self, site: str) -> bool:
        """A site is named after its file, so "va" also stands for "processed.va"."""
        return any(site == name or site.endswith(f".{name}") for name in self.external)


class Decision(Settings):
    max_error: float | None = Field(default=None, gt=0, lt=1)
    coverage: float | None = Field(default=None, gt=0, lt=1)
    per_class: bool | None = None  # None is true for a risk: two classes, or evaluation.positive
    sensitivity: float | None = Field(default=None, gt=0, lt=1)
    threshold: float | None = Field(default=None, gt=0, lt=1)

    @model_validator(mode="after")
    def _flags_in_one_way(self) -> Self:
        if self.sensitivity and self.threshold:
            raise ValueError(
                "decision.threshold and decision.sensitivity would each set the risk at which to "
                "flag. Keep one: the report gives the sensitivity at an agreed threshold"
            )
        return self

    @staticmethod
    def giving_way(stored: Mapping[str, Any], asked: object) -> dict[str, Any]:
        """A stored section, less its way of flagging if the section `asked` chooses another."""
        ways = {"sensitivity", "threshold"}
        is_replaced = isinstance(asked, Mapping) and bool(ways & asked.keys())
        return {key: value for key, value in stored.items() if not (is_replaced and key in ways)}

    @property
    def wanted(self) -> bool:
        return bool(self.max_error or self.coverage or self.sensitivity)

    @property
    def as_fixed(self) -> dict[str, str]:
        """What a resume must keep, once training has read the rows that this would reserve."""
        return {"decision": "set" if self.wanted else "absent"}


class Privacy(Settings):
    """Outside the config, only the privacy package reads these keys."""

    # Where these two are None, the kind of run decides: privacy/rules.py has the defaults.
    secure_aggregation: bool | Literal["updates"] | None = None
    min_rows: int | None = Field(default=None, ge=1)
    epsilon: float | None = Field(default=None, ge=0.05, le=1000)
    delta: float | None = Field(default=None, ge=1e-12, le=1e-2)
    clip: float = Field(default=1.0, ge=1e-3, le=1e3)

    @model_validator(mode="after")
    def _needs_epsilon(self) -> Self:
        if self.epsilon is None and (self.delta is not None or self.clip != 1):
            raise ValueError("privacy.delta and privacy.clip do nothing without privacy.epsilon")
        return self


def _given(values: Any, name: str) -> dict[str, Any]:
    """The keys that are set in one section of a config that has not been validated."""
    section = values.get(name)
    if isinstance(section, Settings):
        return section.model_dump(exclude_unset=True)
    return section if isinstance(section, dict) else {}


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
    privacy: Privacy = Field(default_factory=Privacy)

    @model_validator(mode="before")
    @classmethod
    def _private_default_loss(cls, values: Any) -> Any:
        """The usual default, DCA, is not private."""
        privacy, chosen = values.get("privacy"), values.get("calibration", {})
        is_private = isinstance(privacy, dict | Privacy) and dict(privacy).get("epsilon")
        if is_private and isinstance(chosen, dict):
            return {**values, "calibration": {"loss": "none", **chosen}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _default_keep(cls, values: Any) -> Any:
        """Choosing a round takes exact sums over held-out rows. Without them the last is kept."""
        privacy, data = (_given(values, name) for name in ("privacy", "data"))
        lacks_sums = privacy.get("epsilon") or data.get("holdout") == 0
        if lacks_sums and isinstance(values.get("training", {}), dict | Training):
            return {**values, "training": {"keep": "last", **_given(values, "training")}}
        return values

    @model_validator(mode="before")  # it runs before the one above, which reads data.holdout
    @classmethod
    def _default_splits(cls, values: Any) -> Any:
        """Folds test every row, so rows are set aside only for a step that was asked for."""
        is_folded = _given(values, "evaluation").get("folds")
        if not (is_folded and isinstance(values.get("data", {}), dict | Data)):
            return values
        decision = _given(values, "decision")
        posthoc = Posthoc.model_construct(**_given(values, "posthoc"))
        is_fitted = posthoc.method not in (AUTO, "none") and posthoc.source in SITE_SOURCES
        keeps_holdout = is_fitted or Decision.model_construct(**decision).wanted
        unused = ["test"] if keeps_holdout else ["test", "holdout"]
        return {**values, "data": dict.fromkeys(unused, 0.0) | _given(values, "data")}

    @model_validator(mode="before")  # as above, it must run before `_default_keep`
    @classmethod
    def _given_splits(cls, values: Any) -> Any:
        is_given = _given(values, "model").get("name") == GIVEN
        if not (is_given and isinstance(values.get("data", {}), dict | Data)):
            return values
        posthoc, data = Posthoc.model_construct(**_given(values, "posthoc")), _given(values, "data")
        is_fitted = posthoc.method != "none" and posthoc.source in SITE_SOURCES
        needs_holdout = is_fitted or Decision.model_construct(**_given(values, "decision")).wanted
        return {**values, "data": data | split_shares(data, needs_holdout)}

    @model_validator(mode="after")
    def _splits_suit_the_model(self) -> Self:
        check_given(self)
        if self.data.holdout + self.data.test >= 1 + 1e-6 * (not self.trains):
            limit = "under 1, to leave rows to train on" if self.trains else "at most 1"
            raise ValueError(f"data.holdout + data.test must be {limit}")
        return self

    @model_validator(mode="after")
    def _suits_the_outcome(self) -> Self:
        check_outcome(self)
        return self

    @property
    def most_rounds(self) -> int:
        """A regression and a given model have none."""
        return self.rounds if self.trains and self.model.name != REGRESSION else 0

    @property
    def trains(self) -> bool:
        return self.model.name != GIVEN

    @model_validator(mode="before")
    @classmethod
    def _private_default_posthoc(cls, values: Any) -> Any:
        """Only the temperature has a noised form. A file on the server needs none."""
        privacy, chosen = values.get("privacy"), values.get("posthoc", {})
        is_private = isinstance(privacy, dict | Privacy) and dict(privacy).get("epsilon")
        if is_private and isinstance(chosen, dict) and chosen.get("source") in (None, "federated"):
            return {**values, "posthoc": {"method": "temperature", **chosen}}
        return values

    @model_validator(mode="after")
    def _decision_is_complete(self) -> Self:
        decision = self.decision
        if decision.wanted and self.data.holdout == 0:
            raise ValueError("[decision] rests on the sites' holdouts: set data.holdout above 0")
        if decision.per_class and not (decision.max_error or decision.coverage):
            raise ValueError("decision.per_class needs decision.coverage or decision.max_error")
        if decision.sensitivity and not (self.evaluation.positive or self.data.outcome_kind):
            raise ValueError("decision.sensitivity needs evaluation.positive, the class to find")
        return self

    @model_validator(mode="after")
    def _folds_suit_the_study(self) -> Self:
        if not self.evaluation.folds:
            return self
        if self.model.name not in (AUTO, REGRESSION) or self.model.backbone:
            raise ValueError(
                f"evaluation.folds fits a regression again for each fold, so it cannot go with "
                f"{self.model.backbone or self.model.name}. Remove one of the two"
            )
        if self.data.test:
            raise ValueError(
                "evaluation.folds tests every row, so it needs no test rows. Remove data.test, or "
                "set it to 0"
            )
        return self

    @property
    def tests_at_sites(self) -> bool:
        """Whether the sites that train also measure the finished model."""
        return bool(self.data.test or self.evaluation.folds)

    @property
    def reads_selection(self) -> bool:
        """Whether held-out rows may choose a round, or judge a network beside a regression."""
        name = REGRESSION if self.evaluation.folds else self.model.name
        return name == AUTO or (self.training.keep == "best" and name not in (REGRESSION, GIVEN))

    def read_options(self, only_set: bool = False) -> ReadOptions:
        options = self.data.read_options(self.evaluation.subgroups, only_set)
        if self.data.time:
            options = options.model_copy(update={"event": self.evaluation.positive})
        if not self.trains:
            risk = {"risk_column": self.model.risk_column, "risk_of": self.evaluation.positive}
            options = options.model_copy(update={"trains": False, **risk})
        return options.model_copy(update={"is_private": True}) if self.privacy.epsilon else options


def check_backbone(config: Config) -> Config:
    """Check the keys that depend on model.backbone, and fill in the defaults that it changes."""
    model, data = config.model, config.data
    if not model.backbone:
        if data.text:
            raise InputError(
                "data.text needs a text model as model.backbone, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        if model.finetune:
            raise InputError("model.finetune trains model.backbone, which is not set.")
        return config
    if data.augment and not model.finetune and not data.text:
        raise InputError(
            "A frozen backbone sees each image once, so data.augment can do nothing. Remove it, "
            "or set model.finetune = true."
        )
    if model.name not in (AUTO, GIVEN, *_HEADS) and not is_custom(model.name):
        raise InputError(
            f"With model.backbone, model.name is the head on its features: {' or '.join(_HEADS)}, "
            f"or your own module:name. It cannot be {model.name}."
        )
    head = "linear" if model.name == AUTO else model.name
    return config.model_copy(update={"model": model.model_copy(update={"name": head})})


def choose_rates(config: Config) -> Config:
    """Fill in the defaults of [training] that depend on the optimiser and the model."""
    model, optimizer = config.model, config.training.optimizer
    defaults: dict[str, object] = {"lr": USUAL_RATES[optimizer]}
    if model.finetune:
        defaults = {"lr": _GENTLE_RATES[optimizer] if config.data.text else AUTO}
    elif model.backbone and optimizer == "sgd":
        # A head on strong features overfits under the settings that suit a model from scratch.
        defaults = {"epochs": 1, "lr": 0.003}
    return config.model_copy(update={"training": _with_defaults(config.training, **defaults)})


def _with_defaults(section: Settings, **defaults: object) -> Settings:
    unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
    return section.model_copy(update=unset)

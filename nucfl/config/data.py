"""The [data] section. docs/data.md explains each key."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from nucfl.config.mapping import ColumnMap
from nucfl.config.outcomes import OutcomeKind
from nucfl.config.settings import Names, Settings

Share = Literal["none", "statistics", "samples"]
SHARES: tuple[Share, ...] = get_args(Share)
BUILT_IN_DATA = ("digits", "mnist", "fashion-mnist", "emnist", "cifar10", "cifar100")
EmnistSplit = Literal["balanced", "byclass", "bymerge", "digits", "letters", "mnist"]
DEFAULT_CLIENTS = 10
# In place of a path, for rows that were given to `nucfl.run`. A site's name may follow it.
IN_MEMORY = "<in memory>"
# Stand-ins for a column's name in data.bounds, data.codes and data.confirm.
EVERY_INPUT = "*"
PIXELS = "pixels"
VOI_TABLE = "voi_table"  # in data.confirm: a DICOM table is scaled by the bits that it declares
NO_GROUP = "none"  # as data.group: the rows are independent, whatever they look like
# A site's own values of these hold there, and it holds no server to them.
OWN_KEYS = ("map", "site_map", "confirm", "image_path")


class _FileKeys(Settings):
    """The keys of [data] that say how a file is read."""

    label: str | list[str] = "label"
    label_separator: str | None = Field(default=None, min_length=1)
    time: str | None = Field(default=None, min_length=1)
    columns: Names = Field(default_factory=list)
    inputs: Names = Field(default_factory=list)
    units: dict[str, str] = Field(default_factory=dict)
    map: dict[str, ColumnMap] = Field(default_factory=dict)
    site_map: dict[str, dict[str, ColumnMap]] = Field(default_factory=dict)
    ignore: Names = Field(default_factory=list)
    confirm: Names = Field(default_factory=list)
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
    group: str | None = Field(default=None, min_length=1)
    classes: Names = Field(default_factory=list)
    bounds: dict[str, list[float]] = Field(default_factory=dict)
    codes: Names = Field(default_factory=list)
    categories: dict[str, Annotated[Names, Field(min_length=1)]] = Field(default_factory=dict)
    image: str | None = Field(default=None, min_length=1)
    image_path: str | None = None
    text: str | None = Field(default=None, min_length=1)

    @field_validator("image_path")
    @classmethod
    def _has_braces(cls, pattern: str | None) -> str | None:
        if pattern is not None and pattern.count("{}") != 1:
            raise ValueError('data.image_path needs one {} for the cell, as in "train/{}.dcm"')
        return pattern

    @field_validator("bounds")
    @classmethod
    def _low_then_high(cls, bounds: dict[str, list[float]]) -> dict[str, list[float]]:
        for name, pair in bounds.items():
            if len(pair) != 2 or not -1e38 < pair[0] < pair[1] < 1e38:
                raise ValueError(f"data.bounds.{name} should be [low, high], with low under high")
        return bounds

    @field_validator("group")
    @classmethod
    def _one_spelling_of_none(cls, group: str | None) -> str | None:
        return NO_GROUP if group and group.lower() == NO_GROUP else group

    @field_validator("label")
    @classmethod
    def _distinct_findings(cls, label: str | list[str]) -> str | list[str]:
        names = [label] if isinstance(label, str) else label
        if not 0 < len({name.strip().lower() for name in names}) == len(names) <= 200:
            raise ValueError("as a list, data.label names 1 to 200 different columns")
        return label

    @property
    def labels(self) -> list[str]:
        """The column of the label, or those of the findings."""
        return [self.label] if isinstance(self.label, str) else self.label

    @property
    def outcome_kind(self) -> OutcomeKind | None:
        """None for one class a row."""
        if self.time:
            return "time"
        return "findings" if self.label_separator or self._lists_findings else None

    @property
    def _lists_findings(self) -> bool:
        return isinstance(self.label, list)

    @property
    def named_group(self) -> str | None:
        """The column, array or folder that data.group names. Rows may be grouped without one."""
        return None if self.group == NO_GROUP else self.group


class ReadOptions(_FileKeys):
    """How a source is read. A finished model stores these, to read new files in the same way."""

    label: str = "label"  # of a list, the first, by which a file's header is found
    findings: Names = Field(default_factory=list)  # that list
    event: str | None = None  # with `time`, the label's value that evaluation.positive names
    # The columns of evaluation.subgroups. They are no inputs, so a model does not store them.
    subgroups: tuple[str, ...] = Field(default=(), exclude=True)
    # Whether an epsilon is for the unit that data.group names, which the rows then cannot change.
    is_private: bool = Field(default=False, exclude=True)
    # The part of `confirm` that was given for a finished model's new file, and not in training.
    confirmed_anew: tuple[str, ...] = Field(default=(), exclude=True)
    # The site whose file this is, which chooses the entry of data.site_map.
    site: str | None = Field(default=None, exclude=True)
    # Under model.name = "given" nothing is trained, and a column may hold the risk of a class.
    trains: bool = Field(default=True, exclude=True)
    risk_column: str | None = Field(default=None, exclude=True)
    risk_of: str | None = Field(default=None, exclude=True)

    @property
    def labels(self) -> list[str]:
        return self.findings or [self.label]

    @property
    def outcome_columns(self) -> list[str]:
        return [*self.labels, *filter(None, [self.time])]

    @property
    def _lists_findings(self) -> bool:
        return bool(self.findings)

    def in_use(self) -> "ReadOptions":
        """That a column was as intended in training says nothing of its unit in a later file."""
        kept = [name for name in self.confirm if name in (EVERY_INPUT, *self.confirmed_anew)]
        return self.model_copy(update={"confirm": kept})

    def for_site(self, name: str | None) -> Self:
        """For a file that holds this one site's rows."""
        if name is None:
            return self
        own = {k: entries for k, entries in self.site_map.items() if k.lower() == name.lower()}
        return self.model_copy(update={"site": name, "site_map": own})

    def with_own(self, own: "ReadOptions") -> Self:
        """A server's options at a site. A mapping from a server could search for values."""
        confirm = list(dict.fromkeys([*self.confirm, *own.confirm]))
        kept = {"map": own.map, "site_map": own.site_map, "site": own.site, "confirm": confirm}
        return self.model_copy(update=kept | {"image_path": own.image_path})

    def locate(self, path: tuple[str, ...]) -> tuple[str, ...]:
        """Where a key that is about this file goes. One of data.map would be about all sites'."""
        is_own = path[0] == "map" and self.site is not None
        return ("site_map", str(self.site), *path[1:]) if is_own else path


class Data(_FileKeys):
    source: str = "digits"
    sites: Names = Field(default_factory=list)
    test_source: str | None = None
    emnist_split: EmnistSplit = "balanced"
    clients: int | None = Field(default=None, ge=1)
    partition: Literal["iid", "dirichlet", "natural"] = "dirichlet"
    alpha: float = Field(default=0.5, gt=0)
    holdout: float = Field(default=0.1, ge=0, lt=1)
    test: float = Field(default=0.2, ge=0, le=1)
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
        if self.image and self.text:
            raise ValueError("data.image and data.text are both set; a model takes one of them")
        if self.sites and self.source != "digits":
            raise ValueError("data.source and data.sites are both set; keep one")
        if self.site_column and self.sites:
            raise ValueError("data.site_column splits one data.source, so remove it or data.sites")
        is_partitioned = "partition" in self.model_fields_set and self.partition != "natural"
        if self.site_column and is_partitioned:
            raise ValueError('data.site_column needs data.partition = "natural", or none')
        return self

    @property
    def has_own_files(self) -> bool:
        """Whether a simulation's sites are real ones, and not a partition of one source."""
        return bool(self.sites or self.site_column)

    def read_options(self, subgroups: Sequence[str] = (), only_set: bool = False) -> ReadOptions:
        """With `only_set`, a key that was left at its default does not count as set."""
        keys = self.model_dump(include=set(_FileKeys.model_fields), exclude_unset=only_set)
        if self._lists_findings:
            keys |= {"label": self.labels[0], "findings": self.labels}
        options = ReadOptions(**keys)
        return options.model_copy(update={"subgroups": tuple(subgroups)}) if subgroups else options

"""What a site says about its data, and the one schema that all sites then share."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from nucfl.data.schema.features import Column, Moments, StrictModel, channel_axis
from nucfl.data.schema.outcome import Outcome

MAX_CLASSES = 10_000
MAX_CATEGORIES = 1000
MAX_VALUES_PER_ROW = 2**22
# The key of the classes in `spellings`. No column can have this name.
LABELS = " labels"

Kind = Literal["array", "images", "table"]
PixelRange = Literal["0 to 1", "0 to 255"]


class Schema(StrictModel):
    kind: Kind
    # The shape of one raw row.
    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1, max_length=3)
    classes: list[str] = Field(max_length=MAX_CLASSES)
    # Whether the file listed its classes, which fixes their order.
    declared: bool = False
    # Those of the listed classes that too few people hold, or none. No row may train on them.
    rare_classes: list[str] = Field(default_factory=list)
    columns: list[Column] = Field(default_factory=list)
    # The columns that a site's file does not have. In an agreed schema: that any site's does not.
    absent: list[str] = Field(default_factory=list)
    pixel_range: PixelRange | None = None
    rows: int = Field(ge=0, le=2**62)
    moments: list[Moments]
    # By the names in `input_names`: public ranges, and inputs that reach the model unscaled.
    bounds: dict[str, tuple[float, float]] = Field(default_factory=dict)
    codes: list[str] = Field(default_factory=list)
    # Categories that a site writes with more zeros than their number needs, such as 038.9.
    spellings: dict[str, list[str]] = Field(default_factory=dict)
    # Measurements that are always 0 at some site and never near it at others, so 0 is missing.
    missing_zeros: list[str] = Field(default_factory=list)
    # The hash of the backbone whose features, or whose inputs, the rows are.
    backbone: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    # The floor under which it was made: 0 if it was declared, or is from before there were floors.
    min_rows: int = Field(default=0, ge=0)
    # Whether rows come in groups at any site, so that errors and intervals must allow for them.
    is_grouped: bool = False
    # The column of model.risk_column. It reaches the model first, and unscaled.
    risk_column: str | None = None
    outcome: Outcome | None = None  # None for one class a row

    @model_serializer(mode="wrap")
    def _omit_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Privacy ledgers hold hashes of schemas that lack these fields."""
        optional: tuple[str, ...] = (
            "rare_classes",
            "min_rows",
            "missing_zeros",
            "is_grouped",
            "absent",
        )
        optional += ("risk_column", "outcome")
        return {k: value for k, value in serialize(self).items() if value or k not in optional}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if math.prod(self.shape) > MAX_VALUES_PER_ROW:
            raise ValueError(f"a row holds at most {MAX_VALUES_PER_ROW} values")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes must be distinct")
        names = {column.name for column in self.columns}
        if self.kind == "table" and self.shape != (len(self.columns),):
            raise ValueError("a table's shape is its number of columns")
        if self.kind != "table" and self.columns:
            raise ValueError("only a table has columns")
        if len(names) < len(self.columns):
            raise ValueError("column names must be distinct")
        if self.kind == "images" and (len(self.shape) < 2 or self.shape[2:] not in ((), (3,))):
            raise ValueError("images are grey or have three channels, last")
        if len(self.moments) != (self.encoded_shape[0] if self.is_image else self.shape[0]):
            raise ValueError("there must be moments for each channel or feature")
        if not {*self.bounds, *self.codes} <= set(self.input_names):
            raise ValueError("bounds and codes must name inputs")
        if self.risk_column and self.risk_column not in names:
            raise ValueError("the risk must be one of the columns")
        return self

    def names_in(self, key: str) -> list[str]:
        """The classes, or a column's categories."""
        found = (column.categories for column in self.columns if column.name == key)
        return self.classes if key == LABELS else next(found, [])

    def for_model(self) -> "Schema":
        """As a model's card holds it. The columns beside a given risk only describe the cohort."""
        if not (name := self.risk_column):
            return self
        return Schema(
            kind="table",
            shape=(1,),
            classes=self.classes,
            columns=[Column(name=name, kind="number")],
            rows=0,
            moments=[Moments()],
            bounds={name: (0, 1)},
            min_rows=self.min_rows,
            is_grouped=self.is_grouped,
            risk_column=name,
        )

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        if not self.is_image:
            categories = sum(len(column.categories) for column in self.columns)
            return (len(self.numeric_features) + categories + len(self.features_with_missing),)
        if channel_axis(self.shape) == 2:
            return (self.shape[2], *self.shape[:2])
        return (1, *self.shape)[-3:]

    @property
    def input_names(self) -> list[str]:
        """A name for each of `moments`: its column's, or else its position."""
        return [c.name for c in self.columns] or [str(i) for i in range(len(self.moments))]

    @property
    def feature_order(self) -> list[int]:
        """Features in the model's order, which does not depend on any file's. Codes come first."""
        places = {name: place for place, name in enumerate(self.input_names)}
        first = [self.risk_column] if self.risk_column else self.codes
        ordered = dict.fromkeys([*first, *(sorted(places) if self.columns else places)])
        return [places[name] for name in ordered]

    @property
    def numeric_features(self) -> list[int]:
        """The features that are numbers, in the model's order."""
        others = {place for place, column in enumerate(self.columns) if column.kind != "number"}
        return [place for place in self.feature_order if place not in others]

    @property
    def features_with_missing(self) -> list[int]:
        """The numeric features that some training row lacks. Each gains an input that flags it."""
        present = [moments.count + moments.withheld for moments in self.moments]
        return [i for i in self.numeric_features if present[i] < self.rows]

    @property
    def unused_features(self) -> list[int]:
        """Numbers that vary for too few people. A weight on one would be about those few."""
        if self.min_rows <= 1 or self.is_image or self.risk_column:
            return []
        # A backbone's own inputs send no sums that could show whether they vary.
        codes, names = set(self.codes if self.backbone else ()), self.input_names
        numbers = (i for i in self.numeric_features if names[i] not in codes)
        return [i for i in numbers if not self.moments[i].varies]

"""What a site says about its data, and the one schema that all sites then share."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nucfl.data.features import Checked, Column, Moments, channel_axis
from nucfl.data.names import case_matters, fold, in_order, is_number, positions
from nucfl.errors import InputError, listing, shareable

MAX_CLASSES = 10_000
MAX_VALUES_PER_ROW = 2**22

Kind = Literal["array", "images", "table"]
PixelRange = Literal["0 to 1", "0 to 255"]
_KIND_WORDS = {"array": "arrays", "images": "an image folder", "table": "a table"}
_COLUMN_WORDS = {"number": "numbers", "category": "text"}

log = logging.getLogger("nucfl")


class Schema(Checked):
    kind: Kind
    # Of one raw row.
    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1, max_length=3)
    classes: list[str] = Field(min_length=1, max_length=MAX_CLASSES)
    # Whether the file listed its classes, which fixes their order.
    declared: bool = False
    columns: list[Column] = Field(default_factory=list)
    pixel_range: PixelRange | None = None
    rows: int = Field(ge=0, le=2**62)
    moments: list[Moments]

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
        return self

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 1

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        if not self.is_image:
            categories = sum(len(column.categories) for column in self.columns)
            return (len(self.numeric_features) + categories + len(self.gap_features),)
        if channel_axis(self.shape) == 2:
            return (self.shape[2], *self.shape[:2])
        return (1, *self.shape)[-3:]

    @property
    def feature_order(self) -> list[int]:
        """Features in the model's order, which does not depend on any file's."""
        places = range(self.shape[0])
        return sorted(places, key=lambda i: self.columns[i].name) if self.columns else list(places)

    @property
    def numeric_features(self) -> list[int]:
        """Features that are numbers."""
        return [
            i for i in self.feature_order if not self.columns or self.columns[i].kind == "number"
        ]

    @property
    def gap_features(self) -> list[int]:
        """Numbers that some training row lacks; the model is told where they are missing."""
        return [i for i in self.numeric_features if self.moments[i].count < self.rows]


def agree(descriptions: Mapping[str, Schema]) -> Schema:
    """The schema that covers every site, whatever order they answered in."""
    sites = dict(sorted(descriptions.items()))

    def layout(site: Schema) -> object:
        return site.kind, site.shape, tuple(column.name for column in site.columns)

    # The commonest layout is the reference, so that a message blames the odd site out.
    counts = Counter(layout(site) for site in sites.values())
    first = max(sites, key=lambda name: counts[layout(sites[name])])
    reference = sites[first]
    for name, site in sites.items():
        _check_layout(reference, f"site {first}", site, name)
    ranges = {site.pixel_range: name for name, site in sites.items() if site.pixel_range}
    if len(ranges) > 1:
        (one, a), (other, b) = ranges.items()
        raise shareable(f"Site {a} has pixels from {one}, and site {b} from {other}. Rescale one.")

    shape = reference.shape
    if reference.kind == "images":
        size = max((site.shape[:2] for site in sites.values()), key=lambda s: (math.prod(s), s))
        shape = size + max(site.shape[2:] for site in sites.values())
    channels = max(len(site.moments) for site in sites.values())
    moments = [_moments_like(reference, site, channels) for site in sites.values()]
    schema = Schema(
        kind=reference.kind,
        shape=shape,
        classes=_agree_classes(sites),
        declared=any(site.declared for site in sites.values()),
        columns=_agree_columns([column.name for column in reference.columns], sites),
        pixel_range=next(iter(ranges), None),
        rows=sum(site.rows for site in sites.values()),
        moments=[Moments.merge(parts) for parts in zip(*moments, strict=True)],
    )
    if not 0 < math.prod(schema.encoded_shape) <= MAX_VALUES_PER_ROW:
        raise shareable("The columns hold no values, or too many categories. Check data.ignore.")
    return schema


def check_fits(schema: Schema, description: Schema, site_name: str) -> None:
    """Refuse a site whose data the agreed schema cannot hold."""
    _check_layout(schema, "the federation", description, site_name)
    _check_classes(schema.classes, "the federation", description, site_name)
    if len({schema.pixel_range, description.pixel_range} - {None}) > 1:
        raise shareable(
            f"Site {site_name} has pixels from {description.pixel_range}, and the federation "
            f"from {schema.pixel_range}. Rescale them."
        )
    kinds = {column.name: column.kind for column in schema.columns}
    for column in description.columns:
        if {column.kind, kinds[column.name]} == {"number", "category"}:
            raise _kinds_differ(column, f"site {site_name}", "the federation")


def _check_layout(reference: Schema, whose: str, site: Schema, name: str) -> None:
    if site.kind != reference.kind:
        raise shareable(
            f"Site {name} has {_KIND_WORDS[site.kind]}, but {whose} has "
            f"{_KIND_WORDS[reference.kind]}. Every site needs the same kind of data."
        )
    if site.kind == "array" and site.shape != reference.shape:
        raise shareable(
            f"Site {name} has rows of shape {site.shape}, but {whose} has {reference.shape}. "
            "Save them in one shape."
        )
    wanted, held = ({column.name for column in side.columns} for side in (reference, site))
    if wanted != held:
        differences = {"lacks": sorted(wanted - held), "also has": sorted(held - wanted)}
        words = " and ".join(f"{verb} {listing(n)}" for verb, n in differences.items() if n)
        raise shareable(
            f"Site {name} has other columns than {whose}: it {words}. "
            "Rename them, or list them in data.ignore."
        )


def _moments_like(reference: Schema, site: Schema, channels: int) -> list[Moments]:
    if site.kind == "table":
        by_name = {c.name: moments for c, moments in zip(site.columns, site.moments, strict=True)}
        return [by_name[column.name] for column in reference.columns]
    # A grey site's one channel stands for all three.
    return site.moments * (channels // len(site.moments))


def _agree_classes(sites: Mapping[str, Schema]) -> list[str]:
    if lists := {name: tuple(site.classes) for name, site in sites.items() if site.declared}:
        counts = Counter(lists.values())
        first = max(lists, key=lambda name: counts[lists[name]])
        classes = list(lists[first])
        for name, site in sites.items():
            _check_classes(classes, f"site {first}", site, name)
    else:
        styles = {frozenset(map(is_number, site.classes)): name for name, site in sites.items()}
        if set(styles) == {frozenset([True]), frozenset([False])}:
            a, b = styles[frozenset([True])], styles[frozenset([False])]
            raise shareable(
                f"Site {a} labels with numbers ({listing(sites[a].classes)}) and site {b} with "
                f"words ({listing(sites[b].classes)}). Say which is which in data.label_map."
            )
        spellings = Counter(label for site in sites.values() for label in site.classes)
        if any(case_matters(site.classes) for site in sites.values()):
            classes = in_order(spellings)
        else:
            rarest_first = sorted(spellings, key=lambda label: (spellings[label], label))
            classes = in_order({fold(label): label for label in rarest_first}.values())
    if len(classes) < 2:
        raise shareable(f"Every row has the label {classes[0]}. A classifier needs two classes.")
    if len(classes) > MAX_CLASSES:
        raise shareable(f"The sites hold {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return classes


def _check_classes(classes: list[str], whose: str, site: Schema, name: str) -> None:
    places = positions(site.classes, classes)
    if -1 in places or (site.declared and places != list(range(len(classes)))):
        raise shareable(
            f"Site {name} has the classes {listing(site.classes)}, but {whose} has "
            f"{listing(classes)}. Use one list everywhere, or data.label_map."
        )


def _agree_columns(names: list[str], sites: Mapping[str, Schema]) -> list[Column]:
    filled: dict[str, dict[str, Column]] = {name: {} for name in names}
    for site_name, site in sites.items():
        for column in site.columns:
            if column.kind != "empty":
                filled[column.name][site_name] = column
    agreed = []
    for name, held in filled.items():
        holder = {column.kind: site_name for site_name, column in held.items()}
        if len(holder) > 1:
            odd = holder["category"]
            raise _kinds_differ(held[odd], f"site {odd}", f"site {holder['number']}")
        uses = Counter(category for column in held.values() for category in column.categories)
        varied = {site: c.categories for site, c in held.items() if len(c.categories) > 1}
        apart = [site for site, own in varied.items() if all(uses[k] == 1 for k in own)]
        if apart and len(held) > 1:
            log.warning(
                f"Column {name}: no other site shares a value with {listing(apart)}. If these are "
                f"spellings of the same things, make them match: {listing(in_order(uses))}."
            )
        agreed.append(
            Column(name=name, kind=next(iter(holder), "empty"), categories=in_order(uses))
        )
    return agreed


def _kinds_differ(column: Column, here: str, there: str) -> InputError:
    other = "number" if column.kind == "category" else "category"
    return shareable(
        f"Column {column.name} holds {_COLUMN_WORDS[column.kind]} at {here}, but "
        f"{_COLUMN_WORDS[other]} at {there}. Code it the same way, or list it in data.ignore."
    )

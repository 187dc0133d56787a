"""A table's inputs or an array's features as one matrix, for the checks that measure them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nucfl.config.mapping import ColumnMap
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.checks import ParsedSource
from nucfl.data.dictionary.names import mapping_of
from nucfl.data.findings import is_confirmed
from nucfl.data.people.signs import BLANK
from nucfl.data.schema.naming import is_listed, normalize_value
from nucfl.runtime.seeds import derive_rng

_MOST_CELLS = 4_000_000
_FEWEST_ROWS = 20
_UNMAPPED = ColumnMap()


class Feature(NamedTuple):
    name: str  # a column's heading, or an array's position from 0
    key: str
    columns: tuple[int, ...]  # as in a Finding
    kind: str  # "number", "category", or "" for a column that could not be read

    def __str__(self) -> str:
        return self.name if self.columns else f"input {self.name}"


@dataclass(frozen=True, eq=False)
class Features:
    """The rows of a whole file, or of one of its sites."""

    source: ParsedSource
    inputs: list[Feature]
    x: NDArray[Any]
    rows: NDArray[np.int64]  # their places in the file
    site: str | None = None

    @classmethod
    def of(cls, source: ParsedSource) -> Self | None:
        """None for images and texts."""
        x = source.dataset.x
        if x.ndim != 2 or x.dtype == object or not x.shape[1]:
            return None
        kinds = dict.fromkeys(source.numbers, "number")
        kinds |= dict.fromkeys(source.categories, "category")
        inputs = [
            Feature(c.heading, c.name, (c.position,), kinds.get(c, "")) for c in source.inputs
        ]
        inputs = inputs or [Feature(str(i), str(i), (), "number") for i in range(x.shape[1])]
        return cls(source, inputs, np.asarray(x), np.arange(len(x)))

    def by_site(self) -> Iterator[Self]:
        """The sites of `data.site_column`, which are judged as their own files would be."""
        ids, names = self.source.dataset.site_ids, self.source.dataset.site_names
        if ids is None or not self.source.options.site_column:
            return
        starts = np.cumsum(np.bincount(ids := ids[self.rows]))[:-1]
        for name, rows in zip(names, np.split(np.argsort(ids, stable=True), starts), strict=False):
            if len(rows) >= _FEWEST_ROWS:
                yield replace(self, x=self.x[rows], rows=self.rows[rows], site=name)

    @property
    def where(self) -> str:
        return f" at {self.site}" if self.site else ""

    def entry(self, place: int) -> ColumnMap:
        """What data.map has already done to an input in these rows."""
        options = self.source.options
        if self.site and options.site is None:
            key = normalize_value(self.site)
            named = (name for name in options.site_map if normalize_value(name) == key)
            options = options.for_site(next(named, None))
        return mapping_of(options).get(self.inputs[place].key) or _UNMAPPED

    def path(self, place: int) -> tuple[str, ...]:
        """Where that entry is in the config."""
        name = self.inputs[place].name
        return ("site_map", self.site, name) if self.site else ("map", name)

    def is_open(self, place: int) -> bool:
        """Whether an input was read, and nobody has said that it is as intended."""
        feature = self.inputs[place]
        return bool(feature.kind) and not is_confirmed(feature.name, self.source.options)

    def is_doubtful_number(self, place: int) -> bool:
        feature, options = self.inputs[place], self.source.options
        is_number = feature.kind == "number" and self.is_open(place)
        return is_number and not is_listed(feature.key, options.numeric, options.codes)

    def sample_size(self, most: int) -> int:
        return min(most, max(500, _MOST_CELLS // len(self.inputs)))

    def sample(self, most: int) -> NDArray[np.int64]:
        """Indices into `x`, drawn at random because a file may be sorted."""
        size = min(self.sample_size(most), len(self.x))
        return derive_rng(0, "checks").choice(len(self.x), size, replace=False)


def find_people(source: ParsedSource) -> NDArray[np.int64] | None:
    """Whose each row is. The file's own signs go first, since a server chooses data.group."""
    for strength in ("own", "strong", "named"):
        for sign in source.signs:
            if sign.strength == strength and sign.count > 1 and sign.repeats:
                return np.where(sign.ids == BLANK, np.arange(len(sign.ids)), sign.ids)
    return source.dataset.people


def are_several(source: ParsedSource, rows: NDArray[Any]) -> bool:
    """Whether these rows (a mask or indices) are of enough people for a refusal to turn on."""
    if (people := find_people(source)) is None:
        return bool((rows.sum() if rows.dtype == bool else len(rows)) >= FEWEST_PEOPLE)
    return len(np.unique(people[rows])) >= FEWEST_PEOPLE

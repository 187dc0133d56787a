"""An entry of data.map: how one file's column becomes the study's. See docs/dictionary.md."""

import math
import re
from itertools import combinations
from typing import Any, NamedTuple, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from nucfl.config.settings import Names, Settings

_END = r"\s*([-+]?(?:inf|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?))?\s*"
_INTERVAL = re.compile(rf"([\[(]){_END},{_END}([\])])")
# A column's or a site's name may hold dots too, so a dotted key is split at the entry's own key.
_DOTTED = re.compile(r"(.+?)(?:\.(from|factor|offset|missing)|\.(values)(?:\.(.*))?)?")


class Interval(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Read "(30, 50]" or "[18, inf)". Any other text is a value, and gives None."""
        if not (found := _INTERVAL.fullmatch(text.strip())):
            return None
        low, high = float(found[2] or "-inf"), float(found[3] or "inf")
        return cls(
            math.nextafter(low, math.inf) if found[1] == "(" else low,
            math.nextafter(high, -math.inf) if found[4] == ")" else high,
        )


class ColumnMap(Settings):
    """A key that is None was not set, so a site's entry leaves it as data.map has it."""

    # The column's heading in the file. An empty one says that the file may have no such column.
    source: str | None = Field(default=None, alias="from")
    missing: Names = Field(default_factory=list)
    values: dict[str, str] = Field(default_factory=dict)
    factor: float | None = None
    offset: float | None = None

    @model_validator(mode="after")
    def _keeps_values_apart(self) -> Self:
        if self.factor == 0:
            raise ValueError("a factor of 0 in data.map would erase its column")
        if empty := [key for key, (low, high) in self.intervals.items() if low > high]:
            raise ValueError(f"the interval {empty[0]} in data.map holds no number")
        for (first, a), (second, b) in combinations(self.intervals.items(), 2):
            if max(a.low, b.low) <= min(a.high, b.high):
                raise ValueError(f"the intervals {first} and {second} in data.map overlap")
        return self

    @model_serializer(mode="wrap")
    def _as_written(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        keys = {k: value for k, value in serialize(self).items() if value not in (None, [], {})}
        return {"from" if key == "source" else key: value for key, value in keys.items()}

    @property
    def intervals(self) -> dict[str, Interval]:
        return {key: found for key in self.values if (found := Interval.parse(key))}

    @property
    def converts(self) -> bool:
        return self.factor not in (None, 1) or bool(self.offset)

    @property
    def changes_values(self) -> bool:
        return self.converts or bool(self.missing or self.values)

    def under(self, other: "ColumnMap") -> "ColumnMap":
        """This entry with `other`'s keys over it. Values and missing codes are added."""
        keys = {key: value for key, value in other if value is not None}
        keys["missing"] = list(dict.fromkeys([*self.missing, *other.missing]))
        # Two sets of intervals could overlap, so only one of them holds.
        kept = {k: v for k, v in self.values.items() if not (other.intervals and Interval.parse(k))}
        return self.model_copy(update=keys | {"values": kept | other.values})


def split_map_key(section: str, rest: str) -> list[str]:
    """The parts of a dotted key after data.map or data.site_map, as --set gives it."""
    site: list[str] = []
    if section == "site_map":
        name, _, rest = rest.partition(".") if rest[:1] != '"' else rest[1:].partition('".')
        site = [name]
    found = _DOTTED.fullmatch(rest)
    parts = [*site, *(found.groups() if found else ())]
    return [part.strip('"') for part in parts if part is not None]

"""The cells of the table, in one flat list that the server and every site derive from the plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.config.sections import Config
from nucfl.data.schema.naming import column_key
from nucfl.data.schema.schema import Schema
from nucfl.tasks import task_of

Mask = NDArray[np.bool_]
Kind = Literal["size", "limit", "splits", "events", "outcome", "counts", "moments"]

# A person counts once towards a guarantee, so their other conformal rows are unused.
STAGES = ("train", "calibration", "conformal", "unused", "test")
# A cell's people are counted in up to this many ways, each of which has a floor. For an input
# they are all of them, those who train, those who are held out, and for a subgroup those who test.
VIEWS = 4
MOST_INPUTS, MOST_LEVELS, _MOST_OUTCOMES = 300, 100, 5
# With fewer training rows, the model's rounded means give the counts of a flag.
_FEWEST_ROUNDED = 200


@dataclass(frozen=True)
class Block:
    """Cells that add up to a known total, so that none can be withheld alone.

    An input's counts are of each of its `levels`, then of any other value, then of a missing one.
    A number's moments have three cells, for its count, sum and sum of squares.
    """

    kind: Kind
    cells: slice
    place: int = 0  # of the input in the schema
    levels: Sequence[str] = ()
    is_flag: bool = False
    is_subgroup: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether its cells are all shown or all withheld. A subgroup's are, since the report of
        its risks makes another choice of the levels to withhold."""
        return self.kind == "moments" or self.is_subgroup


class Layout:
    """Its groups are everyone, and then each outcome where the inputs are given by outcome."""

    def __init__(self, schema: Schema, config: Config, floor: int, site_floor: int = 1) -> None:
        """`floor` is the fewest people behind a published figure."""
        self.schema, self.floor, self.size, task = schema, floor, 0, task_of(schema)
        self.blocks: list[Block] = []
        self.event = task.event(config)
        self._add("size", 1)
        self._add("limit", 1)
        self._add("splits", len(STAGES))
        self._add("events", len(STAGES))
        classes = task.classes if task.has_classes and len(task.classes) <= MOST_LEVELS else ()
        self._add("outcome", len(classes), levels=classes)
        self.outcomes = classes if schema.columns and len(classes) <= _MOST_OUTCOMES else ()
        self.groups = 1 + len(self.outcomes)
        subgroups = {column_key(name) for name in config.evaluation.subgroups}
        for place, column in enumerate(schema.columns[:MOST_INPUTS]):
            flag = _name_flag(schema, place)
            levels = flag or (column.categories if len(column.categories) <= MOST_LEVELS else ())
            is_subgroup = column.name in subgroups
            self._add("counts", len(levels) + 2, place, levels, bool(flag), is_subgroup)
            if column.kind == "number" and not flag:
                self._add("moments", 3, place)

        # The server has sums over the training rows, and can subtract them. The public has only
        # rounded ones, but also the test rows' outcomes and subgroups.
        opened = min(floor, max(FEWEST_PEOPLE, schema.min_rows, site_floor))
        self.floors = np.full((self.size, VIEWS), floor)
        for block in self.inputs:
            if not block.is_subgroup and schema.rows >= _FEWEST_ROUNDED:
                self.floors[block.cells, 1:] = opened

    def __getitem__(self, kind: Kind) -> Block:
        return next(block for block in self.blocks if block.kind == kind)

    @property
    def inputs(self) -> list[Block]:
        return [block for block in self.blocks if block.kind in ("counts", "moments")]

    def scale(self, block: Block) -> tuple[float, float]:
        """A centre and a spread of that number, which every site knows."""
        moments = self.schema.moments[block.place]
        return moments.mean, moments.deviation

    def _add(
        self,
        kind: Kind,
        size: int,
        place: int = 0,
        levels: Sequence[str] = (),
        is_flag: bool = False,
        is_subgroup: bool = False,
    ) -> None:
        cells, self.size = slice(self.size, self.size + size), self.size + size
        self.blocks.append(Block(kind, cells, place, levels, is_flag, is_subgroup))


def _name_flag(schema: Schema, place: int) -> tuple[str, ...]:
    """The two values of a number that is a flag. A rare one looks constant in the schema."""
    moments = schema.moments[place]
    code = moments.lower_code if moments.varies else 0 if moments.mean in (0, 1) else None
    if schema.columns[place].kind != "number" or not moments.count or code is None:
        return ()
    return str(code), str(code + 1)

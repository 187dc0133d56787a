"""One site's rows, counted into the table's cells. Nothing here is yet fit to leave the site."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Labels
from nucfl.client.rows import SiteRows, name_splits
from nucfl.cohort.layout import STAGES, VIEWS, Block, Layout, Mask
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.config.sections import Config
from nucfl.data.schema.conform import conform_columns
from nucfl.data.schema.floors import count_holders
from nucfl.data.splits import SiteData, people_of

TRAIN, CALIBRATION, CONFORMAL, UNUSED, TEST = range(len(STAGES))
# The sets of stages whose people are counted.
_ALL, _TRAINED, _HELD, _HOLDOUT, _TESTED, _UNTESTED, _NONE = range(7)
_SETS = np.array(
    [[1, 1, 0, 0, 0, 1, 0], *[[1, 0, 1, 1, 0, 1, 0]] * 3, [1, 0, 1, 0, 1, 0, 0]], dtype=bool
)
_INPUT_VIEWS = [_ALL, _TRAINED, _HELD, _NONE]
_SUBGROUP_VIEWS = [_ALL, _TRAINED, _HOLDOUT, _TESTED]
_OUTCOME_VIEWS = [_ALL, _UNTESTED, _NONE, _NONE]
# A value counts as an outlier only if it would also dominate the variance of this many people.
_CROWD = 30


def list_stages(data: SiteData, config: Config) -> Labels:
    """The place in STAGES of each training row, then of each held-out row and each test row."""
    numbered = replace(data.holdout, places=np.arange(len(data.holdout)))
    splits = name_splits(replace(data, holdout=numbered), config)
    held = np.full(len(numbered), UNUSED)
    held[splits["calibration"].places], held[splits["conformal"].places] = CALIBRATION, CONFORMAL
    return np.concatenate([np.full(len(data.train), TRAIN), held, np.full(len(data.test), TEST)])


class Tally:
    """Each array is by group, and then by cell."""

    def __init__(self, rows: SiteRows, layout: Layout) -> None:
        self.layout, self._config, data = layout, rows.plan.config, rows.data
        parts, shape = (data.train, data.holdout, data.test), (layout.groups, layout.size)
        self.values = np.zeros((*shape, 2))  # rows and people
        self.holders = np.zeros((*shape, VIEWS), np.int64)
        # Whether a few people dominate the variance: here, in a small pool of sites, and in all.
        self.outliers = np.zeros((*shape, 3), bool)
        self.moments: dict[int, tuple[float, float]] = {}  # the mean and SD, by the input's place

        self._stage = list_stages(data, self._config)
        self._person = np.unique_inverse(people_of(*parts))[1]
        self._has_repeats = self._person.max(initial=-1) + 1 < len(self._person)
        labels = np.concatenate([part.match_labels(layout.schema) for part in parts])
        # A row's kind is its stage and its outcome, which say what groups and sets it is in.
        outcomes = max(1, len(layout.outcomes))
        self._outcome = labels if layout.outcomes else np.zeros_like(labels)
        self._kind = self._stage * outcomes + self._outcome
        self._in_group = np.eye(outcomes, layout.groups, 1, bool) | (np.arange(layout.groups) == 0)
        in_sets = _SETS[:, None, None, :] & self._in_group[None, :, :, None]
        self._in_sets = in_sets.reshape(len(STAGES) * outcomes, -1)

        self._count(layout["size"], np.zeros_like(labels), [_ALL, _NONE, _NONE, _NONE])
        self._count(layout["splits"], self._stage, [_ALL, _NONE, _NONE, _NONE])
        if layout["outcome"].levels:
            self._count(layout["outcome"], labels, _OUTCOME_VIEWS)
        if layout.event is not None:
            by_stage, holders = self._tabulate(2 * self._stage + (labels != layout.event), 10)
            self.values[0, layout["events"].cells, 0] = by_stage[0, ::2, _ALL]
            self.holders[0, layout["events"].cells, :2] = holders[0, :, _ALL].reshape(-1, 2)
        # With the size of its file, a server could work out how many the guard has left out.
        if not rows.is_guarded:
            limited = data.train.limited
            self.values[0, layout["limit"].cells] = limited.rows, limited.people
            self.holders[0, layout["limit"].cells, :2] = limited.affected, limited.people
        if layout.inputs:
            self._count_inputs(data)

    def _count_inputs(self, data: SiteData) -> None:
        schema, own = self.layout.schema, data.train.columns
        raw = np.concatenate([np.asarray(part.x) for part in (data.train, data.holdout, data.test)])
        x = conform_columns(raw, own, schema, data.train.origin)
        places = {column.name: place for place, column in enumerate(own)}
        for block in self.layout.inputs:
            column, values = schema.columns[block.place], x[:, block.place].astype(np.float64)
            if block.kind == "moments":
                self._measure(block, values)
                continue
            is_missing = np.isnan(values)
            if column.kind != "number" and column.name in places:  # some have no agreed category
                is_missing = np.isnan(raw[:, places[column.name]])
            codes = np.array(block.levels, float) if block.is_flag else column.codes
            codes = np.append(codes[: len(block.levels)], np.inf)
            index = np.minimum(np.searchsorted(codes, values), len(block.levels))
            index = np.where(codes[index] == values, index, len(block.levels)) + is_missing
            self._count(block, index, _SUBGROUP_VIEWS if block.is_subgroup else _INPUT_VIEWS)

    def _count(self, block: Block, index: Labels, views: list[int]) -> None:
        rows, holders = self._tabulate(index, block.cells.stop - block.cells.start)
        self.holders[:, block.cells] = holders[..., views]
        self.values[:, block.cells, 0] = rows[..., _ALL]
        self.values[:, block.cells, 1] = holders[..., _ALL]

    def _tabulate(self, index: Labels, cells: int) -> tuple[Labels, Labels]:
        """The rows and the people in each group, cell and set."""
        kinds = len(self._in_sets)
        rows = np.bincount(index * kinds + self._kind, minlength=cells * kinds)
        rows = people = rows.reshape(cells, kinds) @ self._in_sets
        if self._has_repeats:
            distinct = np.unique((self._person * cells + index) * kinds + self._kind)
            pairs, kind = np.divmod(distinct, kinds)
            starts = np.flatnonzero(np.diff(pairs, prepend=-1))
            is_in = np.logical_or.reduceat(self._in_sets[kind], starts)
            people = np.column_stack(
                [np.bincount(pairs[starts][own] % cells, minlength=cells) for own in is_in.T]
            )
        shape = cells, self.layout.groups, -1
        return rows.reshape(shape).swapaxes(0, 1), people.reshape(shape).swapaxes(0, 1)

    def _measure(self, block: Block, values: Floats) -> None:
        """A count and two sums can be solved for a few values beside one or two common ones. So
        the three cells' people are those with a value, and those who lack each such value."""
        layout, is_present = self.layout, ~np.isnan(values)
        centre, spread = layout.scale(block)
        for group in range(layout.groups):
            if not (is_in := is_present & self._in_group[self._outcome, group]).any():
                continue
            own, scaled = values[is_in], (values[is_in] - centre) / spread
            self.values[group, block.cells, 0] = len(own), scaled.sum(), scaled @ scaled
            if not group:
                self.moments[block.place] = own.mean(), own.std(ddof=min(1, len(own) - 1))
            if layout.floor == 1:
                continue
            distinct, holders = count_holders(own, self._person[is_in])
            commonest = np.argsort(-holders, kind="stable")[:2]
            usual = distinct[commonest[holders[commonest] >= FEWEST_PEOPLE]]
            is_odd = own != distinct[commonest[0]], (own[:, None] != usual).all(1)
            for cell, chosen in enumerate((np.ones(len(own), bool), *is_odd), block.cells.start):
                index = np.zeros(len(values), np.int64)
                index[is_in] = chosen
                self.holders[group, cell] = self._tabulate(index, 2)[1][group, 1, _INPUT_VIEWS]
            self.outliers[group, block.cells.start] = self._find_outliers(scaled, is_in)

    def _find_outliers(self, scaled: Floats, is_in: Mask) -> tuple[bool, bool, bool]:
        """A value that makes most of a variance can be read from it. So can one that makes most
        of the held-out rows', since the training rows' sums can be subtracted."""
        person, is_trained = self._person[is_in], self._stage[is_in] == TRAIN
        squares, dominates = np.square(scaled - np.sort(scaled)[len(scaled) // 2]), False
        for part in (np.ones(len(person), bool), is_trained, ~is_trained):
            ranked = self._rank(squares[part], person[part])
            tops = ranked[: FEWEST_PEOPLE - 1].cumsum()
            others = (len(ranked) - 1 - np.arange(len(tops))).clip(1)
            rest = (ranked.sum() - tops) * np.maximum(1, _CROWD / others)
            dominates |= _outweigh(tops, rest)
        if not dominates:
            return False, False, False
        ranked, data = self._rank(np.square(scaled), person), self._config.data
        tops, crowd = ranked[: FEWEST_PEOPLE - 1].cumsum(), _CROWD * len(person) / len(ranked)
        # The server puts at least half of all rows into one sum with such a site.
        held = data.holdout + data.test
        smaller_part = self.layout.schema.rows * min(1, held / (1 - held) if 0 < held < 1 else 1)
        pool = smaller_part / 2 * (len(person) - 1) / len(self._person)
        return True, _outweigh(tops, crowd), _outweigh(tops, max(crowd, pool))

    def _rank(self, squares: Floats, person: Labels) -> Floats:
        """Each person's sum, largest first."""
        if self._has_repeats:
            squares = np.bincount(np.unique_inverse(person)[1], squares).astype(np.float64)
        return np.sort(squares)[::-1]


def _outweigh(tops: Floats, rest: NDArray[np.float64] | float) -> bool:
    """Whether one person has over half of the squares, two over three quarters, and so on."""
    return bool((tops > (2.0 ** np.arange(1, len(tops) + 1) - 1) * rest).any())

"""Whether each input has moved from its reference, for `nucfl monitor`.

A move must pass a margin of size by more than the noise of both sides. So no number of rows or
of looks turns a reference's bad luck into an alarm.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import ndtri

from nucfl.calibration.metrics import Floats
from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.dataset import NewDataset
from nucfl.data.schema.schema import Schema
from nucfl.drift.expected import Expected, list_expected
from nucfl.drift.people import find_people, is_of_few
from nucfl.drift.reference import InputReference
from nucfl.drift.sample import FEWEST_COMPARED, Sample, bound_share
from nucfl.drift.stop import find_shifts, word_settings
from nucfl.drift.wording import word_moments
from nucfl.errors import visible

# The margins: of a mean, in deviations; of any share; and of a deviation, as a factor.
LEVEL_MARGIN, SHARE_MARGIN, SPREAD_MARGIN = 0.2, 0.1, 1.25
_STUCK = 0.1  # of the reference's deviation
_TRIMMED = 0.05
_OTHER = "(unknown)"

Kind = Literal["level", "spread", "categories", "gaps"]


class Figures(BaseModel):
    people: int
    missing: float | None = None
    mean: float | None = None
    deviation: float | None = None
    categories: dict[str, float] = Field(default_factory=dict)  # their shares

    def word(self, category: str | None) -> str:
        if category is not None:
            return f"{visible(category)}: {self.categories.get(category, 0):.0%}"
        return "" if self.mean is None else word_moments(self.mean, self.deviation or 0)


class InputMove(BaseModel):
    name: str
    reference: Figures
    new: Figures
    # Of a number's mean, in the reference's deviations; or of the share of `category`.
    size: float | None = None
    category: str | None = None  # the one whose share moved most
    moved: list[Kind] = Field(default_factory=list)
    is_shifted: bool = False  # so far that `predict` stops

    @property
    def cells(self) -> list[str]:
        """For a table with `InputMoves.headings`."""
        size = ""
        if self.size is not None:
            size = f"{100 * self.size:+z.1f} points" if self.category else f"{self.size:+z.2f} SD"
        sides = self.reference, self.new
        gaps = ("" if side.missing is None else f"{side.missing:.0%}" for side in sides)
        result = ", ".join(["shifted"] * self.is_shifted + [*self.moved]) or "no"
        return [visible(self.name), result, *(s.word(self.category) for s in sides), size, *gaps]


class InputMoves(BaseModel):
    is_own: bool  # the reference is one site's rows, and not the federation's mix
    people: int  # in the new rows
    inputs: list[InputMove]  # those that moved come first, and then the larger moves
    shifts: list[str] = Field(default_factory=list)  # why `predict` would stop
    settings: list[str] = Field(default_factory=list)  # the lines that settle those
    alarm: bool = False

    @property
    def moved(self) -> list[InputMove]:
        return [each for each in self.inputs if each.moved or each.is_shifted]

    @property
    def headings(self) -> list[str]:
        return ["Input", "Moved", "Before", "Now", "Change", "Empty before", "Empty now"]

    def tabulate(self, most: int = 20) -> list[str]:
        """The inputs that moved, as lines for a terminal."""
        from tabulate import tabulate

        if not (moved := self.moved):
            return []
        cells = [each.cells for each in moved[:most]]
        lines = str(tabulate(cells, self.headings, "plain", disable_numparse=True)).splitlines()
        return lines + [f"and {len(moved) - most:,} more"] * (len(moved) > most)


def compare_inputs(
    rows: NewDataset,
    schema: Schema,
    reference: InputReference | None,
    options: ReadOptions,
    level: float,
) -> InputMoves:
    """`level` is the chance that any input of unchanged rows is said to have moved."""
    stops, inputs = find_shifts(rows, schema, reference, options), list_expected(schema, reference)
    moves, people = list[InputMove](), 0
    if inputs:
        sample = Sample.of(rows, schema, find_people(rows, options))
        people = 1 if schema.columns and is_of_few(sample, inputs) else len(sample.x)
        # A schema's sums weigh each row alike, so with groups both ways of weighing must agree.
        samples = [sample]
        if schema.is_grouped and not (reference and reference.is_own):
            samples.append(Sample.of(rows, schema, np.arange(len(rows))))
        tests = sum(4 + len(own.figures.cuts) + len(own.categories) for own in inputs)
        errors, shifted = -ndtri(level / (2 * tests)), {stop.subject for stop in stops}
        for own in inputs:
            move, *others = (_compare(own, rows, each, people, errors) for each in samples)
            move.moved = [kind for kind in move.moved if all(kind in o.moved for o in others)]
            move.is_shifted = not shifted.isdisjoint((own.name, PIXELS))
            noun = "" if schema.columns else "channel " if schema.is_image else "feature "
            move.name = noun + own.name
            moves.append(move)
    moves.sort(key=lambda move: (not move.is_shifted, not move.moved, -abs(move.size or 0)))
    return InputMoves(
        is_own=bool(reference and reference.is_own),
        people=people,
        inputs=moves,
        shifts=[stop.message for stop in stops],
        settings=word_settings(stops, options, bool(schema.columns)),
        alarm=bool(stops) or any(move.moved for move in moves),
    )


def _compare(
    own: Expected, rows: NewDataset, sample: Sample, people: int, errors: float
) -> InputMove:
    values = sample.x[:, own.place]
    is_unknown = np.zeros(len(values), bool)
    if own.name in rows.unknown:
        is_unknown = rows.unknown[own.name][sample.places] != ""
    missing = float((np.isnan(values) & ~is_unknown).mean())
    values, holders = values[~np.isnan(values) | is_unknown], people * (1 - missing)
    before = Figures(people=round(own.rows), missing=own.missing, categories=dict(own.categories))
    move = InputMove(name=own.name, reference=before, new=Figures(people=people, missing=missing))
    if own.mean is not None:
        before.mean, before.deviation = own.mean, own.deviation
    if len(values) and own.column:
        move.moved += _compare_categories(own, values, holders, errors, move)
    elif len(values):
        move.new.mean, move.new.deviation = float(values.mean()), float(values.std())
        if own.mean is not None and own.deviation:
            move.size = (move.new.mean - own.mean) / own.deviation
        kinds = _compare_numbers(own, values, holders, errors, sample.pixels is not None)
        move.moved += list(dict.fromkeys(kinds))
    if own.missing is not None and people >= FEWEST_COMPARED:
        margin = SHARE_MARGIN + own.hidden_gaps
        if _differs((missing, people), (own.missing, own.rows), margin, errors):
            move.moved.append("gaps")
    return move


def _differs(
    first: tuple[float, float], second: tuple[float, float], margin: float, errors: float
) -> bool:
    """Newcombe's bound on the difference of two shares, each with its number of people."""
    (low, low_people), (high, high_people) = sorted((first, second))
    if high - low <= margin:
        return False
    above = bound_share(low, low_people, errors)[1] - low
    below = high - bound_share(high, high_people, errors)[0]
    return high - low - math.hypot(above, below) > margin


def _compare_categories(
    own: Expected, codes: Floats, people: float, errors: float, move: InputMove
) -> list[Kind]:
    """`codes` has NaN for a category that the model lacks, which no reference can have had."""
    assert own.column
    named = zip(own.column.categories, own.column.codes, strict=True)
    shares = {name: float((codes == code).mean()) for name, code in named}
    shares[_OTHER] = float(np.isnan(codes).mean())
    move.new.categories = {name: share for name, share in shares.items() if share}
    changes = {name: share - own.categories.get(name, 0) for name, share in shares.items()}
    if not own.categories:
        changes = {_OTHER: shares[_OTHER]} if shares[_OTHER] else {}
    if not changes or people < FEWEST_COMPARED:
        return []
    move.category = max(changes, key=lambda name: round(abs(changes[name]), 2))
    move.size, margin = changes[move.category], SHARE_MARGIN + (own.figures.hidden or 0)
    # What a reference could not name counts among its gaps.
    allowed = {_OTHER: own.missing or 0}
    for name in changes:
        before = own.categories.get(name, 0), own.figures.people or own.people
        if _differs((shares[name], people), before, margin + allowed.get(name, 0), errors):
            return ["categories"]
    return []


def _compare_numbers(
    own: Expected, values: Floats, people: float, errors: float, is_image: bool
) -> Iterator[Kind]:
    if people < FEWEST_COMPARED:
        return
    if own.bounds and not own.federation:  # training's values were clipped to them
        values = values.clip(*own.bounds)
    cuts: Sequence[float] = own.figures.cuts
    below, known = np.cumsum([0, *own.figures.shares]), float(own.figures.people)
    margin = SHARE_MARGIN + (own.figures.hidden or 0)
    if own.flag is not None and own.mean is not None and not cuts:
        cuts, below = [own.flag + 0.5], np.array([own.flag + 1 - own.mean])
        known, margin = own.people, SHARE_MARGIN + own.hidden_gaps
    shares = np.searchsorted(np.sort(values), cuts) / len(values)
    pairs = list(zip(shares.tolist(), below.tolist(), strict=False))
    if any(_differs((now, people), (then, known), margin, errors) for now, then in pairs):
        # A change of spread moves the two tails in opposite directions.
        changes = shares - below
        yield (
            "spread" if min(changes.max(), -changes.min()) > np.abs(changes).max() / 2 else "level"
        )
    if (
        own.mean is None
        or not own.deviation
        or own.flag is not None
        or own.people < FEWEST_COMPARED
    ):
        return
    # The larger deviation counts for both sides, since either may have missed a long tail.
    noise = errors * math.sqrt(1 / people + 1 / own.people)
    change = abs(float(values.mean()) - own.mean) - noise * max(float(values.std()), own.deviation)
    if change > LEVEL_MARGIN * own.deviation:
        yield "level"
    trimmed = values.clip(*np.quantile(values, [_TRIMMED, 1 - _TRIMMED]))
    if (spread := float(trimmed.std())) > SPREAD_MARGIN * own.deviation:
        kurtosis = max(3, float(np.mean(((trimmed - trimmed.mean()) / spread) ** 4)))
        if math.log(spread / (SPREAD_MARGIN * own.deviation)) > noise * math.sqrt(kurtosis - 1) / 2:
            yield "spread"
    # One wild value widens a reference, so a narrower column is judged by its cells, unless stuck.
    if own.is_dense and not is_image and values.std() < _STUCK * own.deviation and noise < 1:
        yield "spread"

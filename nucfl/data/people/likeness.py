"""Whose each row is, from how alike the rows are. It needs no heading."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.data.identity import scramble
from nucfl.data.schema import naming

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

Matrix = NDArray[Any]

_FEWEST_VALUES, _MOST_VALUES, _MOST_COLUMNS = 20, 1000, 64
_ALIKE, _NEARLY_SAME = 0.4, 0.9  # intraclass correlations
_MOST_VISITS = 20  # a value of more rows may be a hospital, which has a few inputs of its own
_DATE_OR_SENTENCE = rf"{naming.DATE}|(19|20)\d\d[01]\d[0-3]\d|(\S+ ){{5}}.*"


class _Score(NamedTuple):
    constant: int  # the inputs that never change within a value
    likeness: float  # the sum of their intraclass correlations, and of the other alike inputs'


def may_be_ids(cells: "Cells") -> bool:
    """Whether these are whole numbers or codes, and not fractions, dates or sentences."""
    typed = cells.typed
    if (typed > np.floor(typed)).any() or cells.matches(r"-?\d*[.,]\d*[1-9]\d*").any():
        return False
    is_day = (abs(typed - 2e7) < 1e6) & (typed % 10_000 < 1232) & (typed % 100 < 32)
    return bool(np.mean(is_day | cells.matches(_DATE_OR_SENTENCE)) < 0.9)


def find_ids(
    columns: Iterable["Cells"], x: Matrix, inputs: Sequence["Cells | None"] = ()
) -> "Cells | None":
    """The column within whose values the inputs are most alike, if they are as one patient's.

    `inputs` are the columns of `x`, if they are to be tried too, with None for an unreadable one.
    """
    places = {cells: place for place, cells in enumerate(inputs) if cells}
    repeated = {
        cells: values
        for cells in columns
        if len(cells.values) >= _FEWEST_VALUES
        and (values := np.count_nonzero(np.bincount(cells.index) > 1)) >= _FEWEST_VALUES
        and 100 * (len(x) - len(cells.values)) >= len(x)
        and may_be_ids(cells)
    }
    # In a wide table an id comes early, or has more repeated values than a measurement has.
    early, many = list(repeated), sorted(repeated, key=lambda cells: -repeated[cells])
    tried, scores = _spread(list(places.values() if inputs else range(x.shape[1]))), {}
    for cells in dict.fromkeys(early[: _MOST_COLUMNS // 2] + many[: _MOST_COLUMNS // 2]):
        others = [place for place in tried if place != places.get(cells)]
        if len(others) > 1 and (score := _measure(cells, x, others, cells in places)):
            scores[cells] = score
    if not scores:
        return None
    # A stay's rows are more alike than its patient's, but it is the patient who must be kept whole.
    # A measurement's groups can be wider too, but no other column is constant within those.
    best = max(scores, key=lambda cells: scores[cells])
    wider = [c for c, score in scores.items() if score.constant > 1 and is_within(best, c)]
    return min([best, *wider], key=lambda cells: len(cells.values))


def is_within(finer: "Cells", wider: "Cells") -> bool:
    """Whether rows that share a value of one column always share a value of the other."""
    seen = np.zeros(len(finer.values), np.int32)
    seen[finer.index] = wider.index
    return bool((seen[finer.index] == wider.index).all())


def _spread(places: list[int]) -> list[int]:
    """The first inputs, where age and sex mostly stand, and some from all over the rest."""
    half = _MOST_COLUMNS // 2
    return places[:half] + places[: half - 1 : -1 - len(places) // (_MOST_COLUMNS + 1) * 2][:half]


def _measure(cells: "Cells", x: Matrix, inputs: list[int], is_input: bool) -> _Score | None:
    """How alike the inputs are within a value, or None if its rows are no patient's.

    A value's first row is compared with its last, and with a row of the next value in order.
    Whatever follows from a quantity, as age does from a birth year or a part from its sum, is as
    alike in the next value. So is the chapter of a diagnosis, but nothing that is a patient's own.
    """
    from scipy.stats import rankdata

    index, order, sizes = cells.index, _sort_values(cells), np.bincount(cells.index)
    first, last = np.zeros((2, len(sizes)), np.int64)
    first[index[::-1]], last[index] = np.arange(len(x))[::-1], np.arange(len(x))
    own = np.flatnonzero(sizes[order] > 1)
    own = own[:: 1 + len(own) // _MOST_VALUES]
    rows = np.stack([first[order[own]], last[order[own]], last[order[own - 1]]])
    values = x[rows[..., None], inputs]
    if is_input:  # copies of a row make an id of each of its inputs, and are found as copies
        values = values[:, ~_are_equal(values[0], values[1]).all(1)]
    if values.shape[1] < _FEWEST_VALUES:
        return None
    ranks = rankdata(values.reshape(-1, len(inputs)), axis=0, nan_policy="omit")
    one, same, next_ = ranks = ranks.reshape(values.shape)
    within, between = (one - same) ** 2, (one - next_) ** 2
    centred = ranks[0] - _mean(ranks[0])
    chance, apart = 2 * _mean(centred**2), _mean(between)
    likeness = 1 - _mean(within) / np.maximum(np.minimum(chance, apart), 1e-9)
    likeness = np.where((3 * apart > chance) & (chance > 0), likeness.clip(0), 0)
    wins = np.sign(np.nan_to_num(between - within))
    is_sure = wins.sum(0) > 3 * np.sqrt(np.abs(wins).sum(0))  # a sign test
    alike = is_sure & (likeness > _ALIKE)
    if _count_independent(centred[:, alike]) < 1.5:
        return None
    # A few flags, or the columns of one category, do not tell so many values apart.
    kinds = np.unique(np.nan_to_num(one[:, alike]), axis=0, return_counts=True)[1]
    if 10 * kinds @ (kinds - 1) > len(one) ** 2:
        return None
    is_steady = _count_independent(centred[:, is_sure & (likeness > _NEARLY_SAME)]) >= 1.5
    is_small = np.median(np.repeat(sizes[order], sizes[order])) <= _MOST_VISITS
    is_mostly_alike = likeness[chance > 0].mean() > _ALIKE
    # A height that two patients share has other inputs that are the same in only some of its rows.
    is_shared = ((one == same).mean(0) - (one == next_).mean(0) > 0.3) & (likeness < _NEARLY_SAME)
    is_number = is_input and is_shared.any() and not np.isnan(_as_numbers(cells)).all()
    if (is_steady and (is_small or is_mostly_alike)) or (is_mostly_alike and not is_number):
        filled = np.flatnonzero(np.isin(index, order))
        columns = (x[:, place] for place in np.array(inputs)[likeness > _NEARLY_SAME])
        constant = sum(not (abs(c[filled] - c[first[index[filled]]]) > 0).any() for c in columns)
        return _Score(constant, float(likeness[alike].sum()))
    return None


def _as_numbers(cells: "Cells") -> NDArray[np.float64]:
    numbers, is_written = cells.typed.copy(), cells.matches(r"-?[0-9]{1,300}(\.0*)?")
    numbers[is_written] = cells.texts[is_written].astype(float)
    return numbers


def _sort_values(cells: "Cells") -> NDArray[np.int64]:
    """The values that are not blank: numbers by size, and codes by their spelling."""
    numbers, texts = _as_numbers(cells), cells.spellings
    order = np.array(texts.argsort()) if np.isnan(numbers).any() else np.arange(len(numbers))
    order = order[np.argsort(numbers[order], stable=True)]
    return np.asarray(order[~np.array(texts.str.lower().isin(naming.MISSING))[order]])


def _mean(values: Matrix) -> Matrix:
    return np.asarray(np.nansum(values, 0) / np.maximum(1, (~np.isnan(values)).sum(0)))


def _are_equal(first: Matrix, second: Matrix) -> Matrix:
    return np.asarray((first == second) | ((first != first) & (second != second)))


def _count_independent(centred: Matrix) -> float:
    """The effective number of inputs, in which a height in two units counts once."""
    centred = np.nan_to_num(centred)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-9)
    return float(unit.shape[1] ** 2 / max(1, ((unit.T @ unit) ** 2).sum()))


def find_changing_inputs(x: Matrix) -> list[int]:
    """The few inputs, such as a visit's number or day, in which rows differ that are else equal.

    Rows that are equal in one half of the inputs show which of the other half go with those.
    """
    tried = np.array(_spread(list(range(x.shape[1]))))
    if len(tried) < 4 or len(x) < 2 * _FEWEST_VALUES:
        return []
    turn = np.arange(len(tried))
    halves = [2 * turn < len(turn), abs(4 * turn + 2 - 2 * len(turn)) < len(turn), turn % 2 == 0]
    halves += [~half for half in halves]
    keys = np.zeros((len(halves), len(x)), np.uint64)
    for n, place in enumerate(tried):
        column = np.nan_to_num(x[:, place].astype(np.float32), nan=np.inf) + np.float32(0)
        words = scramble(column.view(np.uint32) + np.uint64((n + 1) << 32))
        for key in (key for key, half in zip(keys, halves, strict=True) if half[n]):
            key += words
    found: list[int] = []
    for key in keys:
        order = np.argsort(key)
        pairs = np.flatnonzero(np.diff(key[order]) == 0)
        if len(pairs) < max(_FEWEST_VALUES, len(x) / 20):
            continue
        pairs = pairs[:: 1 + len(pairs) // _MOST_VALUES]
        one, same = x[order[[pairs, pairs + 1]]].astype(np.float64)
        other = np.roll(one, len(one) // 2, 0)
        differs, chance = (~_are_equal(one, same)).mean(0), (~_are_equal(one, other)).mean(0)
        changes = differs > chance / 4
        # A visit's day is new each time, and a measurement drifts. Strangers differ at random.
        is_explained = (differs > _NEARLY_SAME) | (
            2 * _mean(abs(one - same)) < _mean(abs(one - other))
        )
        if 0 < 3 * changes.sum() <= np.count_nonzero(chance) and is_explained[changes].all():
            steady = one[:, tried[~changes[tried]]]
            if _count_independent(steady - _mean(steady)) >= 2.5:
                found = max(found, np.flatnonzero(changes).tolist(), key=len)
    return found

"""What a config declares about the data: its classes, categories, public bounds and codes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import EVERY_INPUT, PIXELS, ReadOptions
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Mend, data_error
from nucfl.data.schema.features import Column, inputs_last
from nucfl.data.schema.floors import FEWEST_PUBLISHED, word_count
from nucfl.data.schema.naming import column_key, match_classes, name_categories, tidy
from nucfl.errors import listing, suggestion


def apply_declarations(
    dataset: Dataset, options: ReadOptions, has_inputs: bool = True, floor: int = 1
) -> Dataset:
    """Without `has_inputs`, a backbone has yet to compute them, and it calls `declare_inputs`.

    The inputs of fewer than `floor` people are mended and not refused.
    """
    if options.subgroups and not dataset.side_columns:
        problem = f"evaluation.subgroups needs a table or a manifest, and {dataset.origin} is none."
        raise data_error("bad-setting", problem, "evaluation.subgroups")
    if options.classes:
        dataset = _declare_classes(dataset, [tidy(name) for name in options.classes])
    if options.categories:
        dataset = _declare_categories(dataset, options)
    if not has_inputs:
        return dataset.identify_rows()
    return declare_inputs(dataset, options, PIXELS if dataset.kind == "images" else None, floor)


def declare_inputs(
    dataset: Dataset, options: ReadOptions, window: str | None, floor: int = 1
) -> Dataset:
    """The bounds named `window` are those of image files, and were applied as they were read."""
    if options.codes:
        dataset = _declare_codes(dataset, options.codes, floor)
    bounds = {
        name: (low, high)
        for key, (low, high) in sorted(options.bounds.items(), key=lambda i: i[0] != EVERY_INPUT)
        if key != window
        for name in _find_inputs(dataset, [key], "data.bounds")
    }
    return _clip(dataset, bounds) if bounds else dataset


def _declare_classes(dataset: Dataset, classes: list[str]) -> Dataset:
    if len(set(classes)) < len(classes):
        problem = "data.classes lists a class twice. Numbers such as 2.1 and 2.10 are the same."
        raise data_error("bad-setting", problem, "data.classes")
    y = match_classes(dataset.classes, classes)[dataset.y]
    if (y < 0).any():
        unknown = listing(dataset.classes[k] for k in np.unique(dataset.y[y < 0]))
        problem = f"has the labels {unknown}, which data.classes ({listing(classes)}) lacks."
        advice = "Add them, or rename them with data.label_map."
        raise data_error("bad-labels", f"{dataset.origin} {problem} {advice}", "data.classes")
    return replace(dataset, y=y, classes=classes, declared=True)


def _declare_categories(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Any other value counts as missing. Refusing a few would let a server search for values."""
    if dataset.kind != "table":
        problem = "data.categories applies to tables only."
        raise data_error("bad-setting", problem, "data.categories")
    x, columns, dropped = np.array(dataset.x), list(dataset.columns), []
    for place, own in enumerate(dataset.columns):
        if declared := name_categories(own.name, options):
            columns[place] = Column.of(own.name, declared)
            filled = ~np.isnan(x[:, place])
            x[:, place] = own.recode(x[:, place], columns[place])
            if count := np.isnan(x[filled, place]).sum():
                dropped.append(f"{word_count(count)} in {own.name}")
    dataset = replace(dataset, x=x, columns=columns)
    note = f"Values that data.categories lacks count as missing: {listing(dropped)}."
    return dataset.with_findings(Mend(note)) if dropped else dataset


def _declare_codes(dataset: Dataset, keys: list[str], floor: int) -> Dataset:
    """Refusing one person's value would let a server search for it, with data.missing."""
    names, x = _find_inputs(dataset, keys, "data.codes"), np.asarray(dataset.x)
    wrong = {}
    for name, values in _select(dataset, x, names).items():
        # Past 2**24, float32 no longer keeps whole numbers apart.
        is_wrong = (values % 1 > 0) | (values < 0) | (values.astype(np.float32) >= 2**24)
        if not (people := _count_people(dataset, is_wrong)):
            continue
        if people >= floor or x.ndim > 2:  # only a feature can be missing
            problem = f"has values in input {name} that are not whole numbers from 0 to 16,777,215."
            advice = "Number its codes from 0, or take it out of data.codes."
            raise data_error("bad-values", f"{dataset.origin} {problem} {advice}", "data.codes")
        wrong[name] = is_wrong
    if not wrong:
        return replace(dataset, codes=names)
    for name, values in _select(dataset, x := x.copy(), wrong).items():
        values[wrong[name]] = np.nan
    counts = listing(f"{word_count(rows.sum())} in {name}" for name, rows in wrong.items())
    note = f"Values in data.codes that are not whole numbers from 0 count as missing: {counts}."
    return replace(dataset, x=x, codes=names).with_findings(Mend(note))


def _clip(dataset: Dataset, bounds: dict[str, tuple[float, float]]) -> Dataset:
    """Move values into their bounds. Refusing a few would let a server search for extremes."""
    x, moved, narrow = np.array(dataset.x, dtype=np.float32), [], {}
    for name, values in _select(dataset, x, bounds).items():
        low, high = bounds[name]
        below, above, inside = values < low, values > high, (values >= low) & (values <= high)
        if count := (below | above).sum():
            moved.append(f"{word_count(count)} in {name}")
            if count > 9 * inside.sum() and _count_people(dataset, inside) < FEWEST_PUBLISHED:
                narrow[name] = min(_count_people(dataset, end) for end in (below, above))
            values.clip(low, high, out=values)
    if not moved:
        return replace(dataset, bounds=bounds)
    note = f"Values outside data.bounds are moved to the nearer bound: {listing(moved)}."
    dataset = replace(dataset, x=x.astype(dataset.x.dtype), bounds=bounds, clipped=narrow)
    return dataset.with_findings(Mend(note))


def _count_people(dataset: Dataset, cells: NDArray[np.bool_]) -> int:
    rows = cells.any(tuple(range(1, cells.ndim)))
    return int(rows.sum()) if dataset.people is None else len(np.unique(dataset.people[rows]))


def _find_inputs(dataset: Dataset, keys: Iterable[str], setting: str) -> list[str]:
    """The numeric inputs that `keys` name: a table's columns, or else positions from 0."""
    if dataset.kind == "images":
        problem = f"{setting} does not apply to image files, except as bounds = {{ pixels = ... }}."
        raise data_error("bad-setting", problem, setting)
    names = sorted(column.name for column in dataset.columns if column.kind != "category")
    if not dataset.columns:
        names = [str(place) for place in range(inputs_last(np.asarray(dataset.x[:0])).shape[-1])]
    found = []
    for key in keys:
        if key != EVERY_INPUT and column_key(key) not in names:
            problem = f"has no input of numbers named {key}, which {setting} lists."
            message = f"{dataset.origin} {problem} {suggestion(key, names)}"
            raise data_error("missing-column", message, setting)
        found += names if key == EVERY_INPUT else [column_key(key)]
    return list(dict.fromkeys(found))


def _select(dataset: Dataset, x: NDArray[Any], names: Iterable[str]) -> dict[str, NDArray[Any]]:
    """A view of each named input's values in `x`."""
    places = {column.name: place for place, column in enumerate(dataset.columns)}
    return {name: inputs_last(x)[..., places[name] if places else int(name)] for name in names}

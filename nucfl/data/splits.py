"""A site's split into training, holdout and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nucfl.data.dataset import Dataset
from nucfl.data.features import Column, Moments
from nucfl.data.schema import Schema, agree
from nucfl.runtime.seeds import derive_rng

MIN_VALUES = 5


@dataclass(frozen=True)
class SiteData:
    train: Dataset
    holdout: Dataset
    test: Dataset


def split_site(dataset: Dataset, name: str, seed: int, holdout: float, test: float) -> SiteData:
    """Three disjoint parts, each in random order. Training always keeps a row."""
    rows = len(dataset)
    order = derive_rng(seed, "split", name).permutation(rows)
    held = min(int(rows * holdout + 0.5), rows - 1)
    tested = min(int(rows * test + 0.5), rows - 1 - held)
    kept_back, for_test, for_training = np.split(order, [held, held + tested])
    return SiteData(dataset.take(for_training), dataset.take(kept_back), dataset.take(for_test))


def split_holdout(holdout: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """The half that fits a calibrator, and the half that is reserved for the thresholds."""
    rows = np.arange(len(holdout))
    return holdout.take(rows[::2]), holdout.take(rows[1::2])


def describe(site: SiteData, min_rows: int = 0) -> Schema:
    """What a site tells the server: the names in all its rows, and moments of its training rows.

    A sum of very few values gives them away, and so do the categories of a nearly empty column.
    """
    parts = (site.train, site.holdout, site.test)
    schema, rows = site.train.describe(parts[1:]), sum(map(len, parts))
    moments = [
        Moments(withheld=m.count)
        if m.count < MIN_VALUES or min(m.count, schema.rows) < min_rows
        else m
        for m in schema.moments
    ]
    present = np.sum([(~np.isnan(part.x)).sum(0) for part in parts if schema.columns], 0)
    least = max(min_rows, min(MIN_VALUES, rows // 2))
    columns = [
        Column.of(column.name, []) if column.categories and present[place] < least else column
        for place, column in enumerate(schema.columns)
    ]
    return schema.model_copy(update={"moments": moments, "columns": columns})


def pool(parts: Sequence[Dataset]) -> Dataset:
    """All rows as one data set, for centralised training."""
    first = parts[0]

    def layout(part: Dataset) -> object:
        return part.kind, part.x.shape[1:], list(part.classes), list(part.columns)

    if any(layout(part) != layout(first) for part in parts):
        # From the files' vocabularies alone, so that any rows of the same files pool alike.
        blank = [p.take([]).describe().model_copy(update={"columns": p.columns}) for p in parts]
        schema = agree({part.origin: own for part, own in zip(parts, blank, strict=True)})
        parts = [part.conform(schema) for part in parts]
    x, y = np.concatenate([part.x for part in parts]), np.concatenate([part.y for part in parts])
    return replace(parts[0], x=x, y=y, owners=None, owner_names=())

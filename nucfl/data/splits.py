"""A site's split into training, holdout and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nucfl.data.dataset import Dataset, Limited
from nucfl.data.findings import data_error
from nucfl.data.schema.features import Column, Moments, measure
from nucfl.data.schema.floors import cap_extremes, common_values, find_rare_classes, floor_moments
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.schema.naming import tidy
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import concatenate
from nucfl.runtime.seeds import derive_rng, derive_seed

MIN_VALUES = 5


@dataclass(frozen=True)
class SiteData:
    train: Dataset
    holdout: Dataset
    test: Dataset

    @property
    def naming_rows(self) -> Dataset:
        """The rows in which enough people must hold a name for the site to send it."""
        if len(self.train):
            return self.train
        return pool([self.holdout, self.test]) if len(self.holdout) else self.test


def split_site(dataset: Dataset, name: str, seed: int, holdout: float, test: float) -> SiteData:
    """Three disjoint splits, each in random order. Training always keeps a row.

    A group's side depends on the seed and its id alone, so it is the same at every site. Where each
    patient has one row, the rows are cut in the order of those same lots. That keeps the splits'
    sizes, which then say nothing of who is a patient, and moves only the few who lie at a cut.
    """
    rows = len(dataset)
    order = derive_rng(seed, "split", name).permutation(rows)
    if dataset.groups is None:
        held = min(int(rows * holdout + 0.5), rows - 1)
        tested = min(int(rows * test + 0.5), rows - 1 - held)
        kept_back, for_test, for_training = np.split(order, [held, held + tested])
        if dataset.ids is not None:
            ids = np.where(dataset.ids < 0, np.arange(rows), dataset.ids)[order]
            rank = np.argsort(np.argsort(_draw(ids, seed, "split"), kind="stable"))
            kept_back, for_test = order[rank < held], order[rank >= rows - tested]
            for_training = order[(held <= rank) & (rank < rows - tested)]
    else:
        lots = _draw(dataset.groups[order], seed, "split")
        kept_back, for_test = order[lots < holdout], order[lots >= max(holdout, 1 - test)]
        for_training = order[(holdout <= lots) & (lots < 1 - test)]
        if not len(for_training):
            problem = f"{name} has so few groups (data.group) that none is left to train on."
            raise data_error("too-few-rows", f"{problem} Hold out less.", "data.group")
    return SiteData(dataset.take(for_training), dataset.take(kept_back), dataset.take(for_test))


def split_untrained(dataset: Dataset, name: str, seed: int, holdout: float) -> SiteData:
    """Where nothing is trained: the holdout that `split_site` gives, and the rest as test rows."""
    if holdout >= 1:
        return SiteData(
            dataset.take([]), split_site(dataset, name, seed, 0, 0).train, dataset.take([])
        )
    split = split_site(dataset, name, seed, holdout, 0)
    return SiteData(train=split.test, holdout=split.holdout, test=split.train)


def split_holdout(holdout: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """The calibration rows, and the conformal rows on which thresholds are chosen."""
    is_first = calibrates(len(holdout), holdout.groups, seed)
    return holdout.take(np.flatnonzero(is_first)), holdout.take(np.flatnonzero(~is_first))


def calibrates(rows: int, groups: NDArray[np.int64] | None, seed: int) -> NDArray[np.bool_]:
    """Which of a holdout's rows are in its first half."""
    return np.arange(rows) % 2 == 0 if groups is None else _draw(groups, seed, "reserve") < 0.5


def assign_folds(rows: Dataset, name: str, seed: int, folds: int) -> NDArray[np.int64]:
    """Each row's fold, from 0. The rows are a split's, and so are in random order.

    As in `split_site`, a group's fold is the same at every site, and other rows are cut in the
    order of their lots. Each class is cut by itself, so the folds have the same mix of classes.
    """
    if rows.groups is not None:
        return (_draw(rows.groups, seed, "fold") * folds).astype(np.int64)
    lots = np.arange(len(rows), dtype=np.float64)
    if rows.ids is not None:
        lots = _draw(np.where(rows.ids < 0, lots.astype(np.int64), rows.ids), seed, "fold")
    # Without an offset, every site would put its only case in the first fold.
    offset, assigned = derive_rng(seed, "fold", name).random(), np.zeros(len(rows), np.int64)
    for label in np.unique(rows.y):
        own = np.flatnonzero(rows.y == label)
        own = own[np.argsort(lots[own], kind="stable")]
        assigned[own] = (np.arange(len(own)) + offset) * folds // len(own)
    return assigned


def people_of(*parts: Dataset) -> NDArray[np.int64]:
    """An id for each row of these parts of one data set, in turn. One person's rows share it."""
    ids = [part.people for part in parts if part.people is not None]
    return np.concatenate(ids) if ids else np.arange(sum(map(len, parts)))


def describe(
    site: SiteData,
    min_rows: int = 1,
    simulated: bool = False,
    with_moments: bool = True,
    blanks_rare: bool = True,
) -> Schema:
    """What a site tells the server: the names in all its rows, and moments of its training rows.

    With a floor, none of it is about fewer than `min_rows` people.
    """
    train, floor = site.train, max(1, min_rows)
    schema = train.describe((site.holdout, site.test), with_moments)
    moments = schema.moments
    if floor > 1:
        schema = _name_common(schema, site, floor)
        # The sums cover just the rows whose inputs train, or the two could be subtracted.
        is_rare = (
            np.isin(train.y, find_rare_classes(train.y, people_of(train), floor)) & blanks_rare
        )
        summed = train.take(np.flatnonzero(~is_rare)) if with_moments and is_rare.any() else train
        moments = moments if summed is train else summed.describe().moments
        if summed.count_people() < floor:
            # Counts of 0 would give every column of the model a flag for missing values.
            moments = [Moments(withheld=len(train) if with_moments else 0)] * len(moments)
        elif with_moments and not schema.is_image and not (train.backbone and train.codes):
            x, people = summed.x, people_of(summed)
            if schema.columns:
                x = cap_extremes(np.asarray(x), schema, people, floor)
                moments = [
                    own if own.count == 0 else capped
                    for own, capped in zip(moments, measure(x), strict=True)
                ]
            moments = floor_moments(x, moments, people, floor)
        if summed.count_people() >= floor and (absent := len(train) - len(summed)):
            moments = [_count_in(own, absent) for own in moments]
    # A simulation may cut one table into sites of a few rows each. If they all withheld their sums,
    # its numeric columns could not be scaled and would be left out of the model.
    elif not (simulated and schema.rows < 2 * MIN_VALUES):
        moments = [
            Moments(withheld=m.count + m.withheld) if m.count < MIN_VALUES else m for m in moments
        ]
    spellings = {
        key: sent
        for key, forms in train.spellings.items()
        if (sent := [form for form in forms if tidy(form) in schema.names_in(key)])
    }
    return schema.model_copy(update={"moments": moments, "spellings": spellings, "min_rows": floor})


def _count_in(moments: Moments, rows: int) -> Moments:
    """With so many more rows at the mean, which would otherwise look like missing values."""
    key = "count" if moments.count else "withheld"
    held = getattr(moments, key)
    return moments.model_copy(update={key: held + rows}) if held else moments


def _name_common(schema: Schema, site: SiteData, floor: int) -> Schema:
    """Leave out the names that fewer than `floor` people hold. Their rows stay as they are."""
    # A name's weights come from its training rows, so those are the ones to count.
    rows, columns = site.naming_rows, []
    people = people_of(rows)
    for place, column in enumerate(site.train.columns):
        values = np.asarray(rows.x)[:, place]
        present = ~np.isnan(values)
        if column.kind == "number" and len(np.unique(people[present])) >= floor:
            columns.append(column)
        else:
            common = common_values(values[present], people[present], floor)
            named = compress(column.categories, np.isin(column.codes, common))
            columns.append(Column.of(column.name, list(named)))
    named_classes = [schema.classes[k] for k in common_values(rows.y, people, floor)]
    if schema.declared:  # the list is public, and does not show whether a few hold a class or none
        changes: dict[str, object] = {
            "rare_classes": sorted(set(schema.classes) - set(named_classes))
        }
    else:
        changes = {"classes": named_classes}
    if (outcome := rows.outcome) and outcome.findings and not outcome.is_listed:
        assert rows.outcomes is not None
        is_common = (len(np.unique(people[own == 1])) >= floor for own in rows.outcomes.T)
        findings = list(compress(outcome.findings, is_common))
        changes["outcome"] = outcome.model_copy(update={"findings": findings})
    return schema.model_copy(update={"columns": columns, **changes})


def pool(datasets: Sequence[Dataset]) -> Dataset:
    """All rows as one data set, for centralised training."""
    layouts = [(d.kind, d.x.shape[1:], [*d.classes], [*d.columns], d.outcome) for d in datasets]
    if any(layout != layouts[0] for layout in layouts):
        # The schema comes from the files' categories, so any rows of the same files pool alike.
        blank = {
            d.origin: d.take([]).describe().model_copy(update={"columns": d.columns})
            for d in datasets
        }
        schema = merge_schemas(blank)
        datasets = [dataset.conform(schema) for dataset in datasets]
    # Where only some sites' rows are grouped, each of the others' is a group of its own.
    groups, start = [], 0
    for d in datasets:
        groups.append(np.arange(start, start := start + len(d)) if d.groups is None else d.groups)
    is_grouped = any(d.groups is not None for d in datasets)
    keys = [d.keys for d in datasets if d.keys is not None]
    outcomes = [d.outcomes for d in datasets if d.outcomes is not None]
    places = [d.places for d in datasets if d.places is not None]
    # Sites may use the same ids for different people, who then count as fewer than they are.
    has_patients = any(d.patients is not None for d in datasets)
    return replace(
        datasets[0],
        patients=np.concatenate([people_of(d) for d in datasets]) if has_patients else None,
        checksums=None,
        places=np.concatenate(places) if places else None,
        limited=Limited(*map(sum, zip(*(d.limited for d in datasets), strict=True))),
        x=concatenate([d.x for d in datasets]),
        y=np.concatenate([d.y for d in datasets]),
        outcomes=np.concatenate(outcomes) if outcomes else None,
        site_ids=None,
        site_names=(),
        groups=np.concatenate(groups) if is_grouped else None,
        ids=None,
        keys=np.concatenate(keys) if keys else None,
        side_columns={
            name: np.concatenate([d.side_columns[name] for d in datasets])
            for name in datasets[0].side_columns
        },
    )


def _draw(groups: NDArray[np.int64], seed: int, purpose: str) -> NDArray[np.float64]:
    """A number in [0, 1) for each row, which depends on the seed and the row's group alone."""
    distinct, index = np.unique_inverse(groups)
    draws = [derive_seed(seed, purpose, group) >> 10 for group in distinct.tolist()]
    return np.array(draws, dtype=np.float64)[index] / 2**53

"""What the sites' rows are like, as sums that keep to the floors."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from scipy.stats import rankdata

from nucfl.agreement import columns
from nucfl.agreement.labels import sum_classes
from nucfl.calibration.metrics import Floats, Labels
from nucfl.client.gate import Job, SiteRequest
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.core import Answer, Arrays, Shapes, Split, are_counts
from nucfl.data.dataset import Dataset
from nucfl.data.people.copies import RowHashes
from nucfl.data.schema.features import inputs_last
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import people_of
from nucfl.drift.federation import Cells, describe_federation
from nucfl.drift.reference import InputReference
from nucfl.errors import Fault, InputError

# These keep the sums small. The classes and the features beyond them are not compared.
_MOST_CLASSES, _MOST_COUNTS, _MOST_FEATURES = 100, 2**21, 1024
_MOST_PEOPLE, _MOST_VALUES = 10_000, 2**22
_FEWEST_MARKED_SUMS = 30  # fewer could be equal at two sites by chance


class Profile(SiteRequest):
    name = "profile"
    wording = "a profile for comparing the sites: each input's coarse histogram and ranks by class"
    split: ClassVar[Split] = "train"
    floored = "cells"
    most_answers = 1

    classes: PositiveInt
    inputs: NonNegativeInt
    features: NonNegativeInt

    @classmethod
    def of(cls, schema: Schema) -> Self:
        # A backbone's features have no units, and its own inputs are token ids or whole images.
        inputs = 0 if schema.backbone else len(schema.moments)
        features = 0 if schema.backbone and schema.codes else len(_list_features(schema))
        most = np.clip(_MOST_COUNTS // max(inputs * columns.CELLS, 1), 2, _MOST_CLASSES)
        return cls(classes=min(len(schema.classes), int(most)), inputs=inputs, features=features)

    def shapes(self, classes: int) -> Shapes:
        return {
            "histograms": (self.inputs, self.classes, columns.CELLS),
            "distances": (self.classes, self.features),
            "pairs": (self.classes, self.classes),
        }

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["histograms"]) and are_counts(answer["pairs"])

    def answer(self, job: Job) -> Answer:
        rows = job.rows()
        if self != Profile.of(rows.plan.agreed):
            problem = "The server asks for a profile that is not of the plan's schema."
            raise InputError(problem, public=Fault("bad-request"))
        return Answer(Sample.of(rows.data.train, rows.plan.agreed).summarise(job.floor))


@dataclass(frozen=True)
class Sample:
    """One row of each person, up to a number that is ample for the comparison."""

    schema: Schema
    x: Floats
    labels: Labels

    @classmethod
    def of(cls, rows: Dataset, schema: Schema) -> Self:
        """`rows` are in random order."""
        profile, labels = Profile.of(schema), rows.match_labels(schema)
        firsts = np.sort(np.unique(people_of(rows), return_index=True)[1])
        most = _most_people(schema) if profile.features else 0
        chosen = firsts[labels[firsts] < profile.classes][:most]
        kept = rows.take(chosen).conform(schema)
        return cls(schema, np.asarray(kept.x, np.float64), kept.y)

    @classmethod
    def of_all(cls, rows: Dataset, schema: Schema) -> Self:
        """In an order that follows from the rows alone, so that a copy gives the same sample."""
        return cls.of(rows.take(np.argsort(RowHashes(rows).ids)), schema)

    @cached_property
    def inputs(self) -> Floats:
        """A value of each input for each row. An image gives one of its pixels."""
        if not self.schema.is_image or not len(self.x):
            return self.x
        pixels = inputs_last(self.x).reshape(len(self.x), -1, len(self.schema.moments))
        places = np.random.default_rng(0).integers(pixels.shape[1], size=len(pixels))
        return np.asarray(pixels[np.arange(len(pixels)), places])

    def find_commonest(self, place: int) -> tuple[float, int, int]:
        """An input's commonest value, the people who have it, and those who have another."""
        values = self.inputs[:, place]
        found = np.unique_counts(values[~np.isnan(values)])
        if not found.counts.size:
            return math.nan, 0, 0
        most = int(found.counts.max())
        return float(found.values[found.counts.argmax()]), most, int(found.counts.sum()) - most

    def count(self, place: int, floor: int) -> Floats:
        """An input's histograms by class."""
        present = ~np.isnan(values := self.inputs[:, place])
        by_class = (values[present & (self.labels == k)] for k in range(self._profile.classes))
        if not is_text(self.schema, place):
            return np.array([columns.count_numbers(own, floor) for own in by_class])
        codes = self.schema.columns[place].codes
        return np.array([columns.count_codes(np.searchsorted(codes, v), floor) for v in by_class])

    def rank(self, floor: int) -> Floats:
        """Ranks within the site have no unit and no outlier. A missing value takes the middle."""
        places, codes = _list_features(self.schema)[: self._profile.features].T
        x = self.x.reshape(len(self.x), math.prod(self.schema.shape))[:, places.astype(int)]
        x = np.where(np.isnan(codes) | np.isnan(x), x, x == codes)
        ranks = np.nan_to_num(2 * rankdata(x, axis=0, nan_policy="omit") - 1)
        present = (~np.isnan(x)).sum(0)
        ranks = np.where(np.isnan(x), 0, ranks / present.clip(1) - 1)
        # Where a few people alone differ, a sum would show their classes.
        differing = (ranks != np.median(ranks, axis=0)).sum(0) if len(x) else 0
        return np.asarray(ranks * (differing >= floor))

    def summarise(self, floor: int) -> Arrays:
        """An input that is constant here says nothing of its unit, and may be a placeholder."""
        profile = self._profile
        histograms = np.zeros(profile.shapes(0)["histograms"])
        for place in range(profile.inputs if len(self.x) else 0):
            if self.find_commonest(place)[2] >= floor:
                histograms[place] = self.count(place, floor)
        by_class = sum_classes(self.rank(floor), self.labels, profile.classes, floor)
        return {"histograms": histograms, **by_class}

    def mark(self, experiment: str) -> str:
        """A hash of the sums. One of the rows would let a server test a guess at one person's."""
        sums = self.summarise(max(self.schema.min_rows, FEWEST_PEOPLE)).values()
        if sum(map(np.count_nonzero, sums)) < _FEWEST_MARKED_SUMS:
            return ""
        content = b"".join((own.round(3) + 0.0).tobytes() for own in sums)
        return hashlib.sha256(experiment.encode() + content).hexdigest()

    @cached_property
    def _profile(self) -> Profile:
        return Profile.of(self.schema)


def publish_profile(
    schema: Schema, histograms: Floats | None, examples: Sequence[int], sparse: Sequence[str]
) -> InputReference:
    """The sites' summed histograms as a model keeps them. `examples` are each site's rows."""
    cells = {}
    # An image's histogram is of single pixels, which no new file is compared by.
    for place, counts in enumerate([] if histograms is None or schema.is_image else histograms):
        counts = counts.sum(0)
        if schema.columns and (column := schema.columns[place]).kind == "category":
            places = np.arange(len(column.codes))
            places = (
                places if is_text(schema, place) else columns.find_cells(column.codes.astype(float))
            )
            # A profile has no cell for the categories beyond its last.
            cells[place] = Cells(np.pad(counts, (0, len(places)))[places])
        else:
            cells[place] = Cells(counts, columns.ENDS, columns.are_codes(counts))
    rows = sum(min(count, _most_people(schema)) for count in examples)
    return describe_federation(schema, cells, len(examples), rows, sparse)


def _most_people(schema: Schema) -> int:
    """In one site's profile."""
    return int(np.clip(_MOST_VALUES // math.prod(schema.shape), 500, _MOST_PEOPLE))


def is_text(schema: Schema, place: int) -> bool:
    """Whether an input's values have no order. Small whole numbers may be one coding of another."""
    if not schema.columns or (column := schema.columns[place]).kind != "category":
        return False
    return not (
        column.coded_by_value
        and columns.are_codes(columns.count_numbers(column.codes.astype(float), 1))
    )


def _list_features(schema: Schema) -> Floats:
    """Each feature's place in a flat row, and the code of its category or else NaN."""
    if not schema.columns:
        places = np.arange(math.prod(schema.shape))
        listed = np.column_stack([places, np.full(len(places), np.nan)])
    else:
        by_column = (column.codes if column.categories else [np.nan] for column in schema.columns)
        listed = np.array([(place, code) for place, own in enumerate(by_column) for code in own])
    return listed[:: math.ceil(len(listed) / _MOST_FEATURES)]

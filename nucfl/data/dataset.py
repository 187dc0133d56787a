"""Labelled rows as their file held them, and their translation to an agreed schema."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.cache import Keys, as_keys, hash_key
from nucfl.data.findings import Finding, Stop, data_error, does_not_fit
from nucfl.data.identity import Checksums
from nucfl.data.images.dicom import Display
from nucfl.data.images.files import ImageFiles
from nucfl.data.schema.conform import conform_columns, conform_pixels, conform_shape, pixel_range
from nucfl.data.schema.features import Column, Moments, measure
from nucfl.data.schema.naming import MISSING, in_order, map_labels, match_classes, normalize_value
from nucfl.data.schema.outcome import Outcome, conform_outcomes
from nucfl.data.schema.schema import Kind, Schema
from nucfl.data.storage import Rows, chunks, load_if_small, transform
from nucfl.errors import InputError, listing
from nucfl.runtime.seeds import derive_rng

if TYPE_CHECKING:
    from torch import Tensor

    from nucfl.data.schema.encoder import LazyTensor
    from nucfl.data.tables.table import Cells

# The splits that a source itself may hold, as MNIST does.
SourceSplit = Literal["train", "test", "val"]
# What to read of new rows: their inputs, also a table's unused columns, or also labels and groups.
Keep = Literal["inputs", "columns", "labels"]
# The label of a new row whose outcome is not known.
UNLABELLED = -1


class Limited(NamedTuple):
    """What data.limit left out."""

    rows: int = 0
    people: int = 0  # who have no row left
    affected: int = 0  # people who lost any row


UNLIMITED = Limited()


@dataclass(frozen=True, eq=False)
class Dataset:
    """`x` is uint8 or float32 (a table: numbers, category codes, NaN); `y` indexes `classes`.

    Until a backbone has prepared it, `x` may instead hold each row's text or image's path.
    """

    x: Rows
    y: NDArray[np.int64]
    classes: Sequence[str]
    origin: str
    kind: Kind = "array"
    declared: bool = False
    columns: Sequence[Column] = ()
    # Each row's writer, or its value of data.site_column, as an index into `site_names`.
    site_ids: NDArray[np.int64] | None = None
    site_names: Sequence[str] = ()
    # Each row's group, named by data.group or shown by the rows. It is a hash, and never leaves.
    groups: NDArray[np.int64] | None = None
    grouped_by: tuple[str, ...] = ()  # what a group's rows share, as in "a value of mrn"
    # Each row's patient as any site would know them, even if none has two rows here. -1 if blank.
    ids: NDArray[np.int64] | None = None
    # Whose each row is, where the file shows that better than `groups` do. See `people`.
    patients: NDArray[np.int64] | None = None
    # Other values that go with each row and are not inputs, by name.
    side_columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    # These three are as in Schema.
    bounds: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    codes: Sequence[str] = ()
    spellings: Mapping[str, list[str]] = field(default_factory=dict)
    # The columns that the settings name as inputs and the file lacks. They are empty ones.
    absent: Sequence[str] = ()
    unfound: Mapping[str, str] = field(default_factory=dict)  # other such names, with their keys
    # For each input whose bounds leave few people between them: those beyond its emptier end.
    clipped: Mapping[str, int] = field(default_factory=dict)
    # What the reader and the checks mended or noted. New rows may also have a stop here, since
    # `monitor` reads such a file all the same. `nucfl.drift` raises it.
    findings: tuple[Finding, ...] = ()
    confirmed: Collection[str] = ()  # the names in data.confirm, with LABELS for the label's
    # The hash of the backbone that prepared `x`, and of what each row was made from.
    backbone: str | None = None
    keys: Keys | None = None
    checksums: Checksums | None = None  # only at a real site
    # The column of model.risk_column, and how many of the file's rows were left out for lacking it.
    risk_column: str | None = None
    without_risk: int = 0
    # Each row's place among all that its source held, for the list of where they went.
    places: NDArray[np.int64] | None = None
    source_rows: int = 0
    limited: Limited = UNLIMITED
    # Of a time to an event, or several findings. data/schema/outcome.py has their layout.
    outcome: Outcome | None = None
    outcomes: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: ArrayLike) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            outcomes=None if self.outcomes is None else self.outcomes[rows],
            site_ids=None if self.site_ids is None else self.site_ids[rows],
            groups=None if self.groups is None else self.groups[rows],
            ids=None if self.ids is None else self.ids[rows],
            patients=None if self.patients is None else self.patients[rows],
            keys=None if self.keys is None else self.keys[rows],
            places=None if self.places is None else self.places[rows],
            checksums=self.checksums and self.checksums[rows],
            side_columns={name: values[rows] for name, values in self.side_columns.items()},
        )

    @property
    def people(self) -> NDArray[np.int64] | None:
        """Whose each row is, for counting people. None if each row is another person's."""
        return self.groups if self.patients is None else self.patients

    def count_people(self) -> int:
        return len(self) if self.people is None else len(np.unique(self.people))

    def numbered(self) -> Self:
        """As a whole source, whose rows keep their places through every later cut."""
        return replace(self, places=np.arange(len(self)), source_rows=len(self))

    def limit(self, rows: int | None, seed: int) -> Self:
        """At most this many rows, drawn at random and kept in their order."""
        if rows is None or rows >= len(self):
            return self
        order = derive_rng(seed, "limit").permutation(len(self))
        kept, others = self.take(np.sort(order[:rows])), order[rows:]
        affected = len(others if self.people is None else np.unique(self.people[others]))
        people = self.count_people() - kept.count_people()
        return replace(kept, limited=Limited(len(others), people, affected))

    def one_per_group(self, seed: int) -> NDArray[np.int64]:
        """The indices of independent rows: one drawn from each group, or all if there are none."""
        if self.groups is None:
            return np.arange(len(self))
        order = derive_rng(seed, "one per group").permutation(len(self))
        return np.sort(order[np.unique(self.groups[order], return_index=True)[1]])

    def identify_rows(self) -> Self:
        """Hash each row's file, text or values, which is how the cache knows it."""
        if self.keys is not None:
            return self
        x = np.asarray(self.x)
        if self.kind == "images":
            return replace(self, keys=ImageFiles(x, self.origin).identify().keys)
        layout = repr((x.shape[1:], x.dtype.str, 255)).encode()
        rows = (row.encode() if x.dtype == object else layout + row.tobytes() for row in x)
        return replace(self, keys=as_keys(map(hash_key, rows)))

    def image_files(self, options: ReadOptions) -> ImageFiles:
        """The files, while `x` still holds their paths."""
        return ImageFiles(np.asarray(self.x), self.origin, Display.of(options), self.keys)

    def with_absent_columns(self) -> Self:
        if not self.absent:
            return self
        x = np.pad(np.asarray(self.x), [(0, 0), (0, len(self.absent))], constant_values=np.nan)
        return replace(self, x=x, columns=[*self.columns, *(Column.of(n, []) for n in self.absent)])

    def with_findings(self, *findings: Finding) -> Self:
        return replace(self, findings=(*self.findings, *findings))

    @property
    def notes(self) -> list[str]:
        """What was mended or noted, as sentences."""
        return [str(finding) for finding in self.findings if not isinstance(finding, Stop)]

    def fingerprint(self) -> str:
        """Checkpoints hold digests of this, so its value must never change."""
        layout = (self.x.shape, self.x.dtype.str, list(self.classes), list(self.columns))
        digest = hashlib.sha256(repr(layout).encode())
        # A backbone's features differ in their last digits between passes, so their keys are used.
        inputs = chunks(self.x if self.keys is None else self.keys)
        others = (own for own in (self.y, self.groups, self.outcomes) if own is not None)
        for array in chain(inputs, others):
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def relabel(self, label_map: Mapping[str, str]) -> Self:
        if not label_map:
            return self
        names = map_labels(self.classes, label_map)
        classes = list(dict.fromkeys(names)) if self.declared else in_order(names)
        return replace(self, y=match_classes(names, classes)[self.y], classes=classes)

    def tensors(self, schema: Schema) -> tuple["Tensor | LazyTensor", "Tensor"]:
        """Raw rows for the Encoder, and labels as indices into the schema's classes."""
        import torch

        from nucfl.data.schema.encoder import as_tensor

        conformed = self.conform(schema)
        return as_tensor(load_if_small(conformed.x)), torch.from_numpy(conformed.y)

    def conform(self, schema: Schema) -> Self:
        """The same rows with the schema's shape, columns and classes."""
        x = self.x
        if self.backbone != schema.backbone:
            raise does_not_fit(self.origin, "was not prepared by the model's backbone.")
        if self.kind == "table":
            x = conform_columns(np.asarray(x), self.columns, schema, self.origin)
        elif not self.backbone:
            conform = conform_pixels if self.kind == "images" else conform_shape
            x = transform(x, partial(conform, schema=schema, origin=self.origin))
        y = self.match_labels(schema)
        agreed = replace(self, classes=schema.classes, declared=schema.declared, absent=())
        agreed = replace(agreed, outcome=schema.outcome, outcomes=self.match_outcomes(schema))
        return replace(agreed, x=x, y=y, columns=schema.columns)

    def match_outcomes(self, schema: Schema) -> NDArray[np.float64] | None:
        """`outcomes`, with the schema's findings."""
        if self.outcomes is None or not (self.outcome and schema.outcome):
            return None
        return conform_outcomes(self.outcomes, self.outcome.findings, schema.outcome.findings)

    def match_labels(self, schema: Schema) -> NDArray[np.int64]:
        """The labels as indices into the schema's classes."""
        y = match_classes(self.classes, schema.classes)[self.y]
        if (y < 0).any():
            unknown = listing(self.classes[k] for k in np.unique(self.y[y < 0]))
            raise data_error(
                "bad-labels",
                f"{self.origin} has the labels {unknown}, which are not among the classes that "
                f"the sites name ({listing(schema.classes)}). Remove them or use data.label_map.",
                "data.label_map",
            )
        return y

    def refuse_rare_labels(self, schema: Schema) -> None:
        """A model's weights for a class of a few people would be those people's rows."""
        common = [name for name in schema.classes if name not in schema.rare_classes]
        is_rare = match_classes(self.classes, common)[self.y] < 0
        if is_rare.any():
            rare = listing(self.classes[k] for k in np.unique(self.y[is_rare]))
            raise data_error(
                "rare-class",
                f"{self.origin} has the labels {rare}, which no site names, because none has "
                f"{schema.min_rows} such people to train on. Merge them into other classes with "
                "data.label_map, or remove those rows.",
                "data.label_map",
            )

    def describe(self, others: Sequence["Dataset"] = (), with_moments: bool = True) -> Schema:
        """The schema of these training rows, with the categories of `others` too."""
        columns, measured = list(self.columns), self if with_moments else self.take([])
        if self.backbone and self.codes:
            # Nothing scales a backbone's own inputs, and sums of token ids would tell of the words.
            moments = [Moments(withheld=len(measured))] * len(self.codes)
        else:
            moments = measure(measured.x)
        for place, column in enumerate(columns):
            values = np.concatenate([np.asarray(rows.x)[:, place] for rows in (self, *others)])
            if column.kind != "number" or np.isnan(values).all():
                used = compress(column.categories, np.isin(column.codes, values))
                columns[place] = Column.of(column.name, list(used))
                moments[place] = Moments(withheld=moments[place].count)
        return Schema(
            kind=self.kind,
            shape=self.x.shape[1:],
            classes=list(self.classes),
            declared=self.declared,
            columns=columns,
            absent=list(self.absent),
            pixel_range=pixel_range(self.x),
            rows=len(self),
            moments=moments,
            bounds=dict(self.bounds),
            codes=list(self.codes),
            backbone=self.backbone,
            risk_column=self.risk_column,
            is_grouped=self.groups is not None,
            outcome=self.outcome,
        )


@dataclass(frozen=True, eq=False)
class NewDataset(Dataset):
    """Rows for a finished model. `classes` are the model's, and `y` may hold UNLABELLED."""

    unused: Sequence["Cells"] = ()  # a table's columns that are not inputs
    files: Sequence[str] = ()  # each image's path inside its folder
    reasons: Sequence[str] = ()  # why each row is referred whatever its confidence, or ""
    # By column: each row's category if the model lacks it, and else "". `x` has NaN for those.
    unknown: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)
    has_named_groups: bool = False  # and not ones that were found, whose ids other files may reuse

    @classmethod
    def of(
        cls, x: Rows, schema: Schema, origin: str, kind: Kind, unused: Sequence["Cells"] = ()
    ) -> Self:
        y = np.full(x.shape[:1], UNLABELLED)
        return cls(x, y, schema.classes, origin, kind, unused=unused)

    def with_labels(
        self, names: Sequence[str], index: NDArray[Any], label_map: Mapping[str, str]
    ) -> Self:
        """The rows labelled with `names[index]`. A missing value is an outcome not yet known."""
        mapped = map_labels(names, label_map)
        places = match_classes(mapped, self.classes)
        unmatched = compress(mapped, places < 0)
        if unknown := {name for name in unmatched if normalize_value(name) not in MISSING}:
            raise InputError(
                f"{self.origin} has the labels {listing(in_order(unknown))}, which are not among "
                f"the model's classes ({listing(self.classes)}). Remove those rows, or rename them "
                "with data.label_map."
            )
        return replace(self, y=places[index])

    def take(self, indices: ArrayLike) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        files, reasons = (own and [own[row] for row in rows] for own in (self.files, self.reasons))
        unused = [replace(cells, index=cells.index[rows]) for cells in self.unused]
        unknown = {name: own[rows] for name, own in self.unknown.items()}
        taken = replace(super().take(rows), unused=unused, unknown=unknown)
        return replace(taken, files=files, reasons=reasons)

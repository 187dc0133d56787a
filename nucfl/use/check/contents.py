"""How a file was read, and what its schema would tell the server."""

import math

import numpy as np

from nucfl.data.dataset import Dataset
from nucfl.data.rows import chunks
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import Schema
from nucfl.data.splits import SiteData
from nucfl.errors import listing

_MOST_FEATURES = 20


def describe_rows(dataset: Dataset, site: SiteData) -> list[str]:
    groups = "" if dataset.groups is None else f" in {len(np.unique(dataset.groups)):,} groups"
    counts = np.bincount(dataset.y, minlength=len(dataset.classes))
    classes = (f"{name} ({n:,})" for name, n in zip(dataset.classes, counts, strict=True))
    lines = [
        f"{len(dataset):,} rows{groups}: {len(site.train):,} to train on, {len(site.holdout):,} "
        f"held out and {len(site.test):,} to test on.",
        f"Classes, with their rows: {listing(classes, most=len(counts))}.",
    ]
    if not dataset.columns and not dataset.backbone:
        lines.append(f"Each row has the shape {dataset.x.shape[1:]}.")
    return lines


def tabulate_inputs(dataset: Dataset, sent: Schema, with_sums: bool) -> list[list[str]]:
    """A row for each column, feature or channel, under a row of headings."""
    rows = [["Input", "Read as", "Gaps", "In the schema"]]
    for place, (name, moments) in enumerate(zip(sent.input_names, sent.moments, strict=True)):
        if not dataset.columns and place == _MOST_FEATURES:
            rows.append([f"{len(sent.moments) - place:,} more", "", "", "likewise"])
            break
        kind: str = dataset.columns[place].kind if dataset.columns else "number"
        if name in sent.codes:
            kind = "code"
        elif name in sent.bounds:
            kind += " from {:g} to {:g}".format(*sent.bounds[name])
        gaps = 0 if sent.is_image else sum(np.isnan(x[:, place]).sum() for x in chunks(dataset.x))
        categories = sent.columns[place].categories if sent.columns else []
        sums = _describe_sums(moments) if with_sums else "only what is declared"
        told = "; ".join([sums, *map(repr, categories)])
        rows.append([f"channel {name}" if sent.is_image else name, kind, f"{gaps:,}", told])
    return rows


def _describe_sums(moments: Moments) -> str:
    if not moments.count:
        return f"count {moments.withheld:,}"
    deviation = math.sqrt(moments.squares / moments.count)
    return f"count {moments.count:,}; mean {moments.mean:.4g}; deviation {deviation:.4g}"

"""Merging the sites' schemas into the agreed one, and refusing a site that it cannot hold."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import compress
from typing import TypeVar

import numpy as np

from nucfl.data.findings import does_not_fit
from nucfl.data.schema import naming
from nucfl.data.schema.features import Column, Moments
from nucfl.data.schema.outcome import merge_outcomes
from nucfl.data.schema.schema import MAX_CLASSES, MAX_VALUES_PER_ROW, Schema
from nucfl.errors import InputError, SitesError, listing

_KIND_WORDS = {"array": "arrays", "images": "image files", "table": "a table"}
_COLUMN_WORDS = {"number": "numbers", "category": "text"}

T = TypeVar("T")


def merge_schemas(descriptions: Mapping[str, Schema]) -> Schema:
    """The schema that covers every site, whatever order they answered in."""
    sites = dict(sorted(descriptions.items()))
    # The commonest layout is the reference, so that a message blames the odd site out.
    layouts = [(s.kind, s.shape, *(c.name for c in s.columns)) for s in sites.values()]
    usual = _commonest(layouts)
    reference = next(s for s, own in zip(sites.values(), layouts, strict=True) if own == usual)
    _check_each(sites, partial(_check_layout, reference))
    names = _merge_names(sites)
    if reference.columns:
        columns = [Column.of(name, []) for name in names]
        reference = reference.model_copy(update={"columns": columns, "shape": (len(names),)})
    lacking = ({*names} - {*site.input_names} | {*site.absent} for site in sites.values())
    shape = reference.shape
    if reference.kind == "images":
        size = max((site.shape[:2] for site in sites.values()), key=lambda s: (math.prod(s), s))
        shape = size + max(site.shape[2:] for site in sites.values())
    channels = max(len(site.moments) for site in sites.values())
    by_site = [align_moments(reference, site, channels) for site in sites.values()]
    moments = [Moments.merge(parts) for parts in zip(*by_site, strict=True)]
    classes = _merge_classes(sites)
    schema = Schema(
        kind=reference.kind,
        shape=shape,
        classes=classes,
        declared=any(site.declared for site in sites.values()),
        rare_classes=_merge_rare_classes(classes, sites),
        columns=_merge_columns(reference.columns, moments, sites),
        absent=sorted(set[str]().union(*lacking)),
        pixel_range=_commonest(site.pixel_range for site in sites.values()),
        rows=sum(site.rows for site in sites.values()),
        moments=moments,
        # "*" in data.bounds or data.codes covers only the columns that each site has.
        bounds={k: v for s in (*sites.values(), reference) for k, v in s.bounds.items()},
        codes=list(dict.fromkeys(code for s in (reference, *sites.values()) for code in s.codes)),
        missing_zeros=reference.missing_zeros,
        backbone=reference.backbone,
        risk_column=reference.risk_column,
        outcome=merge_outcomes(site.outcome for site in sites.values()),
        min_rows=max(site.min_rows for site in sites.values()),
        is_grouped=any(site.is_grouped for site in sites.values()),
    )
    _check_each(sites, partial(check_fits, schema))
    if not 0 < math.prod(schema.encoded_shape) <= MAX_VALUES_PER_ROW:
        raise InputError("The columns hold too few values at every site, or too many categories.")
    return schema


def _check_each(sites: Mapping[str, Schema], check: Callable[[Schema, str], None]) -> None:
    unfit = {}
    for name, site in sites.items():
        try:
            check(site, name)
        except InputError as error:
            unfit[name] = str(error)
    if unfit:
        raise SitesError("\n".join(unfit.values()), unfit)


def _merge_names(sites: Mapping[str, Schema]) -> list[str]:
    """Every site's columns, in the commonest order among the sites that have the most."""
    widths = [len(site.columns) - len(site.absent) for site in sites.values()]
    widest = compress(sites.values(), np.equal(widths, max(widths)))
    usual = _commonest(tuple(column.name for column in site.columns) for site in widest) or ()
    return list(dict.fromkeys([*usual, *(c.name for s in sites.values() for c in s.columns)]))


def _commonest(values: Iterable[T | None]) -> T | None:
    counts = Counter(value for value in values if value)
    return max(counts, key=counts.__getitem__, default=None)


def check_fits(schema: Schema, site: Schema, name: str) -> None:
    """Refuse a site whose data the agreed schema cannot hold."""
    _check_layout(schema, site, name)
    places = naming.match_classes(site.classes, schema.classes).tolist()
    if -1 in places or (site.declared and places != list(range(len(schema.classes)))):
        own, agreed = f"the classes {listing(site.classes)}", listing(schema.classes)
        raise _differs(name, own, agreed, "Use one list everywhere, or data.label_map.")
    if len({schema.pixel_range, site.pixel_range} - {None}) > 1:
        raise _differs(name, f"pixels from {site.pixel_range}", schema.pixel_range, "Rescale them.")
    kinds = {column.name: column.kind for column in schema.columns}
    for column in site.columns:
        if {column.kind, kinds.get(column.name)} == {"number", "category"}:
            own = f"{_COLUMN_WORDS[column.kind]} in column {column.name}"
            advice = "Say which value is which in data.map."
            raise _differs(name, own, _COLUMN_WORDS[kinds[column.name]], advice)


def _check_layout(reference: Schema, site: Schema, name: str) -> None:
    if site.backbone != reference.backbone:
        own, agreed = (f"the backbone {str(side.backbone)[:12]}" for side in (site, reference))
        raise _differs(name, own, agreed, "Give every site a copy of the same files.")
    if site.kind != reference.kind:
        advice = "Every site needs the same kind of data."
        raise _differs(name, _KIND_WORDS[site.kind], _KIND_WORDS[reference.kind], advice)
    if site.kind == "array" and site.shape != reference.shape:
        raise _differs(name, f"rows of shape {site.shape}", reference.shape, "Use one shape.")


def _differs(site: str, own: str, agreed: object, advice: str) -> InputError:
    return does_not_fit(f"Site {site}", f"has {own}, but the federation has {agreed}. {advice}")


def align_moments(reference: Schema, site: Schema, channels: int) -> list[Moments]:
    if site.kind == "table":
        by_name = {c.name: moments for c, moments in zip(site.columns, site.moments, strict=True)}
        return [by_name.get(column.name, Moments()) for column in reference.columns]
    # A grey site's one channel stands for all three.
    return site.moments * (channels // len(site.moments))


def _merge_classes(sites: Mapping[str, Schema]) -> list[str]:
    declared = _commonest(tuple(site.classes) for site in sites.values() if site.declared)
    spellings = Counter(label for site in sites.values() for label in site.classes)
    if declared:
        classes = list(declared)
    else:
        key = (
            str
            if any(naming.case_matters(site.classes) for site in sites.values())
            else naming.normalize_value
        )
        rarest_first = sorted(spellings, key=lambda label: (spellings[label], label))
        classes = naming.in_order({key(label): label for label in rarest_first}.values())
    if len(classes) < 2 and (floor := max(site.min_rows for site in sites.values())) > 1:
        raise InputError(
            f"A classifier needs two classes, and only {listing(classes) or 'none'} is the label "
            f"of {floor} people in one site's training rows. Check data.label and data.label_map, "
            "and that any data.group names a person and not a site."
        )
    if len(classes) < 2:
        raise InputError(f"Every row has the label {classes[0]}. A classifier needs two classes.")
    if len(classes) > MAX_CLASSES:
        raise InputError(f"The sites hold {len(classes):,} classes; the limit is {MAX_CLASSES:,}.")
    return classes


def _merge_rare_classes(classes: list[str], sites: Mapping[str, Schema]) -> list[str]:
    common = (name for s in sites.values() for name in set(s.classes) - set(s.rare_classes))
    places = set(naming.match_classes(common, classes).tolist())
    return [name for place, name in enumerate(classes) if place not in places]


def _merge_columns(
    reference: list[Column], moments: list[Moments], sites: Mapping[str, Schema]
) -> list[Column]:
    held: dict[str, list[Column]] = {column.name: [] for column in reference}
    for site in sites.values():
        for column in site.columns:
            held[column.name].append(column)
    agreed = []
    for (name, columns), sums in zip(held.items(), moments, strict=False):
        categories = naming.in_order(
            category for column in columns for category in column.categories
        )
        numeric = _commonest(c.kind for c in columns if c.kind != "empty") == "number"
        numeric &= bool(sums.count or not sums.withheld)  # too few values at every site
        agreed.append(Column(name=name, kind="number") if numeric else Column.of(name, categories))
    return agreed

"""Checks for images that decode without error, but not to the picture that they hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.checks import ParsedSource
from nucfl.data.dataset import Dataset, NewDataset
from nucfl.data.findings import Finding, Mend, Note, Remedy, Stop, is_confirmed
from nucfl.data.images.contrast import FLAT_LEVELS, Contrast
from nucfl.errors import listing
from nucfl.evaluation.intervals import wilson_interval

# The end of a series may rightly show nothing, so dark pictures stop a run only from this share.
_MANY = 1 / 4
_STRICT = 3  # times the variance, which makes a 95% bound one of 3.4 standard errors


def check_scan_contrast(source: ParsedSource) -> Iterator[Finding]:
    """DICOM and 16-bit images may come out nearly flat in 8 bits. Every such file is measured."""
    dataset, options = source.dataset, source.options
    if dataset.kind != "images" or is_confirmed(PIXELS, options):
        return
    scans = dataset.image_files(options).measure()
    yield from _check_tables(scans)
    flat, sure = _find_flat(scans)
    if not flat:
        return
    is_many, has_window = len(flat) >= _MANY * len(scans), PIXELS in options.bounds
    if has_window:  # a server chooses it, so what follows from it must not turn on a few people
        ids = (sign.ids[flat] for sign in source.signs if sign.strength in ("named", "strong"))
        is_many &= min([len(flat), *(len(np.unique(own)) for own in ids)]) >= source.floor
    if not is_many and (has_window or not sure):
        yield Note(f"{_count_flat(scans, flat)}, as in a viewer with the same window.")
    else:
        yield _stop_at_flat(dataset, options, scans, flat)


def check_new_scans(rows: NewDataset, options: ReadOptions) -> NewDataset:
    """The same for a model's new rows, while they are still paths. A flat one is referred.

    A few files may be dark by chance, so the share that stops them must be beyond it.
    """
    if rows.kind != "images" or is_confirmed(PIXELS, options):
        return rows
    scans = rows.image_files(options).measure()
    rows, (flat, sure) = rows.with_findings(*_check_tables(scans)), _find_flat(scans)
    if len(sure) < len(scans) and wilson_interval(len(flat), len(scans), _STRICT)[0] < _MANY:
        # It takes many files that leave two bits unused to show that they are on another scale.
        flat = sorted({*sure, *(row for row in flat if scans[row].is_flat)})
        found: Finding = Note(f"{_count_flat(scans, flat)}, so they are referred.")
    elif flat:
        found = _stop_at_flat(rows, options, scans, flat)
    if not flat:
        return rows
    reasons = np.where(np.isin(np.arange(len(rows)), flat), "nearly flat in 8 bits", "")
    return replace(rows, reasons=reasons.tolist()).with_findings(found)


def _check_tables(scans: Mapping[int, Contrast]) -> Iterator[Mend]:
    if any(scan.has_short_table for scan in scans.values()):
        yield Mend(
            "A VOI table holds other bits than it declares, and was scaled by those it holds."
        )


def _count_flat(scans: Mapping[int, Contrast], flat: Sequence[int]) -> str:
    return f"{len(flat):,} of {len(scans):,} DICOM or 16-bit images come out nearly flat in 8 bits"


def _stop_at_flat(
    dataset: Dataset, options: ReadOptions, scans: Mapping[int, Contrast], flat: list[int]
) -> Stop:
    window, remedies = _propose_window(list(scans.values())), []
    advice = "No one window suits them all, so save them on one scale, or with 8 bits."
    if window and window != options.bounds.get(PIXELS):
        advice = "Say in data.bounds which values are black and white."
        remedies = [Remedy("bounds", {PIXELS: window})]
    return Stop(
        f"{_count_flat(scans, flat)}: {listing(np.asarray(dataset.x)[flat], most=3)}. {advice}",
        "bad-values",
        "data.bounds",
        remedies=remedies,
        subject=PIXELS,
    )


def _find_flat(scans: Mapping[int, Contrast]) -> tuple[list[int], set[int]]:
    """The rows that are nearly flat, and those of them that cannot be meant so."""
    deep = {row: s for row, s in scans.items() if s.full_scale and s.high > s.low}
    sure = {row for row, s in deep.items() if s.high * 255 <= FLAT_LEVELS * s.full_scale}
    sure |= {row for row, s in scans.items() if s.is_white}
    flat = {row for row, s in scans.items() if s.is_flat}
    # Files that leave two bits unused, or that together span as little, are on another scale.
    dim = {row for row, s in deep.items() if 4 * s.high <= s.full_scale}
    if deep:
        span = max(s.high for s in deep.values()) - min(s.low for s in deep.values())
        dim = set(deep) if 4 * span <= max(s.full_scale for s in deep.values()) else dim
    flat |= dim if len(dim) >= _MANY * len(scans) else set()
    return sorted(flat | sure), sure


def _propose_window(scans: Sequence[Contrast]) -> list[float] | None:
    """Round numbers around all the values, unless many images would be flat between them too."""
    low, high = min(scan.low for scan in scans), max(scan.high for scan in scans)
    if high <= low or any(scan.is_colour for scan in scans):
        return None
    black = 0 if 0 <= 2 * low < high else int(low // 256) * 256
    span = 2 ** max(1, int(high - black).bit_length()) - 1
    span += span < high - black
    # One window cannot suit files on two scales, however few are on the lower.
    is_stored = [scan.high - black for scan in scans if scan.full_scale and scan.high > scan.low]
    if min(is_stored, default=span) * 255 <= FLAT_LEVELS * span:
        return None
    narrow = [0 < (scan.high - scan.low) * 255 <= FLAT_LEVELS * span for scan in scans]
    return [black, black + span] if np.mean(narrow) < _MANY else None

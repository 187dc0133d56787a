"""The stops for sites that disagree. Each may be shown to the site that it names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nucfl.agreement import columns
from nucfl.agreement.profile import is_text
from nucfl.agreement.reference import Verdict
from nucfl.calibration.metrics import Floats
from nucfl.data.findings import Stop, as_key, as_line
from nucfl.data.people.grouping import COPIES
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing, visible


@dataclass(frozen=True, eq=False)
class Holder:
    """A site, or a file on the server."""

    name: str
    histograms: Floats | None = None  # where the server has seen them
    is_site: bool = True

    def path(self, column: str) -> tuple[str, ...]:
        """Of the column's mapping, under [data]."""
        return ("site_map", self.name, column) if self.is_site else ("map", column)

    def key(self, column: str) -> str:
        return f"data.{as_key(self.path(column))}"


def word_copy(site: str, other: str) -> Stop:
    return Stop(
        f"{site} holds the same rows as {other}, so one's test rows are the other's training rows. "
        "Give each site its own file.",
        subject=COPIES,
    )


def word_class_names(holder: Holder, own: Sequence[str], usual: Sequence[str], label: str) -> Stop:
    return Stop(
        f"The labels at {holder.name} are {listing(own)}, and the other sites' are "
        f"{listing(usual)}. If they name the same classes, say which is which in "
        f"{holder.key(label)}.values. If each is a class of its own, list all in data.classes.",
        subject=label,
    )


def word_swap(verdict: Verdict, schema: Schema, holder: Holder, label: str) -> Iterator[Stop]:
    if not verdict.swapped or max(verdict.swapped) >= len(schema.classes):
        return
    first, second = (schema.classes[k] for k in verdict.swapped)
    line = as_line((*holder.path(label), "values"), {first: second, second: first})
    # It is not offered to paste, since at the wrong site it would reverse the whole model.
    yield Stop(
        f"The labels {visible(first)} and {visible(second)} look swapped at {holder.name}, or else "
        "at the other sites: what holds for one of them there holds for the other elsewhere. Find "
        f"out which is wrong, and swap them back there, as with {line} under [data].",
        subject=label,
        is_root_cause=True,  # the columns are compared class by class
    )


def word_column(
    verdict: Verdict, schema: Schema, holder: Holder, place: int, usual: Floats
) -> Stop:
    """No line is offered to paste, since a guessed factor or order of codes would pass unseen."""

    def show(histograms: Floats) -> str:
        if is_text(schema, place):
            held = zip(schema.columns[place].categories, histograms.sum(0), strict=False)
            return listing(category for category, count in held if count)
        if columns.are_codes(histograms):
            return listing(columns.list_codes(histograms))
        return f"values around {columns.typical_value(histograms):g}"

    if place not in verdict.differing:
        problem, keys = "has one value in most rows, which may stand for a missing one", "missing"
    elif is_text(schema, place) or columns.are_codes(usual):
        problem, keys = "looks coded in another way", "values"
    else:
        problem, keys = "looks like another unit", "factor and any offset"
    name, own = schema.input_names[place], holder.histograms
    held = f"it has {show(own[place])}, and " if own is not None and own[place].any() else ""
    noun = "Column" if schema.columns else "Channel" if schema.is_image else "Feature"
    advice = f"Set {keys} in {holder.key(name)}." if schema.columns else "Convert it."
    return Stop(
        f"{noun} {visible(name)} at {holder.name} {problem}: {held}the other sites have "
        f"{show(usual)}. {advice}",
        subject=name,
    )

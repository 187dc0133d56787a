"""Files on which a look would be wrong: their labels would go unread, or a person count often."""

import numpy as np

from nucfl.config.data import NO_GROUP
from nucfl.data.dataset import UNLABELLED, NewDataset
from nucfl.data.findings import as_line, is_confirmed
from nucfl.data.schema.naming import (
    MISSING,
    column_key,
    is_listed,
    is_number,
    map_labels,
    match_classes,
    normalize_value,
)
from nucfl.errors import InputError, listing
from nucfl.runs.model import Card


def check_label_column(rows: NewDataset, card: Card) -> None:
    """Stop at a file that has no label column, and an unread one that holds the model's classes."""
    options, classes = card.reading, card.data_schema.classes
    has_column = any(cells.name == column_key(options.label) for cells in rows.unused)
    if has_column or (rows.y != UNLABELLED).any():
        return
    # A file may lack a rare class. But a few small numbers could be anything, so it takes them all.
    fewest = len(classes) if all(map(is_number, classes)) else 2
    headings = []
    for cells in rows.unused:
        is_known = is_listed(cells.name, options.ignore) or is_confirmed(cells.name, options)
        if is_known or len(cells.values) > 4 * len(classes) + len(options.label_map) + len(MISSING):
            continue
        names = map_labels(list(cells.spellings), options.label_map)
        places = match_classes((n for n in names if normalize_value(n) not in MISSING), classes)
        if len(np.unique(places)) >= fewest and places.min() >= 0:
            headings.append(cells.heading)
    if headings:
        confirm = as_line(["data", "confirm"], headings).replace(" = ", "=", 1)
        raise InputError(
            f"{rows.origin} has no {options.label} (data.label), but the model's classes are in "
            f"{listing(headings)}. If those are the outcomes, add --set {_assign(headings[0])}. "
            f"If not, add --set '{confirm}'."
        )


def _assign(heading: str) -> str:
    return f"data.label={heading}" if heading.isidentifier() else f"'data.label={heading}'"


def check_groups(rows: NewDataset, card: Card, *, has_alarm: bool) -> None:
    """Stop if the run's people had several rows each, and this file does not say whose each is.

    Where the run only found its groups, or no label will join the history, the harm would be a
    false alarm. So only an alarm then needs the answer.
    """
    options = card.reading
    if options.group == NO_GROUP or rows.has_named_groups or rows.ids is not None:
        return
    if options.named_group and (has_alarm or (rows.y != UNLABELLED).any()):
        lack = f"has no {options.group} (data.group)"
    elif has_alarm and card.grouped and rows.kind == "table":
        lack = "names no patients, who had several rows each in the model's own data"
    else:
        return
    raise InputError(
        f"{rows.origin} {lack}. One person's rows would count as many people's, and could raise a "
        "false alarm. Name their column with --set data.group=NAME or, if each row is another "
        f"person's, add --set data.group={NO_GROUP}."
    )

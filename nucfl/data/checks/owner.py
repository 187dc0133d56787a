"""Checks that a server's settings read no more of a site's file than its owner has allowed."""

from collections.abc import Iterator, Sequence

from nucfl.data.checks import ParsedSource
from nucfl.data.checks.identifiers import count_written, identifies_people, looks_personal
from nucfl.data.findings import Finding, Stop
from nucfl.data.schema import naming as names
from nucfl.errors import listing

_MAX_NUMBERED, _MANY_RARE = 20, 10  # past both, a label's numbers may be a measurement


def check_owner_allows(source: ParsedSource) -> Iterator[Finding]:
    """Values that look personal leave only if the owner's own settings name their column."""
    options, own = source.options, source.own
    sent = {
        cells: counts
        for cells, counts in source.categories.items()
        if names.is_listed(cells.name, options.categorical)
        and not names.is_listed(cells.name, options.categories)
    }
    if source.label:  # under data.classes too, where an error would show who is a patient
        sent = {source.label.cells: count_written(source.label), **sent}
    if refused := [
        cells
        for cells, counts in sent.items()
        if looks_personal(cells.name, counts)
        and not identifies_people(counts)  # no setting allows those
        and cells.name not in map(names.column_key, (own.label, *own.categorical))
    ]:
        yield Stop(
            f"has values in {listing(cells.name for cells in refused)} that look like identifiers "
            "or free text, and the server's settings would send them. To allow that, give nucfl "
            "client the same data.label and data.categorical with --config. Or else ask for "
            "data.ignore.",
            "identifier",
            "data.ignore",
            tuple(cells.position for cells in refused),
            prefix=f"{source.dataset.origin} ",
        )


def check_owner_allows_label(source: ParsedSource) -> Iterator[Finding]:
    """Whether a list of labels fits a measurement would show each value that one person has.

    So this stop does not depend on what the list holds, and it hides any stop that does.
    """
    label, options = source.label, source.options
    if not label or not (options.label_map or options.classes):
        return
    if identifies_people(counts := count_written(label)):  # no setting allows those
        return
    numbers = [rows for name, rows in counts.items() if names.is_number(name)]
    is_fine = len(numbers) > _MAX_NUMBERED and sum(n < source.floor for n in numbers) >= _MANY_RARE
    if is_fine and label.cells.name != names.column_key(source.own.label):
        yield Stop(
            f"has many rare numbers in {label.cells.heading}, which the server names as the label, "
            "so its list of labels could search for one person's value. To allow that, give nucfl "
            "client the same data.label with --config or --set.",
            "setting-differs",
            "data.label",
            prefix=f"{source.dataset.origin} ",
            is_root_cause=True,
        )


def check_owner_ignores(source: ParsedSource) -> Iterator[Finding]:
    """A column that its owner keeps out of the model must not be read in another role instead."""
    options, own = source.options, source.own
    roles: dict[str, tuple[Sequence[str | None], Sequence[str | None]]] = {
        "data.label": (options.labels, own.labels),
        "data.time": ([options.time], [own.time]),
        "data.group": ([options.named_group], [own.group]),
        "data.image": ([options.image], [own.image]),
        "data.text": ([options.text], [own.text]),
        "model.risk_column": ([options.risk_column], [own.risk_column]),
        "evaluation.subgroups": (options.subgroups, own.subgroups),
    }
    for key, (asked, allowed) in roles.items():
        # Where images or texts are the only input, the owner has had no need of data.ignore.
        all_unread = key == "evaluation.subgroups" and (own.image or own.text)
        for name in filter(None, asked):
            column = names.column_key(name)
            is_unread = all_unread or names.is_listed(column, own.ignore)
            is_unread = is_unread or bool(own.inputs and not names.is_listed(column, own.inputs))
            if is_unread and not names.is_listed(column, filter(None, allowed)):
                yield Stop(
                    f"The server's {key} names {name}, which this site's settings leave unread. "
                    f"To allow that, give nucfl client the same {key} with --config or --set.",
                    "setting-differs",
                    key,
                    is_root_cause=True,
                )

"""Columns that the settings name and a file lacks: misnamed, or never measured at that site.

Only headings decide these findings, so a server learns nothing about a row from them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nucfl.config.data import EVERY_INPUT, NO_GROUP, PIXELS, ReadOptions
from nucfl.data.dictionary.names import find_near, mapping_of
from nucfl.data.findings import Correction, Finding, Mend, Remedy, Stop, is_confirmed
from nucfl.data.schema.naming import column_key, is_listed
from nucfl.data.schema.schema import Schema
from nucfl.errors import listing

if TYPE_CHECKING:
    from nucfl.data.dataset import Dataset
    from nucfl.data.tables.table import Table

_DECLARING = ("inputs", "categories", "bounds", "categorical", "numeric", "codes", "units")


@dataclass(frozen=True)
class Absences:
    inputs: list[str]  # the inputs that the settings name, and that are missing at this site
    unfound: dict[str, str]  # any other name that the file lacks, with the setting that holds it
    findings: list[Finding]


def declared_inputs(options: ReadOptions) -> dict[str, str]:
    """The inputs that the settings name, each with the first setting that does."""
    if options.image or options.text or (options.risk_column and not options.inputs):
        return {}
    others = {EVERY_INPUT, PIXELS, *_roles(options), *map(column_key, options.ignore)}
    found: dict[str, str] = {}
    for key in ("inputs",) if options.inputs else _DECLARING:
        for name in map(column_key, getattr(options, key)):
            found.setdefault(name, f"data.{key}")
    return {name: key for name, key in found.items() if options.inputs or name not in others}


def _roles(options: ReadOptions) -> dict[str, str]:
    group = None if options.group == NO_GROUP else options.group
    named = {"data.label": options.label, "data.site_column": options.site_column}
    named |= {"data.group": group, "data.image": options.image, "data.text": options.text}
    named |= {"data.time": options.time}
    roles = {column_key(name): key for key, name in named.items() if name}
    return dict.fromkeys(map(column_key, options.labels), "data.label") | roles


def find_absences(file: "Table", table: "Table", options: ReadOptions, at_site: bool) -> Absences:
    """`table` is `file` after its mapping."""
    held, entries = {cells.name for cells in table.columns}, mapping_of(options)
    declared, roles = declared_inputs(options), _roles(options)
    subgroups = dict.fromkeys(map(column_key, options.subgroups), "evaluation.subgroups")
    named = {*declared, *roles, *subgroups, *entries, *map(column_key, options.ignore)}
    free = {c.name: c.heading for c in table.columns if c.name and c.name not in named}
    origin, unfound = table.origin, dict[str, str]()
    findings = list(_check_entries(file, free, options, unfound, at_site))
    # The columns of these roles are needed, and their readers say so. This adds the way to map one.
    needed = {**subgroups, **{n: k for n, k in roles.items() if k != "data.site_column"}}
    needed = needed if options.inputs or options.site is not None else {}
    for name, setting in {**declared, **needed}.items():
        is_settled = name in held or name in entries or is_confirmed(name, options)
        if not is_settled and setting != "data.label" and (near := find_near(name, free)):
            stop = misnaming_stop(origin, name, heading := free.pop(near), f"which {setting} names")
            findings.append(replace(stop, study_remedy=_correct_list(name, heading, options)))
    stopped = {finding.subject for finding in findings}
    optional = [name for name, entry in entries.items() if entry.source == ""]
    expected = [*declared, *(() if options.inputs or options.risk_column else optional)]
    inputs = [name for name in dict.fromkeys(expected) if name not in held and name not in roles]
    if told := [name for name in inputs if name not in stopped]:
        findings.append(_missing_here(told))
    for name in options.ignore:
        if column_key(name) in held:
            continue
        unfound[name] = "data.ignore"
        if not (options.inputs or options.image or options.text or options.risk_column):
            findings += _check_ignored(origin, name, free, options)
    return Absences(inputs, unfound, findings)


def _correct_list(name: str, heading: str, options: ReadOptions) -> Remedy | None:
    """A name that several settings share is the study's own, and no slip in one of them."""
    keys = [key for key in (*_DECLARING, "subgroups") if is_listed(name, getattr(options, key))]
    is_slip = len(keys) == 1 and keys[0] in ("inputs", "categorical", "numeric")
    return Remedy(keys[0], Correction(name, heading)) if is_slip else None


def _check_entries(
    file: "Table",
    free: dict[str, str],
    options: ReadOptions,
    unfound: dict[str, str],
    at_site: bool,
) -> Iterator[Finding]:
    """An entry of data.map may be for the other sites' files. One of data.site_map is for this.

    A real site cannot see whether an entry fits another's file, so it takes each for its own.
    """
    names, entries = {cells.name for cells in file.columns}, mapping_of(options)
    by_site = options.site_map if options.site is not None or options.site_column else {}
    own = {column_key(name): entry for each in by_site.values() for name, entry in each.items()}
    for name, entry in (entries if options.site is not None else entries | own).items():
        heading = entry.source or name
        if entry.source == "" or column_key(heading) in names:
            continue
        setting = "data.site_map" if name in own else "data.map"
        if name in names and entry.changes_values and (name in own or at_site):
            yield unmapped_stop(file.origin, name, heading)
        elif near := find_near(heading, free) or find_near(name, free):
            yield misnaming_stop(file.origin, name, free.pop(near), f"for {setting}", heading)
        elif name in own:
            problem = f"has no column {heading}, which {setting} names for it. Correct the name."
            yield Stop(
                problem, "missing-column", "data.map", prefix=f"{file.origin} ", subject=name
            )
        else:
            unfound[heading] = setting
            if name in names and entry.changes_values:
                yield Mend(f"There is no column {heading} to map, so {name} is read as it is.")


def unmapped_stop(origin: str, name: str, source: str, is_new: bool = False) -> Stop:
    """The subject is the absent heading, so that confirming `name` for a check cannot settle it."""
    flags = f" Here that is --set 'data.map.{name}.from={name}', or --set 'data.confirm={source}'."
    return Stop(
        f"has {name} in place of {source}, whose values its mapping changes. Only you can tell "
        f"whether {name} still needs that mapping, or already has the study's values."
        + (flags if is_new else ""),
        "missing-column",
        "data.map",
        remedies=[Remedy(("map", name, "from"), name)],
        prefix=f"{origin} ",
        subject=source,
    )


def _check_ignored(
    origin: str, name: str, free: dict[str, str], options: ReadOptions
) -> Iterator[Finding]:
    # Where age_band is ignored, a file's age is another column, and not a short name for it.
    others = [other for other in free if 4 * len(other) >= 3 * len(name)]
    if near := find_near(name, others):
        corrected = Remedy("ignore", Correction(name, free[near]))
        yield Stop(
            f"has no column {name}, which data.ignore lists, and {free[near]} would be an input.",
            "missing-column",
            "data.ignore",
            # Another site's file may have the name as it is written.
            remedies=[corrected if options.site is None else Remedy("ignore", [free[near]])],
            study_remedy=corrected,
            prefix=f"{origin} ",
            subject=name,
        )


def misnaming_stop(origin: str, name: str, heading: str, why: str, sought: str = "") -> Stop:
    return Stop(
        f"has no column {sought or name}, {why}. Did you mean {heading}? If that is another "
        f'thing, and {name} is not measured here, set its `from` in data.map to "".',
        "missing-column",
        "data.map",
        remedies=[Remedy(("map", name, "from"), heading)],
        prefix=f"{origin} ",
        subject=name,
    )


def _missing_here(names: Sequence[str]) -> Mend:
    verb = "it is" if len(names) == 1 else "they are"
    return Mend(f"There is no column {listing(names)}, so {verb} missing in every row.")


def check_unfound(files: Sequence["Dataset"]) -> Iterator[Stop]:
    """A name that one file lacks may be in the others. One that all of them lack is a slip."""
    for name, setting in files[0].unfound.items() if files else ():
        if all(name in rows.unfound for rows in files):
            problem = f"No file has a column {name}, which {setting} names."
            yield Stop(f"{problem} Correct it or remove it.", "missing-column", subject=name)


def check_lacking(
    origin: str, headings: Mapping[str, str], schema: Schema, options: ReadOptions
) -> Iterator[Finding]:
    """Hold a file that trains nothing to a model's columns. `headings` are by their names.

    It may lack what a site of the model lacked, and what its own mapping says that it does.
    """
    entries, wanted = mapping_of(options), [c.name for c in schema.columns if c.kind != "empty"]
    known = {*schema.input_names, *_roles(options), *map(column_key, options.ignore)}
    free = {name: heading for name, heading in headings.items() if name and name not in known}
    allowed, needed = [], []
    for name in (name for name in wanted if name not in headings):
        source = entries[name].source if name in entries else None
        if source != "" and (near := _find_either(name, source, free)):
            stop = misnaming_stop(origin, name, free.pop(near), "which the model needs")
            yield Stop(stop.message, "does-not-fit", remedies=stop.remedies, prefix=stop.prefix)
        elif source == "" or name in schema.absent:
            allowed.append(name)
        else:
            needed.append(source or name)
    if needed:
        problem = f"lacks columns that the model needs: {listing(needed, most=100)}."
        advice = 'Give the heading of each as data.map.NAME.from, or "" if it is not measured.'
        yield Stop(f"{problem} {advice}", "does-not-fit", prefix=f"{origin} ")
    if allowed:
        yield _missing_here(allowed)


def _find_either(name: str, source: str | None, others: Collection[str]) -> str | None:
    return (find_near(source, others) if source else None) or find_near(name, others)


def held_columns(columns: Iterable[str], absent: Iterable[str]) -> list[str]:
    lacking = set(absent)
    return [name for name in columns if name not in lacking]

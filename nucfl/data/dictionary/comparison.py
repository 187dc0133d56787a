"""Whether the sites' tables are about the same columns and values, by their descriptions alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nucfl.config.data import ReadOptions
from nucfl.data.dictionary.absent import declared_inputs, held_columns
from nucfl.data.dictionary.answers import match_values
from nucfl.data.dictionary.names import find_near
from nucfl.data.findings import Finding, Mend, Remedy, Stop, unconfirmed, word_remedies
from nucfl.data.schema import naming
from nucfl.data.schema.features import Column
from nucfl.data.schema.merging import check_fits, merge_schemas
from nucfl.data.schema.schema import LABELS, Schema
from nucfl.errors import SitesError, listing

Sites = Mapping[str, Schema]
# A stop, with the sites whose operators can settle it.
Blamed = tuple[Sequence[str], Stop]
_FLAG = ("0", "1")
_WHOSE = "# A site sets its own mapping. For any other key, ask the coordinator."


def agree(sites: Sites, options: ReadOptions) -> tuple[Schema, list[Finding]]:
    """The schema that covers all sites, and what was mended to reach it."""
    raise_for_sites(compare_tables(sites, options), options)
    schema, declared = merge_schemas(sites), declared_inputs(options)
    named = {c.name for c in schema.columns if c.kind == "empty" and options.inputs}
    raise_for_sites([([], _unusable_input(name)) for name in declared if name in named], options)
    held = {site: set(_held(own)) for site, own in sorted(sites.items())}
    lacking = {name: [site for site in held if name not in held[site]] for name in schema.absent}
    places = (f"{name} at {_count(names)}" for name, names in lacking.items())
    note = f"A column that a site does not have is missing there: {listing(places, most=30)}."
    return schema, [Mend(note)] if lacking else []


def check_joining(schema: Schema, site: Schema, name: str, options: ReadOptions) -> None:
    """Refuse a site that had no part in the schema, unless its table fits."""
    stops = []
    if schema.columns and site.columns:
        own, agreed = {column.name: column for column in site.columns}, set(schema.input_names)
        extra = [column for column in _held(site) if column not in agreed]
        lacking = [column for column in schema.input_names if column not in own]
        if extra and lacking:
            stops += [_misnamed(name, lacking, other) for other in extra]
        for column in (column for column in schema.columns if column.name in own):
            stops += _compare_kinds(name, own[column.name], column)
            stops += _compare_categories(name, own[column.name], column)
    raise_for_sites([([name], stop) for stop in stops], options)
    check_fits(schema, site, name)


def compare_tables(sites: Sites, options: ReadOptions) -> list[Blamed]:
    tables = {name: site for name, site in sorted(sites.items()) if site.columns}
    return [
        *_compare_names(tables, options),
        *_compare_columns(tables),
        *_compare_labels(sites),
        *_compare_spellings(sites, options),
    ]


def raise_for_sites(blamed: Sequence[Blamed], options: ReadOptions) -> None:
    if not (blamed := [(sites, stop) for sites, stop in blamed if unconfirmed([stop], options)]):
        return
    by_site: dict[str, list[Stop]] = defaultdict(list)
    for sites, stop in blamed:
        for site in sites:
            by_site[site].append(stop)
    told = {site: f"{_word(stops, options)}\n{_WHOSE}" for site, stops in by_site.items()}
    raise SitesError(_word([stop for _, stop in blamed], options), told)


def _word(stops: Sequence[Stop], options: ReadOptions) -> str:
    lines = list(dict.fromkeys(map(str, stops)))
    if len(lines) > 1:
        lines = [f"The sites' tables have {len(lines)} problems:", *(f"- {each}" for each in lines)]
    return "\n".join([*lines, *word_remedies(stops, options)])


def _held(site: Schema) -> list[str]:
    return held_columns((column.name for column in site.columns), site.absent)


def _count(sites: Sequence[str]) -> str:
    return listing(sites) if len(sites) <= 3 else f"{len(sites)} sites"


def _compare_names(sites: Sites, options: ReadOptions) -> Iterator[Blamed]:
    """A column that some sites lack is a test that they never make, unless it looks otherwise."""
    holders: dict[str, set[str]] = defaultdict(set)
    for name, site in sites.items():
        for column in _held(site):
            holders[column].add(name)
    declared = declared_inputs(options)
    for column, setting in declared.items() if sites else ():
        if column not in holders:
            problem = f"No site has a column {column}, which {setting} names."
            advice = "Correct it, or give each site's heading for it as `from` in data.map."
            yield [], Stop(f"{problem} {advice}", "missing-column", subject=column)
    partial = {column: own for column, own in holders.items() if len(own) < len(sites)}
    # Of two names for one column, the study's is the declared one, or else the commoner.
    ranked = sorted(partial, key=lambda c: (c not in declared, -len(partial[c]), len(c), c))
    for place, column in enumerate(ranked):
        if column in declared:
            continue
        own = sorted(partial[column])
        apart = [other for other in ranked[:place] if partial[other].isdisjoint(own)]
        # A site that says that it lacks a column has settled that this is not it.
        apart = [o for o in apart if o in declared or not any(o in sites[s].absent for s in own)]
        # Two names that no site has both of, and every site has one of, are likely one column.
        halves = [other for other in apart if len(partial[other]) + len(own) == len(sites)]
        if find_near(column, apart) or halves:
            yield from (
                ([s], _misnamed(s, apart if find_near(column, apart) else halves, column))
                for s in own
            )
        elif len(own) == 1 and len(sites) > 2:
            problem = (
                f"Only site {own[0]} has the column {column}. It may be no input, such as an id or "
                "a later event. If it is a test that the others never make, name it in data.inputs."
            )
            remedies = [Remedy("ignore", [column])]
            yield own, Stop(problem, "does-not-fit", remedies=remedies, subject=column)


def _misnamed(site: str, lacking: Sequence[str], column: str) -> Stop:
    """Only a name that is near is offered to paste, since a wrong guess would mix two columns."""
    near = find_near(column, lacking)
    path = ("site_map", site, near or lacking[0], "from")
    problem = f"Site {site} lacks {near or listing(lacking)}, and has {column} instead."
    advice = "If they are not one column, list it in data.ignore to leave it out."
    if not near:
        name = lacking[0] if len(lacking) == 1 else "NAME"
        advice = f'If they are one column, set data.site_map.{site}.{name}.from = "{column}". '
        advice += "If it is no input, list it in data.ignore."
    remedies = [Remedy(path, column)] if near else []
    return Stop(f"{problem} {advice}", "does-not-fit", remedies=remedies, subject=column)


def _unusable_input(name: str) -> Stop:
    problem = f"data.inputs names {name}, but too few people at any site have a value in it."
    advice = "The model would leave it out. Check its mapping, or remove it from data.inputs."
    return Stop(f"{problem} {advice}", "does-not-fit", subject=name)


def _compare_columns(sites: Sites) -> Iterator[Blamed]:
    by_name: dict[str, dict[str, Column]] = defaultdict(dict)
    for site, own in sites.items():
        for column in (column for column in own.columns if column.kind != "empty"):
            by_name[column.name][site] = column
    for name, columns in by_name.items():
        kinds = Counter(column.kind for column in columns.values())
        if len(kinds) < 2:
            continue
        categories = naming.in_order(c for column in columns.values() for c in column.categories)
        is_numbers = kinds["number"] >= kinds["category"]
        usual = Column(name=name, kind="number") if is_numbers else Column.of(name, categories)
        for site, column in columns.items():
            yield from (([site], stop) for stop in _compare_kinds(site, column, usual))


def _compare_kinds(site: str, own: Column, usual: Column) -> Iterator[Stop]:
    if {own.kind, usual.kind} != {"number", "category"}:
        return
    words = listing(own.categories or usual.categories, most=5)
    here, there = (f"text ({words})", "numbers") if own.categories else ("numbers", "text")
    there += "" if own.categories else f" ({words})"
    values = match_values(own.categories or _FLAG, usual.categories or _FLAG)
    yield Stop(
        f"Site {site} has {here} in column {own.name}, but the federation has {there}. Say which "
        f"is which in data.site_map.{site}.{own.name}.values.",
        "does-not-fit",
        remedies=[Remedy(("site_map", site, own.name, "values"), values)] if values else [],
    )


def _compare_categories(site: str, own: Column, agreed: Column) -> Iterator[Stop]:
    """The model has no input for a latecomer's own categories, so they would count as missing."""
    unknown = naming.in_order({*own.categories} - {*agreed.categories})
    if agreed.categories and 2 * len(unknown) > len(own.categories):
        values = match_values(own.categories, agreed.categories)
        yield Stop(
            f"Site {site} has {listing(unknown, most=5)} in column {own.name}, but the federation "
            f"has {listing(agreed.categories, most=5)}, so most of it would count as missing. Say "
            f"which is which in data.site_map.{site}.{own.name}.values.",
            "does-not-fit",
            remedies=[Remedy(("site_map", site, own.name, "values"), values)] if values else [],
            subject=own.name,
        )


def _compare_labels(sites: Sites) -> Iterator[Blamed]:
    styles: dict[frozenset[bool], list[str]] = defaultdict(list)
    for name, site in sorted(sites.items()):
        styles[frozenset(map(naming.is_number, site.classes))].append(name)
    styles.pop(frozenset(), None)  # a small site may name no class
    numbered, worded = (styles.get(frozenset([is_number])) for is_number in (True, False))
    if len(styles) != 2 or not numbered or not worded or any(s.declared for s in sites.values()):
        return
    numbers, words = (
        naming.in_order(label for name in names for label in sites[name].classes)
        for names in (numbered, worded)
    )
    values = match_values(numbers, words)
    problem = (
        f"Site {numbered[0]} labels with numbers ({listing(numbers)}) and site {worded[0]} with "
        f"words ({listing(words)}). Say which is which in data.label_map."
    )
    remedies = [Remedy("label_map", values)] if values else []
    yield min(numbered, worded, key=len), Stop(problem, "bad-labels", remedies=remedies)


def _compare_spellings(sites: Sites, options: ReadOptions) -> Iterator[Blamed]:
    """250.1 at one site and 250.10 at another are one number, but may be two diagnoses."""
    for key in sorted({key for site in sites.values() for key in site.spellings}):
        forms: dict[str, dict[str, str]] = defaultdict(dict)
        for name, site in sorted(sites.items()):
            padded = {naming.tidy(form): form for form in site.spellings.get(key, [])}
            for value in site.names_in(key):
                forms[value][padded.get(value, value)] = name
        if mixed := next((by_form for by_form in forms.values() if len(by_form) > 1), None):
            places = " and ".join(f"{form} at {name}" for form, name in mixed.items())
            stop = Stop(
                f"{'Labels' if key == LABELS else f'Column {key}'}: {places} are one number, and "
                "would be read as one. If they are different codes, give one of them another name "
                "under the column's `values` in data.site_map.",
                "does-not-fit",
            )
            yield (
                list(mixed.values()),
                replace(stop, subject=options.label if key == LABELS else key),
            )

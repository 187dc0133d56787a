"""Seeing that each mapping in a study takes effect, although a server never sends one."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.config.sections import SITE_SOURCES, Config
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.absent import check_lacking, held_columns
from nucfl.data.dictionary.names import mapping_of, name_file, own_site, site_key
from nucfl.data.dictionary.unnamed import check_unnamed
from nucfl.data.findings import Finding, Mend, raise_stops, unconfirmed
from nucfl.data.schema.schema import Schema
from nucfl.errors import Fault, InputError, listing, suggestion


def check_site_names(config: Config, sites: Collection[str]) -> None:
    """An entry of data.site_map is for a site, or for a file on the server."""
    holdout = None if config.posthoc.source in SITE_SOURCES else config.posthoc.source
    files = [name_file(Path(path)) for path in (config.data.test_source, holdout) if path]
    known = {site_key(name) for name in (*sites, *files)}
    for name in (name for name in config.data.site_map if site_key(name) not in known):
        hint = suggestion(name, [*sites, *files]) if sites else "Use data.map for one source."
        raise InputError(f"data.site_map: there is no site {name}. {hint}")


def list_mapped(config: Config, sites: Sequence[str]) -> dict[str, list[str]]:
    """For each real site, the columns that the server's copy of the study maps."""
    check_site_names(config, sites)
    options = config.read_options()
    mapped = {site: sorted(mapping_of(options.for_site(site))) for site in sites}
    return {site: names for site, names in mapped.items() if names}


def check_mapped(expected: Sequence[str], own: ReadOptions) -> None:
    """The coordinator may think that a mapping is in force. It is only if the site has one too."""
    if lacking := [name for name in expected if name not in mapping_of(own)]:
        raise InputError(
            f"The server's study maps {listing(lacking)} for this site, but a mapping is never "
            "sent, and this site has none for that. Give nucfl client the study's file with "
            "--approve or --config. If the file needs no mapping, say so with "
            f"--set 'data.map.{lacking[0]}={{}}'.",
            public=Fault("setting-differs", "data.map"),
        )


def for_new_file(source: object, options: ReadOptions, study: ReadOptions) -> ReadOptions:
    """For the federation's model, which would take a mapped site's values for the study's.

    Rows that name their site take its mapping. A file's name is too weak a sign to convert by.
    """
    if isinstance(source, str | Path):
        site = name_file(Path(source))
        shared, own, given = (mapping_of(o) for o in (study, study.for_site(site), options))
        for name, entry in own.items():
            is_unmapped = shared.get(name) == given.get(name) != entry
            if is_unmapped and entry.changes_values and not entry.source:
                raise InputError(
                    f"{source} is named as the file of site {site}, whose {name} needs a mapping "
                    f"that the federation's model does not hold. Use --site {site}, or give the "
                    f"mapping with --set data.map.{name}.KEY=VALUE. If the file needs none, "
                    f"--set 'data.map.{name}={{}}' says so."
                )
    return options.model_copy(update={"site_map": study.site_map})


def check_server_file(rows: Dataset, schema: Schema, options: ReadOptions) -> list[Finding]:
    """Hold a test set or a holdout file to the agreed columns, and return what is mended."""
    if not rows.columns or not schema.columns:
        return []
    options = options.for_site(own_site(rows.origin, options))
    held = held_columns((column.name for column in rows.columns), rows.absent)
    findings = [
        *check_lacking(rows.origin, dict(zip(held, held, strict=True)), schema, options),
        *check_categories([rows], schema),
    ]
    raise_stops(unconfirmed(findings, options), rows.origin, options)
    return [finding for finding in findings if isinstance(finding, Mend)]


def check_categories(splits: Sequence[Dataset], schema: Schema) -> Iterator[Finding]:
    """`splits` are the parts of one file."""
    if any(column.categories for column in splits[0].columns):
        x = np.concatenate([np.asarray(rows.x) for rows in splits])
        yield from check_unnamed(x, splits[0].columns, schema, splits[0].origin)

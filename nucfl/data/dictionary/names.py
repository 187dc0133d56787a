"""What a file calls the study's columns: by its mapping, or by a name that is nearly the same."""

import json
import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path

from nucfl.config.data import ReadOptions
from nucfl.config.mapping import ColumnMap
from nucfl.data.schema.naming import column_key, normalize_value

_SYNONYMS = {"gender": "sex"}
_LEAST_LIKENESS = 0.8


def mapping_of(options: ReadOptions) -> dict[str, ColumnMap]:
    """The entries that hold for one whole file, by the key of the study's column."""
    site = None if options.site is None else site_key(options.site)
    own = (entries for name, entries in options.site_map.items() if site_key(name) == site)
    return merge_entries(options.map, *own)


def merge_entries(*layers: Mapping[str, ColumnMap]) -> dict[str, ColumnMap]:
    """A later layer's keys go over an earlier one's."""
    entries: dict[str, ColumnMap] = {}
    for name, entry in (item for layer in layers for item in layer.items()):
        entries[column_key(name)] = entries.get(column_key(name), ColumnMap()).under(entry)
    return entries


def units_of(options: ReadOptions) -> dict[str, str]:
    return {column_key(name): unit for name, unit in options.units.items()}


def name_file(path: Path) -> str:
    """The name of the site whose file this is."""
    return path.name if path.is_dir() else Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name)).stem


def own_site(path: str | Path, options: ReadOptions) -> str | None:
    """The name in data.site_map of a file on the server, unless its rows name their own sites."""
    name = name_file(Path(path))
    return name if name in options.site_map or not options.site_column else None


def site_key(name: str) -> str:
    """A value of data.site_column, or the name of the site that it makes."""
    return re.sub(r"[/\\]", "-", normalize_value(name))


def dump_mapping(options: ReadOptions) -> str:
    """The same text for the same mapping, and an empty one for none. Records hold its hash."""
    entries = {name: entry.model_dump() for name, entry in mapping_of(options).items()}
    return json.dumps(entries, sort_keys=True) if entries else ""


def for_model(options: ReadOptions, absent: Iterable[str] = ()) -> ReadOptions:
    """As a model stores them, with no site's mapping but that of the site whose model it is.

    Its new files may lack the `absent` columns.
    """
    optional = {name: ColumnMap.model_validate({"from": ""}) for name in absent}
    entries = merge_entries(optional, mapping_of(options))
    return options.model_copy(update={"map": entries, "site_map": {}, "site": None})


def headings_of(names: Iterable[str], options: ReadOptions) -> list[str]:
    """Each heading that a file may have for these columns of the study, the mapped ones first."""
    names, entries = list(names), mapping_of(options)
    mapped = (entries[key].source for key in map(column_key, names) if key in entries)
    return [*filter(None, mapped), *names]


def find_near(name: str, others: Iterable[str]) -> str | None:
    """The one of `others` that is likeliest to be the column `name` under another heading."""
    likeness = {other: _likeness(name, other) for other in others}
    nearest = max(likeness, key=likeness.__getitem__, default=None)
    return nearest if nearest is not None and likeness[nearest] >= _LEAST_LIKENESS else None


def _likeness(first: str, second: str) -> float:
    """From 0 to 1, for a misspelling, an abbreviation, or a name with a word or a unit added."""
    short, long = sorted((_words(first), _words(second)), key=lambda words: len("".join(words)))
    a, b = "".join(short), "".join(long)
    # Other numbers are other columns of one family, as dose_1 and dose_2 are.
    if not a or (re.search(r"\d", a) and re.findall(r"\d+", a) != re.findall(r"\d+", b)):
        return 0
    # Another first letter makes another word, as in height and weight.
    spelling = SequenceMatcher(None, a, b).ratio() if a[0] == b[0] else 0
    is_shuffled = len(a) > 2 and a[0] == b[0] and sorted(a) == sorted(b)
    is_part = len(a) > 1 and set(short) < set(long)
    is_initials = len(a) > 1 and a == "".join(word[0] for word in long)
    is_cut = any(
        len(one[0]) > 2 and len(other) == 1 and other[0].startswith(one[0])
        for one, other in ((short, long), (long, short))
    )
    if is_shuffled or is_part or is_initials or is_cut:
        return _LEAST_LIKENESS + (1 - _LEAST_LIKENESS) * spelling
    return spelling


@lru_cache(maxsize=2**15)  # each absent name is held against every column
def _words(name: str) -> tuple[str, ...]:
    return tuple(_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", column_key(name)))

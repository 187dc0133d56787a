"""Config values before they are validated: TOML files, `--set` flags, and merging them."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from nucfl.config.data import BUILT_IN_DATA, IN_MEMORY
from nucfl.config.mapping import split_map_key
from nucfl.config.sections import SITE_SOURCES
from nucfl.config.settings import as_list
from nucfl.errors import InputError, keep_on_one_line

Values = Mapping[str, Any]

MOST_DEPTH, MOST_DIGITS, MOST_BYTES = 16, 100, 16 << 20
_TOO_DEEP = f"nests its tables and lists deeper than the limit of {MOST_DEPTH}"
_TOO_LONG = f"has a number of more than the limit of {MOST_DIGITS} digits"
# The parser takes time in the square of a key's parts, so it never sees a very long key.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){100}""", re.MULTILINE
)


def decode_text(content: bytes, encoding: str = "utf_8") -> CharsetMatch | None:
    """Decode UTF-8, Unicode with a byte-order mark, or else `encoding`. Other bytes give None.

    The library's ranking is made for prose and garbles some tables of valid UTF-8, so it is given
    one character to rank by.
    """
    return from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "utf_32", encoding],
        steps=1,
        chunk_size=1,
        threshold=100,
        preemptive_behaviour=False,
        enable_fallback=False,
    ).best()


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"{path} is past the limit of {MOST_BYTES >> 20} MiB for a TOML file.")
        if (text := decode_text(content)) is None:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        return _parse_toml(str(text), str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def _parse_toml(text: str, origin: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise InputError(f"{origin} {_TOO_DEEP}.")
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except (RecursionError, ValueError) as error:  # Python's own limit on digits is the second
        problem = _TOO_DEEP if isinstance(error, RecursionError) else _TOO_LONG
        raise InputError(f"{origin} {problem}.") from None
    check_values(values, origin)
    return values


def check_values(value: object, origin: str, depth: int = 0) -> None:
    """Refuse what is past the limits, before anything else walks through it or quotes it."""
    if isinstance(value, str):
        keep_on_one_line(value)
        if re.search("[\ud800-\udfff]", value):  # no config.toml could hold it
            raise InputError(f"{origin} has {value}, which is not UTF-8. Rename it.")
    elif isinstance(value, int) and abs(value) >= 10**MOST_DIGITS:
        raise InputError(f"{origin} {_TOO_LONG}.")
    elif isinstance(value, Mapping | list | tuple):
        if depth > MOST_DEPTH:
            raise InputError(f"{origin} {_TOO_DEEP}.")
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            check_values(item, origin, depth + 1)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` texts into nested tables. A value is TOML, or else a bare string."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, as in rounds=10, but got {assignment!r}.")
        try:
            value = _parse_toml(f"value = {text}", f"--set {key}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip()
        values = merge_config(values, nest_keys({key.strip(): value}))
    return values


def nest_keys(values: Values) -> dict[str, Any]:
    """Turn dotted keys into tables. A third part stays whole, since it names a site or a label."""
    check_values(values, "The config")
    tables: dict[str, Any] = {}
    for key, value in values.items():
        *sections, leaf = key.split(".", 2)
        if sections in (["data", "map"], ["data", "site_map"]):
            *sections, leaf = *sections, *(split_map_key(sections[1], leaf) or [leaf])
        entry = {leaf: value}
        for section in reversed(sections):
            entry = {section: entry}
        tables = merge_config(tables, entry)
    return tables


def merge_config(base: Values, changes: Values, prefix: str = "") -> dict[str, Any]:
    """Merge `changes` into `base`, unless that would change a site's consent unasked."""
    result = dict(base)
    for key, new in changes.items():
        old: Any = result.get(key)
        if prefix + key == "data.share" and isinstance(new, Mapping) and old in ("none", "samples"):
            raise InputError(
                f"data.share is {old!r} for every site, and a table by site would reset "
                "the others to 'statistics'. Write the whole table in one place."
            )
        both_tables = isinstance(old, Mapping) and isinstance(new, Mapping)
        result[key] = merge_config(old, new, f"{prefix}{key}.") if both_tables else new
    return result


def anchor_paths(values: Values, folder: Path) -> dict[str, Any]:
    """Return `values` with each path made absolute, starting from `folder`."""

    def absolute(value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, list | tuple):
            return [absolute(item, names) for item in value]
        if not isinstance(value, str | Path) or value in names or str(value).startswith(IN_MEMORY):
            return value
        # Path.expanduser would raise on an unknown user; this leaves a path that is not found.
        return str((folder / os.path.expanduser(value)).absolute())  # noqa: PTH111

    paths: list[tuple[str, str, tuple[str, ...]]] = [
        ("data", "source", BUILT_IN_DATA),
        ("data", "test_source", ()),
        ("data", "sites", ()),
        ("posthoc", "source", SITE_SOURCES),
        ("model", "source", ("",)),
    ]
    # A backbone is a path only if it is written as one, or is there. Otherwise it names a model.
    backbone = model.get("backbone") if isinstance(model := values.get("model"), Mapping) else None
    is_written = isinstance(backbone, Path) or str(backbone).startswith((".", "~"))
    if is_written or (isinstance(backbone, str) and (folder / backbone).is_dir()):
        paths.append(("model", "backbone", ("",)))
    result = dict(values)
    for section, key, names in paths:
        table = result.get(section)
        if isinstance(table, Mapping) and key in table:
            value = as_list(table[key]) if key == "sites" else table[key]
            result[section] = {**table, key: absolute(value, names)}
            check_values(result[section][key], f"{section}.{key}")
    return result

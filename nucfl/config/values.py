"""Config values before they are validated: TOML files, `--set` flags, and merging them."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from nucfl.config.data import BUILT_IN_DATA, IN_MEMORY
from nucfl.config.mapping import split_map_key
from nucfl.config.sections import SITE_SOURCES
from nucfl.config.settings import as_list
from nucfl.errors import InputError

Values = Mapping[str, Any]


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
        if (text := decode_text(path.read_bytes())) is None:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        return tomllib.loads(str(text))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `KEY=VALUE` texts into nested tables. A value is TOML, or else a bare string."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, as in rounds=10, but got {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip()
        values = merge_config(values, nest_keys({key.strip(): value}))
    return values


def nest_keys(values: Values) -> dict[str, Any]:
    """Turn dotted keys into tables. A third part stays whole, since it names a site or a label."""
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
    return result

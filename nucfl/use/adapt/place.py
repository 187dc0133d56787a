"""Where in --out a model goes. It replaces only one whose users it can serve as they are."""

import hashlib
import itertools
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from nucfl.config.data import ReadOptions
from nucfl.config.mapping import ColumnMap
from nucfl.data.dictionary.names import mapping_of, units_of
from nucfl.data.schema.naming import column_key, normalize_value
from nucfl.errors import InputError, listing
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card
from nucfl.tasks import task_of
from nucfl.tasks.identity import open_model


def choose_place(out: Path, card: Card) -> Path:
    """`out`, or a folder inside it whose name follows from the outcome, and if need be the inputs.

    Such a folder comes first once it exists, since somebody may be using it.
    """
    held = read_held(out)
    words = re.sub(r"[^a-z0-9]+", "-", card.identity.outcome.lower())[:40].strip("-") or "outcome"
    risk = task_of(card.data_schema).risk_class(card)
    name = f"{words}-{_hash([_describe_outcome(card), risk])}"
    longer = f"{name}-inputs-{_hash([_describe_rows(card), _describe_columns(card)])}"
    for inner in (out / longer, out / name):
        if (own := read_held(inner)) and not find_conflict(own, card):
            return inner
    if not (held and find_conflict(held, card)):
        return out
    names = [name] * (not _has_same_outcome(held, card)) + [longer]
    numbered = (f"{longer}-{number}" for number in itertools.count(2))
    places = (out / each for each in itertools.chain(names, numbered))
    return next(p for p in places if not ((own := read_held(p)) and find_conflict(own, card)))


def explain_place(out: Path, place: Path, card: Card) -> str:
    """Empty if the model went into `out` itself."""
    if place == out:
        return ""
    conflict = find_conflict(held, card) if (held := read_held(out)) else None
    cause = f"{out} keeps its model, which {conflict}. " if conflict else ""
    return f"{cause}This model, of {card.identity.outcome}, goes into {place}."


def read_held(folder: Path) -> Card | None:
    """A damaged model is in nobody's service, and is set aside like any earlier one."""
    with suppress(InputError):
        return open_model(RunFolder(folder).model_path)[1]
    return None


def find_conflict(held: Card, new: Card) -> str | None:
    """Why `new` cannot take the place of `held`, as a predicate of that one."""
    if not _has_same_outcome(held, new):
        is_named_alike = held.identity.outcome == new.identity.outcome
        other = ", with other classes or another meaning" * is_named_alike
        return f"is of {held.identity.outcome}{other}"
    if _describe_rows(held) != _describe_rows(new):
        return "takes another kind of input"
    before, now = _describe_columns(held), _describe_columns(new)
    changed = [name for name, own in now.items() if not _can_read(before.get(name), own)]
    return f"lacks these inputs, or reads them otherwise: {listing(changed)}" if changed else None


def _has_same_outcome(held: Card, new: Card) -> bool:
    """A model of several classes that names none gives the risk of each, so it conflicts with no
    choice among them."""
    risks = {task_of(card.data_schema).risk_class(card) for card in (held, new)} - {None}
    return len(risks) < 2 and _describe_outcome(held) == _describe_outcome(new)


def _describe_outcome(card: Card) -> list[object]:
    reading = card.reading
    label = column_key(reading.label)
    entry = mapping_of(reading).get(label, ColumnMap())
    renamings = [_list_changes(each) for each in (entry.values, reading.label_map)]
    described: list[object] = [label, card.data_schema.classes, _describe_source(label, entry)]
    return [*described, *renamings, *task_of(card.data_schema).identify_outcome(card)]


def _list_changes(names: dict[str, str]) -> list[tuple[str, str]]:
    pairs = ((normalize_value(old), normalize_value(new)) for old, new in names.items())
    return sorted(pair for pair in pairs if pair[0] != pair[1])


def _describe_source(name: str, entry: ColumnMap) -> list[object]:
    return [column_key(entry.source or name), float(entry.factor or 1), float(entry.offset or 0)]


def _describe_rows(card: Card) -> list[object]:
    """What a file must hold, but for a table's columns."""
    schema, reading = card.data_schema, card.reading
    if reading.text:
        return ["text", column_key(reading.text)]
    if schema.backbone or schema.kind == "images":
        return ["images", column_key(reading.image or "")]
    return ["table", _name_positions(reading)] if schema.columns else ["array", schema.shape]


def _name_positions(reading: ReadOptions) -> list[str]:
    """The columns of a file that has no header."""
    return [column_key(name) for name in reading.columns]


def _describe_columns(card: Card) -> dict[str, dict[str, Any]]:
    schema, entries, units = card.data_schema, mapping_of(card.reading), units_of(card.reading)
    described = {}
    for column in (column for column in schema.columns if column.kind != "empty"):
        entry = entries.get(column.name, ColumnMap())
        described[column.name] = {
            "reading": [column.kind, *_describe_source(column.name, entry)],
            "unit": units.get(column.name),
            "is_optional": entry.source == "" or column.name in schema.absent,
        }
    return described


def _can_read(before: dict[str, Any] | None, now: dict[str, Any]) -> bool:
    """Whether every file that suited the earlier model suits the new one, in one column."""
    if before is None:
        return bool(now["is_optional"])
    units = {before["unit"], now["unit"]} - {None}
    is_needed_anew = before["is_optional"] and not now["is_optional"]
    return before["reading"] == now["reading"] and len(units) < 2 and not is_needed_anew


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:6]

"""The stop at a new file whose columns have shifted, with the lines that settle each."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nucfl.config.data import EVERY_INPUT, PIXELS, ReadOptions
from nucfl.config.mapping import ColumnMap
from nucfl.data.dataset import NewDataset
from nucfl.data.dictionary.names import mapping_of
from nucfl.data.findings import Remedy, Stop, as_toml, is_confirmed, raise_stops, unconfirmed
from nucfl.data.schema.schema import Schema
from nucfl.drift import shifts
from nucfl.drift.expected import Expected, list_expected
from nucfl.drift.people import find_people, is_of_few
from nucfl.drift.reference import InputReference
from nucfl.drift.sample import FEWEST_COMPARED, Sample
from nucfl.drift.shifts import Shift
from nucfl.drift.swaps import find_swapped_categories, find_swaps
from nucfl.drift.wording import word_sample, word_values
from nucfl.errors import listing, visible

_MOST_TOLD = 20
# Among an array's many features, as among its pixels, one class alone may have a few to itself.
_MANY_FEATURES, _STRAY_FEATURES = 30, 0.1


def stop_if_shifted(
    rows: NewDataset, schema: Schema, reference: InputReference | None, options: ReadOptions
) -> None:
    """Raise one error that names every column that would make the predictions wrong."""
    if stops := find_shifts(rows, schema, reference, options):
        told = [f"- {stop.message}" for stop in stops[:_MOST_TOLD]]
        if others := [str(stop.subject) for stop in stops[_MOST_TOLD:]]:
            told.append(f"- Also {listing(others, most=len(others) if schema.columns else 20)}.")
        whose = "this site's own rows" if reference and reference.is_own else "the training rows"
        start = f"{rows.origin} is unlike {whose}, so the model's results for it would be wrong:"
        lines = [start, *told, *word_settings(stops, options, bool(schema.columns))]
        raise Stop("\n".join(lines), "bad-values", "data.confirm").error()


def refuse_unread(rows: NewDataset, options: ReadOptions) -> None:
    """For a caller that makes no comparison: a column of words has no numbers to predict from."""
    unread = (each for each in unconfirmed(rows.findings, options) if each.columns)
    raise_stops(unread, rows.origin, options)


def find_shifts(
    rows: NewDataset, schema: Schema, reference: InputReference | None, options: ReadOptions
) -> list[Stop]:
    """Each stop's subject is its column. All its remedies are needed, and are no alternatives."""
    stops = unconfirmed((each for each in rows.findings if isinstance(each, Stop)), options)
    read = [stop for stop in stops if isinstance(stop, Stop)]
    if len(rows) < FEWEST_COMPARED or schema.backbone or EVERY_INPUT in options.confirm:
        return read
    inputs, told = list_expected(schema, reference), {stop.subject for stop in read}
    sample = Sample.of(rows, schema, find_people(rows, options))
    if schema.is_image:
        if PIXELS in told or is_confirmed(PIXELS, options):
            return read
        found = shifts.check_pixels(schema, sample, _has_moments(inputs))
        return read + [Stop(f"Its pixels {each}. Rescale them.", subject=PIXELS) for each in found]
    inputs = [own for own in inputs if own.name not in told]
    shifted = _compare(rows, sample, inputs, options, schema, reference or InputReference())
    names = {shift.name for shift in shifted if read or not shift.is_minor}
    is_stray = len(inputs) > _MANY_FEATURES and len(names) < _STRAY_FEATURES * len(inputs)
    if not names or (is_of_few(sample, inputs) if schema.columns else is_stray):
        return read
    return read + [_word(shift, options, bool(schema.columns)) for shift in shifted]


def _has_moments(inputs: Sequence[Expected]) -> bool:
    return all((own.federation or own).mean is not None for own in inputs)


def _compare(
    rows: NewDataset,
    sample: Sample,
    inputs: Sequence[Expected],
    options: ReadOptions,
    schema: Schema,
    reference: InputReference,
) -> list[Shift]:
    inputs = [own for own in inputs if not is_confirmed(own.name, options)]
    entries, found = mapping_of(options), list[Shift]()
    sparse = set() if reference.is_own else {*reference.sparse, *schema.absent}
    for own in inputs:
        values, unknown = sample.x[:, own.place], rows.unknown.get(own.name)
        is_blank = np.isnan(values)
        if unknown is not None and own.column:
            is_blank &= unknown[sample.places] == ""
            found += shifts.check_categories(own, values, unknown[sample.places])
        elif not own.column:
            found += shifts.check_numbers(own, values)
        # An empty `from` is a person's word that the column is not measured here.
        if own.name not in sparse and (entry := entries.get(own.name, ColumnMap())).source != "":
            # A code that the study knows for a gap tends to fill a whole site's column.
            has_code = bool(entry.missing) or own.name in schema.missing_zeros
            found += shifts.check_gaps(own, is_blank, has_code or not reference.inputs)
    shifted = {shift.name for shift in found if not shift.is_minor}
    texts = find_swapped_categories(inputs, rows.unknown, shifted)
    for pair in (*find_swaps(inputs, sample.x, shifted), *texts):
        found = [shift for shift in found if shift.name not in (own.name for own in pair)]
        for own, other in (pair, pair[::-1]):
            if own.column:
                held = listing(sorted({*rows.unknown[own.name]} - {""}), most=5)
            else:
                held = word_sample(sample.x[~np.isnan(sample.x[:, own.place]), own.place])
            figures = f"it has {held}, where it had {word_values(own)}"
            heading = entries.get(other.name, ColumnMap()).source or other.name
            problem = f"looks swapped with {visible(other.name)}: {figures}"
            found.append(Shift(own.name, problem, {"from": heading}))
    return found


def _word(shift: Shift, options: ReadOptions, is_table: bool) -> Stop:
    name, advice, remedies = shift.name, "", list[Remedy]()
    if not is_table:
        return Stop(f"Feature {name} {shift.problem}.", subject=name)
    if shift.entry:
        entry = _over(mapping_of(options).get(name, ColumnMap()), shift.entry)
        remedies = [Remedy(("map", name, key), value) for key, value in entry.items()]
        remedies += [Remedy("confirm", [name])] * shift.empties
    elif shift.key:
        example = {"factor": "NUMBER", "values": "{ ITS_VALUE = MODEL_VALUE, ... }"}[shift.key]
        key = ".".join(options.locate(("map", name, shift.key)))
        line = shlex.quote(f"data.{key}={example}")
        advice = f" Say how to convert it: --set {visible(line)}."
    return Stop(f"{visible(name)} {shift.problem}.{advice}", remedies=remedies, subject=name)


def _over(held: ColumnMap, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The values were found after the mapping `held`, but an entry is about the file's own."""
    factor, offset, keys = held.factor or 1, held.offset or 0, dict(entry)
    if "factor" in keys:
        keys["offset"] = _tidy(offset * keys["factor"] + keys["offset"])
        keys["factor"] = _tidy(factor * keys["factor"])
        if not (keys["offset"] or offset):
            del keys["offset"]
    if "missing" in keys:
        codes = [
            c if isinstance(c, str) else _tidy((c - offset) / factor, 9) for c in keys["missing"]
        ]
        if held.converts:  # float32 has blurred their last digits
            codes = [c if isinstance(c, str) else _tidy(c) for c in codes]
        keys["missing"] = [*held.missing, *codes]
    return keys


def _tidy(number: float, digits: int = 6) -> float:
    rounded = float(f"{number:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded


def word_settings(stops: Sequence[Stop], options: ReadOptions, is_table: bool = True) -> list[str]:
    """The flags to paste, and the same for Python. Confirming comes last, as the last resort."""
    settings: dict[tuple[str, ...], Any] = {}
    for key, value in (remedy for stop in stops for remedy in stop.remedies):
        path = (key,) if isinstance(key, str) else key
        if key == "confirm":
            value = [*settings.get(path, options.confirm), *value]
        settings[path] = value
    names = list(dict.fromkeys(stop.subject for stop in stops if stop.subject))
    names = names if is_table or len(names) <= _MOST_TOLD else [EVERY_INPUT]
    confirm: dict[tuple[str, ...], Any] = {("confirm",): [*options.confirm, *names]}
    lines = ["If these settings say what you mean, add them:", *_as_lines(settings)] * bool(
        settings
    )
    last = "If the values are right as they are, say so. Each row is still checked by itself:"
    return [*lines, last, *_as_lines(confirm)] if names else lines


def _as_lines(settings: Mapping[tuple[str, ...], Any]) -> list[str]:
    values: dict[str, Any] = {}
    for path, value in settings.items():
        if len(path) == 3 and not re.fullmatch(r"[\w -]+(\.[\w -]+)*", path[1]):
            # A dotted key cannot hold every heading, but a table can.
            values.setdefault("data.map", {}).setdefault(path[1], {})[path[2]] = value
        else:
            values[".".join(("data", *path))] = value
    flags = (f"--set {shlex.quote(f'{key}={as_toml(value)}')}" for key, value in values.items())
    return [f"  {' '.join(flags)}", f"  In Python: nucfl.load(RUN, reading={values!r})"]

"""The columns and arrays that say whose each row is, known by their names and their values."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import NO_GROUP, ReadOptions
from nucfl.data.arrays import NamedArrays
from nucfl.data.checks import ParsedSource
from nucfl.data.findings import Mend, data_error, is_confirmed
from nucfl.data.people.likeness import find_ids, is_within, may_be_ids
from nucfl.data.people.signs import BLANK, FEW_VALUES, Ids, Sign, Strength, read_ids
from nucfl.data.schema import naming
from nucfl.errors import InputError

if TYPE_CHECKING:
    from nucfl.data.tables.table import Cells

NUMBERED = r"_?(id|no|nr|nbr|num|number|code|key)\.?$"
_PEOPLE = "patient|subj|subject|participant|person|volunteer|speaker|customer"
_OTHERS = "pat|pt|member|user|donor|child|case|animal"  # alone, these also name measurements
_PATIENT_ID = re.compile(
    r"^(pat|pt|patient|subj|subject|participant|person)_?(id|nr|nbr|number|key)$|"
    rf"(^|[_.])(mrn|ssn|patient_?id)({NUMBERED}|$)|^(usubjid|ptid|pseudonym|pseudo_?id)$"
)
_PERSON = re.compile(
    rf"^({_PEOPLE})$|^({_PEOPLE}|{_OTHERS}){NUMBERED}|(^|[_.])(pid|nhs)({NUMBERED}|$)|"
    r"^(full|patient)_?name$|^[er]id$"
)
_RECORD = re.compile(r"^((record|sample)_?)?id$")  # a person's where it repeats, or else a row's
_DOUBTFUL = re.compile(rf"^({_OTHERS}|name|group)$")
_PLACES = "site|hosp|hospital|clinic|cent(re|er)|ward|unit|department|region|country|city"
_PLACE = re.compile(rf"(^|_)({_PLACES})({NUMBERED}|_name$|$)")
_ID = re.compile(r"(^|[_.])(id|uid|uuid|guid)$|^id_|instanceuid$")
_SERIAL = r"[a-z]+[-_ ]?\d{3,}|[0-9a-f-]{16,}"
_SPLIT = re.compile(r"^(train|test|val)_|_(train|test|val)$")


def names_patient(name: str) -> bool:
    """Whether a heading can only be that of a person's identifier."""
    return bool(_PATIENT_ID.search(name))


def names_person(name: str) -> bool:
    return names_patient(name) or bool(_PERSON.search(name))


def rate(cells: "Cells", is_input: bool = False) -> Strength | None:
    """How surely a column's heading and form show people, for where no inputs can show them.

    An input is mostly taken at its word.
    """
    name, values = cells.name, len(cells.values)
    if names_patient(name):
        return "strong"
    is_person, is_doubtful = names_person(name), bool(_DOUBTFUL.search(name))
    is_suspect = is_person or is_doubtful or bool(_RECORD.search(name))
    if values < 4 or (values == len(cells.index) and not is_person):
        return None
    is_place = _PLACE.search(name) and (values <= 50 or len(cells.index) >= 15 * values)
    if not is_suspect and (values < FEW_VALUES or is_place):
        return None
    if not is_suspect and not (_is_in_runs(cells.index) if is_input else _is_like_ids(cells)):
        return None
    texts = cells.spellings.str.lower()
    is_filled = ~np.array(texts.isin(naming.MISSING), dtype=bool)
    index, texts = cells.index[is_filled[cells.index]], texts[is_filled]
    values, rows, is_many = len(texts), len(index), len(texts) > FEW_VALUES
    if values < 4 or not may_be_ids(cells):
        return None
    if is_person:
        is_numbered = re.fullmatch(_PEOPLE, name) and naming.matches(texts, r".*\d.*").all()
        return "strong" if is_many or is_numbered else None
    if rows - values < max(2, rows / 100) or 2 * rows < len(cells.index) or values < FEW_VALUES:
        return None
    if _RECORD.search(name):
        return "strong" if is_many else "weak"
    in_runs, is_serial = _is_in_runs(index), bool(naming.matches(texts, _SERIAL).all())
    if is_doubtful:
        return "faint" if is_input and not in_runs else "weak"
    if is_input:
        return "weak" if in_runs and is_serial else None
    is_id = bool(_ID.search(name))
    if rows >= 15 * values:  # most such columns are codes for kinds of thing
        # A few diagnoses are most of their column, where patients have alike numbers of rows.
        is_even = values > 30 and np.bincount(index).max() * values <= 5 * rows
        return "weak" if (in_runs or is_even) and (is_id or is_serial) else None
    return "weak" if in_runs or is_serial or (is_id and values > min(rows / 5, 30)) else None


def _is_like_ids(cells: "Cells") -> bool:
    """A quick first look, since a table may have thousands of unread columns."""
    if _ID.search(cells.name) or 4 * np.count_nonzero(np.diff(cells.index)) < 3 * len(cells.index):
        return True
    return any(re.fullmatch(_SERIAL, str(cells.values.iloc[n]), re.I) for n in (0, -1))


def _is_in_runs(index: NDArray[np.int32]) -> bool:
    """Whether each value's rows come together, as one patient's visits do."""
    runs = np.count_nonzero(np.diff(index)) + 1
    return bool(2 * runs <= len(index) and runs == len(np.unique(index)))


def repeats_like_people(cells: "Cells") -> bool:
    return rate(cells) is not None and column_sign(cells, "faint").repeats


def column_sign(cells: "Cells", strength: Strength) -> Sign:
    texts = cells.spellings.tolist()
    if strength == "named":  # a word such as "none" is an id here, as it is among categories
        is_blank = np.array(cells.spellings.str.lower().isin(naming.MISSING), dtype=bool)
        ids = np.where(is_blank, BLANK, naming.hash_ids(texts))
    else:
        ids = read_ids(texts)
    return Sign(
        cells.heading, f"a value of {cells.heading}", ids[cells.index], strength, (cells.position,)
    )


def _is_declared(cells: "Cells", source: ParsedSource) -> bool:
    options = source.options
    lists = options.numeric, options.codes, options.categorical, options.categories
    return naming.is_listed(cells.name, *lists)


def word_other_roles(name: str, options: ReadOptions) -> str:
    """A column has one role, so advice to give it another must say which to give up."""
    keys = ("inputs", "categorical", "categories", "numeric", "codes")
    listed = [
        key for key in keys if naming.is_listed(naming.column_key(name), getattr(options, key))
    ]
    return "".join(f" Then take it out of data.{key}." for key in listed)


def set_ids_aside(source: ParsedSource) -> None:
    """An input that names people would teach the model each person's label, so it is not read."""
    if source.options.group == NO_GROUP:
        return
    for cells in [c for c in source.inputs if names_person(c.name) or _RECORD.search(c.name)]:
        is_kept = _is_declared(cells, source) or is_confirmed(cells.heading, source.options)
        if is_kept or len(source.inputs) == 1 or rate(cells, is_input=True) != "strong":
            continue
        if len(cells.values) < len(cells.index):
            source.inputs.remove(cells)
            source.ignored.append(cells)
            source.findings.append(Mend(f"{cells.heading} is an identifier, so it is no input."))


def table_signs(source: ParsedSource) -> Iterator[Sign]:
    table, options = source.table, source.options
    assert table
    if (own := source.own.named_group) and (cells := table.find(own)):
        yield column_sign(cells, "own")
    if options.named_group and (cells := table.find(options.named_group)):
        yield column_sign(cells, "named")
    ignored, inputs = set(source.ignored), set(source.inputs)
    for cells in table.columns:
        if options.named_group and cells.name == naming.column_key(options.named_group):
            continue
        # A file with no header has no words to take its inputs at.
        is_unnamed = table.rows_above is None and cells in source.categories
        if not (strength := rate(cells, is_input=cells not in ignored and not is_unnamed)):
            continue
        if cells in inputs and _is_declared(cells, source):
            strength = "weak" if strength == "strong" else "faint"
        elif cells not in ignored and (is_unnamed or cells not in inputs):
            strength = "faint"  # the label and the site are no reason to group
        yield column_sign(cells, strength)


def alike_signs(source: ParsedSource) -> Iterator[Sign]:
    """The column that the inputs show to be the patient's, whatever its heading."""
    read = source.numbers.keys() | source.categories.keys()
    inputs = [cells if cells in read else None for cells in source.inputs]
    options = source.options
    measured = {
        c for c in source.numbers if naming.is_listed(c.name, options.numeric, options.codes)
    }
    columns = sorted({*source.inputs, *source.ignored}, key=lambda cells: cells.position)
    if not (read and (found := find_ids(columns, np.asarray(source.dataset.x), inputs))):
        return
    # Small hospitals with inputs of their own look like patients, and only a heading can tell.
    assert source.table
    site = naming.column_key(options.site_column or "")
    places = (
        c for c in source.table.columns if c.name == site != "" or re.fullmatch(_PLACES, c.name)
    )
    if not any(is_within(place, found) for place in places):
        yield column_sign(found, "faint" if found in measured else "weak")


def array_signs(
    arrays: NamedArrays,
    split: str,
    rows: int,
    options: ReadOptions,
    own: str | None = None,
    also: str | None = None,
) -> Iterator[Sign]:
    """`own` is the operator's own data.group. An array named `also` counts as a person's."""
    for key in arrays.loaders:
        if (found := _SPLIT.search(key)) and split not in found.groups():
            continue
        name = _SPLIT.sub("", key)
        heading = naming.column_key(name).removesuffix("s")
        is_person = names_person(heading) or names_person(naming.column_key(name))
        is_maybe = name == also or bool(_RECORD.search(heading))
        if not (is_person or is_maybe or name == own or _DOUBTFUL.search(heading)):
            continue
        if not (found or split == "train"):
            continue
        try:
            values = arrays.load(key)
        except InputError as error:
            if not is_person or options.group:  # then nothing rests on it
                continue
            advice = f'Save it with astype(str), or set data.group = "{NO_GROUP}".'
            message = f"{error} {key} seems to say whose each row is. {advice}"
            raise data_error("malformed", message, "data.group") from error
        if values.size != rows:
            continue
        ids = _read_array(values)
        is_many = FEW_VALUES < len(np.unique(ids)) < rows
        if name == own:
            yield Sign(name, f"a value of {name}", ids, "own")
        if is_person or (is_many and (is_maybe or _DOUBTFUL.search(heading))):
            yield Sign(
                name, f"a value of {name}", ids, "strong" if is_person or is_maybe else "weak"
            )


def _read_array(values: NDArray[Any]) -> Ids:
    distinct, index = np.unique_inverse(values.ravel())
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in distinct.tolist()]
    return read_ids(list(map(str, texts)))[index]

"""Reading a time to an event, or several findings, from a table's columns."""

import re
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.config.policy import FEWEST_PEOPLE
from nucfl.data.dataset import UNLABELLED, Dataset, NewDataset
from nucfl.data.dictionary.answers import is_no_answer, read_truth
from nucfl.data.dictionary.names import mapping_of
from nucfl.data.findings import Stop, data_error, is_confirmed
from nucfl.data.schema.naming import MISSING, column_key, in_order, map_labels, normalize_value
from nucfl.data.schema.outcome import CLASSES, MOST_FINDINGS, Outcome, conform_outcomes
from nucfl.data.tables.table import Cells, Table
from nucfl.data.tables.values import ColumnReader, find_column
from nucfl.errors import listing

Floats = NDArray[np.float64]
Rows = TypeVar("Rows", bound=Dataset)

_EVENTS = dict.fromkeys(("dead", "died", "death", "deceased", "event"), True)
_EVENTS |= dict.fromkeys(("alive", "living", "censored", "no event"), False)
_TICK = re.compile(r"x+|[-*/]+")  # on a form, such a mark may mean yes, no, or that nobody looked
_NO_FINDING = ("none", "no finding", "no findings")


def add_outcomes(rows: Rows, table: Table, options: ReadOptions) -> Rows:
    """For training or test rows. Each needs a time, but a finding may be unknown."""
    assert options.outcome_kind
    outcome, values = _read(table, options, is_new=False)
    if np.isnan(values).all():
        raise data_error("bad-labels", f"{table.origin} has no known finding.", "data.label")
    rows = replace(rows, classes=CLASSES[outcome.kind], declared=True, outcome=outcome)
    return replace(rows, y=_classify(values, outcome).clip(0), outcomes=values)


def add_new_outcomes(
    rows: NewDataset, table: Table, options: ReadOptions, agreed: Outcome
) -> NewDataset:
    """For a finished model's rows, whose outcomes need not be known."""
    if not any(map(table.find, options.findings or [options.label])):
        return rows
    own, values = _read(table, options, is_new=True)
    values = conform_outcomes(values, own.findings, agreed.findings)
    return replace(rows, y=_classify(values, agreed), outcome=agreed, outcomes=values)


def _classify(values: Floats, outcome: Outcome) -> NDArray[np.int64]:
    if outcome.kind == "time":
        return np.where(np.isnan(values).any(1), UNLABELLED, values[:, 1] == 1)
    return np.where(np.isnan(values).all(1), UNLABELLED, 0)


def _read(table: Table, options: ReadOptions, is_new: bool) -> tuple[Outcome, Floats]:
    if options.time:
        return Outcome(kind="time"), _read_follow_up(table, options, is_new)
    if options.label_separator:
        names, values = _read_lists(table, options, is_new)
        return Outcome(kind="findings", findings=names), values
    entries, columns = mapping_of(options), []
    for name in options.findings:
        # An empty `from` is a person's word that the finding is not recorded here.
        may_lack = is_new or getattr(entries.get(column_key(name)), "source", None) == ""
        if may_lack and not table.find(name):
            columns.append(np.full(len(table), np.nan))
        else:
            columns.append(_read_finding(table, find_column(table, name, "data.label"), options))
    outcome = Outcome(kind="findings", findings=options.findings, is_listed=True)
    return outcome, np.column_stack(columns)


def _name_values(table: Table, cells: Cells, options: ReadOptions) -> list[str]:
    written = ColumnReader(table, [cells], options).names(cells)
    return [normalize_value(name) for name in map_labels(written, options.label_map)]


def _is_unknown(name: str, options: ReadOptions) -> bool:
    return name in MISSING or name in map(normalize_value, options.missing) or is_no_answer(name)


def _read_finding(table: Table, cells: Cells, options: ReadOptions) -> Floats:
    names = _name_values(table, cells, options)
    signs = {"+": True, "-": False} if "+" in names else {}
    values = np.array([signs.get(name, read_truth(name)) for name in names], np.float64)
    listed = set(map(normalize_value, options.missing))
    is_unknown = [
        n in listed or (_is_unknown(n, options) and not _TICK.fullmatch(n)) for n in names
    ]
    if (unread := np.isnan(values) & ~np.array(is_unknown)).any():
        problem = 'is neither a yes nor a no. Say in data.label_map if it is "1", "0" or "unknown".'
        raise table.bad_cell(cells, unread, problem, "data.label_map")
    return values[cells.index]


def _read_lists(table: Table, options: ReadOptions, is_new: bool) -> tuple[list[str], Floats]:
    assert options.label_separator
    cells, separator = find_column(table, options.label, "data.label"), options.label_separator
    written = map_labels(cells.spellings, options.label_map)
    is_blank = np.array([normalize_value(text) in MISSING for text in written])
    if is_blank.any() and not is_new:
        problem = (
            'may mean that there is no finding, or that nobody looked. Map it to "none" or to '
            '"unknown" in data.label_map, as in label_map = { "" = "none" }.'
        )
        raise table.bad_cell(cells, is_blank, problem, "data.label_map")
    is_unknown = is_blank | [normalize_value(text) == "unknown" for text in written]
    spelt, lists = dict[str, str](), []
    for text in np.where(is_unknown, "", written).tolist():
        # A list that Python or JSON wrote has brackets and quotes.
        parts = (part.strip(" '\"") for part in re.sub(r"^\[(.*)\]$", r"\1", text).split(separator))
        found = {normalize_value(name): name for name in map_labels(parts, options.label_map)}
        lists.append(found.keys() - {"", *_NO_FINDING})
        spelt = {key: found[key] for key in lists[-1]} | spelt
    if len(spelt) > MOST_FINDINGS:
        problem = f"{table.origin} has over {MOST_FINDINGS} findings in {cells.heading}."
        advice = "Check data.label and data.label_separator."
        raise data_error("bad-labels", f"{problem} {advice}", "data.label")
    names = in_order(spelt.values()) or ["none"]
    keys = [normalize_value(name) for name in names]
    values = np.array([[key in own for key in keys] for own in lists], np.float64)
    values[is_unknown] = np.nan
    return names, values[cells.index]


def _read_follow_up(table: Table, options: ReadOptions, is_new: bool) -> Floats:
    assert options.time
    cells = find_column(table, options.time, "data.time")
    times = ColumnReader(table, [cells], options).distinct_numbers(cells)
    if (times < 0).any():
        problem = "is a negative time. It is counted from the start of follow-up, so mend that row."
        raise table.bad_cell(cells, times < 0, problem)
    if np.isnan(times).any() and not is_new:
        problem = "is no time. Give the time of the event or of the last contact, or drop the row."
        raise table.bad_cell(cells, np.isnan(times), problem)
    label = find_column(table, options.label, "data.label")
    return np.column_stack([times[cells.index], _read_events(table, label, options, is_new)])


def _read_events(table: Table, cells: Cells, options: ReadOptions, is_new: bool) -> Floats:
    """Once evaluation.positive names the event, any other ending counts as censoring."""
    names = _name_values(table, cells, options)
    is_unknown = np.array([_is_unknown(name, options) for name in names])
    if is_unknown.any() and not is_new:
        problem = "does not say whether the event happened. Fill it in, or remove the row."
        raise table.bad_cell(cells, is_unknown, problem, "data.label_map")
    if options.event:
        event = normalize_value(options.event)
        truth = _EVENTS.get(event, read_truth(event))
        # One site's "yes" is another's 1.
        is_same = (truth is not None and _EVENTS.get(n, read_truth(n)) == truth for n in names)
        events = np.equal(names, event) | list(is_same)
        if not (events.any() or is_confirmed(options.label, options)):
            _refuse_unnamed_event(table, cells, np.array(names), ~is_unknown, options.event)
    else:
        events = np.array([_EVENTS.get(name, read_truth(name)) for name in names], np.float64)
        if (unread := np.isnan(events) & ~is_unknown).any():
            problem = (
                "is neither a yes nor a no. Name the event's value in evaluation.positive. Any "
                "other value, such as a competing event's, then counts as censoring."
            )
            raise table.bad_cell(cells, unread, problem, "evaluation.positive")
    return np.where(is_unknown, np.nan, events)[cells.index]


def _refuse_unnamed_event(
    table: Table, cells: Cells, names: NDArray[np.str_], is_known: NDArray[np.bool_], event: str
) -> None:
    """Two common endings, of which neither is the event, may hold it under another name."""
    endings, rows = np.unique_counts(names[cells.index][is_known[cells.index]])
    common = endings[rows >= FEWEST_PEOPLE].tolist()
    if len(common) > 1 and any(_EVENTS.get(n, read_truth(n)) is not False for n in common):
        raise Stop(
            f"has {listing(common)} in {cells.heading}, but never {event}, so every row would "
            f"count as censored. If one of them is that event, say so in data.label_map.",
            "bad-labels",
            "data.label_map",
            (cells.position,),
            prefix=f"{table.origin} ",
            subject=cells.name,
        ).error()

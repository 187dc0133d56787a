"""Outputs and labels in a table: one column a class, or only the top label and its confidence."""

import re
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from nucfl.calibration.metrics import Floats, Labels, are_probabilities
from nucfl.config.data import ReadOptions
from nucfl.data.dictionary.answers import read_truth
from nucfl.data.schema.naming import (
    in_order,
    is_number,
    match_classes,
    matches,
    merge_spellings,
    normalize_value,
)
from nucfl.data.tables.header import Header
from nucfl.data.tables.table import Cells, Mask, Table
from nucfl.data.tables.values import ColumnReader, find_column, read_each, read_levels
from nucfl.errors import InputError, listing
from nucfl.runtime.files import unescape_formula
from nucfl.use.audit.headings import find_outputs
from nucfl.use.audit.outputs import (
    TRUTH_NAMES,
    Outputs,
    RiskOptions,
    Saved,
    TopLabels,
    restore_decimals,
)

_PREDICTED = (
    *("pred_label", "predicted_label", "pred_class", "predicted_class"),
    *("predicted", "prediction", "pred", "y_pred"),
)
_CONFIDENCE = ("confidence", "conf")
_CORRECT = ("correct", "is_correct")


def outputs_header(label: str | None) -> Header:
    advice = "Give the file a header with a column true_label, or name that column with --label."
    names = [label] if label else [*TRUTH_NAMES, *_CORRECT]
    return Header(names, f"has no column of true labels. {advice}")


def read_table_outputs(
    table: Table, kind: str | None, label: str | None, options: RiskOptions
) -> Saved:
    if not len(table):
        raise InputError(f"{table.origin} has a header but no rows.")
    # Model outputs have no thousands marks, so 0,125 and 1,125 are both decimals.
    commas = any(matches(cells.texts, r"[+-]?\d+,\d+").any() for cells in table.columns)
    reader = ColumnReader(table, table.columns, ReadOptions(decimal="," if commas else "."))
    truth = _first(table, [label] if label else TRUTH_NAMES)
    sides = {name: find_column(table, name, "the command") for name in options.columns}
    free = [cells for cells in table.columns if cells not in sides.values()]
    taken = {*TRUTH_NAMES, *_PREDICTED, *_CONFIDENCE, *_CORRECT}
    named = [cells for cells in free if cells is not truth and cells.name not in ("", *taken)]
    labelled = (c for c in free if c is truth or c.name.removeprefix("input_") in TRUTH_NAMES)
    labels = _unescape(name for cells in labelled for name in reader.names(cells))
    columns = find_outputs(reader, named, kind, labels)
    guess = _find_own_prediction(reader, columns)
    if label is None and truth and truth is guess:
        truth = _find_truth(reader, guess, list(columns.values()))
    others = [cells for cells in free if cells is not truth]
    confidence = _first(table, _CONFIDENCE)
    answer = (truth and _first(table, _PREDICTED)) or _first(table, _CORRECT)
    if confidence and answer and (len(columns) < 2 or truth is None):
        return _top_labels(reader, truth, answer, confidence, kind)
    if truth is None:
        raise outputs_header(label).not_found(table.origin, [c.heading for c in table.columns])
    if not columns:
        raise InputError(
            f"{table.origin} has no outputs beside {truth.heading}. It needs a column for each "
            "class (logit_0, logit_1, or prob_cat, prob_dog), or pred_label and confidence."
        )
    saved = _all_classes(reader, truth, columns, others, by_place=guess is None)
    if kind is None:
        _refuse_strangers(reader, columns, labels)
    for name, cells in sides.items():
        if name in options.subgroups:
            saved.columns[name] = read_levels(table, cells, ReadOptions())
        elif (missing := reader.is_missing(cells)).any():
            raise table.bad_cell(cells, missing, "is empty. Fill it in, or remove the row.")
        else:
            places, names = merge_spellings(reader.names(cells), cells.index)
            saved.columns[name] = np.array(names)[places]
    return saved


def _refuse_strangers(reader: ColumnReader, columns: dict[Cells, str], labels: list[str]) -> None:
    """Any numbers can be read as logits, so a risk beside a BMI would be scored as two classes."""
    headings = [cells.heading for cells in columns]
    is_one_family = len({re.sub(r"\d+", "", heading) for heading in headings}) == 1
    is_named = headings != [*columns.values()] or match_classes(labels, headings).min() >= 0
    if is_one_family or is_named:
        return
    scores = _scores(reader, columns)
    if not any(are_probabilities(scores / whole).mean() > 0.5 for whole in (1, 100)):
        raise InputError(
            f"{reader.table.origin}: nothing shows that {listing(headings, 6)} are the outputs "
            "of one model. Name the outputs as in prob_1, or logit_0 and logit_1. If all of "
            "these are logits, give --kind logits."
        )


def _unescape(texts: Iterable[str]) -> list[str]:
    """`nucfl predict` puts a mark before a label such as +ve, which a spreadsheet would run."""
    return list(map(unescape_formula, texts))


def _first(table: Table, names: Sequence[str]) -> Cells | None:
    return next((cells for name in names if (cells := table.find(name))), None)


def _find_own_prediction(reader: ColumnReader, columns: dict[Cells, str]) -> Cells | None:
    """Recognise a column that is named like the truth but holds the model's own predictions.

    It always names the top class, and stands beside a confidence or the input's own column of
    that name. `nucfl predict` writes one.
    """
    table = reader.table
    cells = _first(table, ("label", "labels", "class", "y"))
    if not cells or not columns or not _first(table, [*_CONFIDENCE, f"input_{cells.name}"]):
        return None
    names = _unescape(reader.names(cells))
    places, scores = match_classes(names, list(columns.values())), _scores(reader, columns)
    if len(columns) == 1:  # the probability of one of two classes
        agree = (places[cells.index] == 0) == (scores[:, 0] > 0.5)
        return cells if (agree | (scores[:, 0] == 0.5)).all() else None
    named = scores[np.arange(len(table)), places[cells.index]]
    return cells if places.min() >= 0 and (named == scores.max(1)).all() else None


def _find_truth(reader: ColumnReader, guess: Cells, classes: list[str]) -> Cells:
    others = [cells for cells in reader.table.columns if cells is not guess]
    named = [cells for cells in others if cells.name.removeprefix("input_") in TRUTH_NAMES]
    alike = [
        cells
        for cells in others
        if cells.name not in ("set", *_PREDICTED)
        and len(cells.values) <= 2 * len(classes)
        and match_classes(_unescape(cells.spellings), classes).min() >= 0
    ]
    # Any flag looks like the classes 0 and 1, or no and yes.
    distinctive = not any(is_number(name) or read_truth(name) is not None for name in classes)
    if len(found := named or (alike if distinctive else [])) == 1:
        return found[0]
    hint = f" Is it {' or '.join(cells.heading for cells in alike)}?" if alike else ""
    raise InputError(
        f"{reader.table.origin}: {guess.heading} holds the model's own predictions. Name the "
        f"column of true labels with --label.{hint}"
    )


def _scores(reader: ColumnReader, columns: Iterable[Cells]) -> Floats:
    return np.column_stack(read_each(columns, partial(_numbers, reader), reader.table.origin))


def _numbers(reader: ColumnReader, cells: Cells) -> Floats:
    if not (numbers := reader.is_number(cells)).all():
        raise reader.table.bad_cell(cells, ~numbers, "is not a number. Correct or remove the row.")
    return reader.numbers(cells)


def _all_classes(
    reader: ColumnReader,
    truth: Cells,
    columns: dict[Cells, str],
    others: list[Cells],
    by_place: bool,
) -> Saved:
    table = reader.table
    if len(set(columns.values())) < len(columns):
        raise InputError(f"{table.origin} has two columns for one class. Remove one.")
    if all(map(is_number, columns.values())):
        columns = dict(sorted(columns.items(), key=lambda pair: float(pair[1])))
    scores = _scores(reader, columns)
    headings = [cells.heading for cells in columns]
    labels, matching = _labels(reader, truth, list(columns.values()), by_place)
    found = f"The outputs are in {listing(headings, 6)}, and the true labels in {truth.heading}."
    assumptions = [found, matching]
    if ignored := [cells.heading for cells in others if cells not in columns and cells.heading]:
        assumptions.append(f"Other columns play no part: {listing(ignored)}.")
    name = headings[0] if headings[0] not in columns.values() else ""
    unseen = [headings[k] for k in np.setdiff1d(np.arange(len(headings)), labels)]
    if unseen and not name:
        assumptions.append(
            f"No row's label is {listing(unseen)}, yet each is a class. Remove any that is not."
        )
    classes = list(columns.values())
    if len(classes) == 1:  # the two are then called as the file calls them
        written = dict(
            zip(
                labels.tolist(), np.array(_unescape(reader.labels(truth)))[truth.index], strict=True
            )
        )
        classes = [str(written.get(0, "other")), str(written.get(1, classes[0] or "1"))]
    outputs = Outputs(
        scores, labels, name, lambda row: f"{table.origin}, row {table.lines[row]}", classes
    )
    return Saved(outputs, None, assumptions)


def _labels(
    reader: ColumnReader, truth: Cells, classes: list[str], allow_places: bool
) -> tuple[Labels, str]:
    texts = _unescape(reader.labels(truth))
    by_name = match_classes(texts, classes)
    if len(classes) == 1:
        if by_name.max() == 0 and len({normalize_value(text) for text in texts}) <= 2:
            return (by_name + 1)[truth.index], f"The one output is for the class {classes[0]}."
        answers = _yes_or_no(reader, truth, "as a single column of outputs needs")
        return answers, "The one output is for the class 1 (or yes, or true)."
    if by_name.min() >= 0:
        return by_name[truth.index], "A label names its class's column."
    if not allow_places:
        # The file's own predictions are names, so the places of the columns mean nothing.
        problem = f"is no class. Write the true labels as the classes are: {listing(classes, 6)}."
        raise reader.table.bad_cell(truth, by_name < 0, problem)
    by_place = match_classes(texts, [str(place) for place in range(len(classes))])
    if by_place.min() >= 0:
        return by_place[truth.index], "A label is its class's place in that order, counted from 0."
    unknown = min(by_name < 0, by_place < 0, key=lambda mask: mask[truth.index].sum())
    raise reader.table.bad_cell(
        truth,
        unknown,
        f"is no class. A label is a column's class ({listing(classes, 6)}), or its place from 0 "
        f"to {len(classes) - 1}.",
    )


def _yes_or_no(reader: ColumnReader, cells: Cells, why: str) -> Labels:
    answers = np.array([read_truth(text) for text in reader.labels(cells)], np.float64)
    if (unread := np.isnan(answers)).any():
        raise reader.table.bad_cell(cells, unread, f"is not 0 or 1 (no or yes), {why}.")
    return answers.astype(np.int64)[cells.index]


def _top_labels(
    reader: ColumnReader, truth: Cells | None, answer: Cells, column: Cells, kind: str | None
) -> Saved:
    table = reader.table
    if kind == "logits":
        raise InputError(f"{table.origin} holds confidences, not logits. Leave out --kind.")
    if truth is None or answer.name in _CORRECT:
        correct = _yes_or_no(reader, answer, "to say whether the prediction was right") == 1
        rule = f"a prediction is right where {answer.heading} says so"
    else:
        correct, strays = _compare(reader, truth, answer)
        rule = f"a prediction is right where {answer.heading} equals {truth.heading}"
        if strays:
            rule += f". No row's true label is {listing(strays)}, so those predictions are wrong"
    confidence = restore_decimals(_numbers(reader, column))
    assumptions = [f"Each row holds the top label only, with its {column.heading}; {rule}."]
    if confidence.min() > 1:
        confidence = confidence / 100
        assumptions.append("The confidences are percentages, because all are above 1.")
    if (outside := (confidence < 0) | (confidence > 1 + 1e-6)).any():
        among = np.isin(np.arange(len(column.values)), column.index[outside])
        raise table.bad_cell(column, among, "is no confidence. Give fractions from 0 to 1.")
    return Saved(TopLabels(confidence.clip(max=1), correct), None, assumptions)


def _compare(reader: ColumnReader, truth: Cells, predicted: Cells) -> tuple[Mask, list[str]]:
    """Which rows are right, and the predicted classes that are no row's truth."""
    sides = [reader.labels(cells) for cells in (truth, predicted)]
    names = sides[0] + sides[1]
    true, guessed = np.split(merge_spellings(names, np.arange(len(names)))[0], [len(sides[0])])
    if len(truth.index) > 20 and not np.isin(guessed, true).any():
        raise InputError(
            f"{reader.table.origin}: {truth.heading} ({listing(in_order(sides[0]), 3)}) and "
            f"{predicted.heading} ({listing(in_order(sides[1]), 3)}) have no class in common. "
            "Write the classes the same way in both."
        )
    strays = in_order(np.array(sides[1])[~np.isin(guessed, true)].tolist())
    return np.asarray(true[truth.index] == guessed[predicted.index]), strays

"""The work of `nucfl adapt`: a finished model, fitted to rows that it has never seen."""

import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nucfl.calibration.query import StoredPredictions
from nucfl.config.sections import Config, Decision
from nucfl.config.settings import validate
from nucfl.config.values import merge_config, parse_assignments
from nucfl.errors import InputError
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card
from nucfl.runs.site_models import SiteSummary, read_site_summary
from nucfl.tasks import task_of
from nucfl.use.adapt.folder import check_site_folder, write_site_folder
from nucfl.use.predict import Model
from nucfl.use.predict.model import LABELLED_KEYS, NewRows, change_options, read_new_rows

_FEWEST_LABELLED = 10
_FEWEST_UNLABELLED = 100


def adapt_model(
    run: Path, data: Path, out: Path, assignments: Sequence[str]
) -> tuple[Card, SiteSummary]:
    """It starts from the federation's probabilities, so no correction is ever applied twice."""
    check_site_folder(out)
    model, values = Model.load(run), parse_assignments(assignments)
    asked = {key: values.pop(key) for key in list(values) if key in ("decision", "evaluation")}
    card = _change_guarantees(model.card, asked)
    options = change_options(card.reading, values, LABELLED_KEYS)
    rows = read_new_rows(data, model, options)
    card = card.model_copy(update={"reading": options, "grouped": rows.data.groups is not None})
    name = data.resolve().name if data.is_dir() else data.stem

    # No guarantee covers a row that is referred, and its outputs would only mislead the fit.
    usable = rows.take(np.flatnonzero(~rows.referred))
    if len(rows.labelled):
        usable = usable.take(usable.labelled)
        _check_count(usable, rows, _FEWEST_LABELLED, "labelled rows")
        predictions = StoredPredictions(usable.logits, usable.data.y, usable.data.groups)
        card, summary = task_of(card.data_schema).fit_to_unseen_rows(name, card, predictions)
    elif "decision" in asked:
        raise InputError(
            f"A guarantee takes labels, and {data} has none (data.label: {options.label})."
        )
    else:
        card, summary = _fit_without_labels(name, card, usable.independent(), rows)
    if left_out := len(rows.data) - len(usable.data):
        summary.notes.append(f"{left_out:,} rows were left out, as unlabelled or unfit to judge.")
    if card.wanted and rows.repeated:
        summary.notes.append(
            f"Rows were taken as independent, but {rows.repeated} repeats. For guarantees that "
            f"hold for new people, add --set data.group={rows.repeated}."
        )
    if _was_trained_on(data, run.parent if run.is_file() else run):
        summary.notes.insert(
            0,
            f"{data.name} is data of this same run. If the model trained on these rows, every "
            "metric and guarantee here is too good to be true. Use the site's own model instead.",
        )
    write_site_folder(out, model.state_dict(), card, summary)
    return card, summary


def _change_guarantees(card: Card, asked: dict[str, Any]) -> Card:
    classes = card.data_schema.classes
    before = {
        "decision": card.model_dump(include=set(Decision.model_fields)),
        "evaluation": {"positive": None if card.positive is None else classes[card.positive]},
    }
    config = validate(Config, merge_config(before, asked))
    if config.evaluation.model_fields_set != {"positive"}:
        raise InputError("Of [evaluation], --set takes only evaluation.positive here.")
    return card.model_copy(update=dict(task_of(card.data_schema).guarantees(config)))


def _check_count(usable: NewRows, rows: NewRows, fewest: int, what: str) -> None:
    if len(usable.data) < fewest:
        unfit = int(rows.referred.sum())
        cause = f" The model cannot judge {unfit:,} others; check their units." if unfit else ""
        raise InputError(
            f"Adapting takes at least {fewest} {what}, and {rows.data.origin} has "
            f"{len(usable.data)}.{cause}"
        )


def _fit_without_labels(
    name: str, card: Card, usable: NewRows, rows: NewRows
) -> tuple[Card, SiteSummary]:
    if not (card.class_mix and card.class_mix_rows):
        raise InputError(
            f"{rows.data.origin} has no labels (data.label: {card.reading.label}), and the model "
            "lacks the federation's class mix, which adapting without labels starts from. Its run "
            "was private or older, or no site shared holdout statistics. Give labelled rows."
        )
    _check_count(usable, rows, _FEWEST_UNLABELLED, f"{card.unit} without labels")
    return task_of(card.data_schema).fit_to_unlabelled_rows(name, card, usable.logits)


def _was_trained_on(data: Path, run: Path) -> bool:
    """Whether the folder shows this to be one of the run's own files, or a copy of one."""
    folder, used = RunFolder(run), []
    if folder.site_path.is_file():
        used = [read_site_summary(run).data]
    elif folder.config_path.is_file():
        section = folder.config_values()["data"]
        used = section.get("sites") or [section.get("source")]
    paths = [Path(path) for path in used if path and Path(path).exists()]
    return any(path.samefile(data) or filecmp.cmp(path, data, shallow=False) for path in paths)

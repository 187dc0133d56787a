"""A site's own model as a folder, which is opened like a run.

A site of the run writes one when it is sent the model, and `nucfl adapt` fits one to new rows.

folder.py   writing the folder, and setting its earlier model aside
place.py    which folder a model goes into, so that it never replaces one of another outcome
keeper.py   a real site's delivery
trained.py  whether a file holds rows that the model was trained on
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nucfl.config.data import ReadOptions
from nucfl.config.given import TRAINING_ROWS
from nucfl.config.sections import Config, Decision
from nucfl.config.settings import validate
from nucfl.config.values import merge_config, parse_assignments
from nucfl.data.findings import Stop, is_confirmed, raise_stops
from nucfl.drift.reference import describe_sample
from nucfl.drift.sample import Sample
from nucfl.errors import InputError, visible
from nucfl.models.regression import regression_of
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, SiteSummary, read_site_summary
from nucfl.tasks import task_of
from nucfl.tasks.identity import as_source, identify
from nucfl.use.adapt.folder import check_site_folder, write_site_folder
from nucfl.use.adapt.keeper import ModelKeeper, keeping_model
from nucfl.use.adapt.place import choose_place, explain_place, read_held
from nucfl.use.adapt.trained import count_trained, find_origin
from nucfl.use.predict import Model
from nucfl.use.predict.model import LABELLED_KEYS, NewRows, change_options, read_new_rows

__all__ = ["ModelKeeper", "adapt_model", "choose_place", "keeping_model", "write_site_folder"]

log = logging.getLogger("nucfl")

_FEWEST_LABELLED = 10
_FEWEST_UNLABELLED = 100


def adapt_model(
    run: Path, data: Path, out: Path, assignments: Sequence[str]
) -> tuple[Card, SiteSummary]:
    """It starts from the federation's probabilities, so no correction is ever applied twice.

    `choose_place` says where in `out` the model then is.
    """
    check_site_folder(out)
    model, values = Model.load(run), parse_assignments(assignments)
    asked = {key: values.pop(key) for key in list(values) if key in ("decision", "evaluation")}
    card = _change_guarantees(as_source(model.card), asked)
    options = change_options(card.reading, values, LABELLED_KEYS)
    rows = read_new_rows(data, model, options, stops=True, is_own=True)
    if card.wanted and options.named_group and rows.data.groups is None and len(rows.labelled):
        raise InputError(
            f"{data} has no {options.group} (data.group), and a guarantee must count each person "
            "once. Name its column with --set data.group=NAME or, if each row is another "
            "person's, add --set data.group=none."
        )
    folder, notes = run.parent if run.is_file() else run, []
    if trained := count_trained(model, rows.data, data, folder, out):
        confirmed = change_options(ReadOptions(), values, LABELLED_KEYS)
        notes.append(_confirm_training_rows(trained, rows, confirmed))
    # That is confirmed of one file, and not of those that this model will be adapted to.
    options = options.model_copy(
        update={"confirm": [n for n in options.confirm if n != TRAINING_ROWS]}
    )
    card = card.model_copy(update={"reading": options, "grouped": rows.data.groups is not None})
    # It is about these rows alone, so it does not keep the reference of its source's site.
    card.input_reference = describe_sample(Sample.of(rows.data, card.data_schema), card.data_schema)
    card.learnt_domain = model.own_domain(rows.data)
    name = visible(data.resolve().name if data.is_dir() else data.stem)

    # No guarantee covers a row that is referred, and its outputs would only mislead the fit.
    usable = rows.take(np.flatnonzero(~rows.referred))
    if len(rows.labelled):
        usable = usable.take(usable.labelled)
        _check_count(usable, rows, _FEWEST_LABELLED, "labelled rows")
        predictions = usable.predictions
        if regression := regression_of(model.module):
            alone = replace(model, module=regression).logits(usable.data.x)
            predictions = replace(predictions, regression_logits=alone)
        card, summary = task_of(card.data_schema).fit_to_unseen_rows(name, card, predictions)
    elif asked.get("decision", {}).keys() - {"threshold"}:
        raise InputError(
            f"A guarantee takes labels, and {data} has none (data.label: {options.label})."
        )
    else:
        card, summary = _fit_without_labels(name, card, usable.independent(), rows)
    if card.data_schema.columns:
        inputs = model.inputs(usable.independent().data.x)
        summary.importance = task_of(card.data_schema).weigh_own_inputs(card, inputs)
    if left_out := len(rows.data) - len(usable.data):
        summary.notes.append(f"{left_out:,} rows were left out, as unlabelled or unfit to judge.")
    summary.notes = [*notes, *summary.notes, *rows.data.notes]
    card = identify(card, model.state_dict())
    summary.outcome = card.data_schema.outcome
    summary.identity, summary.data = card.identity, find_origin(folder)
    place = out if _adds_labels(out, card) else choose_place(out, card)
    if summary.basis == "unlabelled":
        _check_replaceable(place, data)
    write_site_folder(place, model.state_dict(), card, summary)
    if moved := explain_place(out, place, card):
        log.warning("%s", visible(moved))
    return card, summary


def _confirm_training_rows(trained: int, rows: NewRows, confirmed: ReadOptions) -> str:
    """Stop, or else return the note for the report."""
    problem = (
        f"holds rows that the model was trained on ({trained:,} of {len(rows.data):,}), which "
        "makes every metric and guarantee from it too good to be true."
    )
    if not is_confirmed(TRAINING_ROWS, confirmed):
        advice = (
            "Give only other rows, or use the own model that a site of the run has already. If "
            f"they only look the same, add --set data.confirm={TRAINING_ROWS}."
        )
        stop = Stop(f"{problem} {advice}", prefix=f"{rows.data.origin} ", subject=TRAINING_ROWS)
        raise_stops([stop], rows.data.origin, confirmed)
    return f"As data.confirm allows, this file seems to be one that {problem}"


def _adds_labels(out: Path, card: Card) -> bool:
    """Whether `out` holds a fit to this same file, in which no label's column had been found."""
    if not (RunFolder(out).site_path.is_file() and (held := read_held(out))):
        return False
    sources = {(own.site, own.identity.federation_model_id) for own in (held, card)}
    is_unlabelled = read_site_summary(out).basis == "unlabelled"
    return is_unlabelled and len(sources) == 1 and held.reading.label != card.reading.label


def _change_guarantees(card: Card, asked: dict[str, Any]) -> Card:
    classes = card.data_schema.classes
    stored = card.model_dump(include=set(Decision.model_fields))
    if not (card.max_error or card.coverage):  # nothing was chosen, so the default applies
        del stored["per_class"]
    before = {
        "decision": Decision.giving_way(stored, asked.get("decision")),
        "evaluation": {"positive": None if card.positive is None else classes[card.positive]},
    }
    config = validate(Config, merge_config(before, asked))
    if config.evaluation.model_fields_set != {"positive"}:
        raise InputError("Of [evaluation], --set takes only evaluation.positive here.")
    return card.asking(task_of(card.data_schema).guarantees(config))


def _check_count(usable: NewRows, rows: NewRows, fewest: int, what: str) -> None:
    if len(usable.data) < fewest:
        unfit = int(rows.referred.sum())
        cause = f" The model cannot judge {unfit:,} others; check their units." if unfit else ""
        raise InputError(
            f"Adapting takes at least {fewest} {what}, and {rows.data.origin} has "
            f"{len(usable.data)}.{cause}"
        )


def _check_replaceable(out: Path, data: Path) -> None:
    """Nothing could show that a model fitted without labels is as good as the one in service."""
    if RunFolder(out).site_path.is_file() and read_site_summary(out).basis != "unlabelled":
        raise InputError(
            f"{data} has no labels, and {out} holds a model that was fitted with them. Give "
            "labelled rows, or name another --out."
        )


def _fit_without_labels(
    name: str, card: Card, usable: NewRows, rows: NewRows
) -> tuple[Card, SiteSummary]:
    if not (card.class_mix and card.class_mix_rows):
        raise InputError(
            f"{rows.data.origin} has no labels (data.label: {card.reading.label}), and the model "
            "lacks the federation's class mix, which adapting without labels starts from. Its run "
            "was private or older or of several findings, or no site shared holdout statistics. "
            "Give labelled rows."
        )
    _check_count(usable, rows, _FEWEST_UNLABELLED, f"{card.unit} without labels")
    return task_of(card.data_schema).fit_to_unlabelled_rows(name, card, usable.logits)

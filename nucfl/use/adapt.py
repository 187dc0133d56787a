"""A site's own model as a folder, which is opened like a run.

A site of the run writes one when it is sent the model, and `nucfl adapt` fits one to new rows.
"""

import filecmp
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from nucfl.calibration.query import StoredPredictions
from nucfl.config.sections import Config, Decision
from nucfl.config.settings import validate
from nucfl.config.values import merge_config, parse_assignments
from nucfl.errors import Fault, InputError, RunError, visible
from nucfl.models.regression import regression_of
from nucfl.report import write_report
from nucfl.report.joining import state_joining
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, SiteSummary, read_site_summary, save_model
from nucfl.runtime.files import Output, has_json_keys, remove_partials, write_atomically, writing
from nucfl.tasks import task_of
from nucfl.tasks.identity import as_source, identify
from nucfl.tasks.wording import state_gain
from nucfl.use.predict import Model
from nucfl.use.predict.model import LABELLED_KEYS, NewRows, change_options, read_new_rows

log = logging.getLogger("nucfl")

_AGAIN = "To get it, start the site again, and ask for the server to be run with --resume."
_FEWEST_LABELLED = 10
_FEWEST_UNLABELLED = 100
_is_site_summary = has_json_keys("format", "site", "basis")


def check_site_folder(out: Path) -> None:
    """Refuse, before any work, a folder that cannot be written or holds another model or report."""
    folder = RunFolder(out)
    with writing(out):
        if not (folder.site_path.is_file() and _is_site_summary(folder.site_path)):
            theirs = (*_site_files(folder), folder.summary_path, folder.checkpoint_dir)
            if taken := [path.name for path in theirs if path.exists()]:
                raise InputError(
                    f"{out} holds {taken[0]}, and is not a site's folder. Name another --out."
                )
        tempfile.TemporaryFile(dir=next(p for p in (out, *out.parents) if p.exists())).close()


def write_site_folder(
    out: Path, weights: Mapping[str, Tensor], card: Card, summary: SiteSummary
) -> None:
    """The folder's earlier model stays in service until the new one and its report are whole."""
    old, earlier = RunFolder(out), None
    output = Output("adapt", old.site_path, recognises=_is_site_summary, keeps_receipt=False)
    with writing(out):
        for path in _site_files(old):
            remove_partials(out, path.name)
        with output.replacing() as staged:
            new = RunFolder(staged)
            write_atomically(new.site_path, summary.model_dump_json(indent=1) + "\n")
            save_model(new.model_path, weights, card)
            write_report(staged, shown_as=out)
            redrawn = {path.name for path in staged.glob("plots/*")}
            kept = {path.name for path in new.list_tables()}
            outdated = [path for path in old.list_tables() if path.name not in kept]
            if old.model_path.exists() and not filecmp.cmp(old.model_path, new.model_path, False):
                earlier = _copy_earlier(old, staged)
        for path in outdated:
            path.unlink()
        if earlier:
            log.info("The model that was in %s is now in %s.", out, out / earlier)
            for path in list(out.glob("plots/*")):
                if path.name not in redrawn and path.is_file():
                    path.unlink()


def _site_files(folder: RunFolder) -> tuple[Path, ...]:
    return folder.model_path, folder.path / "report.html", folder.site_path


def _copy_earlier(old: RunFolder, staged: Path) -> str:
    """Keep the model that a site may have relied on, and return the name of its new folder."""
    names = (f"earlier-{number}" for number in itertools.count(1))
    name = next(name for name in names if not (old.path / name).exists())
    (staged / name).mkdir()
    for path in filter(Path.exists, _site_files(old)):
        shutil.copy2(path, staged / name)
    for path in old.list_tables():
        write_atomically(RunFolder(staged / name).tables_dir / path.name, path.read_bytes())
    if (old.path / "plots").is_dir():
        shutil.copytree(old.path / "plots", staged / name / "plots")
    return name


@dataclass
class ModelKeeper:
    """Writes a real site's own model once the run has delivered the finished one."""

    out: Path
    data: Path | None = None
    was_sent: bool = False
    failure: InputError | None = None

    def __call__(self, weights: Mapping[str, Tensor], card: Card, summary: SiteSummary) -> None:
        self.was_sent, self.failure = True, None
        summary.data = visible(self.data.resolve()) if self.data else None
        try:
            write_site_folder(self.out, weights, card, summary)
        except InputError as error:
            self.failure = error
            raise InputError(str(error), public=Fault("cannot-write")) from error
        for note in summary.notes:
            log.warning(note)
        verdict = task_of(summary).judge(summary.own, "") if summary.own else None
        told = (verdict.faults or [verdict.headline]) if verdict else []
        where = f"This site's own model is in {self.out}, with its report.html."
        gains = state_gain(summary), state_joining(summary)
        log.info(" ".join(filter(None, [where, *told, *gains])))


@contextmanager
def keeping_model(out: Path, data: Path) -> Iterator[ModelKeeper]:
    """Check the folder before a run, and at its end report a model that did not arrive."""
    check_site_folder(out)
    yield (keeper := ModelKeeper(out, data))
    if keeper.failure:
        raise RunError(f"This site did not get its model. {keeper.failure} {_AGAIN}")
    if not keeper.was_sent:
        causes = "none was sent, or an error above says why"
        log.warning("This site has written no model since it started: %s. %s", causes, _AGAIN)


def adapt_model(
    run: Path, data: Path, out: Path, assignments: Sequence[str]
) -> tuple[Card, SiteSummary]:
    """It starts from the federation's probabilities, so no correction is ever applied twice."""
    check_site_folder(out)
    model, values = Model.load(run), parse_assignments(assignments)
    asked = {key: values.pop(key) for key in list(values) if key in ("decision", "evaluation")}
    card = _change_guarantees(as_source(model.card), asked)
    options = change_options(card.reading, values, LABELLED_KEYS)
    rows = read_new_rows(data, model, options)
    if card.wanted and options.named_group and rows.data.groups is None and len(rows.labelled):
        raise InputError(
            f"{data} has no {options.group} (data.group), and a guarantee must count each person "
            "once. Name its column with --set data.group=NAME or, if each row is another "
            "person's, add --set data.group=none."
        )
    card = card.model_copy(update={"reading": options, "grouped": rows.data.groups is not None})
    name = visible(data.resolve().name if data.is_dir() else data.stem)

    # No guarantee covers a row that is referred, and its outputs would only mislead the fit.
    usable = rows.take(np.flatnonzero(~rows.referred))
    if len(rows.labelled):
        usable = usable.take(usable.labelled)
        _check_count(usable, rows, _FEWEST_LABELLED, "labelled rows")
        predictions = StoredPredictions(usable.logits, usable.data.y, usable.data.groups)
        if regression := regression_of(model.module):
            alone = replace(model, module=regression).logits(usable.data.x)
            predictions = replace(predictions, regression_logits=alone)
        card, summary = task_of(card.data_schema).fit_to_unseen_rows(name, card, predictions)
    elif "decision" in asked:
        raise InputError(
            f"A guarantee takes labels, and {data} has none (data.label: {options.label})."
        )
    else:
        _check_replaceable(out, data)
        card, summary = _fit_without_labels(name, card, usable.independent(), rows)
    if card.data_schema.columns:
        inputs = model.inputs(usable.independent().data.x)
        summary.importance = task_of(card.data_schema).weigh_own_inputs(card, inputs)
    if left_out := len(rows.data) - len(usable.data):
        summary.notes.append(f"{left_out:,} rows were left out, as unlabelled or unfit to judge.")
    summary.notes += rows.data.notes
    if _was_trained_on(data, run.parent if run.is_file() else run):
        summary.notes.insert(
            0,
            f"{data.name} is data of this same run. If the model trained on these rows, every "
            "metric and guarantee here is too good to be true. Use the site's own model instead.",
        )
    card = identify(card, model.state_dict())
    summary.identity = card.identity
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

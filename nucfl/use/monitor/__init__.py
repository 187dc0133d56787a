"""`nucfl monitor` judges on new rows whether a finished model has stopped being right."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from nucfl.config.values import parse_assignments
from nucfl.errors import InputError
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runs.model import Card
from nucfl.runtime.files import Output, has_json_keys, write_atomically, writing
from nucfl.use.monitor.checks import check_rows
from nucfl.use.monitor.findings import Findings
from nucfl.use.monitor.history import History
from nucfl.use.monitor.page import write_page
from nucfl.use.monitor.stops import check_groups, check_label_column
from nucfl.use.predict import Model
from nucfl.use.predict.model import LABELLED_KEYS, change_options, read_new_rows

_FITTED = {*Thresholds.model_fields, "calibrator_values", "correction", "held_out"}


def monitor_file(
    run: Path, data: Path, out: Path | None, site: str | None, assignments: Sequence[str]
) -> tuple[Findings, Path]:
    """Return the findings and their page. The look joins this model's history in `out`."""
    model = Model.load(run, site)
    home = run.parent if run.is_file() else run
    out = out or home / ("monitor" if site is None else f"monitor-{quote(site, safe='')}")
    record, card = out / "monitor.json", model.card
    output = Output("monitor", record, ["report.html", "lock"], has_json_keys("format", "labelled"))
    output.check()
    if card.has_sets and not card.rows and card.site is None:
        raise InputError(f"To test this model's sets, its run's summary.json must be in {home}.")
    options = change_options(card.reading, parse_assignments(assignments), LABELLED_KEYS)
    rows, card = read_new_rows(data, model, options), card.model_copy(update={"reading": options})
    check_label_column(rows.data, card)
    check_groups(rows.data, card, has_alarm=False)

    path = _find_history(card, out)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / "lock"):
            history = History.load(path)
            findings = check_rows(card, rows, history)
            check_groups(rows.data, card, has_alarm=findings.alarm)
            with output.replacing() as staged:
                text = findings.model_dump_json(indent=1, by_alias=True)
                write_atomically(staged / record.name, text + "\n")
                write_page(findings, card, staged)
            # Misread rows would count a second time once the file was mended.
            if not (findings.inputs and findings.inputs.shifts):
                history.save(path)
    return findings, out / "report.html"


def _find_history(card: Card, out: Path) -> Path:
    fitted = card.model_dump_json(include=_FITTED, exclude_defaults=True)
    released = out / f"history-{hashlib.sha256(fitted.encode()).hexdigest()[:16]}.safetensors"
    # Only a model of an earlier release, which names no study, can have begun its history there.
    is_begun = card.identity.study is None and released.exists()
    return released if is_begun else out / f"history-{card.identity.model_id}.safetensors"

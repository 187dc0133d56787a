"""The work of `nucfl monitor`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from nucfl.config.values import parse_assignments
from nucfl.errors import InputError
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.html import writing
from nucfl.runs.folder import RunFolder
from nucfl.runtime.files import Output, has_json_keys, write_atomically
from nucfl.use.monitor.checks import Findings, check_rows
from nucfl.use.monitor.history import History
from nucfl.use.monitor.page import write_monitor_page
from nucfl.use.predict import Model
from nucfl.use.predict.new_rows import LABELLED_KEYS, change_options, read_new_rows

_FITTED = {*Thresholds.model_fields, "calibrator_values", "correction", "held_out"}


def monitor_file(
    run: Path, data: Path, out: Path | None, site: str | None, assignments: Sequence[str]
) -> tuple[Findings, Path]:
    """What was found, and the page. Each model has one history in `out`, which the look joins."""
    model = Model.load(run, site)
    home = run.parent if run.is_file() else run
    out = out or home / ("monitor" if site is None else f"monitor-{quote(site, safe='')}")
    record, card = out / "monitor.json", model.card
    output = Output("monitor", record, ["report.html", "lock"], has_json_keys("format", "labelled"))
    output.check()
    if card.has_sets and not card.rows:
        card = card.model_copy(update={"rows": _count_conformal_rows(home)})
    options = change_options(card.reading, parse_assignments(assignments), LABELLED_KEYS)
    rows = read_new_rows(data, model, options)

    # By what was fitted, so that a later nucfl whose cards have more fields finds the same history.
    fitted = card.model_dump_json(include=_FITTED, exclude_defaults=True)
    name = hashlib.sha256(fitted.encode()).hexdigest()[:16]
    path = out / f"history-{name}.safetensors"
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / "lock"):
            history = History.load(path)
            findings = check_rows(card.model_copy(update={"reading": options}), rows, history)
            with output.replacing() as staged:
                text = findings.model_dump_json(indent=1, by_alias=True)
                write_atomically(staged / record.name, text + "\n")
                write_monitor_page(findings, staged)
            if history.looks:
                history.save(path)
    return findings, out / "report.html"


def _count_conformal_rows(run: Path) -> int:
    """An older model's card does not say how many rows its thresholds rest on."""
    folder = RunFolder(run)
    if not (folder.finished and (decision := folder.summary().decision)):
        raise InputError(f"To test this model's sets, its run's summary.json must be in {run}.")
    return decision.rows

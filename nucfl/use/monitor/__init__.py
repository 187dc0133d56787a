"""`nucfl monitor` judges on new rows whether a finished model has stopped being right."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from nucfl.config.values import parse_assignments
from nucfl.errors import InputError
from nucfl.evaluation.monitoring import Drift
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.html import write_html
from nucfl.runs.identity import Identity
from nucfl.runtime.files import Output, has_json_keys, write_atomically, writing
from nucfl.tasks.wording import Verdict
from nucfl.use.monitor.checks import FALSE_ALARMS, Findings, GuaranteeCheck, check_rows
from nucfl.use.monitor.history import History
from nucfl.use.predict import Model
from nucfl.use.predict.model import LABELLED_KEYS, change_options, read_new_rows

_FITTED = {*Thresholds.model_fields, "calibrator_values", "correction", "held_out"}
_MOST_LISTED = 6  # with a guarantee for each class, the page has the rest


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
    rows = read_new_rows(data, model, options)

    fitted = card.model_dump_json(include=_FITTED, exclude_defaults=True)
    name = hashlib.sha256(fitted.encode()).hexdigest()[:16]
    released = out / f"history-{name}.safetensors"
    # Only a model of an earlier release, which names no study, can have begun its history there.
    is_begun = card.identity.study is None and released.exists()
    path = released if is_begun else out / f"history-{card.identity.model_id}.safetensors"
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / "lock"):
            history = History.load(path)
            findings = check_rows(card.model_copy(update={"reading": options}), rows, history)
            with output.replacing() as staged:
                text = findings.model_dump_json(indent=1, by_alias=True)
                write_atomically(staged / record.name, text + "\n")
                _write_page(findings, card.identity, staged)
            if history.looks:
                history.save(path)
    return findings, out / "report.html"


def judge(findings: Findings) -> Verdict:
    outputs, broken = findings.outputs, [check for check in findings.guarantees if check.alarm]
    listed = (broken or findings.guarantees)[:_MOST_LISTED]
    sentences = [*map(_word_guarantee, listed), *([_word_outputs(outputs)] if outputs else [])]
    if broken:
        headline = "Alarm: the model no longer meets its guarantees."
        sentences.append("Stop relying on them, and refit on recent labelled rows: nucfl adapt.")
    elif findings.alarm:
        headline = "Alarm: these rows are unlike those that the model was fitted to."
        sentences.insert(0, sentences.pop())  # the outputs' test leads
        sentences.append(
            "Look for a changed unit, device or population. If the change is real, refit on "
            "recent labelled rows: nucfl adapt."
        )
    else:
        headline = "No alarm from these rows."
        sentences.append(
            "That is no proof that all is well: a small change takes many rows to show."
        )
    return Verdict([headline], sentences, findings.alarm)


def _word_guarantee(check: GuaranteeCheck) -> str:
    found = "no such rows"
    if check.rows:
        found = f"{check.misses:,} of {check.rows:,} ({check.misses / check.rows:.1%})"
    if check.tested_rows > check.rows:
        rate = check.tested_misses / check.tested_rows
        found += f", and {rate:.1%} of {check.tested_rows:,} with the earlier looks"
    verdict = "more than chance explains" if check.alarm else "no alarm"
    is_over = check.misses > check.guaranteed * check.rows
    if is_over and not check.alarm and check.allowed > check.guaranteed:
        verdict += f", as a valid threshold from this holdout may miss up to {check.allowed:.1%}"
    return f"{check.name}: {found}, against {100 * check.guaranteed:.4g}% guaranteed; {verdict}."


def _word_outputs(check: Drift) -> str:
    return (
        f"The model's outputs {'differ' if check.alarm else 'do not measurably differ'} from those "
        f"on its holdout: the distance is {check.distance:.2f}, and an alarm takes "
        f"{check.limit:.2f}. This test holds for one look; repeated, it raises more false alarms."
    )


def _write_page(findings: Findings, identity: Identity, out: Path) -> None:
    whose = f"The model for {findings.site}" if findings.site else "The federation's model"
    values = {"findings": findings, "verdict": judge(findings), "false_alarms": FALSE_ALARMS}
    values["identity"] = identity
    write_html(out / "report.html", "monitor.html", title=f"{whose}, on {findings.file}", **values)

"""An audit as a table of text, a page, plots and JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nucfl.errors import InputError
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.report.drawing import Gallery
from nucfl.report.html import write_html
from nucfl.report.plots import describe_model
from nucfl.runtime.files import PARTIAL, Output, has_json_keys, write_atomically
from nucfl.tasks.classification import Classification
from nucfl.tasks.wording import Verdict

Audit = Mapping[str, Any]
_METHOD = "temperature scaling"
_METRICS = {
    "count": ("Rows", ","),
    "accuracy": ("Accuracy", ".2%"),
    "confidence": ("Mean confidence", ".2%"),
    "ece": ("ECE", ".3%"),
    "noise_floor": ("Noise floor", ".3%"),
    "sce": ("SCE", ".4%"),
    "nll": ("NLL", ".4f"),
    "brier": ("Brier score", ".4f"),
}


def verdict_of(audit: Audit) -> Verdict:
    """Judge the model as it was saved, since that is the one its owner has."""
    return _task(audit).judge(Metrics.model_validate(audit), _METHOD, delivered=False)


def _task(audit: Audit) -> Classification:
    return Classification(tuple(each["name"] for each in audit["by_class"]))


def metric_rows(audit: Audit) -> list[list[str]]:
    stages = {"As saved": audit["raw"]}
    if audit["calibrated"]:
        stages[f"With T = {audit['temperature']:.4f}"] = audit["calibrated"]
    if logistic := audit["logistic"]:
        name = f"Slope {logistic['slope']:.4f}, intercept {logistic['intercept']:+.4f}"
        stages[name] = logistic["calibrated"]
    if audit["all_rows"]:
        stages["As saved, all rows"] = audit["all_rows"]
    rows = [[f"{len(audit['raw']['bins']['count'])} bins", *stages]]
    for key, (name, style) in _METRICS.items():
        if key == "brier" and len(audit["by_class"]) == 2:
            name += " (twice the binary one)"
        if key in audit["raw"]:
            rows.append([name, *(format(stage[key], style) for stage in stages.values())])
    return rows


def write_audit(audit: Audit, out: Path) -> Path:
    record = out / "audit.json"
    is_used = any(path.suffix != PARTIAL for path in out.glob("[!.]*"))
    if out.is_file() or (is_used and not record.exists()):
        raise InputError(f"{out} exists and holds no audit. Name another --out.")
    with Output("audit", record, recognises=has_json_keys("format", "raw")).replacing() as staged:
        write_atomically(staged / record.name, json.dumps(audit, indent=1) + "\n")
        task, metrics = _task(audit), Metrics.model_validate(audit)
        with Gallery(staged / "plots") as gallery:
            thresholds = Thresholds(grouped=audit["grouped"])
            model = describe_model(gallery, task, metrics, thresholds, _METHOD, delivered=False)
        title = f"An audit of the predictions in {audit['file']}"
        write_html(staged / "report.html", "audit.html", title=title, model=model, **audit)
    return out / "report.html"

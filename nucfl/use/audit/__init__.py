"""Auditing any model's saved outputs: fit a temperature on some rows, and measure on the rest."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import chi2_contingency

from nucfl.calibration.calibrator import Calibrator, fit_calibrator
from nucfl.calibration.metrics import Floats, Labels, bin_index, bin_totals, binned_ece, log_losses
from nucfl.calibration.posthoc.temperature import usable_temperature
from nucfl.calibration.query import Pool, StoredPredictions, take_rows
from nucfl.config.data import ReadOptions
from nucfl.config.sections import Config, Posthoc
from nucfl.data.arrays import NamedArrays
from nucfl.data.images.folders import ImageFolder
from nucfl.data.reading import open_source
from nucfl.data.schema.naming import find_class, in_order
from nucfl.errors import InputError, visible
from nucfl.evaluation.bins import ece_uncertainty
from nucfl.evaluation.evaluator import Evaluator, Measurement, Metrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runtime.seeds import derive_rng
from nucfl.tasks.classification import Classification
from nucfl.tasks.classification.evaluation import evaluate_rows
from nucfl.use.audit.from_npz import read_array_outputs
from nucfl.use.audit.from_table import outputs_header, read_table_outputs
from nucfl.use.audit.outputs import (
    Outputs,
    RiskOptions,
    Saved,
    TopLabels,
    kind_of,
    restore_decimals,
)

log = logging.getLogger("nucfl")

FORMAT = 1
_RISK_POINTS = 500
# exp(-745) is the last float64 above 0, so a gap this far below the top logit is as good as any.
_WIDEST_GAP = 745.0


def audit_file(
    path: Path, kind: str | None, label: str | None, bins: int, options: RiskOptions | None = None
) -> dict[str, Any]:
    """Return the content of audit.json."""
    options = options or RiskOptions()
    saved = _read(path, kind, label, options)
    result: dict[str, Any] = {
        "format": FORMAT,
        "file": visible(path.name),
        "assumptions": list(saved.assumptions),
        "notes": [],
        "temperature": None,
        "calibrated": None,
        "logistic": None,
        "all_rows": None,
        "by_class": [],
        "base_rate": None,
        "clinical": None,
        "risk_of": None,
        "baselines": {},
        "grouped": bool(options.group),
    }
    if isinstance(saved.rows, TopLabels):
        if options.positive or options.columns:
            raise InputError(
                f"{path} holds the top label only. --positive, --subgroup, --site and --group "
                "need each class's output."
            )
        result["raw"] = _top_label_metrics(saved.rows, bins)
        result["notes"].append(
            "A temperature, SCE and NLL need every class's output, so all rows are only measured."
        )
    else:
        _fit_and_measure(saved, kind, bins, options, result)
    if result["raw"]["accuracy"] == 1:
        result["notes"].append(
            "Every prediction is right. Check that the labels are the truth and not the model's "
            "own predictions (--label names the column), and that it never trained on these rows."
        )
    return result


def _read(path: Path, kind: str | None, label: str | None, options: RiskOptions) -> Saved:
    with open_source(path, outputs_header(label), ReadOptions()) as source:
        if isinstance(source, ImageFolder):
            raise InputError(f"{path} is not an .npz file or a table of a model's outputs.")
        if isinstance(source, NamedArrays):
            return read_array_outputs(source, kind, label, options)
        return read_table_outputs(source, kind, label, options)


def _fit_and_measure(
    saved: Saved, stated: str | None, bins: int, options: RiskOptions, result: dict[str, Any]
) -> None:
    rows, calibration = saved.rows, saved.calibration
    assert isinstance(rows, Outputs)
    assumptions, notes = result["assumptions"], result["notes"]
    kind, reason = kind_of(rows, stated)
    assumptions.append(f"The outputs are {kind}, {reason}.")
    splits = [rows] if calibration is None else [calibration, rows]
    if calibration and (other := kind_of(calibration, stated)[0]) != kind:
        raise InputError(
            f"{calibration.name} holds {other} and {rows.name} holds {kind}. "
            "Save both the same way."
        )
    labels = np.concatenate([split.labels for split in splits])
    task = Classification(tuple(rows.classes))
    scores = np.concatenate([split.scores for split in splits])
    logits, probs = _logits_and_probabilities(task, scores, kind, assumptions)
    cut = len(calibration.labels) if calibration else len(labels) // 2
    if not cut:
        raise InputError(f"{rows.place(0)} is the only row. An audit needs many.")
    groups = np.unique_inverse(saved.columns[options.group])[1] if options.group else None
    order, own = np.arange(len(labels)), slice(-len(rows.labels), None)
    where = f"the first {cut:,} rows, and all is measured on the last {len(labels) - cut:,}"
    if not calibration and _mixes_differ(labels[:cut], labels[cut:]):
        order = _shuffle(order if groups is None else groups)
        where = (
            f"{cut:,} rows drawn at random, because the file is sorted, and all is measured on "
            f"the other {len(labels) - cut:,}"
        )
    fit, test = order[:cut], order[cut:]
    columns = {name: saved.columns[name] for name in options.subgroups}
    evaluator = Evaluator(_AsSaved(), Thresholds(grouped=bool(options.group)), rows.classes, bins)

    all_rows = StoredPredictions(probs[own], rows.labels, groups, columns)
    whole = _evaluate_risks(evaluator, all_rows, saved, options)
    result |= whole.model_dump(
        include={"by_class", "base_rate", "clinical", "risk_of", "baselines"}
    )

    def measure(scaled: Floats, shown: Floats) -> Measurement:
        test_groups = None if groups is None else groups[test - len(labels)]
        tested = StoredPredictions(shown, labels[test], test_groups)
        metrics = evaluate_rows(evaluator, tested, log.warning)
        return _with_exact_nll(metrics.raw, scaled, labels[test])

    as_saved = _with_exact_nll(whole.raw, logits[own], rows.labels)
    if calibration:
        where = f"{calibration.name} ({cut:,} rows), and all is measured on {rows.name}"
        result["raw"] = as_saved
    else:
        result["all_rows"], result["raw"] = as_saved, measure(logits[test], probs[test])
    assumptions.append(f"The temperature is fitted on {where}.")
    if not calibration:
        assumptions.append("Metrics by class and of risk need no fit, and are of all the rows.")

    result["temperature"], warning = usable_temperature(logits[fit], labels[fit])
    scaled = logits[test] / result["temperature"]
    result["calibrated"] = measure(scaled, task.link(scaled))
    if warning:
        notes.append(warning)
    if whole.clinical:  # a temperature alone pulls every risk toward 50%
        positive = list(rows.classes).index(whole.clinical.positive)
        pool = Pool.of(logits[fit], labels[fit], notes.append)
        fitted = fit_calibrator(pool, Config(posthoc=Posthoc(method="logistic")), positive).values
        scaled = logits[test] / fitted["temperature"] + fitted["bias"]
        result["logistic"] = {
            "slope": 1 / fitted["temperature"].item(),
            "intercept": fitted["bias"][positive].item(),
            "calibrated": measure(scaled, task.link(scaled)),
        }
    if _mixes_differ(labels[fit], labels[test]):
        notes.append(
            "The rows that fitted the temperature and those measured have different mixes of "
            "classes, so it may not carry over."
        )


def _logits_and_probabilities(
    task: Classification, scores: Floats, kind: str, assumptions: list[str]
) -> tuple[Floats, Floats]:
    """Return logits and probabilities. Probabilities that were given stay as they are."""
    single = scores.shape[1] == 1
    if kind == "logits":
        logits = np.hstack([np.zeros_like(scores), scores]) if single else scores
        logits = logits - logits.max(1, keepdims=True)
        logits[np.isinf(logits)] = -_WIDEST_GAP
        return logits, task.link(logits)
    scores = restore_decimals(scores)
    probs = (scores / 100 if kind == "percentages" else scores).clip(max=1)
    probs = np.hstack([(1 - probs).round(15), probs]) if single else probs
    # A 0 is a value that was rounded away. Taken at its word, one such miss would set T alone.
    floor = min(probs[probs > 0].min(), 0.02 / probs.shape[1]) / 2 or np.finfo(float).tiny
    if not probs.all():
        assumptions.append(f"For the temperature and NLL, a probability of 0 is {floor:.2g}.")
    return np.log(np.maximum(probs, floor)), probs


class _AsSaved(Calibrator):
    """With this, the Evaluator takes a pool's outputs to be probabilities already.

    A round trip through logits could move a saved probability such as 0.9 into another bin.
    """

    def uncalibrated(self, logits: Floats) -> Floats:
        return logits

    __call__ = uncalibrated


def _evaluate_risks(
    evaluator: Evaluator, rows: StoredPredictions, saved: Saved, options: RiskOptions
) -> Metrics:
    """Evaluate as a run does, with the positive class, subgroups and sites of the options."""
    if options.positive:
        positive = find_class(options.positive, evaluator.classes, "--positive")
        thresholds = Thresholds(positive=positive, grouped=bool(options.group))
        evaluator = replace(evaluator, thresholds=thresholds)
    if evaluator.positive is None and (options.subgroups or options.site):
        raise InputError("Metrics by subgroup or site are of one class's risk. Give --positive.")
    metrics = evaluate_rows(evaluator, rows, log.warning)
    if metrics.clinical and options.site:
        # Each site is its own pool, because the whole must count groups that span sites.
        sites = saved.columns[options.site]
        for name in in_order(sites.tolist()):
            splits = {"calibration": take_rows(rows, sites == name)}
            site = Pool(splits.__getitem__, len(evaluator.classes), log.warning, name)
            metrics.clinical.sites |= evaluator.measure_holdout_risks(site)
    return metrics


def _with_exact_nll(metrics: Measurement, logits: Floats, labels: Labels) -> Measurement:
    """Take the log loss from the logits, since a saved probability may have been rounded to 0."""
    return metrics | {"nll": float(log_losses(logits, labels).mean())}


def _top_label_metrics(rows: TopLabels, bins: int) -> dict[str, Any]:
    confidence, correct = rows.confidence, rows.correct
    top = bin_totals(bin_index(confidence, bins), confidence, correct, bins)
    shares = np.linspace(0, 1, _RISK_POINTS)
    thresholds = np.unique(np.quantile(confidence, shares, method="lower"))
    accepted, errors = (
        (len(among) - np.searchsorted(np.sort(among), thresholds)).tolist()
        for among in (confidence, confidence[~correct])
    )
    return {
        "accuracy": float(correct.mean()),
        "ece": binned_ece(top),
        "confidence": float(confidence.mean()),
        "count": len(correct),
        **ece_uncertainty(top),
        "risk_curve": {"threshold": thresholds.tolist(), "accepted": accepted, "errors": errors},
    }


def _shuffle(people: Labels) -> Labels:
    """A seeded order of the rows that keeps each person's together."""
    turns = derive_rng(0, "audit").permutation(people.max() + 1)
    return np.argsort(turns[people], kind="stable")


def _mixes_differ(first: Labels, second: Labels) -> bool:
    """Apply Pearson's test to the class counts, so strictly that chance does not set it off."""
    size = max(first.max(), second.max()) + 1
    counts = np.array([np.bincount(labels, minlength=size) for labels in (first, second)])
    return bool(chi2_contingency(counts[:, counts.any(0)], correction=False).pvalue < 1e-4)

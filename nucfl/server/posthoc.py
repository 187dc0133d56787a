"""Fitting the post-hoc method, from the server's holdout or from what the sites may send."""

from dataclasses import dataclass

import numpy as np

from nucfl.calibration.assessment import added
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.fedcal import initial_scaler
from nucfl.calibration.metrics import Totals
from nucfl.calibration.temperature import (
    bound_warning,
    pooled_temperature,
    temperature_from_slopes,
)
from nucfl.protocol.questions import QUESTIONS, Question, given_calibrator, prefixed
from nucfl.protocol.records import Arrays
from nucfl.runtime.seeds import derive_rng
from nucfl.server.model import ServerModel
from nucfl.server.sites import Sites


@dataclass(frozen=True)
class Fit:
    calibrator: Calibrator
    rows: int


def fit_posthoc(sites: Sites, model: ServerModel) -> Fit | None:
    """None if no method is asked for, or, with a note, if nothing can fit it."""
    posthoc = sites.config.posthoc
    if posthoc.method == "none":
        return None
    fit: Fit | None
    if model.holdout:
        from nucfl.calibration.baselines import fit_pooled

        logits, labels = model.outputs(model.holdout)
        fit = Fit(
            fit_pooled(posthoc.method, logits, labels, sites.config.evaluation.bins), len(labels)
        )
    elif posthoc.method == "fedcal":
        fit = _fedcal(sites, model)
    elif posthoc.method == "fedcal-temperature":
        fit = (scaled := _fedcal(sites, model)) and _then_temperature(sites, model, scaled)
    elif posthoc.method == "histogram":
        fit = _histogram(sites, model)
    else:
        fit = (_donated if posthoc.source == "donated" else _federated)(sites, model)
    temperature = fit.calibrator.fitted_temperature if fit else None
    if temperature and (warning := bound_warning(temperature)):
        sites.note(warning)
    return fit


def _collect(
    sites: Sites, model: ServerModel, question: Question, given: Arrays | None = None
) -> list[Arrays]:
    asked = sites.ask(model.record, [question], given)
    answers = [answer[question] for _, answer in asked if answer]
    if not answers:
        policy, what = QUESTIONS[question]
        cause = f"no site consents to send {what} (that takes share = {policy})"
        if sites.willing(question):
            cause = "no consenting site answered with held-out rows (see data.holdout)"
        sites.note(f"The model is delivered uncalibrated, because {cause}.")
    return answers


def _then_temperature(sites: Sites, model: ServerModel, first: Fit) -> Fit | None:
    if not (second := _federated(sites, model, given_calibrator(first.calibrator))):
        return None
    values = {**first.calibrator.values, **second.calibrator.values}
    return Fit(Calibrator("fedcal-temperature", values), first.rows)


def _federated(sites: Sites, model: ServerModel, given: Arrays | None = None) -> Fit | None:
    if not (answers := _collect(sites, model, "slopes", given)):
        return None
    sums = added(answers)
    return Fit(Calibrator.temperature(temperature_from_slopes(sums["slopes"])), int(sums["rows"]))


def _donated(sites: Sites, model: ServerModel) -> Fit | None:
    if not (answers := _collect(sites, model, "samples")):
        return None
    logits = np.concatenate([answer["logits"] for answer in answers], dtype=np.float64)
    labels = np.concatenate([answer["labels"] for answer in answers]).astype(np.int64)
    return Fit(Calibrator.temperature(pooled_temperature(logits, labels)), len(labels))


def _histogram(sites: Sites, model: ServerModel) -> Fit | None:
    from nucfl.calibration.baselines import histogram_binning

    if not (answers := _collect(sites, model, "holdout")):
        return None
    totals = Totals(**added(answers))
    return Fit(histogram_binning(totals), int(totals.top[0].sum()))


def _fedcal(sites: Sites, model: ServerModel) -> Fit | None:
    assert sites.progress.data_schema
    classes = len(sites.progress.data_schema.classes)
    scaler = initial_scaler(classes, derive_rng(sites.config.seed, "fedcal"))
    for _ in range(sites.config.posthoc.rounds):
        if not (answers := _collect(sites, model, "scaler", prefixed("scaler", scaler))):
            return None
        rows = [float(answer["rows"]) for answer in answers]
        scaler = {k: np.average([answer[k] for answer in answers], 0, rows) for k in scaler}
    return Fit(Calibrator("fedcal", scaler), int(sum(rows)))

"""Answering the server's questions, as far as the site's own policy allows."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from nucfl.calibration.assessment import assess, bin_sums
from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.decisions import histograms
from nucfl.calibration.fedcal import train_scaler
from nucfl.calibration.metrics import Floats, Labels, softmax
from nucfl.calibration.steering import gap_sums
from nucfl.calibration.temperature import grid_slopes
from nucfl.client.rows import Part, Rows
from nucfl.config.data import Share
from nucfl.models.network import Network, last_linear
from nucfl.protocol.questions import DONATED_ROWS, Answers, Question, allows, read_calibrator, under
from nucfl.protocol.records import Arrays
from nucfl.strategies.algorithms.ccvr import feature_moments

_ROWS_OF: dict[Question, Part] = {
    "test": "test",
    "assessment": "test",
    "promise": "reserved",
    "moments": "train",
}


def answer_all(
    questions: Iterable[Question], given: Arrays, share: Share, rows: Rows, network: Network
) -> Answers:
    """Every statistic that leaves a site passes this one check of its policy."""
    outputs: Callable[[Part], tuple[Floats, Labels]] = cache(
        lambda part: rows.outputs(network, part)
    )
    answers: Answers = {}
    for question in questions:
        if not allows(share, question):
            continue
        if question == "moments":
            answers[question] = _moments(rows, network, given["classes"])
            continue
        logits, labels = outputs(_ROWS_OF.get(question, "fit"))
        if len(labels):
            answers[question] = _answer(question, logits, labels, given, rows.plan.bins)
    return answers


def _answer(question: Question, logits: Floats, labels: Labels, given: Arrays, bins: int) -> Arrays:
    if not np.isfinite(logits).all():
        raise FloatingPointError
    calibrator: Calibrator = read_calibrator(given)
    match question:
        case "assessment":
            return assess(logits, labels, bins, calibrator, given["thresholds"])
        case "gap":
            return {"sums": gap_sums(softmax(logits), labels)}
        case "slopes":
            if calibrator.method != "none":  # the temperature is to follow another method
                logits = np.log(calibrator(logits).clip(np.finfo(np.float64).tiny))
            return {"slopes": grid_slopes(logits, labels), "rows": np.array(float(len(labels)))}
        case "promise":
            return {"counts": histograms(calibrator(logits), labels)}
        case "scaler":
            scaler = train_scaler(under("scaler", given), logits, labels)
            return {**scaler, "rows": np.array(float(len(labels)))}
        case "samples":
            return {"logits": logits[:DONATED_ROWS], "labels": labels[:DONATED_ROWS]}
        case _:
            return bin_sums(softmax(logits), labels, bins)


def _moments(rows: Rows, network: Network, classes: Labels) -> Arrays:
    features: list[Floats] = []
    head = last_linear(network.module, len(rows.plan.agreed.classes))
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].cpu().numpy())):
        _, labels = rows.outputs(network, "train")
    return feature_moments(np.concatenate(features).astype(np.float64), labels, classes)

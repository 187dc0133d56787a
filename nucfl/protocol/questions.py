"""What a server may ask about a site's rows, and the policy that each question needs."""

from collections.abc import Iterable, Mapping
from typing import Literal

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.config.data import SHARES, Share
from nucfl.protocol.records import Arrays, pack, unpack

Question = Literal[
    "test", "assessment", "holdout", "gap", "slopes", "promise", "scaler", "samples", "moments"
]
DONATED_ROWS = 5
# For each question: the least policy that allows it, and its wording in a site's log.
QUESTIONS: dict[Question, tuple[Share, str]] = {
    "test": ("statistics", "summed bins of the test rows"),
    "assessment": ("statistics", "summed bins and histograms of the test rows"),
    "holdout": ("statistics", "summed bins of the holdout"),
    "gap": ("statistics", "the holdout's confidence gap"),
    "slopes": ("statistics", "the holdout's summed loss slopes by temperature"),
    "promise": ("statistics", "histograms of the reserved holdout"),
    "scaler": ("statistics", "a FedCal scaler trained on the holdout"),
    "samples": ("samples", f"logits and labels of up to {DONATED_ROWS} holdout rows"),
    "moments": ("samples", "feature moments by class"),
}
Answers = dict[Question, Arrays]


def allows(share: Share, question: Question) -> bool:
    return SHARES.index(share) >= SHARES.index(QUESTIONS[question][0])


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    start = f"{prefix}/"
    return {k.removeprefix(start): array for k, array in arrays.items() if k.startswith(start)}


def given_calibrator(calibrator: Calibrator) -> Arrays:
    name = np.frombuffer(calibrator.method.encode(), np.uint8)
    return {"method": name, **prefixed("calibrator", dict(calibrator.values))}


def read_calibrator(given: Arrays) -> Calibrator:
    method = given["method"].tobytes().decode() if "method" in given else "none"
    return Calibrator(method, under("calibrator", given))


def pack_answers(answers: Answers) -> bytes:
    return pack({k: v for q, answer in answers.items() for k, v in prefixed(q, answer).items()})


def unpack_answers(packed: object, asked: Iterable[Question]) -> Answers:
    """The answers that a site gave. One that it declined, or has no rows for, is absent."""
    arrays = unpack(packed)
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("its answer holds NaN or infinity")
    return {question: answer for question in asked if (answer := under(question, arrays))}


def check_shapes(answer: Arrays, like: Mapping[str, tuple[int, ...]]) -> None:
    if {name: array.shape for name, array in answer.items()} != like:
        raise ValueError("its answer has the wrong shape")

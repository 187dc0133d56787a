"""A model's promises, each as a rate of misses that new labelled rows can be held to."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nucfl.evaluation.anytime import honest_miss_rate
from nucfl.runs.model import Card
from nucfl.use.predict.new_rows import NewRows

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Promise:
    name: str  # what a miss is; the history knows the promise by it
    promised: float  # the rate of misses
    allowed: float  # the highest rate that is no fault
    level: float  # the chance that its bet ever raises a false alarm
    applies: Mask
    missed: Mask

    def count(self, among: Mask) -> tuple[int, int]:
        """The misses among these rows, and the rows that the promise applies to."""
        applies = self.applies & among
        return int((self.missed & applies).sum()), int(applies.sum())


def count_kinds(card: Card) -> int:
    return (card.accept_threshold is not None) + card.has_sets + (card.risk_threshold is not None)


def list_promises(card: Card, rows: NewRows, level: float) -> list[Promise]:
    """Each kind of promise has `level` to spend, which one for each class shares among them."""
    probs, labels, classes = card.calibrator(rows.logits), rows.data.y, card.data_schema.classes
    scopes = {"": (np.ones(len(labels), bool), card.rows)}
    if card.per_class and card.class_rows:
        scopes = {f", class {n}": (labels == k, card.class_rows[k]) for k, n in enumerate(classes)}
    each = level / len(scopes)
    accepted, wrong = card.accepts(probs) & ~rows.referred, probs.argmax(1) != labels
    uncovered = ~card.members(probs)[np.arange(len(labels)), labels] & ~rows.referred

    promises = []
    for suffix, (inside, reserved) in scopes.items():
        if card.max_error and card.accept_threshold is not None:
            name, rate = f"Accepted, and wrong{suffix}", card.max_error
            promises.append(Promise(name, rate, rate, each, inside & accepted, wrong))
        if card.coverage and card.has_sets:
            # Half of the level allows for an unlucky holdout, and half is left for the bet.
            allowed = honest_miss_rate(card.coverage, reserved, each / 2)
            name = f"True class not in the set{suffix}"
            promises.append(Promise(name, 1 - card.coverage, allowed, each / 2, inside, uncovered))
    if card.sensitivity and card.positive is not None and card.risk_threshold is not None:
        name, rate = f"Not flagged, though {classes[card.positive]}", 1 - card.sensitivity
        unflagged = ~card.flags(probs) & ~rows.referred
        promises.append(Promise(name, rate, rate, level, labels == card.positive, unflagged))
    return [promise for promise in promises if promise.allowed < 1]

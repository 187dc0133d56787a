"""A model's guarantees, each as a rate of misses that new labelled rows can be held to."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nucfl.calibration.metrics import Mask
from nucfl.calibration.query import Predictions
from nucfl.evaluation.anytime import MonitoredGuarantee, plausible_miss_rate

if TYPE_CHECKING:
    from nucfl.runs.model import Card


def list_guarantees(
    card: Card, rows: Predictions, referred: Mask, level: float
) -> list[MonitoredGuarantee]:
    """Each kind of guarantee has `level` to spend. Guarantees by class share it equally."""
    probs, labels, classes = card.calibrator(rows.logits), rows.labels, card.data_schema.classes
    scopes = {"": (np.ones(len(labels), bool), card.rows)}
    if card.per_class and card.class_rows:
        scopes = {f", class {n}": (labels == k, card.class_rows[k]) for k, n in enumerate(classes)}
    each = level / len(scopes)
    accepted, wrong = card.accepts(probs) & ~referred, probs.argmax(1) != labels
    uncovered = ~card.members(probs)[np.arange(len(labels)), labels] & ~referred

    guarantees = []
    for suffix, (inside, count) in scopes.items():
        if card.max_error and card.accept_threshold is not None:
            name, rate = f"Accepted, and wrong{suffix}", card.max_error
            guarantees.append(MonitoredGuarantee(name, rate, rate, each, inside & accepted, wrong))
        if card.coverage and card.has_sets:
            # Half of the level allows for an unlucky holdout, and half is left for the bet.
            allowed = plausible_miss_rate(card.coverage, count, each / 2)
            name = f"True class not in the set{suffix}"
            guarantees.append(
                MonitoredGuarantee(name, 1 - card.coverage, allowed, each / 2, inside, uncovered)
            )
    if card.sensitivity and card.positive is not None and card.risk_threshold is not None:
        name, rate = f"Not flagged, though {classes[card.positive]}", 1 - card.sensitivity
        unflagged = ~card.flags(probs) & ~referred
        guarantees.append(
            MonitoredGuarantee(name, rate, rate, level, labels == card.positive, unflagged)
        )
    return [guarantee for guarantee in guarantees if guarantee.allowed < 1]

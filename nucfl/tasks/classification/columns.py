"""A classifier's own columns in a table of predictions."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Mask
from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.decisions import Decisions
from nucfl.tasks.wording import Escape


def list_columns(
    classes: Sequence[str], rule: Thresholds, probs: Floats, decisions: Decisions, escape: Escape
) -> dict[str, Any]:
    labels = np.array([escape(name) for name in classes], dtype=object)
    own = {"label": labels[probs.argmax(1)], "confidence": probs.max(1)}
    own |= {f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)}
    if rule.coverage is not None:
        own["set"] = _name_sets(decisions.members, classes, escape)
    return own | word_flags("flagged", rule, decisions)


def word_flags(heading: str, rule: Thresholds, decisions: Decisions) -> dict[str, NDArray[Any]]:
    """The column is empty where flags were asked for and no threshold could be given."""
    if decisions.flagged is not None:
        return {heading: np.array(["no", "yes"], object)[decisions.flagged.astype(np.intp)]}
    return {heading: np.full(len(decisions.refer), "", object)} if rule.wants_flags else {}


def _name_sets(members: Mask, classes: Sequence[str], escape: Escape) -> list[str]:
    names = [re.sub(r"([|\\])", r"\\\1", name) for name in classes]

    @cache
    def name(row: bytes) -> str:
        return escape("|".join(compress(names, row)))

    return list(map(name, map(bytes, members.view(np.uint8))))

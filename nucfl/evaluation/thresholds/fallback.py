"""A site's thresholds: its own, or the federation's where it has too few rows for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.metrics import Floats, Labels, Mask
from nucfl.core import Federation
from nucfl.evaluation.thresholds.accepting import LEVEL, rows_for_threshold
from nucfl.evaluation.thresholds.fitting import Gap, choose_thresholds
from nucfl.evaluation.thresholds.rule import HELD_IN, Fallback, Kind, Thresholds

NAMES: dict[Kind, str] = {
    "accept": "accept threshold",
    "sets": "prediction sets",
    "flags": "risk threshold",
}
_FAILURES: dict[Kind, str] = {
    "accept": "accepted rows were wrong",
    "sets": "rows were not in their set",
    "flags": "cases were not flagged",
}


@dataclass(frozen=True)
class Offer:
    """The federation's thresholds, and one site's held-out rows as the federation's model sees
    them, one for each group."""

    thresholds: Thresholds
    kinds: Sequence[Kind]  # those of them that are the federation's
    is_covered: bool
    probs: Floats
    labels: Labels

    def has(self, kind: Kind) -> bool:
        return kind in self.kinds and any(
            getattr(self.thresholds, k) is not None for k in HELD_IN[kind]
        )

    def find_failure(self, kind: Kind, classes: Sequence[str]) -> str | None:
        """Say how these rows show that the federation's guarantee fails here, if they do."""
        from scipy.special import bdtrc

        among, failed, allowed = self._count(kind)
        parts = {"": among}
        if self.thresholds.per_class and kind != "flags":
            parts = {f" in class {n}": among & (self.labels == k) for k, n in enumerate(classes)}
        for words, part in parts.items():
            rows, failures = int(part.sum()), int(failed[part].sum())
            is_clear = failures and bdtrc(failures - 1, rows, allowed) <= LEVEL / len(parts)
            # So many accepted rows could have shown the guarantee, and they break it instead.
            is_enough = kind == "accept" and rows >= rows_for_threshold(allowed)
            if is_clear or (is_enough and failures > allowed * rows):
                return f"{failures:,} of {rows:,} {_FAILURES[kind]}{words}"
        return None

    def _count(self, kind: Kind) -> tuple[Mask, Mask, float]:
        """The rows that a guarantee is about, those that fail it, and the share that may."""
        rule = self.thresholds.model_copy(update={"fallback": None, "needs_site": False})
        probs, labels = self.probs, self.labels
        if kind == "accept":
            return rule.accepts(probs), probs.argmax(1) != labels, rule.max_error or 0
        if kind == "sets":
            missed = ~rule.members(probs)[np.arange(len(labels)), labels]
            return np.ones(len(labels), bool), missed, 1 - (rule.coverage or 0)
        return labels == rule.outcome, ~rule.flags(probs), 1 - (rule.sensitivity or 0)


def fit_site_thresholds(
    site: Federation, calibrator: Calibrator, offer: Offer, classes: Sequence[str], advice: str
) -> Thresholds:
    """`calibrator` is the site's, and the offer's thresholds say which guarantees are wanted."""
    own, gaps = choose_thresholds(site, calibrator, offer.thresholds, classes, advice)
    borrowed: list[Kind] = []
    notes = []
    for kind, gap in gaps.items():
        if not (gap.wants_rows and offer.has(kind) and _would_gain(kind, own, offer.thresholds)):
            notes.append(gap.note)
        # Accepting and sets are nothing but their guarantee, whereas a flag is of use without one.
        elif kind != "flags" and not offer.is_covered:
            notes.append(
                f"{gap.note} The federation's {NAMES[kind]} cannot stand in, because none of this "
                "site's rows are behind its guarantee."
            )
        elif failure := offer.find_failure(kind, classes):
            notes.append(
                f"{gap.note} The federation's {NAMES[kind]} cannot stand in, because its guarantee "
                f"fails on this site's held-out rows: {failure}."
            )
        else:
            borrowed.append(kind)
            notes.append(_word_fallback(kind, gap, offer.is_covered))
    for note in dict.fromkeys(notes):
        site.note(note)
    own.lacks_guarantee = len(gaps) > len(borrowed) * offer.is_covered
    if borrowed:
        undo = calibrator.correction.inverse() if calibrator.correction else None
        fallback = Fallback(kinds=borrowed, is_covered=offer.is_covered, undo=undo)
        _borrow(own, offer.thresholds, fallback, len(classes))
    return own


def _would_gain(kind: Kind, own: Thresholds, offered: Thresholds) -> bool:
    """Sets by class are taken whole, if they have a threshold for a class that the site's lack."""
    if kind != "sets" or not offered.class_thresholds:
        return True
    mine = own.class_thresholds or [0.0] * len(offered.class_thresholds)
    return any(b and not a for a, b in zip(mine, offered.class_thresholds, strict=True))


def _borrow(own: Thresholds, offered: Thresholds, fallback: Fallback, classes: int) -> None:
    # An accept threshold was tested together with its own sets, which may not be kept.
    accepting = offered if "accept" in fallback.kinds else own
    if accepting.accept_threshold is not None:
        own.accept_from(accepting.accepts_from(classes))
    if "sets" in fallback.kinds:
        for name in (*HELD_IN["sets"], "rows", "class_rows"):
            setattr(own, name, getattr(offered, name))
    if "flags" in fallback.kinds:
        own.risk_threshold = offered.risk_threshold
    own.unprotected = {k: place for k, place in offered.unprotected.items() if k in fallback.kinds}
    own.fallback = fallback


def _word_fallback(kind: Kind, gap: Gap, is_covered: bool) -> str:
    whose = (
        "That guarantee is for the federation's mix of sites, and not for this site alone."
        if is_covered
        else "None of this site's rows are behind that guarantee, so it does not cover them."
    )
    return (
        f"This site has too few rows for its own {NAMES[kind]}, and uses the federation's: "
        f"{gap.cause}. {whose}"
    )

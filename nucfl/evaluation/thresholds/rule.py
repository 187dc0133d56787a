"""How probabilities become decisions, and the guarantees that stand behind them.

Each method that takes probabilities takes a NumPy array or a PyTorch tensor, so that an exported
graph is traced from the very code that decides everywhere else.
"""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from nucfl.calibration.site_correction import SiteCorrection

Array = Any  # a NumPy array or a PyTorch tensor, and the same kind is returned
Kind = Literal["accept", "sets", "flags"]
# The keys that ask for each kind of threshold, and the fields that hold it.
ASKED_BY: dict[Kind, tuple[str, ...]] = {
    "accept": ("max_error", "per_class"),
    "sets": ("coverage", "per_class"),
    "flags": ("sensitivity", "threshold", "positive"),
}
HELD_IN: dict[Kind, tuple[str, ...]] = {
    "accept": ("accept_threshold", "accept_thresholds"),
    "sets": ("set_threshold", "class_thresholds"),
    "flags": ("risk_threshold",),
}
_NEVER = 2.0  # no probability reaches it


class Fallback(BaseModel):
    """The thresholds of a site's model that are the federation's, for want of rows."""

    kinds: list[Kind]
    is_covered: bool  # whether the site's rows are among those behind the federation's guarantees
    undo: SiteCorrection | None = None  # gives back the probabilities that those thresholds are on


class Rule(BaseModel):
    """Accept or refer, a prediction set, and a risk flag.

    Where a threshold is missing, no row is accepted, a set lists every class, and none is flagged.
    """

    accept_threshold: float | None = None
    # One for each predicted class, where they differ. accept_threshold is then the highest.
    accept_thresholds: list[float] | None = None
    set_threshold: float | None = None
    class_thresholds: list[float] | None = None  # in place of set_threshold, one for each class
    positive: int | None = None  # the place of the class that evaluation.positive names
    risk_threshold: float | None = None
    # Some of the run's sites are not covered, so nothing is accepted until a covered one is named.
    needs_site: bool = False
    fallback: Fallback | None = None

    @property
    def has_sets(self) -> bool:
        return self.set_threshold is not None or self.class_thresholds is not None

    @property
    def outcome(self) -> int:
        """The class whose risk is flagged. If none is named, it is the second of two."""
        return 1 if self.positive is None else self.positive

    def borrows(self, kind: Kind) -> bool:
        return self.fallback is not None and kind in self.fallback.kinds

    def accepts(self, probs: Array) -> Array:
        """Whether each row's likeliest class is accepted. Such a row's set always holds it."""
        return (self._confident(probs) & _likeliest(probs) & self.members(probs)).any(1)

    def members(self, probs: Array) -> Array:
        """Whether each class is in each row's prediction set, as rows x classes."""
        members = self._judged(probs, "sets") >= _like(probs, self._sets_from(probs.shape[1]))
        if self.borrows("accept") == self.borrows("sets"):
            return members
        # The two were not fitted together. A larger set keeps both guarantees, and a referral
        # would change the rows that the error guarantee is about.
        return members | (self._confident(probs) & _likeliest(probs))

    def flags(self, probs: Array) -> Array:
        """Whether each row's risk is high enough to act on."""
        least = _NEVER if self.risk_threshold is None else self.risk_threshold
        return self._judged(probs, "flags")[:, self.outcome] >= least

    def accepts_from(self, classes: int) -> list[float]:
        """For each predicted class, the confidence from which it is accepted and in its set."""
        least = _NEVER if self.accept_threshold is None else self.accept_threshold
        own = self.accept_thresholds or [least] * classes
        if self.borrows("accept") != self.borrows("sets"):
            return own
        return list(map(max, own, self._sets_from(classes)))

    def accept_from(self, confidences: list[float]) -> None:
        """Set the accept threshold of each predicted class, or the one of them all."""
        self.accept_threshold = max(confidences)
        self.accept_thresholds = confidences if len(set(confidences)) > 1 else None

    def flags_from(self, classes: int) -> float | None:
        """The risk from which a row is flagged, on this model's own probabilities.

        With over two classes, a threshold of the federation's is no one risk after a correction.
        """
        undo = self.fallback.undo if self.fallback and self.borrows("flags") else None
        if not (undo and self.risk_threshold):
            return self.risk_threshold
        if classes > 2:
            return None
        probs = np.where(np.arange(2) == self.outcome, self.risk_threshold, 1 - self.risk_threshold)
        return float(undo.inverse()(probs[None])[0, self.outcome])

    def check(self, classes: int) -> None:
        """Raise ValueError unless this is a rule for that many classes."""
        for own in filter(None, (self.accept_thresholds, self.class_thresholds)):
            if len(own) != classes or not all(map(math.isfinite, own)):
                raise ValueError(f"the thresholds are not one number for each of {classes} classes")
        if not 0 <= (self.positive or 0) < classes:
            raise ValueError(f"there is no class {self.positive} among {classes}")
        if self.fallback and self.fallback.undo:
            self.fallback.undo.check(classes)

    def _sets_from(self, classes: int) -> list[float]:
        return self.class_thresholds or [self.set_threshold or 0.0] * classes

    def _confident(self, probs: Array) -> Array:
        """The class, if any, that the accept threshold lets pass in each row, as rows x classes."""
        judged, classes = self._judged(probs, "accept"), probs.shape[1]
        least = [_NEVER] * classes if self.needs_site else self.accepts_from(classes)
        return _likeliest(judged) & (judged >= _like(probs, least))

    def _judged(self, probs: Array, kind: Kind) -> Array:
        """The probabilities that this kind of threshold was fitted on."""
        if not (self.fallback and self.fallback.undo and self.borrows(kind)):
            return probs
        undo = self.fallback.undo
        return undo(probs) if isinstance(probs, np.ndarray) else undo.apply(probs)


def _like(probs: Array, values: list[float]) -> Array:
    return np.array(values) if isinstance(probs, np.ndarray) else probs.new_tensor(values)


def _likeliest(probs: Array) -> Array:
    return probs.argmax(1)[:, None] == _like(probs, list(map(float, range(probs.shape[1]))))


class Guarantees(BaseModel):
    """What is asked for: the keys of [decision], and what they depend on."""

    max_error: float | None = None
    coverage: float | None = None
    per_class: bool = False
    sensitivity: float | None = None
    threshold: float | None = None  # an agreed risk, which guarantees nothing and takes no rows
    positive: int | None = None
    grouped: bool = False  # the conformal rows are then one for each group

    @property
    def wanted(self) -> bool:
        """Whether any guarantee is, so that conformal rows are needed."""
        return bool(self.max_error or self.coverage or self.sensitivity)

    @property
    def wants_flags(self) -> bool:
        return bool(self.sensitivity or self.threshold)

    @property
    def unit(self) -> str:
        return "groups" if self.grouped else "rows"


class Thresholds(Rule, Guarantees):
    """A threshold is None where it was not asked for or, with a note, cannot be guaranteed."""

    # The conformal rows. Where a site's sets are the federation's, so are these counts.
    rows: int = 0
    class_rows: list[int] | None = None  # where a guarantee rests on the rows of single classes
    # The place of a class that, by the test rows, a guarantee over all classes does not protect.
    unprotected: dict[Kind, int] = Field(default_factory=dict)
    sites: tuple[str, ...] = Field(default=(), exclude=True)  # those whose rows they rest on
    lacks_guarantee: bool = Field(default=False, exclude=True)  # one that was asked for

    @property
    def guarantee_kinds(self) -> int:
        """How many of the three kinds of guarantee are in force."""
        accepts = self.accept_threshold is not None and not self.needs_site
        finds = self.risk_threshold is not None and self.threshold is None
        return accepts + self.has_sets + finds

    def doubts(self, probs: Array) -> dict[str, Array]:
        """Each reason to refer a row for its probabilities, with its rows. The first that holds is
        the row's. With `max_error`, the rows that have none are those that `accepts` accepts."""
        members, label = self.members(probs), _likeliest(probs)
        doubts = {"empty set": ~members.any(1)} if self.has_sets else {}
        if self.max_error is None:
            return doubts
        referred = ~self.accepts(probs)
        if self.accept_threshold is None:
            return doubts | {"no confidence is high enough": referred}
        if self.needs_site:
            return doubts | {"no covered site is named": referred}
        if self.has_sets:
            doubts["its set lacks its label"] = ~(members & label).any(1)
        if self.borrows("accept"):
            disputed = (self._confident(probs) & ~label).any(1)
            doubts["the federation's model gives another label"] = disputed
        return doubts | {"low confidence": referred}

    def without_guarantees(self) -> "Thresholds":
        """What is left for probabilities that no conformal rows have tested."""
        kept = self.model_dump(include={"positive", "grouped", "threshold"})
        return Thresholds(**kept, risk_threshold=self.threshold)

    def asking(self, wanted: Guarantees) -> Self:
        """A copy that asks for `wanted`, less the thresholds that were fitted for anything else."""
        changes = dict(wanted)
        for kind, keys in ASKED_BY.items():
            if any(getattr(self, key) != changes[key] for key in keys):
                changes |= dict.fromkeys(HELD_IN[kind])
        return self.model_copy(update=changes)

    def hide_counts(self, floor: int) -> None:
        """A count under `floor` becomes 0, and so does one that subtraction would give."""
        if self.class_rows:
            self.class_rows = [count if count >= floor else 0 for count in self.class_rows]
            if self.rows - sum(self.class_rows) < floor:
                self.rows = sum(self.class_rows)
        self.rows = self.rows if self.rows >= floor else 0

    def thresholds(self) -> dict[str, Any]:
        """Return this class's stored fields alone, for a model's card or a summary."""
        fields = Thresholds.model_fields
        return {name: getattr(self, name) for name, field in fields.items() if not field.exclude}

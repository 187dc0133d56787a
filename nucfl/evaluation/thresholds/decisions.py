"""What is decided about each row. `predict` runs this on arrays, and the ONNX graph on tensors."""

from dataclasses import dataclass

from nucfl.evaluation.thresholds import Thresholds
from nucfl.evaluation.thresholds.rule import Array


@dataclass(frozen=True)
class Decisions:
    refer: Array
    accept: Array  # with no guarantee on the errors, no row is accepted
    members: Array  # of each row's prediction set, as rows x classes
    flagged: Array | None  # None where there is no risk threshold
    doubts: dict[str, Array]  # the reasons to refer that lie in the probabilities

    def by_output(self) -> dict[str, Array]:
        """By the names of the ONNX file's outputs."""
        outputs = {"refer": self.refer, "accept": self.accept, "set": self.members}
        return outputs | {"flagged": self.flagged}


def decide(rule: Thresholds, probs: Array, unusable: Array) -> Decisions:
    """A row that the model cannot judge is referred and flagged, and may be of any class."""
    refer, doubts = unusable, rule.doubts(probs)
    for rows in doubts.values():
        refer = refer | rows
    return Decisions(
        refer=refer,
        accept=refer & ~refer if rule.max_error is None else ~refer,
        members=rule.members(probs) | unusable[:, None],
        flagged=None if rule.risk_threshold is None else rule.flags(probs) | unusable,
        doubts=doubts,
    )

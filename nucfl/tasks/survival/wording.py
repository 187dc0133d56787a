"""What the reader of a time to an event must be told."""

from typing import TYPE_CHECKING

from nucfl.evaluation.reference import Estimate

if TYPE_CHECKING:
    from nucfl.runs.model import Card

ASSUMPTIONS = (
    "A competing event, such as death from another cause, counts as censoring. The risk is then "
    "that of a world in which it cannot happen, and is higher than the share who will have the "
    "event.",
    "The figures assume that, within a site, leaving follow-up says nothing of a patient's risk.",
)


def list_concordance(found: Estimate) -> list[str]:
    low, high = found.interval
    return ["C-index, over all follow-up", f"{found.value:.3f}", f"{low:.3f} to {high:.3f}"]


def state_short(horizon: float, card: "Card") -> str:
    return (
        f"Too few of these rows are followed to {horizon:g} ({card.reading.time}), so the risk by "
        "then is the federation's, and is not measured here."
    )

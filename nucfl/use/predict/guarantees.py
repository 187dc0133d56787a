"""What whoever uses a model is told of its guarantees: by `predict`, and again by `export`."""

import logging

from nucfl.errors import listing
from nucfl.runs.model import Card
from nucfl.tasks import task_of
from nucfl.tasks.wording import state_scope

log = logging.getLogger("nucfl")


def log_guarantees(card: Card) -> None:
    task = task_of(card.data_schema)
    shortfalls = task.state_shortfalls(card, None)
    for warning in (*shortfalls, *_state_gaps(card)):
        log.warning("%s", warning)
    for line in (*task.state_guarantees(card, None), state_scope(card, task.split_card(card))):
        if line and line not in shortfalls:
            log.log(logging.WARNING if card.needs_site else logging.INFO, "%s", line)


def _state_gaps(card: Card) -> list[str]:
    """The guarantees that were asked for and are not given. The report has the cause of each."""
    gaps, scope = [], " in each class" * card.per_class
    if card.max_error and card.accept_threshold is None:
        gaps.append(
            f"The holdout could not support at most {100 * card.max_error:g}% errors{scope} at any "
            "confidence, so every row is referred."
        )
    if card.coverage and not card.has_sets:
        gaps.append(
            f"The holdout was too small for {100 * card.coverage:g}% coverage, or stayed at the "
            "sites, so every set holds all classes."
        )
    if borrowed := [name for name, own in card.findings.items() if own.fallback]:
        gaps.append(
            f"This site had too few cases of {listing(borrowed, most=20)} for its own thresholds. "
            "It uses the federation's, whose guarantee is not for this site alone."
        )
    unflagged = [name for name, own in card.findings.items() if own.risk_threshold is None]
    if card.sensitivity and (unflagged if card.findings else card.risk_threshold is None):
        which = f" for {listing(unflagged, most=20)}" * bool(unflagged)
        gaps.append(
            f"The holdout was too small for {100 * card.sensitivity:g}% sensitivity, or stayed at "
            f"the sites, so flagged is left empty{which}. decision.threshold flags at an agreed "
            "risk."
        )
    return gaps

"""The values in which a task hands words to a page or the terminal, and wording that all share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nucfl.errors import listing
from nucfl.evaluation.monitoring import plausible_miss_rate
from nucfl.evaluation.thresholds import Thresholds

if TYPE_CHECKING:
    from nucfl.runs.model import Card, SiteSummary

Escape = Callable[[str], str]  # it is applied to all of a user's text in a table


@dataclass(frozen=True)
class Verdict:
    """Sentences by their role, so that each reader can choose among them without reading them."""

    findings: Sequence[str]  # the gravest comes first
    details: Sequence[str] = ()
    warns: bool = False
    faults: Sequence[str] = ()  # why the model is of no use; these lead if there are any
    is_unproven: bool = False  # the rows do not show that it is of use

    @property
    def headline(self) -> str:
        return self.lines[0]

    @property
    def other_findings(self) -> list[str]:
        return [*self.faults, *self.findings][1:]

    @property
    def lines(self) -> list[str]:
        return [*self.faults, *self.findings, *self.details]


@dataclass(frozen=True)
class TextTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]  # each starts with its name
    caption: str = ""
    footnote: str = ""


@dataclass(frozen=True)
class CardParts:
    """What a task says on a model card."""

    purpose: str
    outcomes: str = ""  # how many of each the measured rows had
    performance: TextTable | None = None  # each measure's name, value and interval
    limits: Sequence[str] = ()


def percent(fraction: float | None, digits: int = 1) -> str:
    return "" if fraction is None else f"{fraction:.{digits}%}"


def quote(name: str) -> str:
    """Quote a name, so that a class or site called "no" or "1" still reads as one."""
    return f'"{label(name, 60)}"'


def label(name: str, most: int = 28) -> str:
    """Fit a name on one short line. A control character would make an SVG file invalid."""
    line = "".join(character if character.isprintable() else " " for character in name)
    # Both ends are kept, because similar names tend to differ in their last characters.
    return line if len(line) <= most else f"{line[: most - 9]}…{line[-8:]}"


def state_gain(summary: "SiteSummary") -> str | None:
    """Say whether the correction helps, by the paired difference in log loss."""
    if not summary.is_corrected:
        return "The site's rows favour no correction, so its probabilities are the federation's."
    if summary.own is None:
        return None
    low, high = summary.gain_interval or (0, 0)
    if low > 0:
        return "Its probabilities are better here than the federation's, by more than chance."
    if high < 0:
        return "Its probabilities are worse here than the federation's, by more than chance."
    return "These rows do not show whether it is better or worse here than the federation's model."


def state_coverage_range(card: Thresholds) -> str | None:
    """A site has few conformal rows, so its coverage may be far from the guaranteed average."""
    if not (card.coverage and card.set_threshold is not None) or card.borrows("sets"):
        return None
    low, high = (1 - plausible_miss_rate(card.coverage, card.rows, level) for level in (0.05, 0.95))
    return (
        f"The sets' coverage is guaranteed on average. With {card.rows:,} conformal {card.unit}, "
        f"nine holdouts in ten give between {low:.0%} and {high:.0%}."
    )


def state_scope(card: "Card", parts: Sequence["Card"]) -> str | None:
    """Say whose rows a model's guarantees are for. `parts` are the cards of its risks."""
    if not (card.guarantee_kinds or card.needs_site):
        return None
    if card.site:
        borrowed = sum(len(part.fallback.kinds) for part in parts if part.fallback)
        which = "This site's own guarantees" if borrowed else "The guarantees"
        is_own = sum(part.guarantee_kinds for part in parts) > borrowed
        return f"{which} hold for rows like those of {card.site}." if is_own else None
    if not (scope := card.scope.get("decision")):
        return "The guarantees hold for rows like the federation's."
    mix = f"The guarantees hold for rows like the mix of those at {listing(scope.sites)}."
    return f"{mix} They do not cover {listing(scope.missing)}." if scope.missing else mix

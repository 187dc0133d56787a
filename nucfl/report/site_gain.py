"""What sites gain from models of their own, for the terminal and the pages."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nucfl.errors import listing
from nucfl.evaluation.anytime import honest_miss_rate
from nucfl.evaluation.evaluator import Metrics
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runs.site_models import SiteSummary, read_simulated_sites


@dataclass(frozen=True)
class Comparison:
    caption: str
    headings: list[str]
    rows: list[list[str]]  # the federation's model, then the sites' own
    footnote: str = ""


def compare_models(summaries: Iterable[SiteSummary]) -> Comparison | None:
    """Both models on each site's own rows. None if no site had rows to measure on."""
    summaries = list(summaries)
    pairs = [(each.federation, each.own) for each in summaries if each.federation and each.own]
    if not pairs:
        return None
    count, many = sum(own.raw["count"] for _, own in pairs), len(pairs) > 1
    kind = "test" if all(each.measured_on != "holdout" for each in summaries) else "held-out"
    caption = f"On {count:,} {kind} rows of this site:"
    if many:
        better = sum(own.raw["nll"] < before.raw["nll"] for before, own in pairs)
        caption = (
            f"On the sites' {count:,} {kind} rows, {better:,} of {len(pairs):,} have a lower log "
            "loss (NLL) with their own model:"
        )

    def describe(sites: tuple[Metrics, ...]) -> list[str]:
        accuracy, nll = (
            sum(site.raw[key] * site.raw["count"] for site in sites) / count
            for key in ("accuracy", "nll")
        )
        last = min(site.raw["accuracy"] for site in sites) if many else sites[0].raw["ece"]
        return [f"{accuracy:.2%}", f"{last:.2%}", f"{nll:.3f}"]

    short = [each.site for each in summaries if each.lacks_promise]
    before, own = zip(*pairs, strict=True)
    return Comparison(
        caption,
        ["Accuracy", "At worst" if many else "ECE", "NLL"],
        [
            ["The federation's", *describe(before)],
            ["Each site's own" if many else "This site's own", *describe(own)],
        ],
        f"Held-out rows cannot support every promise at {listing(short)}."
        if many and short
        else "",
    )


def compare_simulated_sites(run: Path) -> Comparison | None:
    return compare_models(site.summary for site in read_simulated_sites(run).values())


def state_gain(summary: SiteSummary) -> str | None:
    """Whether the correction helps, by the paired difference in log loss."""
    if summary.own is None:
        return None
    low, high = summary.gain_interval or (0, 0)
    if low > 0:
        return "Its probabilities are better here than the federation's, by more than chance."
    if high < 0:
        return "Its probabilities are worse here than the federation's, by more than chance."
    return "These rows do not show whether it is better or worse here than the federation's model."


def state_coverage_range(card: Thresholds) -> str | None:
    """A site has few reserved rows, so its one threshold may be far from the promised average."""
    if not (card.coverage and card.set_threshold is not None):
        return None
    low, high = (1 - honest_miss_rate(card.coverage, card.rows, level) for level in (0.05, 0.95))
    return (
        f"The sets' coverage is promised on average. With {card.rows:,} reserved {card.unit}, nine "
        f"holdouts in ten give between {low:.0%} and {high:.0%}."
    )

"""What sites gain from models of their own, for the terminal and the pages."""

from pathlib import Path

from nucfl.evaluation.anytime import plausible_miss_rate
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runs.site_models import SiteSummary, read_simulated_sites
from nucfl.tasks import Task
from nucfl.tasks.wording import TextTable


def compare_simulated_sites(task: Task, run: Path) -> TextTable | None:
    return task.compare_models([site.summary for site in read_simulated_sites(run).values()])


def state_gain(summary: SiteSummary) -> str | None:
    """Say whether the correction helps, by the paired difference in log loss."""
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
    if not (card.coverage and card.set_threshold is not None):
        return None
    low, high = (1 - plausible_miss_rate(card.coverage, card.rows, level) for level in (0.05, 0.95))
    return (
        f"The sets' coverage is guaranteed on average. With {card.rows:,} conformal {card.unit}, "
        f"nine holdouts in ten give between {low:.0%} and {high:.0%}."
    )

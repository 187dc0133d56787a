"""What joining gave a site: its own model, beside a regression on its rows alone."""

from collections.abc import Sequence

from nucfl.runs.model import SiteSummary
from nucfl.tasks.wording import TextTable

_RIVAL = "a regression on this site's rows alone"


def _direction(summary: SiteSummary) -> int:
    low, high = (summary.alone and summary.alone.gain_interval) or (0, 0)
    return (low > 0) - (high < 0)


def state_joining(summary: SiteSummary) -> str | None:
    if summary.alone is None:
        return None
    return {
        1: f"Joining helped: the model is better here than {_RIVAL}, by more than chance.",
        -1: f"Joining did not help: {_RIVAL} is better here, by more than chance.",
        0: f"These rows do not show whether the model is better or worse here than {_RIVAL}.",
    }[_direction(summary)]


def tabulate_joining(summaries: Sequence[SiteSummary]) -> TextTable | None:
    rows, compared = [], []
    for each in summaries:
        if each.alone and each.federation and each.own:
            losses = each.alone.nll, each.federation.raw["nll"], each.own.raw["nll"]
            interval = each.alone.gain_interval
            rows.append(
                [
                    each.site,
                    f"{each.own.raw['count']:,}",
                    *(f"{loss:.3f}" for loss in losses),
                    f"{losses[0] - losses[2]:+.3f}",
                    "{:+.3f} to {:+.3f}".format(*interval) if interval else "too few rows",
                ]
            )
            compared.append(each)
    if not rows:
        return None
    directions = [_direction(each) for each in compared]
    caption = (
        f"Against a regression on a site's rows alone, its own model is better at "
        f"{directions.count(1):,} of {len(rows):,} sites and worse at {directions.count(-1):,}, by "
        "more than chance."
    )
    models = ["On its rows alone", "The federation's model", "Its own model"]
    footnote = (
        "These are log losses on the same rows, so lower is better. The first is of a logistic "
        "regression on the site's training rows alone, with a ridge penalty that cross-validation "
        "chose. The gain is how much lower the site's own model's is."
    )
    if any(each.measured_on == "holdout" for each in compared):
        footnote += (
            " Held-out rows may have helped to choose and calibrate the federation's model, which "
            "flatters it a little."
        )
    if any(each.measured_on == "sites" for each in compared):
        footnote += (
            " The other two come from the fit that left the site out, which is a little hard on "
            "the finished model."
        )
    return TextTable(
        ["Site", "Rows measured", *models, "Gain", "95% interval"],
        rows,
        caption if len(summaries) > 1 else state_joining(compared[0]) or "",
        footnote,
    )

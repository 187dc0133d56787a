"""What a privacy statement says of differential privacy."""

from nucfl.config.sections import Config
from nucfl.privacy.dp.accounting import SiteBudget, count_epsilon
from nucfl.runs.records import SiteCost


def site_cost(config: Config, rows: int) -> SiteCost:
    budget = SiteBudget.of(config, rows)
    return SiteCost(
        delta=budget.delta,
        noise_multiplier=budget.multiplier,
        sample_rate=budget.schedule.rate,
        steps=budget.schedule.steps,
        scaling_rho=budget.rho("train"),
        statistics_rho=budget.rho("test"),
        training_count_epsilon=count_epsilon(config, "train"),
        statistics_count_epsilon=count_epsilon(config, "test"),
    )


def state_guarantee(config: Config, delta: float | None) -> str:
    unit = (
        f"person, with all their rows by {group}," if (group := config.data.named_group) else "row"
    )
    return (
        f"Each {unit} has differential privacy, at a cost of epsilon {config.privacy.epsilon:g} "
        f"and delta {delta:.3g} for this run."
    )


def list_limits(config: Config) -> list[str]:
    if group := config.data.named_group:
        unit = (
            f"The protected unit is the person, as one site knows them by {group}. Someone with "
            "two ids, or at two sites, counts twice. Every count is of people, and is noised."
        )
        change = "leaving one person out"
    else:
        unit = (
            "The protected unit is the row, not the person, and row counts are exact. A person "
            "with k rows has about k times the epsilon, and a far larger delta. Set data.group."
        )
        change = "blanking one row"
    return [
        unit,
        f"Epsilon is for {change}. Replacing one record by another costs about twice as much.",
        "Other runs on the same rows add their epsilon and delta, and so does trying settings.",
        "Each site's own model and report are fitted without noise, and are outside epsilon. "
        "So are any test or holdout rows on the server.",
        "The server learns whether a site's file could be read, and how long its work took.",
    ]

"""What a privacy statement says of differential privacy."""

from nucfl.config.sections import Config
from nucfl.privacy.dp.accounting import SiteBudget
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
    )


def state_guarantee(config: Config, delta: float | None) -> str:
    return (
        f"Each row has differential privacy, at a cost of epsilon {config.privacy.epsilon:g} and "
        f"delta {delta:.3g} for this run."
    )


def list_limits(config: Config) -> list[str]:
    rows = f"Rows that share a {config.data.group} are not protected together: one"
    limits = [
        f"The protected unit is the row, not the person. "
        f"{rows if config.data.group else 'A person'} with k rows has about k times the "
        "epsilon, and a far larger delta.",
        "Other runs on the same rows add their epsilon and delta, and so does trying settings.",
        "Each site's own model and report are fitted without noise, and are outside epsilon. "
        "So are any test or holdout rows on the server.",
        "Row counts are exact, and the server learns whether a site's file could be read and "
        "how long its work took.",
    ]
    if group := config.data.group:
        limits.append(f"The values of {group} decide each split's row count, without noise.")
    return limits

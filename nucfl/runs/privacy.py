"""A run's privacy statement: what left the sites, how it was protected, and what is not covered."""

from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import BaseModel

from nucfl.config.data import Share
from nucfl.config.sections import Config

Protection = Literal["none", "masked", "noised", "noised and masked"]


class Release(BaseModel):
    what: str
    protection: Protection


class SiteCost(BaseModel):
    """Enough for any accountant to check a site's epsilon."""

    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int
    scaling_rho: float  # zCDP, of the training rows' scaling sums
    statistics_rho: float  # zCDP, of all the statistics of any one held-out part


class PrivacyStatement(BaseModel):
    headline: str
    secure_aggregation: bool
    epsilon: float | None = None  # what the run cost each site
    delta: float | None = None  # the largest of any site
    clip: float | None = None
    sent: list[Release]
    not_covered: list[str]
    sites: dict[str, SiteCost] = {}


def state_privacy(
    config: Config,
    examples: Mapping[str, int],
    shares: Iterable[Share],
    statistics: Iterable[str],
    simulated: bool = False,
) -> PrivacyStatement:
    """`examples` are the sites' training rows, and `statistics` the wording of what they sent."""
    epsilon, masked = config.privacy.epsilon, config.privacy.secure_aggregation
    sites = {name: _cost(config, rows) for name, rows in examples.items()} if epsilon else {}
    delta = max((site.delta for site in sites.values()), default=None)

    protection: Protection = "masked" if masked else "none"
    names = (
        "the names of its columns, classes, categories and subgroups, which columns are empty, the "
        "shape and pixel range of its rows, and hashes of its data"
    )
    summed = ["a model update in each round, with its beta", "the sums that scale each input"]
    if epsilon:
        protection = "noised and masked" if masked else "noised"
        names = "its column names, the shape and type of its rows, and a keyed hash of its data"
        del summed[1]  # it is among the statistics, if it was sent
    elif not masked and any(share != "none" for share in shares):
        summed.append("the training loss")
    public = ["each site's name, row counts and policy", names, "a code for any error"]
    if masked:
        public.append("which sums it joined or why it left, and the protocol's keys and shares")
    else:
        public.append("its number of steps")
    sent = [Release(what=what, protection=protection) for what in (*summed, *statistics)]
    sent += [Release(what=what, protection="none") for what in public]
    return PrivacyStatement(
        headline=_headline(epsilon, delta, masked, simulated),
        secure_aggregation=masked,
        epsilon=epsilon,
        delta=delta,
        clip=config.privacy.clip if epsilon else None,
        sent=sent,
        not_covered=_limits(config, simulated),
        sites=sites,
    )


def _cost(config: Config, rows: int) -> SiteCost:
    from nucfl.privacy.accounting import SiteBudget

    budget = SiteBudget.of(config, rows)
    return SiteCost(
        delta=budget.delta,
        noise_multiplier=budget.multiplier,
        sample_rate=budget.schedule.rate,
        steps=budget.schedule.steps,
        scaling_rho=budget.rho("train"),
        statistics_rho=budget.rho("test"),
    )


def _headline(epsilon: float | None, delta: float | None, masked: bool, simulated: bool) -> str:
    sentences = ["The sites were simulated, so one party held every row."] if simulated else []
    if epsilon:
        sentences.append(
            f"Each row has differential privacy, at a cost of epsilon {epsilon:g} and delta "
            f"{delta:.3g} for this run."
        )
    if masked:
        sentences.append("With secure aggregation, the server saw only sums over several sites.")
    elif epsilon:
        sentences.append("The server saw each site's own update and sums, with their noise.")
    else:
        sentences.append(
            "There was no secure aggregation and no differential privacy: the server saw each "
            "site's own update and sums, exactly."
        )
    return " ".join(sentences)


def _limits(config: Config, simulated: bool) -> list[str]:
    epsilon, masked, limits = config.privacy.epsilon, config.privacy.secure_aggregation, []
    if epsilon:
        rows = f"Rows that share a {config.data.group} are not protected together: one"
        limits += [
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
            limits.append(f"The values of {group} decide each part's row count, without noise.")
    elif masked:
        limits.append("The sums and the model are exact, and can still give rows away.")
    else:
        limits += [
            "A server can reconstruct rows from a site's updates, and a sum over few rows hides "
            "little.",
            "A model can memorise rows, so treat it as derived from the data.",
        ]
    if masked:
        limits += [
            "A cell of a sum that only one site fills is that site's own, and two sums over "
            "different sets of sites can be subtracted.",
            "Masks hold only if the sites compared the roster's fingerprint among themselves, and "
            "the sites that collude with the server are at most half of the smallest cohort "
            "(--min-cohort). By default that is one site, however many take part.",
        ]
    if simulated and (epsilon or masked):
        limits.append(
            "A simulation keeps no ledger. Its run folder and this report also hold the sites' own "
            "models, with exact figures, which real sites would keep to themselves."
        )
    limits.append("Nothing stops a site from poisoning the model or sending false sums.")
    if epsilon or masked:
        limits.append("The implementation has had no outside audit.")
    return limits

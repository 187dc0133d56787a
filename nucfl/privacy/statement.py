"""A run's privacy statement: what left the sites, how it was protected, and what is not covered."""

from collections.abc import Iterable, Mapping

from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Disclosure
from nucfl.privacy.dp import statement as dp
from nucfl.privacy.secagg import statement as masks
from nucfl.privacy.secagg.mode import has_masks, list_weaknesses
from nucfl.runs.records import PrivacyStatement, Release
from nucfl.strategies.algorithms import choose_algorithm

ERRORS = "a code for any error, with at most a setting's name, column positions and its type"

_NOT_INSISTED = (
    "This site was started without {}, so it would also have answered without that protection. "
    "This statement follows the server's last message; sent.log says what really left."
)


def state_privacy(
    config: Config, examples: Mapping[str, int], sent: Iterable[Disclosure], simulated: bool = False
) -> PrivacyStatement:
    """`examples` are the sites' training rows, and `sent` the disclosures of their answers."""
    epsilon, masked = config.privacy.epsilon, config.privacy.secure_aggregation
    sites = {name: dp.site_cost(config, rows) for name, rows in examples.items()} if epsilon else {}
    delta = max((site.delta for site in sites.values()), default=None)
    releases: dict[str, tuple[str, ...]] = {}
    for disclosure in (*sent, Disclosure(ERRORS)):
        releases[disclosure.wording] = applied = disclosure.protections
        for detail in disclosure.details.values():
            skipped = (*disclosure.details_skip, *["noised"] * detail.is_public)
            releases[detail.wording] = tuple(name for name in applied if name not in skipped)
    return PrivacyStatement(
        headline=_headline(config, delta, simulated),
        secure_aggregation=masked or False,
        epsilon=epsilon,
        delta=delta,
        clip=config.privacy.clip if epsilon else None,
        sent=[
            Release(what=what, protection=" and ".join(own) or "none")
            for what, own in releases.items()
        ],
        not_covered=_limits(config, simulated),
        sites=sites,
    )


def state_own_privacy(
    config: Config, policy: SitePolicy, examples: Mapping[str, int], sent: Iterable[Disclosure]
) -> PrivacyStatement:
    """A real site's own statement does not vouch for a protection that the site did not demand."""
    statement, privacy = state_privacy(config, examples, sent), config.privacy
    if privacy.epsilon and not policy.epsilon:
        statement.not_covered.insert(0, _NOT_INSISTED.format("--epsilon"))
    if has_masks(config) and not policy.secure_aggregation:
        statement.not_covered.insert(0, masks.NOT_INSISTED)
    return statement


def _headline(config: Config, delta: float | None, simulated: bool) -> str:
    epsilon, masked = config.privacy.epsilon, has_masks(config)
    sentences = ["The sites were simulated, so one party held every row."] if simulated else []
    if epsilon:
        sentences.append(dp.state_guarantee(config, delta))
    if not (config.trains or masked):
        sentences.append("No site sent a model update. The server saw each site's own sums.")
    elif masked:
        sentences.append(masks.state_guarantee(config))
    elif epsilon:
        sentences.append("The server saw each site's own update and sums, with their noise.")
    else:
        sentences.append(
            "There was no secure aggregation and no differential privacy: the server saw each "
            "site's own update and sums."
        )
    return " ".join(sentences)


def _limits(config: Config, simulated: bool) -> list[str]:
    epsilon, masked, limits = config.privacy.epsilon, has_masks(config), []
    if epsilon:
        limits += dp.list_limits(config)
    elif masked:
        limits.append("Nothing bounds what the sums and the model give away, which can be rows.")
    elif not config.trains:
        limits.append(
            "Nothing bounds what a site's sums give away, and one over few rows hides little."
        )
    else:
        limits += [
            "A server can reconstruct rows from a site's updates, and a sum over few rows hides "
            "little.",
            "A model can memorise rows, so treat it as derived from the data.",
        ]
    if masked:
        limits += list_weaknesses(config, choose_algorithm(config.strategy))
        limits += masks.list_limits(config)
    if simulated and (epsilon or masked):
        limits.append(
            "A simulation keeps no ledger. Its run folder and this report also hold the sites' own "
            "models, with exact metrics, which real sites would keep to themselves."
        )
    limits.append("Nothing stops a site from poisoning the model or sending false sums.")
    if epsilon or masked:
        limits.append("The implementation has had no outside audit.")
    return limits

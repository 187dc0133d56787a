"""Which protections a run has: a list at each site, and their halves on the server."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nucfl.client.gate import Protection
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.errors import Fault, InputError
from nucfl.privacy.approval.allowance import Allowance
from nucfl.privacy.approval.record import Approvals
from nucfl.privacy.blur import Blur
from nucfl.privacy.differences import Differences
from nucfl.privacy.dp.insist import FirstReading, insist_on_noise
from nucfl.privacy.dp.ledger import Ledger
from nucfl.privacy.dp.server import NoisedAnalysis
from nucfl.privacy.dp.site import Noise
from nucfl.privacy.floors import Floors
from nucfl.privacy.rules import check_privacy
from nucfl.privacy.secagg.aggregator import SecureAggregator
from nucfl.privacy.secagg.bonawitz.messages import IdentityRoster
from nucfl.privacy.secagg.mode import masks_everything
from nucfl.privacy.secagg.site import MaskerFor, Masks
from nucfl.privacy.site_limits import SiteLimits
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.server.run import Analysis
from nucfl.strategies.algorithms import choose_algorithm


@dataclass
class SitePrivacy:
    """What a site keeps for its protections from one run to the next."""

    policy: SitePolicy
    ledger: Ledger | None = None  # a simulated site has none, since its rows are the user's own
    masker_for: MaskerFor | None = None
    approvals: Approvals | None = None
    state: Path | None = None  # the folder of a real site's runs

    def list_protections(self, config: Config) -> list[Protection]:
        """In the order in which they are applied. With the policy alone, they only disclose."""
        policy = self.policy.under(config)
        protections: list[Protection] = [Floors(policy, config)]
        if policy.min_rows > 1 and not config.privacy.epsilon:
            protections.append(Blur())
        if not policy.simulated:
            protections.append(SiteLimits(policy))
        # Leaving people out would void a private run's sensitivities.
        if not (policy.simulated or config.privacy.epsilon) and policy.min_rows > 1:
            protections.append(Differences(policy))
        # A private run's ledger counts and stores its replies.
        protections.append(
            Allowance(config, policy, None if config.privacy.epsilon else self.state)
        )
        if config.privacy.epsilon:
            protections.append(Noise(config, policy, self.ledger))
        if policy.epsilon and self.ledger:
            is_approved = bool(self.approvals and self.approvals.is_by_operator)
            protections.append(FirstReading(config, policy, self.ledger, is_approved))
        if config.privacy.secure_aggregation:
            check_peers = self.approvals.check_peers if self.approvals else None
            protections.append(Masks(config, policy, self.masker_for, check_peers))
        return protections

    def protect(self, config: Config) -> list[Protection]:
        """Refuse a run that voids a protection, or lacks one which the site insists on."""
        check_privacy(config, choose_algorithm(config.strategy))
        if self.policy.secure_aggregation and not masks_everything(config):
            raise InputError(
                "The server asks for values without masks, which this site does not send. Its run "
                "needs privacy.secure_aggregation = true.",
                public=Fault("masks-all"),
            )
        has_roster = self.policy.secure_aggregation or self.policy.simulated
        if masks_everything(config) and not has_roster:
            raise InputError(
                "The server's run masks every sum. Run nucfl identity on this site's kit, "
                "and start nucfl client with --secure-aggregation and --roster.",
                public=Fault("no-roster"),
            )
        if self.policy.epsilon:
            insist_on_noise(config)
        return self.list_protections(config)


def choose_aggregator(
    config: Config,
    folder: RunFolder,
    plain: Aggregator,
    read_roster: Callable[[], IdentityRoster] | None = None,
) -> Aggregator:
    """`plain` is the engine's own. Only real sites have a roster of identity keys to read."""
    if not config.privacy.secure_aggregation:
        return plain
    return SecureAggregator(plain, config, folder, read_roster)


def choose_analysis(config: Config) -> Analysis:
    return NoisedAnalysis() if config.privacy.epsilon else Analysis()

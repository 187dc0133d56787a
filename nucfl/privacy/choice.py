"""Which protections a run has: a list at each site, and their halves on the server."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context

from nucfl.client.gate import Protection
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.errors import Fault, InputError
from nucfl.privacy.approval.allowance import Allowance
from nucfl.privacy.approval.record import Approvals
from nucfl.privacy.dp.insist import FirstReading, insist_on_noise
from nucfl.privacy.dp.ledger import Ledger
from nucfl.privacy.dp.server import NoisedAnalysis
from nucfl.privacy.dp.site import Noise
from nucfl.privacy.floors import Floors
from nucfl.privacy.secagg.aggregator import SecureAggregator
from nucfl.privacy.secagg.bonawitz.messages import IdentityRoster
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.site import Masks, refuse_unmasked
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.server.run import Analysis

MaskerFor = Callable[[Context], Masker]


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
        protections: list[Protection] = [Floors(policy)]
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
            protections.append(Masks(config, policy, self.masker_for))
        return protections

    def protect(self, config: Config) -> list[Protection]:
        """Refuse a run that lacks a protection which the site insists on."""
        if self.policy.secure_aggregation and not config.privacy.secure_aggregation:
            raise refuse_unmasked()
        if config.privacy.secure_aggregation and not self.masker_for:
            raise InputError(
                "The server's run uses secure aggregation. Run nucfl identity on this site's kit, "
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
    return SecureAggregator(plain.transport, config, folder, read_roster and read_roster())


def choose_analysis(config: Config) -> Analysis:
    return NoisedAnalysis() if config.privacy.epsilon else Analysis()

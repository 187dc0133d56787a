"""The steps of a run that a protection may change. The defaults are those of a plain run."""

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.method import Fit
from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema
from nucfl.evaluation.thresholds import Thresholds
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import Summary
from nucfl.server.evaluation import evaluate
from nucfl.server.external import ExternalSites
from nucfl.server.federation import SiteFederation
from nucfl.server.model import ServerModel
from nucfl.server.posthoc import fit_from_sites
from nucfl.server.roster import Roster
from nucfl.server.transport import Transport


class Protection:
    min_cohort = 1  # the fewest sites that make a sum

    def __init__(self, transport: Transport, config: Config, folder: RunFolder) -> None:
        self.transport, self.config, self.folder = transport, config, folder

    # How values are added, which masks change.

    def agree_on_schema(self, roster: Roster, state: ServerState) -> Schema:
        return roster.gather()

    def make_federation(
        self, roster: Roster, model: ServerModel, state: ServerState
    ) -> SiteFederation:
        return SiteFederation(self.transport, roster, model, state)

    # What is asked for, which noise changes.

    def check(self, model: ServerModel, state: ServerState) -> None:
        """Refuse what cannot work, before anything is written."""

    def prepare(self, federation: SiteFederation) -> None:
        """The last step before the rounds begin or resume."""

    def fit_from_sites(self, federation: SiteFederation) -> Fit | None:
        """The post-hoc method, where the server has no holdout of its own."""
        return fit_from_sites(federation, self.config)

    def evaluate(
        self,
        summary: Summary,
        federation: SiteFederation,
        external: ExternalSites,
        calibrator: Calibrator,
        thresholds: Thresholds,
    ) -> tuple[str, ...]:
        return evaluate(summary, federation, external, self.config, calibrator, thresholds)

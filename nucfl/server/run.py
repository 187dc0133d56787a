"""What the steps of a run work with, and its analysis: what it asks the sites beside training."""

from collections.abc import Sequence
from dataclasses import dataclass

from nucfl.calibration.calibrator import Calibrator
from nucfl.calibration.posthoc.method import Fit
from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema
from nucfl.evaluation.thresholds import Thresholds
from nucfl.protocol.requests import InputMoments, Scaling
from nucfl.runs.checkpoint import ServerState, save_checkpoint
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import Summary
from nucfl.server.federation import SiteFederation
from nucfl.server.model import ServerModel
from nucfl.server.screening import Screening
from nucfl.tasks import Task, task_of


@dataclass(frozen=True)
class Run:
    config: Config
    folder: RunFolder
    state: ServerState
    model: ServerModel
    federation: SiteFederation
    analysis: "Analysis"
    screening: Screening

    @property
    def task(self) -> Task:
        """It follows the agreed schema, which a site that joins late with groups may change."""
        return task_of(self.federation.schema)

    def save(self) -> None:
        save_checkpoint(self.folder.checkpoint_path, self.state)


class Analysis:
    """This one asks for exact sums. Differential privacy has another, with bounded statistics."""

    is_repeatable = True  # a finished run may ask its last requests again

    def check(self, run: Run) -> None:
        """Refuse what cannot work, before anything is written."""

    def begin(self, run: Run) -> None:
        """Called at each start, once every check has passed and a checkpoint exists."""

    def scaling(self, schema: Schema) -> Scaling | None:
        return InputMoments(inputs=len(schema.moments))

    def steering(self, wanted: Sequence[type[Query]]) -> Sequence[type[Query]]:
        """What to ask in each round, for a penalty that is steered by the `wanted` queries."""
        return wanted

    def update_noise(self, config: Config, examples: int) -> float:
        """How noisy the steps of a site with so many rows are, beside other sites' steps."""
        return 1.0

    def fit_calibrator(self, run: Run, calibrated_rows: int) -> Fit:
        """From the sites' holdouts."""
        return run.task.fit_calibrator(run.federation, run.config, calibrated_rows)

    def evaluate(
        self, run: Run, summary: Summary, calibrator: Calibrator, thresholds: Thresholds
    ) -> tuple[str, ...]:
        """Fill in the summary's metrics, and return the sites whose rows they are from."""
        federation, rows = run.federation, run.model.predict_test() if run.model.test else None
        subgroups = federation.roster.subgroups
        return run.task.evaluate(
            summary, federation, run.config, calibrator, thresholds, subgroups, rows
        )

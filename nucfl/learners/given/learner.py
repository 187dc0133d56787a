"""The third learner: it takes the model as it is given, and has the sites measure it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from pydantic import BaseModel

from nucfl.config.given import GIVEN
from nucfl.core import Request, UnansweredError
from nucfl.data.findings import is_confirmed
from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing
from nucfl.learners.given.overlap import check_sizes
from nucfl.learners.given.site import RowsWithoutRisk
from nucfl.learners.given.source import source_of
from nucfl.models.given import AsGiven, Given
from nucfl.protocol.records import to_record
from nucfl.protocol.requests import Scaling
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.records import GivenResult, Summary
from nucfl.server.learner import Learner, Measure, Step
from nucfl.server.model import ServerModel
from nucfl.server.run import Analysis, Run
from nucfl.tasks import task_of


class Nothing(BaseModel):
    """The first checkpoint holds the whole model, so there is no state beside it."""


class GivenModel(Learner[Nothing]):
    name = GIVEN
    requests = (RowsWithoutRisk,)

    def prepare(self, state: ServerState) -> None:
        """A finished model's schema is the agreed one, and each site is held to it."""
        source = source_of(self.config) if self.config.model.source else None
        state.architecture = (source and self.config.model.architecture) or GIVEN
        state.given = source.given if source else Given()
        if source and not state.data_schema:
            state.data_schema = source.schema

    def initialise(self, model: ServerModel) -> None:
        module, config = model.network.module, self.config
        assert isinstance(module, AsGiven)
        if config.model.source:
            weights = source_of(config).weights
        else:
            weights = {"outcome": torch.eye(2)[self._find_outcome(model.schema)]}
        try:
            module.model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"The weights in {config.model.source} do not fit {model.name} as it is now. "
                "Restore the code that they were trained with."
            ) from error
        model.record = to_record(model.network.arrays())

    def _find_outcome(self, schema: Schema) -> int:
        if len(schema.classes) != 2:
            raise InputError(
                f"model.risk_column is the risk of one outcome, but the sites have the classes "
                f"{listing(schema.classes)}. Merge them into two with data.label_map."
            )
        positive = task_of(schema).guarantees(self.config).positive
        return 1 if positive is None else positive

    def needs(self, run: Run) -> Mapping[str, Sequence[type[Request]]]:
        if self.config.model.source:
            sizes = {name: site.examples for name, site in run.state.sites.items()}
            check_sizes(self.config, sizes)
        return {}

    def init(self) -> Nothing:
        return Nothing()

    def is_finished(self, run: Run, state: Nothing) -> bool:
        return True

    def step(self, run: Run, state: Nothing, number: int) -> Step[Nothing]:
        return Step(state)

    def export(self, run: Run, state: Nothing) -> dict[str, Any]:
        model = self.config.model
        given = GivenResult(risk_column=model.risk_column, source_hash=model.source_hash)
        # A simulation's reader has said the same of each file.
        if model.risk_column and not run.federation.aggregator.transport.is_simulated:
            with suppress(UnansweredError):  # the sites share no statistics
                given.without_risk = int(run.federation.sum(RowsWithoutRisk()).sums["left out"])
            if given.without_risk:
                run.state.note(
                    f"At least {given.without_risk:,} rows have no {model.risk_column}, and are "
                    "left out. Each site's own report has its exact number."
                )
        return {"given": given}

    def review(self, run: Run, summary: Summary, measure: Measure) -> None:
        assert summary.given
        config, sites = self.config, run.federation
        rows = run.model.predict_test() if run.model.test else None
        metrics = run.task.measure_as_given(summary, sites, config, sites.roster.subgroups, rows)
        summary.given.metrics = metrics
        names = filter(None, (*config.data.labels, config.model.risk_column))
        is_settled = any(is_confirmed(name, config.read_options()) for name in names)
        if metrics and not is_settled and (places := run.task.find_reversed(metrics)):
            raise InputError(
                f"The given model ranks the rows the wrong way round ({listing(places)}), so the "
                f"classes of {config.data.label} do not seem to mean what it takes them to. Start "
                "a new run with evaluation.positive, data.label_map or a site's data.map. If they "
                f'are right as they are, say so under [data]: confirm = ["{config.data.label}"]'
            )


class Unscaled(Analysis):
    """A finished model brings its own scaling, and a risk has none."""

    def scaling(self, schema: Schema) -> Scaling | None:
        return None

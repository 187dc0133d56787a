"""A site's half: holding its file to the given model, and the model to the approved hash."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from nucfl.calibration.query import Query
from nucfl.client.gate import Job, Protection, SiteRequest, Work
from nucfl.client.rows import SiteRows
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import (
    Answer,
    Arrays,
    Disclosure,
    Request,
    Shapes,
    Split,
    are_counts,
    published_floor,
)
from nucfl.data.dataset import NewDataset
from nucfl.data.dictionary.absent import check_lacking, held_columns
from nucfl.data.findings import Finding, raise_stops, unconfirmed
from nucfl.data.splits import people_of, pool
from nucfl.drift.stop import find_shifts
from nucfl.errors import Fault, InputError
from nucfl.evaluation.bins import EvaluationBins
from nucfl.models.given import AsGiven, hash_model
from nucfl.protocol.requests import Delivery
from nucfl.runs.model import SiteSummary


class RowsWithoutRisk(SiteRequest):
    name = "without-risk"
    wording = "how many of its rows have no risk, if that is many"
    split: ClassVar[Split] = "test"
    floored = "whole"
    most_answers = 1

    def shapes(self, classes: int) -> Shapes:
        return {"left out": ()}

    def is_possible(self, answer: Arrays) -> bool:
        return are_counts(answer["left out"])

    def answer(self, job: Job) -> Answer:
        data = job.rows().data
        # Those rows were not read, so each person there is taken to have as many as any here.
        most = np.unique_counts(people_of(data.holdout, data.test)).counts.max()
        count = data.test.without_risk
        return Answer(
            {"left out": np.array(float(count * (count >= most * published_floor(job.floor))))}
        )


class HoldToModel(Protection):
    def __init__(self, config: Config, policy: SitePolicy) -> None:
        self._config, self._policy = config, policy

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        is_unused = request is RowsWithoutRisk and not self._config.model.risk_column
        is_unused |= request.name in ("reference", EvaluationBins.name)
        if is_unused or request.split in ("train", "selection"):
            return so_far.withhold("the study does not imply it")
        return so_far

    def admit(self, rows: SiteRows) -> None:
        schema, own = rows.plan.data_schema, self._policy.read_options(self._config)
        if not (self._config.model.source and schema and schema.columns):
            return
        whole = pool([rows.held.holdout, rows.held.test])
        held = held_columns((column.name for column in whole.columns), whole.absent)
        findings: list[Finding] = [
            *check_lacking(whole.origin, dict(zip(held, held, strict=True)), schema, own),
            *rows.unnamed,
        ]
        raise_stops(unconfirmed(findings, own), whole.origin, own)
        if not schema.risk_column:  # a site of a validation may well have other risks
            new = NewDataset(**vars(replace(whole.conform(schema), findings=())))
            stops = (replace(s, code="does-not-fit") for s in find_shifts(new, schema, None, own))
            raise_stops(stops, whole.origin, own)

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        approved, plan = self._config.model.source_hash, job.instruction.plan
        is_of_model = isinstance(request, Query | Delivery)
        if self._config.model.source and is_of_model and not self._policy.simulated:
            module = job.model().network.module
            assert isinstance(module, AsGiven) and plan.given
            if hash_model(module.model.state_dict(), plan.agreed, plan.given) != approved:
                raise InputError(
                    "The server sent another model than the one whose hash the study names.",
                    public=Fault("not-implied", "model.source_hash"),
                )
        return work(job)

    def annotate(self, summary: SiteSummary, rows: SiteRows) -> None:
        if count := rows.data.test.without_risk:
            name = self._config.model.risk_column
            summary.notes.append(f"{count:,} rows have no {name}, and are left out.")

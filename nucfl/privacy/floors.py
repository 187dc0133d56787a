"""The first protection of every site: its --share policy, and its floor on people."""

from dataclasses import replace
from typing import Any

from nucfl.calibration.query import Query
from nucfl.client.gate import Job, Protection, SiteRequest, Work
from nucfl.client.rows import SiteRows
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Disclosure, Request, permits, published_floor
from nucfl.data.schema.floors import common_values
from nucfl.data.splits import people_of
from nucfl.evaluation.evaluator import Metrics
from nucfl.privacy.rules import simulated_floor
from nucfl.protocol.requests import OWN_MODEL, InputMoments
from nucfl.runs.model import SiteModel


def expected_floor(config: Config, real_sites: bool) -> int:
    """The floor at the run's sites, unless a real one's operator has set another."""
    return SitePolicy().under(config).min_rows if real_sites else simulated_floor(config)


class Floors(Protection):
    """It withholds a sum over too few people, and gives a query the floor for its cells."""

    def __init__(self, policy: SitePolicy, config: Config) -> None:
        self._policy, self._floor = policy, policy.min_rows
        # Blocks would let one row move many cells, which the noise does not allow for.
        self._cell_floor = 1 if config.privacy.epsilon else policy.min_rows
        # A simulation gives the weights of a real run, whose updates are masked.
        self._pools_updates = policy.simulated or bool(config.privacy.secure_aggregation)

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        policy, floor, people = self._policy, self._floor, rows
        if not permits(policy.share, request.share):
            return so_far.withhold(f"share = {policy.share}")
        if people == 0:
            return so_far.withhold("no rows")
        so_far = so_far.keep_details(
            lambda key, detail: (
                permits(policy.share, detail.share) and (key != OWN_MODEL or policy.simulated)
            )
        )
        if request.sent == "pooled" and not self._pools_updates:
            return so_far.withhold("it leaves only in a masked sum")
        if floor <= 1 or request.split is None or request.floored == "waived":
            return so_far
        if request.floored is None and self._cell_floor > 1:
            return so_far.withhold(f"it has no form that keeps to --min-rows {floor}")
        if people is not None and people < published_floor(floor):  # the run's history shows these
            so_far = so_far.keep_details(lambda _, detail: detail.is_public)
        if request.is_update and self._pools_updates:
            return so_far
        # So small a site's scaling sums are all empty, and without them it could not join.
        if people is not None and people < floor and request is not InputMoments:
            return so_far.withhold(f"--min-rows {floor}")
        in_cells = request.floored == "cells" and self._cell_floor > 1
        words = f"{'in cells of' if in_cells else 'over'} at least {floor} people"
        return replace(so_far, protections=(*so_far.protections, words))

    def admit(self, rows: SiteRows) -> None:
        rows.hides_rare_values &= self._cell_floor > 1  # noise covers each person in a private run

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        if isinstance(request, Query):
            # A simulation from before there were floors goes on with the sums that it began with.
            is_older = self._policy.simulated and job.rows().floor == 1
            return work(job if is_older else replace(job, floor=self._cell_floor))
        if isinstance(request, SiteRequest):
            return work(replace(job, floor=self._cell_floor, is_pooled=self._pools_updates))
        answer = work(job)
        if self._floor <= 1 or not (text := answer.details.get(OWN_MODEL)):
            return answer
        own = SiteModel.model_validate_json(str(text))
        _publish(own, job.rows(), published_floor(self._floor))
        return replace(answer, details={OWN_MODEL: own.model_dump_json()})


def _publish(own: SiteModel, rows: SiteRows, floor: int) -> None:
    """A simulated site's own model goes into the run's folder. It predicts as it was fitted, and
    keeps no curve, and no figure about fewer than `floor` people."""
    summary, people, test = own.summary, rows.people, rows.splits["test"]
    own.hide_counts(floor)
    summary.rows = {name: count for name, count in summary.rows.items() if count >= floor}
    summary.class_mix, summary.notes = [], []
    if (people["test"] or people["calibration"] + people["conformal"]) < floor:
        summary.withhold_metrics()
    if people["train"] < floor:
        summary.alone = None
    has_outcomes = len(common_values(test.y, people_of(test), floor)) == len(summary.classes)
    summary.federation = _keep_totals(summary.federation, with_risks=False)
    summary.own = _keep_totals(summary.own, with_risks=has_outcomes)


def _keep_totals(metrics: Metrics | None, with_risks: bool) -> Metrics | None:
    if metrics is None:
        return None
    totals = Metrics(raw={k: own for k, own in metrics.raw.items() if isinstance(own, int | float)})
    if metrics.clinical and with_risks:
        parts: dict[str, Any] = {
            "curve": [],
            "thresholds": [],
            "at_threshold": None,
            "subgroups": {},
        }
        totals.clinical = metrics.clinical.model_copy(update=parts)
    return totals

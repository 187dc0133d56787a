"""The guard on differences: no two studies at a site may differ by only a few people.

Their sums, or their models, could be subtracted to give those people's values.
"""

import hmac
import logging
from dataclasses import replace

import numpy as np

from nucfl.client.gate import Job, Protection, Work
from nucfl.client.rows import SiteRows, check_people
from nucfl.config.given import TRAINING_ROWS
from nucfl.config.policy import SitePolicy
from nucfl.core import Answer, Request
from nucfl.data.findings import is_confirmed, trained_on_error
from nucfl.data.people.copies import count_known
from nucfl.data.splits import SiteData
from nucfl.errors import InputError
from nucfl.privacy.differences.comparison import choose_rows
from nucfl.privacy.differences.record import Record
from nucfl.privacy.differences.study import TEST, Mask, Study
from nucfl.protocol.messages import Plan
from nucfl.protocol.requests import Describe
from nucfl.runs.model import SiteSummary

SMALLEST_DIFFERENCE = 10

log = logging.getLogger("nucfl")


class Differences(Protection):
    """For a real site that has a floor, in a run without noise."""

    def __init__(self, policy: SitePolicy) -> None:
        self._policy = policy
        self._floor, self._least = policy.min_rows, max(SMALLEST_DIFFERENCE, policy.min_rows)
        self._key, self._left_out = b"", ""
        self._run: tuple[str, ...] = ()  # its name, and its rows before any were left out

    def divide(self, data: SiteData, plan: Plan) -> SiteData:
        splits, self._left_out = (data.train, data.holdout, data.test), ""
        with Record.open() as record:
            self._key, study = record.key, Study(data, plan, record.key)
            self._run = run = (plan.experiment, *(rows.fingerprint() for rows in splits))
            self._check_unseen(study, record, plan)
            # A resume may name other subgroups, which makes it another study of the test rows.
            subgroups = plan.config.evaluation.subgroups
            if (kept := record.find_run(run, subgroups)) is None:
                first = record.find_run(run)
                kept = np.ones(len(study.people), bool) if first is None else first
                # A run from before there were floors has sent its sums already.
                if plan.data_schema is None or plan.data_schema.min_rows:
                    kept = choose_rows(study, record.studies, self._least, self._floor, first)
                if not kept.all():
                    self._check_enough(study, kept)
                record.add_run(run, subgroups, study.store(kept))
        if kept.all():
            return data
        self._left_out = self._explain(study, kept)
        log.warning("This site %s.", self._left_out)
        return study.keep(kept)

    def admit(self, rows: SiteRows) -> None:
        """Without a key, a server that knew all rows but one could test its guesses at that one."""
        rows.is_guarded = True
        if rows.floor > 1:
            rows.digest = hmac.new(self._key, "".join(self._run).encode(), "sha256").hexdigest()

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        answer = work(job)
        if isinstance(request, Describe) and self._left_out:
            return replace(answer, remark=f"it {self._left_out}")
        return answer

    def annotate(self, summary: SiteSummary, rows: SiteRows) -> None:
        if len(rows.data.train):
            with Record.open() as record:
                record.add_model(self._run, rows.plan.agreed)
        if self._left_out:
            summary.notes.append(f"This site {self._left_out}.")

    def _check_unseen(self, study: Study, record: Record, plan: Plan) -> None:
        """The record also shows whether a given model was fitted to this site's rows."""
        is_settled = is_confirmed(TRAINING_ROWS, self._policy.read_options(plan.config))
        if is_settled or not (plan.config.model.source and plan.data_schema):
            return
        for earlier in record.studies_of(plan.data_schema):
            for view, keys in zip(earlier.facts.views, earlier.keys, strict=True):
                own = study.keys(view)
                if own is not None and (count := count_known(own, keys[earlier.parts < TEST])):
                    raise trained_on_error(
                        f"{count:,} of this site's {len(own):,} rows were in the study that fitted "
                        "the given model."
                    )

    def _explain(self, study: Study, kept: Mask) -> str:
        return (
            f"leaves out {len(np.unique(study.people[~kept]))} people, so that this study differs "
            f"from each of its earlier ones by nobody or by at least {self._least}"
        )

    def _check_enough(self, study: Study, kept: Mask) -> None:
        try:
            check_people(study.keep(kept), len(np.unique(study.people)), self._floor)
        except InputError as error:
            message = f"This site {self._explain(study, kept)}. {error}"
            raise InputError(message, public=error.public) from error

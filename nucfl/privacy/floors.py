"""The first protection of every site: its --share policy, and its floor on rows."""

from dataclasses import replace

from nucfl.client.gate import Job, Protection, Work
from nucfl.config.policy import SitePolicy
from nucfl.core import Answer, Disclosure, Request, permits
from nucfl.protocol.requests import OWN_MODEL


class Floors(Protection):
    def __init__(self, policy: SitePolicy) -> None:
        self._policy = policy

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        policy = self._policy
        if not permits(policy.share, request.share):
            return so_far.withhold(f"share = {policy.share}")
        if rows is not None and rows < max(1, policy.min_rows):
            return so_far.withhold(f"--min-rows {policy.min_rows}" if rows else "no rows")
        return so_far.keep_details(
            lambda key, detail: (
                permits(policy.share, detail.share) and (key != OWN_MODEL or policy.simulated)
            )
        )

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        answer, least = work(job), self._policy.min_rows
        if not answer.sums:
            return answer
        sums = request.suppress(answer.sums, least)
        return replace(answer, sums=sums) if sums else Answer(withheld=f"--min-rows {least}")

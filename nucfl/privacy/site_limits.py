"""The limits that a real site applies as it answers, since no config shows them."""

from nucfl.client.gate import Job, Protection, Work
from nucfl.core import Answer, Disclosure, Request
from nucfl.errors import DivergedError
from nucfl.privacy.limits import HIGHEST_LOSS, check_forgetting
from nucfl.protocol.messages import Assignment
from nucfl.protocol.requests import LOSS, ROWS_HASH, LocalTraining


class SiteLimits(Protection):
    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        """The sites share no secret, so a hash that they could compare would test a guess too."""
        return so_far.keep_details(lambda key, _: key != ROWS_HASH)

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        if not isinstance(request, LocalTraining):
            return work(job)
        rows = job.rows()
        size, mean_size = rows.sizes["train"], Assignment.read(job.message).mean_examples
        check_forgetting(rows.plan.config, job.model().algorithm, size / (mean_size or size))
        answer = work(job)
        # A private run measures no loss, and its noise covers any step.
        if not (loss := float(answer.details.get(LOSS, 0.0))) <= HIGHEST_LOSS:
            raise DivergedError(
                f"training diverged, with a mean loss of {loss:.3g}. Such an update can show "
                "single rows, so it stays at the site"
            )
        return answer

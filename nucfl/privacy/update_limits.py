"""The limits on an update that show only at the site: by its size, and as it trains."""

from nucfl.client.gate import Job, Protection, Work
from nucfl.core import Answer, Request
from nucfl.errors import DivergedError
from nucfl.privacy.limits import HIGHEST_LOSS, check_forgetting
from nucfl.protocol.messages import Assignment
from nucfl.protocol.requests import LOSS, LocalTraining


class UpdateLimits(Protection):
    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        if not isinstance(request, LocalTraining):
            return work(job)
        rows = job.rows()
        relative_size = (size := rows.sizes["train"]) / (
            Assignment.read(job.message).mean_examples or size
        )
        check_forgetting(rows.plan.config, job.model().algorithm, relative_size)
        answer = work(job)
        # A private run measures no loss, and its noise covers any step.
        if not (loss := float(answer.details.get(LOSS, 0.0))) <= HIGHEST_LOSS:
            raise DivergedError(
                f"training diverged, with a mean loss of {loss:.3g}. Such an update can show "
                "single rows, so it stays at the site"
            )
        return answer

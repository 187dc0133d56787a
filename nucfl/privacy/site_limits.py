"""The limits that a real site applies as it answers, since no config shows them."""

from nucfl.client.gate import Job, Protection, Work
from nucfl.client.rows import SiteRows
from nucfl.core import Answer, Disclosure, Request
from nucfl.data.schema.floors import FEWEST_HOLDERS
from nucfl.errors import DivergedError, Fault, InputError, listing
from nucfl.privacy.limits import HIGHEST_LOSS, check_forgetting
from nucfl.protocol.messages import Assignment
from nucfl.protocol.requests import LOSS, ROWS_HASH, LocalTraining


class SiteLimits(Protection):
    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        """The sites share no secret, so a hash that they could compare would test a guess too."""
        return so_far.keep_details(lambda key, _: key != ROWS_HASH)

    def admit(self, rows: SiteRows) -> None:
        config = rows.plan.config
        if config.privacy.epsilon or rows.floor <= 1:
            return
        if clipped := rows.data.train.clipped:
            raise InputError(
                f"data.bounds leaves under a tenth of this site's values of {listing(clipped)} "
                "between its two ends, which would single those people out. Widen them.",
                public=Fault("past-limit", "data.bounds"),
            )
        # Among many sites a rare class trains with its inputs, so only a sum over all hides it.
        if rows.is_among_few or (
            config.privacy.secure_aggregation and config.strategy.fraction == 1
        ):
            return
        if rare := [rows.data.train.classes[k] for k in rows.find_rare_classes()]:
            raise InputError(
                f"Fewer than {FEWEST_HOLDERS} people here train on the class {listing(rare)}, and "
                "an update would show their rows unless it is masked in a sum over all sites. Ask "
                "the coordinator to keep privacy.secure_aggregation on and strategy.fraction at 1.",
                public=Fault("needs-all-sites"),
            )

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

"""The limits that a real site applies as it answers, since no config shows them."""

from nucfl.client.gate import Job, Protection, Work
from nucfl.client.rows import SiteRows
from nucfl.core import Answer, Disclosure, Request
from nucfl.data.schema.floors import count_holders
from nucfl.data.splits import people_of
from nucfl.errors import DivergedError, Fault, InputError, listing
from nucfl.privacy.limits import HIGHEST_LOSS, check_forgetting
from nucfl.privacy.secagg.bonawitz.messages import PAIR
from nucfl.privacy.secagg.mode import adds_several_sums
from nucfl.protocol.messages import Assignment
from nucfl.protocol.requests import LOSS, ROWS_HASH, LocalTraining
from nucfl.strategies.algorithms import choose_algorithm

SMALLEST_CLASS = 3


class SiteLimits(Protection):
    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        """The sites share no secret, so a hash that they could compare would test a guess too."""
        return so_far.keep_details(lambda key, _: key != ROWS_HASH)

    def admit(self, rows: SiteRows) -> None:
        """An update's weights for a class are the sum of that class's rows, near enough.

        Some site holds each class for enough people, so one masked sum over all sites is safe.
        """
        plan, config, train = rows.plan, rows.plan.config, rows.data.train
        classes, holders = count_holders(train.y, people_of(train))
        is_rare = (holders < min(rows.floor, SMALLEST_CLASS)) & (not config.privacy.epsilon)
        self._rare = [train.classes[k] for k in classes[is_rare]]
        self._sites = sum(not config.evaluation.is_external(name) for name in plan.sites)
        # Two sums can be solved for one of two sites, and data.limit can make the others as one.
        is_solvable = adds_several_sums(choose_algorithm(config.strategy)) and (
            self._sites <= PAIR or config.data.limit
        )
        if is_solvable or not config.privacy.secure_aggregation or config.strategy.fraction < 1:
            self._refuse_rare(
                "Ask the coordinator to keep privacy.secure_aggregation on and strategy.fraction "
                "at 1, and with two sites or data.limit to choose fedavg or fedprox."
            )

    def _refuse_rare(self, advice: str) -> None:
        if self._rare:
            raise InputError(
                f"Fewer than {SMALLEST_CLASS} people here train on the class "
                f"{listing(self._rare)}, and an update would show their rows unless it is masked "
                f"in one sum over all sites. {advice}",
                public=Fault("needs-all-sites"),
            )

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        if not isinstance(request, LocalTraining):
            return work(job)
        rows = job.rows()
        if job.cohort < self._sites:
            self._refuse_rare("It trains again once the others are all back.")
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

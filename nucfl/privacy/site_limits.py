"""The limits that a real site applies as it answers, since no config shows them."""

from dataclasses import dataclass

from flwr.app import ConfigRecord

from nucfl.calibration.penalties import HIGHEST, LOWEST
from nucfl.client.gate import Job, Protection, Work
from nucfl.client.rows import FEWEST_TRAINING_PEOPLE, SiteRows, count_round_people
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Request
from nucfl.data.dataset import Dataset
from nucfl.data.schema.floors import FEWEST_HOLDERS, FEWEST_PUBLISHED, find_rare_classes
from nucfl.data.splits import people_of
from nucfl.errors import DivergedError, Fault, InputError, listing
from nucfl.privacy.limits import HIGHEST_LOSS, check_forgetting
from nucfl.protocol.messages import SMALLEST_SUM, Plan
from nucfl.protocol.records import PENALTY, records_of
from nucfl.protocol.requests import LOSS, LocalTraining


def check_rows(train: Dataset, plan: Plan, floor: int) -> None:
    """The operator is shown these refusals before approving, since the server learns from each."""
    config = plan.config
    if config.privacy.epsilon or floor <= 1:
        return
    if clipped := [name for name, people in train.clipped.items() if people >= floor]:
        raise InputError(
            f"data.bounds leaves under {FEWEST_PUBLISHED} of this site's people between the two "
            f"ends of {listing(clipped)}, which would single them out. Widen them.",
            public=Fault("past-limit", "data.bounds"),
        )
    # Among many sites a rare class trains with its inputs, so only a sum over many hides it.
    is_hidden = config.privacy.secure_aggregation and config.strategy.fraction == 1
    if plan.has_few_sites or (is_hidden and not plan.has_small_sums):
        return
    if rare := [train.classes[k] for k in find_rare_classes(train.y, people_of(train), floor)]:
        raise InputError(
            f"Fewer than {FEWEST_HOLDERS} people here train on the class {listing(rare)}, and "
            "an update would show their rows unless it is masked in a sum over many sites. Ask "
            "the coordinator to keep privacy.secure_aggregation on, strategy.fraction at 1 and "
            f"any strategy.min_clients at {SMALLEST_SUM} or more.",
            public=Fault("needs-all-sites"),
        )


def check_most_steps(train: Dataset, config: Config, policy: SitePolicy) -> None:
    if config.privacy.epsilon or policy.min_rows <= 1 or not config.most_rounds:
        return
    held, needed = train.count_people(), max(policy.min_rows, FEWEST_TRAINING_PEOPLE)
    people = count_round_people(len(train), held, config, policy.max_steps)
    if people < min(needed, held):
        raise InputError(
            f"With --max-steps {policy.max_steps} and this study's training.batch_size, an "
            f"update would be about {people} people, and could give their rows away. Raise "
            f"--max-steps until it is about {needed}.",
            public=Fault("past-limit", "training.batch_size"),
        )


def _check_penalty(job: Job) -> None:
    """It comes with each message, for the strategy's sake. Only its factor may change."""
    if record := records_of(job.message.content, ConfigRecord).get(PENALTY):
        sent, approved = dict(record), job.instruction.plan.config.calibration
        factor = sent.pop("factor", 1.0)
        if sent != approved.model_dump() or not (
            isinstance(factor, float) and LOWEST <= factor <= HIGHEST
        ):
            raise InputError(
                "The server asks for another penalty than the approved study's [calibration].",
                public=Fault("not-implied"),
            )


@dataclass(frozen=True)
class SiteLimits(Protection):
    policy: SitePolicy

    def admit(self, rows: SiteRows) -> None:
        check_rows(rows.data.train, rows.plan, rows.floor)
        check_most_steps(rows.data.train, rows.plan.config, self.policy)

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        if not isinstance(request, LocalTraining):
            return work(job)
        _check_penalty(job)
        rows = job.rows()
        size, mean_size = rows.sizes["train"], job.assignment().mean_examples
        check_forgetting(rows.plan.config, job.model().algorithm, size / (mean_size or size))
        answer = work(job)
        # A private run measures no loss, and its noise covers any step.
        if not (loss := float(answer.details.get(LOSS, 0.0))) <= HIGHEST_LOSS:
            raise DivergedError(
                f"training diverged, with a mean loss of {loss:.3g}. Such an update can show "
                "single rows, so it stays at the site"
            )
        return answer

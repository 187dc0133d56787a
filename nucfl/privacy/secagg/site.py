"""A site's last protection: its updates, or all of its sums, leave only under masks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from flwr.app import Context

from nucfl.agreement.reference import MARK
from nucfl.client.gate import Job, Protection, Work
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Detail, Disclosure, Request
from nucfl.errors import Fault, InputError
from nucfl.privacy.secagg import wire
from nucfl.privacy.secagg.addends import addends_of
from nucfl.privacy.secagg.bonawitz import messages
from nucfl.privacy.secagg.bonawitz.site import Input, Masker
from nucfl.privacy.secagg.bonawitz.store import Subject
from nucfl.privacy.secagg.bonawitz.values import REASONS, RefusedError, Value
from nucfl.privacy.secagg.mode import is_masked, masks_everything
from nucfl.privacy.secagg.state import STATE, check_state
from nucfl.protocol.messages import SMALLEST_SUM, Plan
from nucfl.protocol.records import KEEPS_STATE, UPDATE_NORM
from nucfl.protocol.requests import BETA, IDENTITY, Describe, LocalTraining
from nucfl.strategies.algorithms import choose_algorithm

MaskerFor = Callable[[Context], Masker]
CheckPeers = Callable[[Mapping[str, bytes]], None]  # it raises while a changed key is unapproved

_REQUEST_HASH = "nucfl-masks"
# What is added where only updates are masked, since the server can no longer find it elsewhere.
_ADDED: dict[type[Request], dict[str, Detail]] = {
    Describe: {IDENTITY: Detail("its public identity key", is_public=True)},
    LocalTraining: {UPDATE_NORM: Detail("the update's norm")},
}


class _WithheldError(Exception):
    """An earlier protection withheld the answer. That answer is the argument."""


class Masks(Protection):
    requests = (wire.MaskingStep,)

    def __init__(
        self,
        config: Config,
        policy: SitePolicy,
        masker_for: MaskerFor | None,
        check_peers: CheckPeers | None = None,
    ) -> None:
        self._config, self._policy, self._masks_all = config, policy, masks_everything(config)
        self._masker_for, self._check_peers = masker_for, check_peers

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        if is_masked(self._config, request):
            if request.sent == "alone":
                return so_far.withhold("every sum is masked")
            so_far = replace(so_far, protections=(*so_far.protections, "masked"))
            # Zeros would count towards the threshold, and hide nobody else's values.
            so_far = so_far.withhold("no rows") if rows == 0 else so_far
        if not self._masks_all:
            details = {**so_far.details, **_ADDED.get(request, {})}
            if BETA not in details:  # the floors withhold a small site's own figures
                details.pop(UPDATE_NORM, None)
            return replace(so_far, details=details, details_skip=("masked",) * request.is_update)
        if request.split is None:
            return so_far.keep_details(lambda key, _: key != MARK)
        # These two are added under the masks. Any other detail would be one site's own.
        return so_far.keep_details(lambda key, _: key in (BETA, KEEPS_STATE))

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        if isinstance(request, Describe) and not self._masks_all:
            answer, key = work(job), self._masker(job).identity.public.hex()
            return replace(answer, details={**answer.details, IDENTITY: key})
        if not (is_masked(self._config, type(request)) or isinstance(request, wire.MaskingStep)):
            return work(job)
        if not job.instruction.step:
            raise InputError(
                f"The server asks for {request.wording} without the masks that its study names.",
                public=Fault("needs-masks"),
            )
        step = wire.StepRequests.model_validate_json(job.instruction.step)
        if request.split is None:
            return _answer_step(step, self._masker(job))
        if request.name not in step.by_sum:
            return Answer(withheld="it is not in that masked sum")
        try:
            return self._mask(request, step, job, work)
        except RefusedError as error:
            return Answer(withheld=REASONS[error.reason], refusal=error.reason)
        except _WithheldError as error:
            withheld: Answer = error.args[0]
            return withheld

    def _mask(self, request: Request, step: wire.StepRequests, job: Job, work: Work) -> Answer:
        """Nothing is computed until the request is known to be the one that the cohort signed."""
        config, masker = self._config, self._masker(job)
        if _REQUEST_HASH not in job.memo:
            job.memo[_REQUEST_HASH] = wire.hash_request(job.message, step.states)
        received: bytes = job.memo[_REQUEST_HASH]
        asked = messages.MaskRequest.model_validate_json(step.by_sum[request.name])
        if asked.slot != wire.name_slot(job.instruction, request.name, received):
            raise RefusedError("other-request")
        subject = None
        if rows := wire.name_rows(request, job.message):
            subject = Subject(name=rows, has_one_cohort=True)
        elif isinstance(request, LocalTraining):
            subject = STATE if choose_algorithm(config.strategy).keeps_site_state else None

        def compute() -> Input:
            if isinstance(request, LocalTraining):
                check_state(masker, asked, job.message, step.states)
            if (answer := work(job)).withheld:
                raise _WithheldError(answer)
            own = addends_of(request, config).encode(answer, job)
            return replace(own, details={}) if self._masks_all else own

        vector, details = masker.mask(asked, received, compute, subject)
        return Answer(records={wire.MASKED + request.name: {wire.VECTOR: vector}}, details=details)

    def _masker(self, job: Job) -> Masker:
        """Where only updates are masked, the study stands in for a roster that was compared."""
        assert self._masker_for is not None
        masker = self._masker_for(job.context)
        if self._masks_all:
            return masker  # it accepts only the roster that it pinned
        plan = job.instruction.plan
        return replace(
            masker,
            pinned=None,
            min_cohort=max(self._config.strategy.min_clients or 0, self._smallest_sum(plan)),
            check_roster=partial(self._check_roster, plan, masker.identity.name),
        )

    def _smallest_sum(self, plan: Plan) -> int:
        """Among many listed sites, what is rare here trains as it is, and the sum must hide it."""
        config, policy = self._config, self._policy
        is_floored = policy.min_rows > 1 and not (policy.simulated or config.privacy.epsilon)
        counts_on_many = config.most_rounds and not (plan.has_few_sites or plan.has_small_sums)
        return SMALLEST_SUM if is_floored and counts_on_many else messages.PAIR

    def _check_roster(self, plan: Plan, own: str, roster: messages.IdentityRoster) -> None:
        if self._policy.simulated:  # its plan lists no sites
            return
        if any(n not in plan.sites or self._config.evaluation.is_external(n) for n in roster.keys):
            raise RefusedError("stranger")
        if self._check_peers:
            self._check_peers({name: key for name, key in roster.keys.items() if name != own})


def _answer_step(requests: wire.StepRequests, masker: Masker) -> Answer:
    values, refusals = {}, {}
    for name, request in requests.by_sum.items():
        try:
            values[name] = _take_step(masker, requests.step, request).model_dump_json()
        except RefusedError as error:
            own = masker.min_cohort if error.reason == "small-cohort" else None
            refusals[name] = wire.Refusal(reason=error.reason, min_cohort=own)
    remarks = [f"step {requests.step} for {', '.join(values)}"] if values else []
    remarks += [f"it leaves {name}, because {REASONS[r.reason]}" for name, r in refusals.items()]
    text = wire.StepReplies(values=values, refusals=refusals).model_dump_json()
    return Answer(text=text, remark="; ".join(remarks))


def _take_step(masker: Masker, step: wire.StepName, request: str) -> Value:
    match step:
        case "advertise":
            return masker.advertise(messages.AdvertiseRequest.model_validate_json(request))
        case "share":
            return masker.share(messages.ShareRequest.model_validate_json(request))
        case "confirm":
            return masker.confirm(messages.ConfirmRequest.model_validate_json(request))
        case "unmask":
            return masker.unmask(messages.UnmaskRequest.model_validate_json(request))
    raise RefusedError("out-of-order")

"""A site's last protection: every sum leaves under masks, and nothing leaves beside it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from flwr.app import ConfigRecord, Context

from nucfl.client.gate import Job, Protection, Work
from nucfl.client.rows import SiteRows
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Disclosure, Request
from nucfl.data.checks.comparison import compare_columns
from nucfl.data.schema.features import Moments
from nucfl.data.schema.schema import align_moments
from nucfl.errors import Fault, InputError
from nucfl.privacy.secagg import wire
from nucfl.privacy.secagg.addends import addends_of
from nucfl.privacy.secagg.bonawitz import messages
from nucfl.privacy.secagg.bonawitz.encoding import Arrays, Vector
from nucfl.privacy.secagg.bonawitz.messages import Identity, IdentityRoster, Slot
from nucfl.privacy.secagg.bonawitz.site import Masker, SlotState
from nucfl.privacy.secagg.bonawitz.values import REASONS, RefusedError, Value
from nucfl.protocol.records import KEEPS_STATE
from nucfl.protocol.requests import BETA, ROWS_HASH
from nucfl.runs.model import SiteSummary

_RECORD = "nucfl-masks"

log = logging.getLogger("nucfl")


class _WithheldError(Exception):
    """An earlier protection withheld the answer. That answer is the argument."""


class Masks(Protection):
    requests = (wire.MaskingStep,)

    def __init__(
        self, config: Config, policy: SitePolicy, masker_for: Callable[[Context], Masker] | None
    ) -> None:
        self._config, self._policy, self._masker_for = config, policy, masker_for
        self._warnings: list[str] = []  # for the site's operator alone
        self._compared: str | None = None  # the last run whose total was compared with this site

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        if request.split is None:
            return so_far.keep_details(lambda key, _: key != ROWS_HASH)
        masked = replace(so_far, protections=(*so_far.protections, "masked"))
        # These two are added under the masks. Any other detail would be one site's own.
        return masked.keep_details(lambda key, _: key in (BETA, KEEPS_STATE))

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        assert self._masker_for is not None
        if request.split is None and not isinstance(request, wire.MaskingStep):
            return work(job)
        if not job.instruction.step:
            raise refuse_unmasked()
        step = wire.StepRequests.model_validate_json(job.instruction.step)
        if request.split is None:
            return _answer_step(step, self._masker_for(job.context))
        if not (text := step.by_sum.get(request.name)):
            return Answer(withheld="it is not in that masked sum")

        def compute() -> tuple[Arrays, Mapping[str, float]]:
            if (answer := work(job)).withheld:
                raise _WithheldError(answer)
            return addends_of(request).encode(answer, job)

        # Nothing is computed until the request is known to be the one that the cohort signed.
        received = job.memo[_RECORD] = job.memo.get(_RECORD) or wire.hash_request(job.message)
        asked = messages.MaskRequest.model_validate_json(text)
        try:
            if asked.slot != wire.name_slot(job.instruction, request.name, received):
                raise RefusedError("other-request")
            vector = self._masker_for(job.context).mask(asked, received, compute)
        except RefusedError as error:
            return Answer(withheld=REASONS[error.reason], refusal=error.reason)
        except _WithheldError as error:
            withheld: Answer = error.args[0]
            return withheld
        return Answer(records={wire.MASKED + request.name: {wire.VECTOR: vector}})

    def admit(self, rows: SiteRows) -> None:
        """The server cannot compare the sites' columns, so each compares its own with the total."""
        total, run = rows.plan.data_schema, rows.plan.experiment
        # A noised total would mislead.
        if not total or not any(m.count for m in total.moments) or self._config.privacy.epsilon:
            return
        if self._compared == run:
            return
        own = rows.schema()
        pairs = zip(total.moments, align_moments(total, own, len(total.moments)), strict=True)
        rest = total.model_copy(update={"moments": [_subtract(*pair) for pair in pairs]})
        found = compare_columns(total, {rows.name: own, "the other sites": rest})
        self._warnings, self._compared = [str(finding) for finding in found], run
        for warning in self._warnings:
            log.warning("%s", warning)

    def annotate(self, summary: SiteSummary, rows: SiteRows) -> None:
        summary.notes[:0] = self._warnings


def refuse_unmasked() -> InputError:
    return InputError(
        "The server asks for values without masks, which this site does not send. Its run needs "
        "privacy.secure_aggregation = true.",
        public=Fault("needs-masks"),
    )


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


def _subtract(total: Moments, part: Moments) -> Moments:
    """The total itself if it cannot hold the part, as when the site joined late."""
    if (count := total.count - part.count) <= 0:
        return total
    mean = total.mean + (total.mean - part.mean) * part.count / count
    between = (mean - part.mean) ** 2 * count * part.count / total.count
    if (squares := total.squares - part.squares - between) < -1e-9 * total.squares:
        return total
    # Where the others' values are all alike, only rounding is left.
    squares = squares if squares > 1e-9 * total.squares else 0.0
    mean = mean if abs(mean) > 1e-9 * abs(part.mean) else 0.0
    return total.model_copy(update={"count": count, "mean": mean, "squares": squares})


@dataclass(frozen=True)
class ContextSlots:
    """A simulated site's slots of one round. Its replies are never lost, so no vector is kept."""

    context: Context

    def load(self, slot: Slot) -> SlotState | None:
        stored = self._record().get(f"{slot.round} {slot.question}")
        return SlotState.from_bytes(stored) if isinstance(stored, bytes) else None

    def save(self, state: SlotState) -> None:
        slot = state.context.slot
        kept = {k: v for k, v in self._record().items() if k.startswith(f"{slot.round} ")}
        kept[f"{slot.round} {slot.question}"] = state.to_bytes()
        self.context.state[_RECORD] = ConfigRecord(kept)

    def save_vector(self, slot: Slot, masked: Vector) -> None:
        return

    def load_vector(self, slot: Slot) -> Vector:
        raise RefusedError("out-of-order")

    def _record(self) -> ConfigRecord:
        record = self.context.state.get(_RECORD)
        return record if isinstance(record, ConfigRecord) else ConfigRecord()


def simulated_masker(name: str, names: tuple[str, ...], context: Context) -> Masker:
    return Masker(Identity.simulate(name), _fingerprint(names), ContextSlots(context))


@lru_cache(maxsize=1)
def _fingerprint(names: tuple[str, ...]) -> str:
    return IdentityRoster.simulate(names).fingerprint

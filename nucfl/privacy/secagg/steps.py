"""One step of the protocol, for several sums at once, as one exchange with the sites."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

from flwr.app import ArrayRecord, Message, RecordDict

from nucfl.privacy.secagg import wire
from nucfl.privacy.secagg.addends import Addends
from nucfl.privacy.secagg.bonawitz import messages
from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.messages import Slot
from nucfl.privacy.secagg.bonawitz.server import Collector, TooFewError, Unmasker
from nucfl.privacy.secagg.bonawitz.values import REASONS, RefusedError, Value
from nucfl.privacy.secagg.wire import MaskingStep, StepRequests
from nucfl.protocol.answers import Sum, read_answer
from nucfl.protocol.faults import NO_REPLY, SHARES_LOST, Failure, failure_of
from nucfl.protocol.messages import ASK, ENVELOPE, Assignment, Instruction, encode_requests
from nucfl.protocol.records import ALGORITHM, METRICS, from_record, records_of
from nucfl.protocol.requests import LocalTraining
from nucfl.server.transport import Transport
from nucfl.strategies.updates import UpdateSum

# The refusals that the server acts on, as the faults that they amount to.
_FAULTS = {
    "other-roster": "no-roster",
    "not-on-roster": "no-roster",
    "other-state": "state-lost",
    "out-of-order": SHARES_LOST,
}


@dataclass
class MaskedSum:
    """How far the protocol has come with one sum."""

    total: Sum
    addends: Addends
    slot: Slot
    rows: str | None  # its model and split, if their sums share one cohort
    cohort: tuple[str, ...] | None  # that cohort, once one of them has been stored
    half: Collector | Unmasker | None = None  # None once it cannot go on
    masked: Vector | None = None  # set once the cohort can no longer change
    absent: set[str] = field(default_factory=set)  # the failures that were silence
    beside: dict[str, RecordDict] = field(default_factory=dict)  # what came without masks, by site
    widening: int = 0
    too_large: set[str] = field(default_factory=set)  # the sites whose values the rings cannot hold

    @property
    def name(self) -> str:
        return self.total.request.name

    def is_enough(self, sites: Collection[str]) -> bool:
        """Whether the attempt can go on with these sites."""
        if self.half is None or len(sites) < self.half.context.threshold:
            return False
        return set(self.cohort or ()) <= set(sites)


class Steps:
    """The exchanges that go with one set of ordinary messages, `work`."""

    def __init__(
        self,
        transport: Transport,
        work: Mapping[str, Message],
        first: Sum,
        min_cohorts: dict[str, int],
        has_details: bool,
    ) -> None:
        self._transport, self._work, self._has_details = transport, work, has_details
        self._min_cohorts = min_cohorts  # it gains the sites that ask for a larger one
        self._nodes = {name: node for node, name in transport.names.items()}
        states = first.states if isinstance(first, UpdateSum) else {}
        self._states = {site: token for site, token in states.items() if token}
        self.message = next(iter(work.values()))
        self.request = wire.hash_request(self.message, self._states)
        self.instruction = asked = Instruction.read(self.message)
        self.state_name = wire.name_state(asked.round, self.request)
        # These steps read no rows, and a schema can be large.
        plan = asked.plan.model_copy(update={"data_schema": None}).model_dump_json()
        self._bare = Instruction(plan, asked.round, encode_requests([MaskingStep()]))

    def take(self, step: wire.StepName, sums: Collection[MaskedSum], quorum: int) -> None:
        requests: dict[str, dict[str, str]] = {}
        for one in sums:
            try:
                for name, request in _requests(step, one.half).items():
                    requests.setdefault(name, {})[one.name] = request.model_dump_json()
            except TooFewError:
                one.half = None
        # A site may have left the run since it joined a sum that is now resumed.
        names = [n for n in (self._work if step == "mask" else self._nodes) if n in requests]
        asked = [self._address(n, StepRequests(step=step, by_sum=requests[n])) for n in names]
        with closing(self._transport.exchange(asked, quorum)) as replies:
            for reply in replies:
                name = self._transport.names[reply.metadata.src_node_id]
                for one in (one for one in sums if one.name in requests[name]):
                    self._read(step, one, name, reply)

    def _address(self, name: str, asked: wire.StepRequests) -> Message:
        if asked.step != "mask":
            envelope = replace(self._bare, step=asked.model_dump_json()).to_record()
            return Message(RecordDict({ENVELOPE: envelope}), self._nodes[name], ASK)
        work, step = self._work[name], asked.model_copy(update={"states": self._states})
        envelope = replace(Instruction.read(work), step=step.model_dump_json()).to_record()
        content, sent = RecordDict({**work.content, ENVELOPE: envelope}), work.metadata
        if ALGORITHM in content:
            assignment = Assignment.read(work).model_copy(update={"attempt": self.state_name})
            content[ALGORITHM] = assignment.to_record()
        return Message(content, sent.dst_node_id, sent.message_type, group_id=sent.group_id)

    def _read(self, step: wire.StepName, one: MaskedSum, name: str, reply: Message) -> None:
        failures = one.total.failures
        try:
            if step == "mask":
                self._read_vector(one, name, reply)
                return
            replies = wire.StepReplies.model_validate_json(
                read_answer(reply, wire.MaskingStep.name).text
            )
            if refusal := replies.refusals.get(one.name):
                self._note_refusal(step, one, name, refusal)
            else:
                _add_reply(step, one.half, name, replies.values[one.name])
        except RefusedError as error:
            failures[name] = Failure(f"its reply is unusable: {error}")
        except (KeyError, ValueError) as error:
            failures[name] = Failure("its reply is malformed")
            if reply.has_error() and isinstance(error, ValueError):
                failures[name] = failure_of(error)
                one.absent |= {name} if reply.error.code == NO_REPLY else set()

    def _read_vector(self, one: MaskedSum, name: str, reply: Message) -> None:
        word = read_answer(reply, one.name).refusal
        if record := records_of(reply.content, ArrayRecord).get(wire.MASKED + one.name):
            assert isinstance(one.half, Collector)
            try:
                if self._has_details:
                    one.addends.read_details(one.total, name, reply)
            except ValueError as error:
                one.total.failures[name] = failure_of(error)
                return
            one.half.add_vector(name, from_record(record)[wire.VECTOR])
            plain = reply.content.keys() & {ENVELOPE, METRICS}
            one.beside[name] = RecordDict({key: reply.content[key] for key in plain})
        elif word in REASONS:
            self._note_refusal("mask", one, name, wire.Refusal(reason=word))
        else:
            one.total.withheld[name] = word

    def _note_refusal(
        self, step: wire.StepName, one: MaskedSum, name: str, refusal: wire.Refusal
    ) -> None:
        if step == "advertise" and (refusal.min_cohort or 0) > self._min_cohorts.get(name, 0):
            self._min_cohorts[name] = refusal.min_cohort or 0  # the next attempt will respect it
        elif refusal.reason in ("out-of-range", "diverged") and one.name == LocalTraining.name:
            text = "its update is NaN or too large to be masked, so its training diverged"
            one.total.failures[name] = Failure(text, "diverged")
            one.too_large |= {name} if refusal.reason == "out-of-range" else set()
        else:
            text = f"it refused, because {REASONS.get(refusal.reason, 'of an unknown reason')}"
            one.total.failures[name] = Failure(text, _FAULTS.get(refusal.reason))


def _requests(step: wire.StepName, half: Collector | Unmasker | None) -> Mapping[str, Value]:
    match step, half:
        case "advertise", Collector():
            return dict.fromkeys(half.context.invited, half.advertise_request())
        case "share", Collector():
            return dict.fromkeys(half.keys, half.share_request())
        case "mask", Collector():
            return {name: half.mask_request(name) for name in half.sealed}
        case "confirm", Unmasker():
            return dict.fromkeys(half.cohort.sites, half.confirm_request())
        case "unmask", Unmasker():
            return dict.fromkeys(half.signatures, half.unmask_request())
    return {}


def _add_reply(
    step: wire.StepName, half: Collector | Unmasker | None, name: str, text: str
) -> None:
    match step, half:
        case "advertise", Collector():
            half.add_keys(name, messages.PublicKeys.model_validate_json(text))
        case "share", Collector():
            half.add_sealed(name, messages.SealedShares.model_validate_json(text))
        case "confirm", Unmasker():
            half.add_confirmation(name, messages.Confirmation.model_validate_json(text))
        case "unmask", Unmasker():
            half.add_shares(name, messages.RevealedShares.model_validate_json(text))

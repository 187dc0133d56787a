"""One step of the protocol, for several sums at once, as one exchange with the sites."""

from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict

from nucfl.privacy.masking import messages
from nucfl.privacy.masking.context import Slot
from nucfl.privacy.masking.encoding import Arrays, Layout, Vector
from nucfl.privacy.masking.server import Collector, TooFewError, Unmasker
from nucfl.privacy.masking.values import REASONS, RefusedError, Value
from nucfl.protocol.faults import NO_REPLY, Failure, explain_failures, failure_of, read_error
from nucfl.protocol.masking import MASKING, UPDATE, Refusal, Replies, Requests, Step
from nucfl.protocol.messages import MASK
from nucfl.server.transport import Transport


@dataclass
class MaskedSum:
    """One sum, and what has become of it."""

    label: str
    slot: Slot
    asked: list[str]
    half: Collector | Unmasker | None = None  # None once it cannot go on
    masked: Vector | None = None
    failures: dict[str, Failure] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)  # the failures that were silence
    withheld: set[str] = field(default_factory=set)
    # The result. `sites` are those in it or, where there is none, those that were left.
    sums: Arrays | None = None
    layout: Layout | None = None
    sites: tuple[str, ...] = ()
    needed: int = 0
    is_confirmed: bool = False  # its cohort can no longer change

    @property
    def willing(self) -> list[str]:
        return [name for name in self.asked if name not in {*self.failures, *self.withheld}]

    @property
    def lacks_only_absent(self) -> bool:
        """Whether there would be a sum if the sites that did not reply came back."""
        return self.is_confirmed or len(self.willing) + len(self.absent) >= self.needed

    def explain(self) -> str:
        """Why there is no sum, as a clause."""
        text = f"a masked sum needs {self.needed} sites, and only {len(self.sites)} could take part"
        if self.is_confirmed:
            text = (
                f"{self.needed} of the sites that confirmed a masked sum must stay to open it, and "
                f"only {len(self.sites)} did. They cannot be replaced"
            )
        return f"{text}. {explain_failures(self.failures)}".rstrip(". ")


class Steps:
    def __init__(self, transport: Transport) -> None:
        self.min_cohorts: dict[str, int] = {}  # of the sites that have asked for a larger one
        self._transport = transport
        self._nodes = {name: node for node, name in transport.names.items()}

    def take(
        self,
        step: Step,
        sums: Collection[MaskedSum],
        quorum: int,
        work: Mapping[str, Message] | None = None,
    ) -> None:
        """`work` has each site's ordinary message, for the step that masks."""
        requests: dict[str, dict[str, str]] = {}
        for one in sums:
            try:
                for name, request in _requests(step, one.half).items():
                    requests.setdefault(name, {})[one.label] = request.model_dump_json()
            except TooFewError:
                one.half = None
        # A site may have left the run since it joined a sum that is now resumed.
        names = [name for name in (work or self._nodes) if name in requests]
        number = next(iter(sums)).slot.round
        asked = [
            self._address(name, Requests(step=step, round=number, by_label=requests[name]), work)
            for name in names
        ]
        with closing(self._transport.exchange(asked, quorum)) as replies:
            for reply in replies:
                name = self._transport.names[reply.metadata.src_node_id]
                self._read(step, name, reply, [s for s in sums if s.label in requests[name]])

    def _address(self, name: str, asked: Requests, work: Mapping[str, Message] | None) -> Message:
        record = asked.to_record()
        if work is None:
            return Message(RecordDict({MASKING: record}), self._nodes[name], MASK)
        content, sent = RecordDict({**work[name].content, MASKING: record}), work[name].metadata
        return Message(content, sent.dst_node_id, sent.message_type, group_id=sent.group_id)

    def _read(self, step: Step, name: str, reply: Message, sums: list[MaskedSum]) -> None:
        try:
            if reply.has_error():
                raise read_error(reply.error)
            replies = Replies.read(reply)
        except ValueError as error:
            failure = failure_of(error) if reply.has_error() else Failure("its reply is malformed")
            for one in sums:
                one.failures[name] = failure
                if reply.has_error() and reply.error.code == NO_REPLY:
                    one.absent.add(name)
            return
        for one in sums:
            if refusal := replies.refusals.get(one.label):
                self._note_refusal(step, one, name, refusal)
                continue
            try:
                _add_reply(step, one, name, replies)
            except RefusedError as error:
                one.failures[name] = Failure(f"its reply is unusable: {error}")
            except (KeyError, ValueError):
                one.failures[name] = Failure("its reply is malformed")

    def _note_refusal(self, step: Step, one: MaskedSum, name: str, refusal: Refusal) -> None:
        if refusal.reason == "withheld":
            one.withheld.add(name)
        elif step == "advertise" and (refusal.min_cohort or 0) > self.min_cohorts.get(name, 0):
            self.min_cohorts[name] = refusal.min_cohort or 0  # the next attempt will respect it
        elif refusal.reason == "out-of-range" and one.label == UPDATE:
            text = "its update is NaN or too large to be masked, so its training diverged"
            one.failures[name] = Failure(text, "diverged")
        else:
            is_setup = refusal.reason in ("other-roster", "not-on-roster")
            text = f"it refused, because {REASONS[refusal.reason]}"
            one.failures[name] = Failure(text, "no-roster" if is_setup else None)


def _requests(step: Step, half: Collector | Unmasker | None) -> Mapping[str, Value]:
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


def _add_reply(step: Step, one: MaskedSum, name: str, replies: Replies) -> None:
    text = replies.values.get(one.label, "")
    match step, one.half:
        case "advertise", Collector() as half:
            half.add_keys(name, messages.PublicKeys.model_validate_json(text))
        case "share", Collector() as half:
            half.add_sealed(name, messages.SealedShares.model_validate_json(text))
        case "mask", Collector() as half:
            half.add_vector(name, replies.vectors[one.label])
        case "confirm", Unmasker() as last:
            last.add_confirmation(name, messages.Confirmation.model_validate_json(text))
        case "unmask", Unmasker() as last:
            last.add_shares(name, messages.RevealedShares.model_validate_json(text))

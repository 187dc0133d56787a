"""A site in a masked run: the protocol's steps, and what is left of a reply once it is masked."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from flwr.app import ArrayRecord, Message

from nucfl.client.reply import Reply
from nucfl.data.schema.schema import align_moments
from nucfl.errors import Fault, InputError
from nucfl.privacy.masking import messages
from nucfl.privacy.masking.encoding import Arrays
from nucfl.privacy.masking.site import Masker
from nucfl.privacy.masking.values import RefusedError, Value
from nucfl.protocol.masking import (
    MASKING,
    QUERY,
    SCALING,
    UPDATE,
    Refusal,
    Replies,
    Requests,
    Step,
    hash_request,
    name_slot,
)
from nucfl.protocol.messages import ASK, TRAIN, Instruction
from nucfl.protocol.records import ARRAYS, from_record, records_of
from nucfl.protocol.scaling_sums import hide_moments, to_sums
from nucfl.strategies.masked_update import to_maskable


class _WithheldError(Exception):
    pass


def answer_step(requests: Requests, masker: Masker | None) -> Reply:
    """Any step but the one that masks. These read no data."""
    masker, replies = _require(masker), Replies(requests.step)
    for label, request in requests.by_label.items():
        try:
            replies.values[label] = _take_step(masker, requests.step, request).model_dump_json()
        except RefusedError as error:
            replies.refusals[label] = _refuse(error, masker)
    return Reply(masked=replies)


def mask_work(message: Message, masker: Masker | None, work: Callable[[], Reply]) -> Reply:
    """A new reply, built from the few things that may leave a masked run. `work` gives the plain.

    No sum is computed until the request is known to be the one that the whole cohort signed.
    """
    if MASKING not in message.content:
        if message.metadata.message_type in (TRAIN, ASK):
            raise refuse_unmasked()
        plain = work()
        own = plain.description
        hidden = own and own.model_copy(update={"data_schema": hide_moments(own.data_schema)})
        return Reply(description=hidden, own_model=plain.own_model)

    masker = _require(masker)
    instruction, received = Instruction.read(message), hash_request(message)
    replies, done = Replies("mask"), list[Reply]()

    def compute(label: str) -> tuple[Arrays, Mapping[str, float]]:
        if not done:
            done.append(work())
        return _select(label, done[0], message)

    for label, text in Requests.read(message).by_label.items():
        request = messages.MaskRequest.model_validate_json(text)
        try:
            if request.slot != name_slot(instruction, label, received):
                raise RefusedError("other-request")
            replies.vectors[label] = masker.mask(request, received, partial(compute, label))
        except RefusedError as error:
            replies.refusals[label] = _refuse(error, masker)
        except _WithheldError:
            replies.refusals[label] = Refusal(reason="withheld")
    for_the_log = [replace(answer, sums=None) for reply in done for answer in reply.answers]
    return Reply(masked=replies, answers=for_the_log)


def _select(label: str, reply: Reply, message: Message) -> tuple[Arrays, Mapping[str, float]]:
    if label == UPDATE and reply.contribution:
        sent = from_record(records_of(message.content, ArrayRecord)[ARRAYS])
        return to_maskable(reply.contribution, reply.metrics, sent)
    if label == SCALING and reply.description:
        own, agreed = reply.description.data_schema, Instruction.read(message).plan.agreed
        return to_sums(own.rows, align_moments(agreed, own, len(agreed.moments))), {}
    for answer in reply.answers:
        if label == QUERY + answer.query.name and answer.sums:
            return {name: np.asarray(sums) for name, sums in answer.sums.items()}, {}
    raise _WithheldError


def _take_step(masker: Masker, step: Step, request: str) -> Value:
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


def _refuse(error: RefusedError, masker: Masker) -> Refusal:
    own = masker.min_cohort if error.reason == "small-cohort" else None
    return Refusal(reason=error.reason, min_cohort=own)


def _require(masker: Masker | None) -> Masker:
    if masker is None:
        raise InputError(
            "The server's run uses secure aggregation. Run nucfl identity on this site's kit, and "
            "start nucfl client with --secure-aggregation and --roster.",
            public=Fault("no-roster"),
        )
    return masker


def refuse_unmasked() -> InputError:
    return InputError(
        "The server asks for values without masks, which this site does not send. Its run needs "
        "privacy.secure_aggregation = true.",
        public=Fault("needs-masks"),
    )

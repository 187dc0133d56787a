"""How secure aggregation's steps travel. Several sums may share each message.

Step 2 goes with the ordinary message that asks for the work. The others are a request of their own.
"""

import hashlib
from collections.abc import Mapping
from typing import Literal

from flwr.app import Array, ArrayRecord, Message
from pydantic import Field

from nucfl.core import Request
from nucfl.privacy.secagg.bonawitz.messages import Slot
from nucfl.privacy.secagg.bonawitz.values import Value, frame_list, sha256
from nucfl.protocol.messages import ENVELOPE, Assignment, Instruction, Token
from nucfl.protocol.records import ALGORITHM, ARRAYS, FROZEN, NPY, records_of
from nucfl.protocol.requests import LocalTraining

# A masked answer is one array, in a record with this prefix and the request's name.
MASKED, VECTOR = "nucfl-masked.", "vector"

StepName = Literal["advertise", "share", "mask", "confirm", "unmask"]


class MaskingStep(Request):
    """Any step but the one that masks. Its parameters are the instruction's `step`."""

    name = "masking"
    wording = "the masking protocol's public keys, signatures and shares, or why it leaves a sum"
    share = "none"


class StepRequests(Value):
    """It travels as the instruction's `step`."""

    step: StepName
    by_sum: dict[str, str]  # each as JSON, by the name of the request whose answers are added
    states: dict[str, Token] = Field(default_factory=dict)  # in step 2, of every site that has one


class Refusal(Value):
    """A site leaves one sum's cohort. It never sends zeros in place of what it withholds."""

    reason: str  # one of REASONS
    min_cohort: int | None = None  # its own, if the cohort was too small


class StepReplies(Value):
    values: dict[str, str]  # each as JSON, by the sum's name
    refusals: dict[str, Refusal]


def hash_request(message: Message, states: Mapping[str, str]) -> bytes:
    """Hash all that a site works from, without the fields that differ from site to site.

    Those are its data's hash, its step of the protocol, its place in the round and the name of
    its saved state, for which `states` holds every site's. The frozen tensors are left out too,
    because the plan holds their hash, and so is the new state's name, which follows from this one.
    """
    digest = hashlib.sha256(frame_list(message.metadata.message_type, len(states)))
    digest.update(frame_list(*(part for pair in sorted(states.items()) for part in pair)))
    for name, record in sorted(message.content.items()):
        if name == FROZEN:
            continue
        fields: Mapping[str, object] = record
        if name == ENVELOPE:
            fields = {key: value for key, value in record.items() if key not in ("digest", "step")}
        elif name == ALGORITHM:
            fields = Assignment.read(message).model_dump(exclude={"slot", "accepted", "attempt"})
        digest.update(frame_list(name, type(record).__name__, len(fields)))
        # Arrays are flattened in their order, so that order is part of the model.
        for key in fields if isinstance(record, ArrayRecord) else sorted(fields):
            value = fields[key]
            content = value.data if isinstance(value, Array) else repr(value).encode()
            # The same bytes read in another way would be another model.
            reading = [value.stype] if isinstance(value, Array) and value.stype != NPY else []
            digest.update(frame_list(key, len(content), *reading))
            digest.update(content)
    return digest.digest()


def name_slot(instruction: Instruction, name: str, request: bytes) -> Slot:
    """A round has one update, but may ask for a statistic with several parameters or models."""
    question = name if name == LocalTraining.name else f"{name} {request.hex()}"
    return Slot(run=instruction.plan.experiment, round=instruction.round, question=question)


def name_state(number: int, request: bytes) -> str:
    """Two sites whose states have the same name made them from the same request."""
    return f"{number}-{request[:16].hex()}"


def name_rows(request: Request, message: Message) -> str | None:
    """The model and split of a statistic. All sums that have one such name share one cohort.

    Those that steer training have no name. Choosing the best round must compare two models on the
    same sites' rows, and a site that is lost by then must stop neither that nor the calibration.
    """
    if request.subject:
        return request.subject
    if request.has_one_cohort:
        return str(request.split)
    if request.is_update or request.is_per_round:
        return None
    model = records_of(message.content, ArrayRecord).get(ARRAYS, ArrayRecord())
    hashes = (part for key in sorted(model) for part in (key, sha256(model[key].data)))
    return f"{request.split}-{sha256(frame_list(*hashes)).hex()}"

"""A site's check of the algorithm state that a masked round starts from.

A server that let one site keep its state, and reset the others', could read that state from the
sum (Pasquini, Francati and Ateniese 2022). So the cohort signs the names of all sites' states, and
each site vouches for its own.
"""

from collections.abc import Mapping

from flwr.app import Message

from nucfl.privacy.secagg.bonawitz.messages import MaskRequest
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.bonawitz.store import Subject
from nucfl.privacy.secagg.bonawitz.values import RefusedError
from nucfl.privacy.secagg.wire import name_state
from nucfl.protocol.messages import Assignment

STATE = Subject(name="state")


def check_state(
    masker: Masker, asked: MaskRequest, message: Message, states: Mapping[str, str]
) -> None:
    slot, assignment = masker.load(asked), Assignment.read(message)
    own = states.get(masker.identity.name)
    new = name_state(asked.slot.round, slot.context.request)
    if (assignment.accepted, assignment.attempt) != (own, new):
        raise RefusedError("other-request")

    confirmed = masker.store.load_confirmed(asked.slot.run, STATE.name)
    last = name_state(confirmed.round, confirmed.request) if confirmed else None
    if own is None:
        # A reset is for all sites, so any state that is left must have been made since.
        is_sound = last is None or all(_is_later(each, last) for each in states.values())
    else:
        # A site that left before confirming is in the sum all the same, so its state may be later.
        # Either way that sum had a whole cohort, whose sites hold the same state or a later one.
        known = [states[name] for name in slot.roster.keys if name in states]
        cohort = sum(each == own or _is_later(each, own) for each in known)
        is_current = last in (None, own) or _is_later(own, str(last))
        is_sound = is_current and cohort >= max(slot.roster.min_cohort, masker.min_cohort)
    if not is_sound:
        raise RefusedError("other-state")


def _is_later(state: str, other: str) -> bool:
    return int(state.partition("-")[0]) > int(other.partition("-")[0])

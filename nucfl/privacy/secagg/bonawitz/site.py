"""A site's half of the protocol. It trusts nothing that the server says.

Each step is answered once in an attempt. Asked again, as after a restart, the site gives the
reply that it saved, so its keys never mask two inputs. A slot's state is on disk before the reply
that depends on it leaves.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from pydantic import Field

from nucfl.errors import InputError
from nucfl.privacy.secagg.bonawitz import messages, shamir
from nucfl.privacy.secagg.bonawitz.encoding import Arrays, Vector, encode
from nucfl.privacy.secagg.bonawitz.primitives import KeyPair, add_self_mask, new_secret
from nucfl.privacy.secagg.bonawitz.values import RefusedError, Value, sha256
from nucfl.runtime.files import check_format, replacing, write_atomically

FORMAT = 1


class Secrets(Value):
    sealing: bytes
    masking: bytes
    seed: bytes


class SlotState(Value):
    format: int = FORMAT
    roster: messages.IdentityRoster
    context: messages.Context
    # Step 0. The secrets are erased in step 2, which is their last use.
    secrets: Secrets | None
    own_keys: messages.PublicKeys
    # Step 1.
    keys: dict[str, messages.PublicKeys] | None = None
    sealed: messages.SealedShares | None = None
    # From step 1 its own, and from step 2 all of U2's: a seed's share, then a masking key's.
    # They are erased in step 4.
    held: dict[str, tuple[bytes, bytes]] = Field(default_factory=dict)
    senders: tuple[str, ...] | None = None  # step 2
    confirmed: tuple[str, ...] | None = None  # step 3
    revealed: messages.RevealedShares | None = None  # step 4


class SlotStore(Protocol):
    def load(self, slot: messages.Slot) -> SlotState | None: ...

    def save(self, state: SlotState) -> None: ...

    def save_vector(self, slot: messages.Slot, masked: Vector) -> None: ...

    def load_vector(self, slot: messages.Slot) -> Vector: ...


class DiskSlots:
    """Files in FOLDER/RUN/masks/ROUND, for a run's last two rounds. Earlier rounds are closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, slot: messages.Slot) -> SlotState | None:
        if any(later > slot.round + 1 for later in self._rounds(slot)):
            raise RefusedError("slot-closed")
        path = self._path(slot)
        if not path.exists():
            return None
        content = path.read_bytes()
        try:
            check_format(dict(json.loads(content)).get("format"), FORMAT, path)
            return SlotState.from_bytes(content)
        except InputError:
            raise
        except (TypeError, ValueError):
            # To start the slot afresh could confirm a second cohort. The cause quotes secrets.
            raise InputError(f"{path} is damaged, so this site cannot join that sum.") from None

    def save(self, state: SlotState) -> None:
        slot = state.context.slot
        write_atomically(self._path(slot), state.to_bytes(), mode=0o600)
        if state.senders is None or state.confirmed is not None:
            self._vector_path(slot).unlink(missing_ok=True)
        for earlier, folder in self._rounds(slot).items():
            if earlier < slot.round - 1:
                shutil.rmtree(folder)

    def save_vector(self, slot: messages.Slot, masked: Vector) -> None:
        with replacing(self._vector_path(slot), mode=0o600) as scratch:
            scratch.write_bytes(masked.data)

    def load_vector(self, slot: messages.Slot) -> Vector:
        if not self._vector_path(slot).exists():
            raise RefusedError("out-of-order")
        return np.fromfile(self._vector_path(slot), np.uint8)

    def _rounds(self, slot: messages.Slot) -> dict[int, Path]:
        folders = (self._folder / slot.run / "masks").glob("*")
        return {int(folder.name): folder for folder in folders if folder.name.isdecimal()}

    def _path(self, slot: messages.Slot) -> Path:
        name = sha256(slot.question.encode()).hex()
        return self._folder / slot.run / "masks" / str(slot.round) / f"{name}.json"

    def _vector_path(self, slot: messages.Slot) -> Path:
        return self._path(slot).with_suffix(".masked")


# Gives the site's arrays, and the weights of those that have one.
Compute = Callable[[], tuple[Arrays, Mapping[str, float]]]


@dataclass(frozen=True)
class Masker:
    identity: messages.Identity
    pinned: str  # the roster's fingerprint
    store: SlotStore
    min_cohort: int = messages.MIN_COHORT

    def advertise(self, request: messages.AdvertiseRequest) -> messages.PublicKeys:
        """Step 0: accept the context, and sign two fresh public keys for it."""
        name, roster, context = self.identity.name, request.roster, request.context
        if not self.pinned == roster.fingerprint == context.roster:
            raise RefusedError("other-roster")
        if roster.keys.get(name) != self.identity.public:
            raise RefusedError("not-on-roster")
        if context.min_cohort < max(roster.min_cohort, self.min_cohort):
            raise RefusedError("small-cohort")
        context.check_cohort(context.invited, roster.keys, name)

        if earlier := self.store.load(context.slot):
            if earlier.context.digest == context.digest:
                return earlier.own_keys
            if earlier.confirmed is not None:
                raise RefusedError("slot-closed")
            if context.attempt <= earlier.context.attempt:
                raise RefusedError("old-attempt")

        secrets = Secrets(sealing=new_secret(), masking=new_secret(), seed=new_secret())
        sealing = KeyPair(context, name, secrets.sealing).public
        masking = KeyPair(context, name, secrets.masking).public
        signature = self.identity.key.sign(context.signed_keys(name, sealing, masking))
        keys = messages.PublicKeys(sealing=sealing, masking=masking, signature=signature)
        self.store.save(SlotState(roster=roster, context=context, secrets=secrets, own_keys=keys))
        return keys

    def share(self, request: messages.ShareRequest) -> messages.SealedShares:
        """Step 1: check everyone's keys, then share the seed and the masking key among them."""
        state = self._load(request)
        name, context, keys = self.identity.name, state.context, request.keys
        if state.sealed is not None:
            _require_same(keys, state.keys)
            return state.sealed
        assert state.secrets is not None
        context.check_cohort(list(keys), context.invited, name)
        for peer, theirs in keys.items():
            signed = context.signed_keys(peer, theirs.sealing, theirs.masking)
            state.roster.verify(peer, theirs.signature, signed)
        _require_same(keys[name], state.own_keys)
        distinct = {key for theirs in keys.values() for key in (theirs.sealing, theirs.masking)}
        if len(distinct) < 2 * len(keys):
            raise RefusedError("repeated-key")

        positions = {peer: context.position(peer) for peer in keys}
        of_seed = shamir.split(state.secrets.seed, context.threshold, positions.values())
        of_key = shamir.split(state.secrets.masking, context.threshold, positions.values())
        sealing = KeyPair(context, name, state.secrets.sealing)
        sealed = messages.SealedShares(
            by_recipient={
                peer: sealing.seal(peer, keys[peer].sealing, of_seed[at] + of_key[at])
                for peer, at in positions.items()
                if peer != name
            }
        )
        own = of_seed[positions[name]], of_key[positions[name]]
        self._save(state, keys=keys, sealed=sealed, held={name: own})
        return sealed

    def mask(self, request: messages.MaskRequest, received: bytes, compute: Compute) -> Vector:
        """Step 2: mask the input. `received` is the hash of all that `compute` was told."""
        state = self._load(request)
        name, context = self.identity.name, state.context
        senders = tuple(sorted([name, *request.by_sender]))
        if received != context.request:
            raise RefusedError("other-request")
        if state.senders is not None:
            _require_same(senders, state.senders)
            return self.store.load_vector(context.slot)
        if state.keys is None or state.secrets is None:
            raise RefusedError("out-of-order")
        context.check_cohort(senders, state.keys, name)

        # The paper opens the shares in step 4. A bad one found now still allows a new attempt.
        sealing, held = KeyPair(context, name, state.secrets.sealing), dict(state.held)
        for peer, sealed in request.by_sender.items():
            both = sealing.unseal(peer, state.keys[peer].sealing, sealed)
            if len(both) != 2 * shamir.SHARE_BYTES:
                raise RefusedError("bad-share")
            held[peer] = both[: shamir.SHARE_BYTES], both[shamir.SHARE_BYTES :]

        vector = encode(context.layout, *compute(), sites=len(context.invited))
        add_self_mask(context, vector, name, state.secrets.seed, sign=1)
        masking = KeyPair(context, name, state.secrets.masking)
        for peer in request.by_sender:
            masking.add_pairwise_mask(vector, peer, state.keys[peer].masking)
        self.store.save_vector(context.slot, vector)
        self._save(state, senders=senders, held=held, secrets=None)
        return vector

    def confirm(self, request: messages.ConfirmRequest) -> messages.Confirmation:
        """Step 3: sign the list of sites in the sum. A slot only ever gets one such signature."""
        state = self._load(request)
        cohort = tuple(sorted(request.cohort))
        if state.senders is None:
            raise RefusedError("out-of-order")
        if state.confirmed is None:
            state.context.check_cohort(cohort, state.senders, self.identity.name)
            self._save(state, confirmed=cohort)
        else:
            _require_same(cohort, state.confirmed)
        return messages.Confirmation(
            signature=self.identity.key.sign(state.context.signed_cohort(cohort))
        )

    def unmask(self, request: messages.UnmaskRequest) -> messages.RevealedShares:
        """Step 4: if enough sites signed the same list, reveal one kind of share for each peer."""
        state = self._load(request)
        context, cohort = state.context, state.confirmed
        if cohort is None:
            raise RefusedError("out-of-order")
        if state.revealed is not None:
            return state.revealed
        context.check_cohort(list(request.signatures), cohort, self.identity.name)
        signed = context.signed_cohort(cohort)
        for peer, signature in request.signatures.items():
            state.roster.verify(peer, signature, signed)

        revealed = messages.RevealedShares(
            seeds={peer: seed for peer, (seed, _) in state.held.items() if peer in cohort},
            masking_keys={peer: key for peer, (_, key) in state.held.items() if peer not in cohort},
        )
        self._save(state, revealed=revealed, held={})
        return revealed

    def _load(self, request: messages.LaterRequest) -> SlotState:
        state = self.store.load(request.slot)
        if state is None or request.attempt > state.context.attempt:
            raise RefusedError("out-of-order")
        if request.attempt < state.context.attempt:
            raise RefusedError("old-attempt")
        # The site may have been restarted on stricter terms since step 0.
        if state.context.roster != self.pinned:
            raise RefusedError("other-roster")
        if state.context.min_cohort < self.min_cohort:
            raise RefusedError("small-cohort")
        return state

    def _save(self, state: SlotState, **changes: object) -> None:
        self.store.save(state.model_copy(update=changes))


def _require_same(asked: object, answered: object) -> None:
    if asked != answered:
        raise RefusedError("changed-request")

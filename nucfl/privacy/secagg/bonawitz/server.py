"""The server's half of the protocol. No site's privacy depends on this code.

Each `add_` method takes one site's reply, and raises RefusedError if it is unusable. That site
has then dropped out, as has one that never replies.
"""

from collections.abc import Collection

import numpy as np

from nucfl.errors import RunError
from nucfl.privacy.secagg.bonawitz import messages, shamir
from nucfl.privacy.secagg.bonawitz.encoding import Arrays, Vector, add_words, decode, is_unmasked
from nucfl.privacy.secagg.bonawitz.primitives import SECRET_BYTES, KeyPair, add_self_mask
from nucfl.privacy.secagg.bonawitz.values import RefusedError, Value


class TooFewError(Exception):
    """Fewer sites than the threshold are left, so this attempt gives no sum."""


class RuinedSumError(RunError):
    """Some masks were left in the sum."""


class Cohort(Value):
    """Who is in a masked sum. With that sum, it is all that steps 3 and 4 need.

    Sites confirm one cohort for a slot. So store both before step 3, and go on from them after
    a restart; only before that may a new attempt begin.
    """

    roster: messages.IdentityRoster
    context: messages.Context
    masking_keys: dict[str, bytes]  # the public keys of U2
    sites: tuple[str, ...]  # U3

    @property
    def dropped(self) -> list[str]:
        return [name for name in self.masking_keys if name not in self.sites]


class Collector:
    """Steps 0 to 2 of one attempt. Vectors are added as they arrive, and not kept."""

    def __init__(self, roster: messages.IdentityRoster, context: messages.Context) -> None:
        self.roster, self.context = roster, context
        self.keys: dict[str, messages.PublicKeys] = {}  # U1
        self.sealed: dict[str, messages.SealedShares] = {}  # U2
        self.added: list[str] = []  # U3
        self.total = np.zeros(context.layout.size, np.uint8)

    def advertise_request(self) -> messages.AdvertiseRequest:
        _require_enough(self.context, self.context.invited)
        return messages.AdvertiseRequest(roster=self.roster, context=self.context)

    def add_keys(self, name: str, keys: messages.PublicKeys) -> None:
        _require_member(name, self.context.invited, self.keys)
        signed = self.context.signed_keys(name, keys.sealing, keys.masking)
        self.roster.verify(name, keys.signature, signed)
        self.keys[name] = keys

    def share_request(self) -> messages.ShareRequest:
        _require_enough(self.context, self.keys)
        return messages.ShareRequest(
            slot=self.context.slot, attempt=self.context.attempt, keys=self.keys
        )

    def add_sealed(self, name: str, sealed: messages.SealedShares) -> None:
        _require_member(name, self.keys, self.sealed)
        if sealed.by_recipient.keys() != self.keys.keys() - {name}:
            raise RefusedError("bad-share")
        self.sealed[name] = sealed

    def mask_request(self, name: str) -> messages.MaskRequest:
        _require_enough(self.context, self.sealed)
        mine = {peer: sent.by_recipient[name] for peer, sent in self.sealed.items() if peer != name}
        return messages.MaskRequest(
            slot=self.context.slot, attempt=self.context.attempt, by_sender=mine
        )

    def add_vector(self, name: str, masked: Vector) -> None:
        _require_member(name, self.sealed, self.added)
        if masked.dtype != np.uint8 or masked.shape != self.total.shape:
            raise RefusedError("other-layout")
        for width, piece in self.context.layout.pieces():
            add_words(self.total[piece], masked[piece], width)
        self.added.append(name)

    def cohort(self) -> Cohort:
        _require_enough(self.context, self.added)
        return Cohort(
            roster=self.roster,
            context=self.context,
            masking_keys={name: self.keys[name].masking for name in self.sealed},
            sites=tuple(sorted(self.added)),
        )


class Unmasker:
    """Steps 3 and 4. `roster` is today's, in case a site has replaced its key since step 2."""

    def __init__(self, cohort: Cohort, roster: messages.IdentityRoster | None = None) -> None:
        self.cohort, self.context = cohort, cohort.context
        self._new_roster = None if roster == cohort.roster else roster
        self.signatures: dict[str, bytes] = {}
        self.shares: dict[str, messages.RevealedShares] = {}

    def confirm_request(self) -> messages.ConfirmRequest:
        slot, attempt = self.context.slot, self.context.attempt
        return messages.ConfirmRequest(slot=slot, attempt=attempt, cohort=self.cohort.sites)

    def add_confirmation(self, name: str, confirmation: messages.Confirmation) -> None:
        _require_member(name, self.cohort.sites, self.signatures)
        signed = self.context.signed_cohort(self.cohort.sites)
        (self._new_roster or self.cohort.roster).verify(name, confirmation.signature, signed)
        self.signatures[name] = confirmation.signature

    def unmask_request(self) -> messages.UnmaskRequest:
        _require_enough(self.context, self.signatures)
        slot, attempt = self.context.slot, self.context.attempt
        return messages.UnmaskRequest(
            slot=slot, attempt=attempt, signatures=self.signatures, roster=self._new_roster
        )

    def add_shares(self, name: str, shares: messages.RevealedShares) -> None:
        _require_member(name, self.signatures, self.shares)
        expected = set(self.cohort.sites), set(self.cohort.dropped)
        if (set(shares.seeds), set(shares.masking_keys)) != expected:
            raise RefusedError("bad-share")
        self.shares[name] = shares

    def open(self, total: Vector) -> Arrays:
        """Remove the masks from `total`, in place, and decode it."""
        context, cohort = self.context, self.cohort
        _require_enough(context, self.shares)
        holders = {context.position(name): shares for name, shares in self.shares.items()}
        for name in cohort.sites:
            seed = _recover({at: shares.seeds[name] for at, shares in holders.items()})
            add_self_mask(context, total, name, seed, sign=-1)
        for name in cohort.dropped:
            # The masks that the dropout would have added cancel those that its peers did add.
            key = _recover({at: shares.masking_keys[name] for at, shares in holders.items()})
            pair = KeyPair(context, name, key)
            for peer in cohort.sites:
                pair.add_pairwise_mask(total, peer, cohort.masking_keys[peer])
        if not is_unmasked(total):
            raise RuinedSumError("A masked sum did not open: some site sent a false vector.")
        return decode(context.layout, total)


def _recover(shares: dict[int, bytes]) -> bytes:
    try:
        return shamir.combine(shares, SECRET_BYTES)
    except OverflowError:
        raise RuinedSumError("A masked sum did not open: some site sent a false share.") from None


def _require_enough(context: messages.Context, sites: Collection[str]) -> None:
    if len(sites) < context.threshold:
        raise TooFewError(f"{len(sites)} sites are left, and the sum needs {context.threshold}")


def _require_member(name: str, asked: Collection[str], answered: Collection[str]) -> None:
    if name not in asked or name in answered:
        raise RefusedError("bad-cohort")

"""A site's half of the protocol. It trusts nothing that the server says.

Each step is answered once in an attempt. Asked again, as after a restart, the site gives the
reply that it saved, so its keys never mask two inputs. A slot's state is on disk before the reply
that depends on it leaves.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from nucfl.privacy.secagg.bonawitz import messages, shamir
from nucfl.privacy.secagg.bonawitz.encoding import Arrays, Vector, encode
from nucfl.privacy.secagg.bonawitz.primitives import KeyPair, add_self_mask, new_secret
from nucfl.privacy.secagg.bonawitz.store import Confirmed, Secrets, SlotState, SlotStore, Subject
from nucfl.privacy.secagg.bonawitz.values import RefusedError


@dataclass(frozen=True)
class Input:
    arrays: Arrays
    weights: Mapping[str, float] = field(default_factory=dict)  # of the arrays that have one
    # These leave beside the vector without masks. They are saved with it, for a repeated step.
    details: dict[str, float] = field(default_factory=dict)


# Raises unless the site accepts a roster that it did not pin.
CheckRoster = Callable[[messages.IdentityRoster], None]


@dataclass(frozen=True)
class Masker:
    identity: messages.Identity
    # The fingerprint that the sites compared. Only without one may a majority open a sum.
    pinned: str | None
    store: SlotStore
    min_cohort: int = messages.MIN_COHORT
    check_roster: CheckRoster | None = None

    def advertise(self, request: messages.AdvertiseRequest) -> messages.PublicKeys:
        """Step 0: accept the context, and sign two fresh public keys for it."""
        name, roster, context = self.identity.name, request.roster, request.context
        if roster.fingerprint != context.roster:
            raise RefusedError("other-roster")
        self._accept(roster)
        self._check_terms(roster, context)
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
        state = self.load(request)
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

    def mask(
        self,
        request: messages.MaskRequest,
        received: bytes,
        compute: Callable[[], Input],
        subject: Subject | None = None,
    ) -> tuple[Vector, dict[str, float]]:
        """Step 2: the masked input, and its details. `received` hashes all that it is made from."""
        state = self.load(request)
        name, context = self.identity.name, state.context
        senders = tuple(sorted([name, *request.by_sender]))
        if received != context.request:
            raise RefusedError("other-request")
        if state.senders is not None:
            _require_same(senders, state.senders)
            return self.store.load_vector(context.slot), state.details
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

        own = compute()
        vector = encode(context.layout, own.arrays, own.weights, sites=len(context.invited))
        add_self_mask(context, vector, name, state.secrets.seed, sign=1)
        masking = KeyPair(context, name, state.secrets.masking)
        for peer in request.by_sender:
            masking.add_pairwise_mask(vector, peer, state.keys[peer].masking)
        self.store.save_vector(context.slot, vector)
        self._save(
            state, senders=senders, held=held, secrets=None, details=own.details, subject=subject
        )
        return vector, own.details

    def confirm(self, request: messages.ConfirmRequest) -> messages.Confirmation:
        """Step 3: sign the list of sites in the sum. A slot only ever gets one such signature."""
        state = self.load(request)
        cohort = tuple(sorted(request.cohort))
        if state.senders is None:
            raise RefusedError("out-of-order")
        if state.confirmed is None:
            state.context.check_cohort(cohort, state.senders, self.identity.name)
            if state.subject:
                self._record(state.subject, state.context, cohort)
            self._save(state, confirmed=cohort)
        else:
            _require_same(cohort, state.confirmed)
        return messages.Confirmation(
            signature=self.identity.key.sign(state.context.signed_cohort(cohort))
        )

    def unmask(self, request: messages.UnmaskRequest) -> messages.RevealedShares:
        """Step 4: if enough sites signed the same list, reveal one kind of share for each peer."""
        state = self.load(request)
        context, cohort = state.context, state.confirmed
        if cohort is None:
            raise RefusedError("out-of-order")
        if state.revealed is not None:
            return state.revealed
        context.check_cohort(list(request.signatures), cohort, self.identity.name)
        if request.roster:
            self._accept(request.roster)
        signed = context.signed_cohort(cohort)
        for peer, signature in request.signatures.items():
            (request.roster or state.roster).verify(peer, signature, signed)

        revealed = messages.RevealedShares(
            seeds={peer: seed for peer, (seed, _) in state.held.items() if peer in cohort},
            masking_keys={peer: key for peer, (_, key) in state.held.items() if peer not in cohort},
        )
        self._save(state, revealed=revealed, held={})
        return revealed

    def load(self, request: messages.LaterRequest) -> SlotState:
        """The state of the attempt that a request names."""
        state = self.store.load(request.slot)
        if state is None or request.attempt > state.context.attempt:
            raise RefusedError("out-of-order")
        if request.attempt < state.context.attempt:
            raise RefusedError("old-attempt")
        # The site may have been restarted on stricter terms since step 0.
        self._check_terms(state.roster, state.context)
        return state

    def _accept(self, roster: messages.IdentityRoster) -> None:
        if roster.fingerprint != self.pinned and (self.pinned or not self.check_roster):
            raise RefusedError("other-roster")
        if roster.keys.get(self.identity.name) != self.identity.public:
            raise RefusedError("not-on-roster")
        if self.check_roster:
            self.check_roster(roster)

    def _check_terms(self, roster: messages.IdentityRoster, context: messages.Context) -> None:
        if self.pinned not in (None, context.roster):
            raise RefusedError("other-roster")
        is_too_few = context.min_cohort < max(roster.min_cohort, self.min_cohort)
        if is_too_few or (self.pinned and context.takes_majority):
            raise RefusedError("small-cohort")

    def _record(self, subject: Subject, context: messages.Context, cohort: tuple[str, ...]) -> None:
        run, number = context.slot.run, context.slot.round
        if earlier := self.store.load_confirmed(run, subject.name):
            if subject.has_one_cohort and earlier.cohort != cohort:
                raise RefusedError("other-cohort")
            if subject.has_one_cohort or earlier.round > number:
                return
        confirmed = Confirmed(round=number, request=context.request, cohort=cohort)
        self.store.save_confirmed(run, subject.name, confirmed)

    def _save(self, state: SlotState, **changes: object) -> None:
        self.store.save(state.model_copy(update=changes))


def _require_same(asked: object, answered: object) -> None:
    if asked != answered:
        raise RefusedError("changed-request")

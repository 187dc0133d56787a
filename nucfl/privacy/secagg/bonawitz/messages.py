"""What travels: the roster of identity keys, a sum's context, and each step's request and reply.

Everything signed, sealed or derived is bound to the whole context. Step 2's reply is a bare vector.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, NonNegativeInt, model_validator

from nucfl.privacy.secagg.bonawitz.encoding import Layout
from nucfl.privacy.secagg.bonawitz.shamir import SHARE_BYTES
from nucfl.privacy.secagg.bonawitz.values import (
    Bytes32,
    RefusedError,
    Value,
    frame,
    frame_list,
    sha256,
)

# With two sites in a sum, each could subtract its own input and read the other's.
MIN_COHORT = 3
# That is accepted where the masks are only to keep an update from the server.
PAIR = 2


@dataclass(frozen=True)
class Identity:
    name: str
    key: Ed25519PrivateKey

    @classmethod
    def generate(cls, name: str) -> Self:
        return cls(name, Ed25519PrivateKey.generate())

    @classmethod
    def simulate(cls, name: str) -> Self:
        """A simulation's owner holds every site, so its identity keys need not be secret."""
        return cls(
            name, Ed25519PrivateKey.from_private_bytes(sha256(frame("simulated", site=name)))
        )

    @property
    def public(self) -> bytes:
        return self.key.public_key().public_bytes_raw()


class IdentityRoster(Value):
    keys: dict[str, Bytes32]  # public identity keys, by site
    min_cohort: int = MIN_COHORT

    @classmethod
    def simulate(cls, names: Iterable[str]) -> Self:
        return cls(keys={name: Identity.simulate(name).public for name in names})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not PAIR <= self.min_cohort <= len(self.keys):
            raise ValueError(f"the smallest cohort must be from {PAIR} to all the sites")
        if len(set(self.keys.values())) < len(self.keys):
            raise ValueError("two sites have the same identity key")
        return self

    @property
    def fingerprint(self) -> str:
        """What a site pins: the number of sites, then the roster's SHA-256.

        Each site checks its own key. So if as many sites as that number hold one fingerprint,
        the roster has no room for a key of the coordinator's.
        """
        members = frame_list(*(part for member in sorted(self.keys.items()) for part in member))
        digest = sha256(frame("roster", members=members, min_cohort=self.min_cohort))
        return f"{len(self.keys)}-{digest.hex()}"

    def verify(self, name: str, signature: bytes, signed: bytes) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.keys[name]).verify(signature, signed)
        except (InvalidSignature, KeyError):
            raise RefusedError("bad-signature") from None


class Slot(Value):
    """A slot gives one sum, ever. Two sums that differed by one site would expose that site."""

    run: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]  # it names a folder
    round: NonNegativeInt
    question: str


class Context(Value):
    roster: str  # its fingerprint
    slot: Slot
    attempt: NonNegativeInt
    invited: tuple[str, ...]
    min_cohort: int  # the roster's, or more where an invited site asks for more
    # The hash of all that the sites compute their inputs from. A server that could give one site
    # another model could make the others' updates zero, and read that site's from the sum.
    request: Bytes32
    layout: Layout
    # A majority stops a server that acts alone. Two thirds also stop one that some sites help.
    takes_majority: bool = False

    @property
    def threshold(self) -> int:
        """The fewest sites that any step may go on with, and the shares that give a secret."""
        invited = len(self.invited)
        return max(self.min_cohort, (invited // 2 if self.takes_majority else 2 * invited // 3) + 1)

    @property
    def digest(self) -> bytes:
        return _digest(self)

    def position(self, name: str) -> int:
        """Where the site's Shamir shares lie on their polynomials."""
        return self.invited.index(name) + 1

    def check_cohort(self, cohort: Sequence[str], within: Collection[str], own: str) -> None:
        """A site's check of every list of sites that it is given."""
        if len(set(cohort)) < len(cohort) or own not in cohort or not set(cohort) <= set(within):
            raise RefusedError("bad-cohort")
        if len(cohort) < self.threshold:
            raise RefusedError("small-cohort")

    def signed_keys(self, name: str, sealing: bytes, masking: bytes) -> bytes:
        return frame("advertise", context=self.digest, site=name, sealing=sealing, masking=masking)

    def signed_cohort(self, cohort: Collection[str]) -> bytes:
        return frame("confirm", context=self.digest, cohort=frame_list(*sorted(cohort)))


@lru_cache(maxsize=16)  # every signature and key needs it
def _digest(context: Context) -> bytes:
    return sha256(
        frame(
            "context of a majority" if context.takes_majority else "context",
            roster=context.roster,
            run=context.slot.run,
            round=context.slot.round,
            question=context.slot.question,
            attempt=context.attempt,
            invited=frame_list(*context.invited),
            min_cohort=context.min_cohort,
            request=context.request,
            layout=context.layout.framed(),
        )
    )


Share = Annotated[bytes, Field(min_length=SHARE_BYTES, max_length=SHARE_BYTES)]


class AdvertiseRequest(Value):
    roster: IdentityRoster
    context: Context


class PublicKeys(Value):
    sealing: Bytes32
    masking: Bytes32
    signature: bytes


class LaterRequest(Value):
    """After step 0 a site works from the context that it stored, which this names."""

    slot: Slot
    attempt: int


class ShareRequest(LaterRequest):
    keys: dict[str, PublicKeys]  # U1


class SealedShares(Value):
    by_recipient: dict[str, bytes]


class MaskRequest(LaterRequest):
    by_sender: dict[str, bytes]  # U2, less the site itself


class ConfirmRequest(LaterRequest):
    cohort: tuple[str, ...]  # U3


class Confirmation(Value):
    signature: bytes


class UnmaskRequest(LaterRequest):
    """It cannot ask for particular shares: the cohort that the site confirmed decides them."""

    signatures: dict[str, bytes]
    roster: IdentityRoster | None = None  # the one that signed, if a key has changed since step 0


class RevealedShares(Value):
    seeds: dict[str, Share]  # of the self-masks of U3
    masking_keys: dict[str, Share]  # of U2 - U3

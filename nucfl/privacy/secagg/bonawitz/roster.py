"""Who may take part. Each site makes its own identity key, and pins the list of them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import model_validator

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
        if not MIN_COHORT <= self.min_cohort <= len(self.keys):
            raise ValueError(f"the smallest cohort must be from {MIN_COHORT} to all the sites")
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
        except InvalidSignature:
            raise RefusedError("bad-signature") from None

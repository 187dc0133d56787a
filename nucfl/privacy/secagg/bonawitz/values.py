"""What the other modules share: typed values, their framing, and the reasons to refuse."""

import hashlib
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]

REASONS = {
    "other-roster": "the server's roster is not the one that the site pinned with --roster",
    "stranger": "the roster holds a site that does not train in this study",
    "not-on-roster": "the roster does not hold the site's own identity key under its name",
    "small-cohort": "the cohort is smaller than the site accepts",
    "bad-cohort": "the cohort repeats a site, lacks this one, or holds one that cannot be in it",
    "bad-signature": "a signature is not its site's, or was made for another request",
    "repeated-key": "two of the cohort's keys are equal",
    "bad-key": "one of the cohort's keys is not a usable public key",
    "bad-share": "a peer's shares were altered, or sealed for another site or request",
    "other-request": "the model or settings are not those that the whole cohort signed",
    "other-layout": "the site's arrays do not have the names and shapes that the server expects",
    "out-of-range": "a value is NaN or too large to be masked, as when training diverges",
    "diverged": "its update holds NaN or infinity, or its loss shows that training diverged",
    "other-state": "the state to start from is not that of the site's last confirmed sum",
    "other-cohort": "a sum over these rows and this model was confirmed for other sites",
    "old-attempt": "the request belongs to an attempt that is over",
    "slot-closed": "the site has already confirmed a cohort for this sum, or the round is over",
    "out-of-order": "the site has not done the step before, or has lost its record of it",
    "changed-request": "the site has already answered another version of this step",
}


class RefusedError(Exception):
    """A message broke the protocol's rules. The reason is a fixed word, so it may leave a site."""

    def __init__(self, reason: str) -> None:
        super().__init__(REASONS[reason])
        self.reason = reason


class Value(BaseModel):
    """An immutable value that travels, or is stored, as JSON."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64"
    )

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls.model_validate_json(content)


def frame(purpose: str, /, **fields: bytes | str | int) -> bytes:
    """The bytes to sign, hash or derive from: every label and field follows its own length."""
    return frame_list(
        "nucfl masking 1", purpose, *(part for field in fields.items() for part in field)
    )


def frame_list(*items: bytes | str | int) -> bytes:
    parts = [item if isinstance(item, bytes) else str(item).encode() for item in items]
    return b"".join(len(part).to_bytes(8, "big") + part for part in parts)


def sha256(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()

"""Each step's request and reply. Step 2's reply is the masked vector itself."""

from typing import Annotated

from pydantic import Field

from nucfl.privacy.secagg.bonawitz.context import Context, Slot
from nucfl.privacy.secagg.bonawitz.roster import IdentityRoster
from nucfl.privacy.secagg.bonawitz.shamir import SHARE_BYTES
from nucfl.privacy.secagg.bonawitz.values import Bytes32, Value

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


class RevealedShares(Value):
    seeds: dict[str, Share]  # of the self-masks of U3
    masking_keys: dict[str, Share]  # of U2 - U3

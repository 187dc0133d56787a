"""What one sum is about. Everything signed, sealed or derived is bound to all of it."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Annotated

from pydantic import Field, NonNegativeInt

from nucfl.privacy.secagg.bonawitz.encoding import Layout
from nucfl.privacy.secagg.bonawitz.values import (
    Bytes32,
    RefusedError,
    Value,
    frame,
    frame_list,
    sha256,
)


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

    @property
    def threshold(self) -> int:
        """The fewest sites that any step may go on with, and the shares that give a secret."""
        return max(self.min_cohort, 2 * len(self.invited) // 3 + 1)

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
            "context",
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

"""Adding under masks: whom to invite, when to begin again, and how to resume."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message

from nucfl.privacy.masking.context import Context
from nucfl.privacy.masking.encoding import Layout
from nucfl.privacy.masking.roster import Roster
from nucfl.privacy.masking.server import Collector, Unmasker
from nucfl.protocol.faults import Failure
from nucfl.protocol.masking import hash_request, name_slot
from nucfl.protocol.messages import Instruction
from nucfl.server.masked.journal import Journal
from nucfl.server.masked.steps import MaskedSum, Steps
from nucfl.server.transport import Transport


@dataclass(frozen=True)
class Wanted:
    label: str
    sites: Sequence[str]
    layout: Callable[[Sequence[str]], Layout]  # for the sites that are invited


class Adder:
    def __init__(self, transport: Transport, identities: Roster, journal: Journal) -> None:
        self.identities, self.journal = identities, journal
        self._steps = Steps(transport)

    def add(
        self,
        work: Mapping[str, Message],
        wanted: Sequence[Wanted],
        quorum: int = 0,
        is_acceptable: Callable[[MaskedSum], bool] = lambda first: True,
    ) -> list[MaskedSum]:
        """Send each site its `work`, and add up the wanted parts of the results.

        The first sum is tried again without the sites that left, while enough remain. The others
        only ride along. Nothing is confirmed unless the first `is_acceptable` to the caller.
        """
        any_message = next(iter(work.values()))
        request, instruction = hash_request(any_message), Instruction.read(any_message)
        sums = [
            MaskedSum(one.label, name_slot(instruction, one.label, request), list(one.sites))
            for one in wanted
        ]
        first = sums[0]
        if self._restore(first):
            for rider in sums[1:]:
                self._restore(rider)
        else:
            while self._invite(sums, wanted, request):
                is_collected = self._collect(sums, work, max(quorum, self.identities.min_cohort))
                if not is_acceptable(first):
                    return sums
                if is_collected:
                    self._store(sums)
                    break
        if first.is_confirmed:
            self._unmask([one for one in sums if one.is_confirmed])
        return sums

    def _invite(self, sums: list[MaskedSum], wanted: Sequence[Wanted], request: bytes) -> bool:
        """Begin an attempt, unless too few sites are left for the first sum."""
        attempt, own_minimum = self.journal.next_attempt(), self._steps.min_cohorts
        for one, plan in zip(sums, wanted, strict=True):
            invited = [name for name in one.willing if name not in sums[0].failures]
            while strict := [name for name in invited if own_minimum.get(name, 0) > len(invited)]:
                for name in strict:
                    text = f"it joins only sums of at least {own_minimum[name]} sites"
                    one.failures[name] = Failure(text)
                    invited.remove(name)
            one.half, one.sites, one.needed = None, tuple(invited), self.identities.min_cohort
            if len(invited) >= one.needed:
                context = Context(
                    roster=self.identities.fingerprint,
                    slot=one.slot,
                    attempt=attempt,
                    invited=tuple(sorted(invited)),
                    min_cohort=max(one.needed, *(own_minimum.get(name, 0) for name in invited)),
                    request=request,
                    layout=plan.layout(invited),
                )
                one.half = Collector(self.identities, context)
        return sums[0].half is not None

    def _collect(self, sums: list[MaskedSum], work: Mapping[str, Message], quorum: int) -> bool:
        """Steps 0 to 2. False if the first sum needs another attempt."""
        first, known = sums[0].half, dict(self._steps.min_cohorts)
        assert isinstance(first, Collector)
        threshold = first.context.threshold
        self._steps.take("advertise", sums, quorum)
        if self._steps.min_cohorts != known or len(first.keys) < threshold:
            return False
        self._steps.take("share", sums, quorum)
        if len(first.sealed) < threshold:
            return False
        self._steps.take("mask", sums, quorum, work)
        return len(first.added) >= threshold

    def _store(self, sums: list[MaskedSum]) -> None:
        # The first goes last, because it is the one that says that the others are there.
        for one in reversed(sums):
            half = one.half
            if isinstance(half, Collector) and len(half.added) >= half.context.threshold:
                cohort = half.cohort()
                self.journal.save_sum(cohort, half.total, one.failures)
                one.half, one.masked, one.is_confirmed = Unmasker(cohort), half.total, True
            else:
                self.journal.forget(one.slot)

    def _restore(self, one: MaskedSum) -> bool:
        if stored := self.journal.load(one.slot):
            one.half, one.masked, one.failures = stored
            one.is_confirmed = True
        return one.is_confirmed

    def _unmask(self, sums: list[MaskedSum]) -> None:
        """Steps 3 and 4, for the sums whose shares are not yet in the journal."""
        halves = {one.label: one.half for one in sums if isinstance(one.half, Unmasker)}
        before = {one.label: dict(one.failures) for one in sums}
        if pending := [one for one in sums if not halves[one.label].shares]:
            quorum = max(halves[one.label].context.threshold for one in pending)
            self._steps.take("confirm", pending, quorum)
            self._steps.take("unmask", pending, quorum)
        for one in sums:
            half = halves[one.label]
            one.needed, one.layout = half.context.threshold, half.context.layout
            if len(half.shares) < one.needed:
                one.sites = tuple(name for name in half.cohort.sites if name not in one.failures)
                continue
            assert one.masked is not None
            one.sums, one.sites, one.masked = half.open(one.masked), half.cohort.sites, None
            one.failures = before[one.label]  # a site that left after step 2 is in the sum
            if one in pending:
                self.journal.save_shares(half)

"""Adding under masks: whom to invite, when to begin again, and how to resume."""

import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from flwr.app import Message

from nucfl.config.sections import Config
from nucfl.errors import InputError, listing
from nucfl.privacy.secagg.addends import addends_of
from nucfl.privacy.secagg.bonawitz.messages import MIN_COHORT, PAIR, Context, IdentityRoster, Slot
from nucfl.privacy.secagg.bonawitz.server import Collector, Unmasker
from nucfl.privacy.secagg.journal import Journal, StoredSum
from nucfl.privacy.secagg.mode import WITHOUT_MASKS, is_masked, masks_everything
from nucfl.privacy.secagg.steps import MaskedSum, Steps
from nucfl.privacy.secagg.wire import name_rows, name_slot
from nucfl.protocol.answers import Sum
from nucfl.protocol.faults import SHARES_LOST, SUM_LOST, Failure, explain_failures
from nucfl.protocol.messages import ASK
from nucfl.protocol.requests import LocalTraining
from nucfl.runs.checkpoint import Member
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.strategies.base import sample_size
from nucfl.strategies.updates import UpdateSum


class SecureAggregator(Aggregator):
    """Of a masked request it learns the total and nothing else. `plain` adds any other.

    Only real sites have a roster that they compared, for `read_roster` to read.
    """

    def __init__(
        self,
        plain: Aggregator,
        config: Config,
        folder: RunFolder,
        read_roster: Callable[[], IdentityRoster] | None,
    ) -> None:
        super().__init__(plain.transport)
        self._plain, self._config, self._masks_all = plain, config, masks_everything(config)
        names = [n for n in self.transport.names.values() if not config.evaluation.is_external(n)]
        self._compared = read_roster() if read_roster and self._masks_all else None
        self._fewest = PAIR
        if self._masks_all:
            self._fewest = self._compared.min_cohort if self._compared else MIN_COHORT
            self.min_cohort = self._fewest
        if (sampled := sample_size(len(names), config.strategy.fraction)) < self._fewest and names:
            advice = "Add sites." if len(names) < self._fewest else "Raise strategy.fraction."
            raise InputError(
                f"privacy.secure_aggregation needs at least {self._fewest} sites in each sum, and "
                f"a round has {sampled}. {advice} {WITHOUT_MASKS}"
            )
        if not self._masks_all:
            self._fewest = max(PAIR, config.strategy.min_clients or 0)
        elif not self._compared:
            self._compared = IdentityRoster.simulate(names)
        path = folder.checkpoint_dir / "masks"
        if read_roster is None and path.exists():  # simulated sites forget their slots at a stop
            shutil.rmtree(path)
        self._journal = Journal(path)
        self._members: Mapping[str, Member] = {}
        self._min_cohorts: dict[str, int] = {}  # of the sites that have asked for a larger one

    def follow(self, members: Mapping[str, Member]) -> None:
        self._members = members

    def end_round(self, experiment: str, number: int) -> None:
        self._journal.forget(Slot(run=experiment, round=number, question=LocalTraining.name))
        self._journal.forget_before(number)

    def add_up(self, messages: Mapping[str, Message], sums: Sequence[Sum], quorum: int) -> None:
        """The first masked sum is tried again without the sites that left, while enough remain.

        The others share its messages, and get no retry of their own. Those that are not masked
        count the sites of its cohort.
        """
        hidden = [one for one in sums if is_masked(self._config, type(one.request))]
        if not hidden:
            self._plain.add_up(messages, sums, quorum)
            return
        first, roster = hidden[0], self._compared or self._gather_keys(hidden[0])
        steps = Steps(self.transport, messages, first, self._min_cohorts, not self._masks_all)
        masked = [self._begin(total, steps) for total in hidden]
        if self._restore(masked[0], roster):
            for other in masked[1:]:
                self._restore(other, roster)
        elif roster:
            self._try_until_stored(steps, masked, roster, quorum)
        if masked[0].masked is not None:
            self._unmask(steps, [one for one in masked if one.masked is not None])
        for site, reply in _replies(masked[0]).items():
            for total in sums if site in first.counted else ():
                if total not in hidden:
                    total.take(site, reply)
        for one in masked:
            if one.masked is None and one.total.asked:
                self._explain_shortage(one, quorum - len(first.withheld) if one is masked[0] else 0)

    def _gather_keys(self, first: Sum) -> IdentityRoster | None:
        """The roster of the keys that came with the sites' descriptions, if there are enough."""
        holders = Counter(member.identity for member in self._members.values())
        keys = {}
        for name, member in sorted(self._members.items()):
            if member.identity and holders[member.identity] == 1:
                keys[name] = bytes.fromhex(member.identity)
            elif name in first.asked:
                first.failures[name] = Failure("it has sent no identity key that is its own alone")
                member.is_outdated = True
        return IdentityRoster(keys=keys, min_cohort=PAIR) if len(keys) >= PAIR else None

    def _begin(self, total: Sum, steps: Steps) -> MaskedSum:
        request, instruction = total.request, steps.instruction
        slot = name_slot(instruction, request.name, steps.request)
        rows = name_rows(request, steps.message)
        cohort = self._journal.load_cohort(rows) if rows else None
        if cohort:
            total.withheld |= {site: "" for site in total.asked if site not in cohort}
        return MaskedSum(total, addends_of(request, self._config), slot, rows, cohort)

    def _try_until_stored(
        self, steps: Steps, sums: list[MaskedSum], roster: IdentityRoster, quorum: int
    ) -> None:
        one, first = sums[0], sums[0].total
        while one.masked is None and self._invite(sums, roster, steps.request):
            is_collected = self._collect(steps, sums, max(quorum, self._fewest))
            lacking = {s: own for s, own in first.failures.items() if own.code == "no-roster"}
            if lacking and not steps.instruction.round:
                raise InputError(explain_failures(lacking))
            for site in () if self._compared else lacking:  # it has made itself a new key
                self._members[site].is_outdated = True
            if one.too_large and one.widening < one.addends.widest:
                # Without masks these updates would count, so all sites send wider words.
                first.failures = {s: f for s, f in first.failures.items() if s not in one.too_large}
                one.widening, one.too_large, is_collected = one.widening + 1, set(), False
            # A site confirms one cohort for each sum, so none is asked to for a useless one.
            if first.must_restart or len(first.asked) - len(first.failures) < quorum:
                break
            if is_collected:
                self._store(sums, steps.state_name)

    def _invite(self, sums: list[MaskedSum], roster: IdentityRoster, request: bytes) -> bool:
        """Begin an attempt, unless too few sites are left for the first sum."""
        attempt, own_minimum = self._journal.next_attempt(), self._min_cohorts
        for one in sums:
            total, one.half, one.beside = one.total, None, {}
            invited = [name for name in total.willing if name not in sums[0].total.failures]
            while strict := [name for name in invited if own_minimum.get(name, 0) > len(invited)]:
                for name in strict:
                    text = f"it joins only sums of at least {own_minimum[name]} sites"
                    total.failures[name] = Failure(text)
                    invited.remove(name)
            if len(invited) >= self._fewest and set(one.cohort or ()) <= set(invited):
                context = Context(
                    roster=roster.fingerprint,
                    slot=one.slot,
                    attempt=attempt,
                    invited=tuple(sorted(invited)),
                    min_cohort=max(self._fewest, *(own_minimum.get(n, 0) for n in invited)),
                    request=request,
                    layout=one.addends.lay_out(total, invited, one.widening),
                    takes_majority=not self._masks_all,
                )
                one.half = Collector(roster, context)
        return sums[0].half is not None

    def _collect(self, steps: Steps, sums: list[MaskedSum], quorum: int) -> bool:
        """Steps 0 to 2. False if the first sum needs another attempt."""
        first, half, known = sums[0], sums[0].half, dict(self._min_cohorts)
        assert isinstance(half, Collector)
        steps.take("advertise", sums, quorum)
        if self._min_cohorts != known or not first.is_enough(half.keys):
            return False
        steps.take("share", sums, quorum)
        if not first.is_enough(half.sealed):
            return False
        steps.take("mask", sums, quorum)
        return first.is_enough(half.added)

    def _store(self, sums: list[MaskedSum], state_name: str) -> None:
        # The main sum is saved last, since a resume takes its file to mean that all were saved.
        for one in reversed(sums):
            half, total = one.half, one.total
            if not (isinstance(half, Collector) and one.is_enough(half.added)):
                self._journal.forget(one.slot)
                continue
            # A plain run adds in this order, and float64 sums depend on it.
            beside = {site: one.beside[site] for site in total.asked if site in one.beside}
            stored = StoredSum(half.cohort(), half.total, total.failures, beside, state_name)
            self._journal.save_sum(stored)
            self._adopt(one, stored, None)

    def _restore(self, one: MaskedSum, roster: IdentityRoster | None) -> bool:
        if stored := self._journal.load_sum(one.slot):
            self._adopt(one, stored, None if self._compared else roster)
            one.total.failures = {s: f for s, f in stored.failures.items() if s in one.total.asked}
            assert isinstance(one.half, Unmasker)
            one.half.shares = self._journal.load_shares(one.slot)
        return bool(stored)

    def _adopt(self, one: MaskedSum, stored: StoredSum, roster: IdentityRoster | None) -> None:
        one.half, one.masked = Unmasker(stored.cohort, roster), stored.total
        one.beside = stored.beside
        if one.rows and not one.cohort:
            self._journal.save_cohort(one.rows, stored.cohort.sites)
        if isinstance(one.total, UpdateSum):
            one.total.attempt = stored.state_name

    def _unmask(self, steps: Steps, sums: list[MaskedSum]) -> None:
        """Steps 3 and 4, for the sums whose shares are not yet in the journal."""
        halves = {one.name: one.half for one in sums if isinstance(one.half, Unmasker)}
        before = {one.name: dict(one.total.failures) for one in sums}
        if pending := [one for one in sums if not halves[one.name].shares]:
            quorum = max(halves[one.name].context.threshold for one in pending)
            steps.take("confirm", pending, quorum)
            steps.take("unmask", pending, quorum)
        for one in sums:
            half, total = halves[one.name], one.total
            if len(half.shares) < (needed := half.context.threshold):
                left = sum(name not in total.failures for name in half.cohort.sites)
                _explain(
                    total,
                    f"{needed} of the sites that confirmed a masked sum must stay to open it, and "
                    f"only {left} did. They cannot be replaced",
                )
                total.awaits_sites = True
                self._explain_loss(one, len(half.cohort.sites) - needed)
                continue
            assert one.masked is not None
            arrays = half.open(one.masked)
            total.failures = before[one.name]  # a site that left after step 2 is in the sum
            if one in pending:
                self._journal.save_shares(half)
            details: dict[str, Mapping[str, float]] = {site: {} for site in one.beside}
            for site, reply in _replies(one).items():
                if site in total.asked and not self._masks_all:
                    details[site] = one.addends.read_details(total, site, reply)
            try:
                one.addends.decode(total, arrays, half.context.layout, details)
            except (ValueError, OverflowError):
                _explain(total, "the sum is impossible, so some site's part is false")

    def _explain_loss(self, one: MaskedSum, spare: int) -> None:
        """No resume can open a sum once more than `spare` of its sites have lost their shares."""
        total, last = one.total, one.slot.round - 1
        lost = sorted(site for site, own in total.failures.items() if own.code == SHARES_LOST)
        if len(lost) <= spare:
            return
        advice = f"Unless the state folder of {listing(lost)} is restored, start a new run"
        if isinstance(total, UpdateSum) and last > 0 and not self._config.privacy.epsilon:
            advice += f", or end this one at its last good round with --resume --set rounds={last}"
        total.why_empty += f". {advice}"
        total.failures |= {site: Failure(total.failures[site].text, SUM_LOST) for site in lost}

    def _explain_shortage(self, one: MaskedSum, wanted: int) -> None:
        total, needed = one.total, max(self._fewest, wanted)
        if missing := set(one.cohort or ()) - set(total.willing):
            _explain(
                total,
                f"this model's sums over those rows were opened with {listing(sorted(missing))}, "
                "and a sum over fewer sites could be subtracted from them",
            )
            total.awaits_sites = missing <= one.absent
            return
        left = len(total.willing)
        _explain(total, f"a masked sum needs {needed} sites, and only {left} could take part")
        total.awaits_sites = left + len(one.absent) >= needed


def _replies(one: MaskedSum) -> dict[str, Message]:
    """What came beside each masked vector, in the form that a `Sum` reads."""
    return {site: Message(content, 0, ASK) for site, content in one.beside.items()}


def _explain(total: Sum, clause: str) -> None:
    total.why_empty = f"{clause}. {explain_failures(total.failures)}".rstrip(". ")

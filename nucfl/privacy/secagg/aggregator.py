"""Adding under masks: whom to invite, when to begin again, and how to resume."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from flwr.app import Message
from pydantic import BaseModel
from safetensors.numpy import save

from nucfl.config.sections import Config
from nucfl.errors import InputError
from nucfl.privacy.secagg.addends import addends_of
from nucfl.privacy.secagg.bonawitz.encoding import Vector
from nucfl.privacy.secagg.bonawitz.messages import (
    MIN_COHORT,
    Context,
    IdentityRoster,
    RevealedShares,
    Slot,
)
from nucfl.privacy.secagg.bonawitz.server import Cohort, Collector, Unmasker
from nucfl.privacy.secagg.bonawitz.values import sha256
from nucfl.privacy.secagg.steps import MaskedSum, Steps
from nucfl.privacy.secagg.wire import hash_request, name_slot
from nucfl.protocol.answers import Sum
from nucfl.protocol.faults import Failure, explain_failures
from nucfl.protocol.messages import Instruction
from nucfl.protocol.requests import LocalTraining
from nucfl.runs.folder import RunFolder, header, read_tensors
from nucfl.runtime.files import write_atomically
from nucfl.server.aggregator import Aggregator
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size

FORMAT = 1  # of the journal's files


class SecureAggregator(Aggregator):
    """It learns totals and nothing else. With no `identities`, the sites are simulated."""

    def __init__(
        self,
        transport: Transport,
        config: Config,
        folder: RunFolder,
        identities: IdentityRoster | None,
    ) -> None:
        super().__init__(transport)
        self.min_cohort = needed = identities.min_cohort if identities else MIN_COHORT
        if (sampled := sample_size(len(transport.names), config.strategy.fraction)) < needed:
            advice = "Add sites." if len(transport.names) < needed else "Raise strategy.fraction."
            raise InputError(
                f"privacy.secure_aggregation needs at least {needed} sites in each sum, and a "
                f"round has {sampled}. {advice}"
            )
        path = folder.checkpoint_dir / "masks"
        if identities is None and path.exists():  # simulated sites forget their slots at a stop
            shutil.rmtree(path)
        self._identities = identities or IdentityRoster.simulate(transport.names.values())
        self._config, self._journal = config, Journal(path)
        self._min_cohorts: dict[str, int] = {}  # of the sites that have asked for a larger one

    def name_attempt(self, number: int) -> str:
        """A resumed round may be finished from the journal, so its name must be the same."""
        return f"{number}-0"

    def end_round(self, experiment: str, number: int) -> None:
        self._journal.forget(Slot(run=experiment, round=number, question=LocalTraining.name))
        self._journal.forget_before(number)

    def add_up(self, messages: Mapping[str, Message], sums: Sequence[Sum], quorum: int) -> None:
        """The first sum is tried again without the sites that left, while enough remain.

        The others share its messages, and get no retry of their own.
        """
        any_message = next(iter(messages.values()))
        request, instruction = hash_request(any_message), Instruction.read(any_message)
        masked = [MaskedSum(one, name_slot(instruction, one.request.name, request)) for one in sums]
        steps, first = Steps(self.transport, messages, self._min_cohorts), sums[0]
        if self._restore(masked[0]):
            for other in masked[1:]:
                self._restore(other)
        while masked[0].masked is None and self._invite(masked, request):
            is_collected = self._collect(steps, masked, max(quorum, self.min_cohort))
            failures = first.failures.items()
            lacking = {site: failure for site, failure in failures if failure.code == "no-roster"}
            if lacking and not instruction.round:
                raise InputError(explain_failures(lacking))
            # A site confirms one cohort for each sum, so none is asked to for a useless one.
            if first.must_restart or len(first.asked) - len(first.failures) < quorum:
                break
            if is_collected:
                self._store(masked)
        if masked[0].masked is not None:
            self._unmask(steps, [one for one in masked if one.masked is not None])
        for one in masked:
            if one.masked is None and one.total.asked:
                wanted = quorum - len(first.withheld) if one is masked[0] else 0
                total, needed = one.total, max(self.min_cohort, wanted)
                left = len(total.willing)
                why = f"a masked sum needs {needed} sites, and only {left} could take part"
                _explain(total, why)
                total.awaits_sites = left + len(one.absent) >= needed

    def _invite(self, sums: list[MaskedSum], request: bytes) -> bool:
        """Begin an attempt, unless too few sites are left for the first sum."""
        attempt, own_minimum = self._journal.next_attempt(), self._min_cohorts
        for one in sums:
            total, one.half = one.total, None
            invited = [name for name in total.willing if name not in sums[0].total.failures]
            while strict := [name for name in invited if own_minimum.get(name, 0) > len(invited)]:
                for name in strict:
                    text = f"it joins only sums of at least {own_minimum[name]} sites"
                    total.failures[name] = Failure(text)
                    invited.remove(name)
            if len(invited) >= self.min_cohort:
                context = Context(
                    roster=self._identities.fingerprint,
                    slot=one.slot,
                    attempt=attempt,
                    invited=tuple(sorted(invited)),
                    min_cohort=max(self.min_cohort, *(own_minimum.get(n, 0) for n in invited)),
                    request=request,
                    layout=addends_of(total.request).lay_out(total, invited, self._config),
                )
                one.half = Collector(self._identities, context)
        return sums[0].half is not None

    def _collect(self, steps: Steps, sums: list[MaskedSum], quorum: int) -> bool:
        """Steps 0 to 2. False if the first sum needs another attempt."""
        first, known = sums[0].half, dict(self._min_cohorts)
        assert isinstance(first, Collector)
        threshold = first.context.threshold
        steps.take("advertise", sums, quorum)
        if self._min_cohorts != known or len(first.keys) < threshold:
            return False
        steps.take("share", sums, quorum)
        if len(first.sealed) < threshold:
            return False
        steps.take("mask", sums, quorum)
        return len(first.added) >= threshold

    def _store(self, sums: list[MaskedSum]) -> None:
        # The first goes last, because it is the one that says that the others are there.
        for one in reversed(sums):
            half = one.half
            if isinstance(half, Collector) and len(half.added) >= half.context.threshold:
                cohort = half.cohort()
                self._journal.save_sum(cohort, half.total, one.total.failures)
                one.half, one.masked = Unmasker(cohort), half.total
            else:
                self._journal.forget(one.slot)

    def _restore(self, one: MaskedSum) -> bool:
        if stored := self._journal.load(one.slot):
            one.half, one.masked, failures = stored
            one.total.failures = {s: f for s, f in failures.items() if s in one.total.asked}
        return bool(stored)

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
            sites, needed = half.cohort.sites, half.context.threshold
            if len(half.shares) < needed:
                left = sum(name not in total.failures for name in sites)
                _explain(
                    total,
                    f"{needed} of the sites that confirmed a masked sum must stay to open it, and "
                    f"only {left} did. They cannot be replaced",
                )
                total.awaits_sites = True
                continue
            assert one.masked is not None
            arrays = half.open(one.masked)
            total.failures = before[one.name]  # a site that left after step 2 is in the sum
            if one in pending:
                self._journal.save_shares(half)
            try:
                addends_of(total.request).decode(total, arrays, half.context.layout, sites)
            except (ValueError, OverflowError):
                _explain(total, "the sum is impossible, so some site's part is false")


def _explain(total: Sum, clause: str) -> None:
    total.why_empty = f"{clause}. {explain_failures(total.failures)}".rstrip(". ")


class _Starts(BaseModel):
    count: int


class _Entry(BaseModel):
    cohort: Cohort
    failures: dict[str, Failure]


class _Shares(BaseModel):
    by_site: dict[str, RevealedShares]


class Journal:
    """The masked sums that sites may have confirmed, kept until a checkpoint makes them needless.

    A site confirms one cohort for a slot, so a resumed server must finish from here.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / "starts.safetensors"
        starts = read_tensors(path, "np", FORMAT, _Starts)[1].count + 1 if path.exists() else 0
        _write(path, _Starts(count=starts))
        self._attempt = starts << 32

    def next_attempt(self) -> int:
        """Higher than any before it, those of earlier starts included."""
        self._attempt += 1
        return self._attempt

    def save_sum(self, cohort: Cohort, total: Vector, failures: dict[str, Failure]) -> None:
        entry = _Entry(cohort=cohort, failures=failures)
        _write(self._path(cohort.context.slot, "sum"), entry, total=total)

    def save_shares(self, unmasker: Unmasker) -> None:
        _write(self._path(unmasker.context.slot, "shares"), _Shares(by_site=unmasker.shares))

    def load(self, slot: Slot) -> tuple[Unmasker, Vector, dict[str, Failure]] | None:
        if not self._path(slot, "sum").exists():
            return None
        arrays, entry = read_tensors(self._path(slot, "sum"), "np", FORMAT, _Entry)
        unmasker = Unmasker(entry.cohort)
        if (path := self._path(slot, "shares")).exists():
            unmasker.shares = read_tensors(path, "np", FORMAT, _Shares)[1].by_site
        return unmasker, np.require(arrays["total"], requirements="W"), entry.failures

    def forget(self, slot: Slot) -> None:
        for part in ("sum", "shares"):
            self._path(slot, part).unlink(missing_ok=True)

    def forget_before(self, round_number: int) -> None:
        for folder in self._folder.iterdir():
            if folder.name.isdecimal() and int(folder.name) < round_number:
                shutil.rmtree(folder)

    def _path(self, slot: Slot, part: str) -> Path:
        return self._folder / str(slot.round) / f"{sha256(slot.to_bytes()).hex()}.{part}"


def _write(path: Path, facts: BaseModel, **arrays: Vector) -> None:
    write_atomically(path, save(arrays, header(FORMAT, facts)))

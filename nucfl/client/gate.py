"""The one door out of a site. It applies the protections, and logs what it really sends."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from flwr.app import Context, Message
from torch import OutOfMemoryError, Tensor

from nucfl.calibration.metrics import Floats
from nucfl.calibration.query import Predictions
from nucfl.client.model import LocalModel
from nucfl.client.rows import SiteRows
from nucfl.client.training import Trainer
from nucfl.config.plugins import is_custom
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.core import Answer, Disclosure, Request
from nucfl.data.splits import SiteData
from nucfl.errors import DivergedError, Fault, InputError, UnapprovedError, visible
from nucfl.models.network import Network
from nucfl.protocol.answers import encode_answers
from nucfl.protocol.faults import AWAITS_APPROVAL, BAD_INPUT, SITE_FAILED, encode_fault
from nucfl.protocol.messages import Assignment, Instruction, Plan
from nucfl.protocol.records import size_of
from nucfl.protocol.requests import LocalTraining
from nucfl.runs.model import Card, SiteSummary
from nucfl.runs.records import PrivacyStatement
from nucfl.runtime.files import cannot_write
from nucfl.runtime.system import is_disk_full

Trained = tuple[int, dict[str, float]]  # the steps taken, and the details that were measured
TrainingLoop = Callable[[Trainer], Trained]

log = logging.getLogger("nucfl")


class Keep(Protocol):
    """Where a real site's own model goes."""

    def receiving(self) -> AbstractContextManager[None]:
        """It sees any error in fitting or keeping the model, before a protection hides that."""

    def __call__(
        self, weights: Mapping[str, Tensor], card: Card, summary: SiteSummary, rows: SiteRows
    ) -> None: ...


def _refuse_overflow(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise DivergedError("the model gives NaN or infinity there, so training diverged")
    return logits


@dataclass(frozen=True)
class Job:
    """One message's work. The rows and the model are loaded when they are first asked for."""

    message: Message
    instruction: Instruction
    context: Context
    rows: Callable[[], SiteRows]
    model: Callable[[], LocalModel]  # it holds the weights that were sent
    assignment: Callable[[], Assignment]  # of a round of training
    # A protection may replace these five.
    floor: int = 1  # the fewest people in any cell of a query's answer
    is_pooled: bool = False  # the server opens this answer only in a sum over all sites
    screen: Callable[[Floats], Floats] = _refuse_overflow
    # It is given some rows, logits of those rows, and which part of the model they are from.
    blur: Callable[[Predictions, Floats, str], Floats] | None = None
    train: Callable[[TrainingLoop, Trainer], Trained] = lambda loop, trainer: loop(trainer)
    memo: dict[str, Any] = field(default_factory=dict)  # what the message's requests share


Work = Callable[[Job], Answer]


class SiteRequest(Request):
    """A request that brings its own site's half, and needs more than the model's predictions."""

    def answer(self, job: Job) -> Answer:
        raise NotImplementedError


class Protection:
    """One entry in a site's list of protections for a run. The defaults change nothing."""

    requests: tuple[type[Request], ...] = ()  # those that only a run with it makes
    splits_rows = False  # `divide` is then given all rows as training rows, and checks no size

    def disclose(self, request: type[Request], so_far: Disclosure, rows: int | None) -> Disclosure:
        """What leaves once this protection is applied. `rows` counts people, where it is known."""
        return so_far

    def answer(self, request: Request, job: Job, work: Work) -> Answer:
        """Do what `disclose` said. `work` gives the answer under the earlier protections."""
        return work(job)

    def approve(self, plan: Plan, read: Callable[[], SiteData]) -> None:
        """Called for each message, before all else. Nothing that `read` shows may leave."""

    def divide(self, data: SiteData, plan: Plan) -> SiteData:
        """The splits that the run uses, given those under the earlier protections."""
        return data

    def admit(self, rows: SiteRows) -> None:
        """Called once the rows are read for a plan. It may refuse them, or replace their digest."""

    def check_model(self, network: Network, rows: SiteRows) -> None:
        """Refuse a model as it is built, before the server's weights could disguise it."""

    def annotate(self, summary: SiteSummary, rows: SiteRows) -> None:
        """Add to the site's own report, which stays there."""


@dataclass(frozen=True)
class Rules:
    """What a site can be asked in one run, and the protections that its answers pass, in order."""

    config: Config
    policy: SitePolicy  # as it stands under that config
    requests: Mapping[str, type[Request]]
    protections: Sequence[Protection]
    # For a real site's own report.
    state_privacy: Callable[[SiteRows], PrivacyStatement | None] = lambda rows: None
    describe_rows: Callable[[SiteSummary, SiteRows], None] = lambda summary, rows: None

    @property
    def splits_rows(self) -> bool:
        return any(protection.splits_rows for protection in self.protections)

    def disclose(self, request: type[Request], rows: int | None = None) -> Disclosure:
        disclosure = request.disclose(self.config)
        for protection in self.protections:
            disclosure = protection.disclose(request, disclosure, rows)
        return disclosure

    def list_leaving(self) -> list[Disclosure]:
        """All that may leave in this run."""
        return [each for each in map(self.disclose, self.requests.values()) if not each.withheld]

    def protect(
        self, job: Job, requests: Sequence[Request], answer: Callable[..., Answer]
    ) -> tuple[dict[str, Answer], dict[str, Disclosure]]:
        """What may leave, by request. `answer(request, job)` is the site's unprotected half."""
        answers, disclosures = {}, {}
        for request in requests:
            rows = job.rows().count_people(request.split) if request.split else None
            disclosure = disclosures[request.name] = self.disclose(type(request), rows)
            work: Work = partial(answer, request)
            for protection in self.protections:
                work = partial(protection.answer, request, work=work)
            own = Answer(withheld=disclosure.withheld) if disclosure.withheld else work(job)
            details = {
                key: value for key, value in own.details.items() if key in disclosure.details
            }
            answers[request.name] = replace(own, details=details)
        return answers, disclosures


class Gate:
    """`make_rules` may refuse a config."""

    def __init__(
        self,
        policy: SitePolicy,
        make_rules: Callable[[Config], Rules],
        write_log: Callable[[str], None] | None = None,
    ) -> None:
        self.policy, self._make_rules, self._write_log = policy, make_rules, write_log
        self._rules: Rules | None = None
        self._config: Config | None = None
        self._shown: set[str] = set()
        self._last_error = ""

    def admit(self, config: Config) -> Rules:
        """Refuse a run that the site's policy does not allow, before its code is imported."""
        if self._rules and (self._config is config or self._config == config):
            self._config = config  # comparing takes as long as a small site's step
            return self._rules
        model = config.model.architecture or config.model.name
        for name in (model, config.strategy.name, config.calibration.loss):
            if is_custom(name) and not self.policy.simulated and name not in self.policy.allow:
                raise InputError(
                    f"The server asks for the code {name}, which this site's operator has not "
                    f"allowed. If you trust it, start nucfl client with --allow {name}.",
                    public=Fault("code-not-allowed", name),
                )
        self._rules, self._config = self._make_rules(config), config
        self._shown.clear()
        return self._rules

    def send(
        self, rules: Rules, job: Job, requests: Sequence[Request], answer: Callable[..., Answer]
    ) -> Message:
        answers, disclosures = rules.protect(job, requests, answer)
        content = encode_answers(answers)
        if self._write_log:
            line = _word_reply(answers, disclosures, size_of(content))
            self._write_log(f"round {job.instruction.round}: {line}")
            self._show(job, answers, disclosures)
        return Message(content, reply_to=job.message)

    def send_error(self, cause: Exception, message: Message) -> Message:
        """A simulated site's data and code are the user's own, so its errors may say everything."""
        if isinstance(cause, UnapprovedError):  # the log says so once, however often it is sent
            number = AWAITS_APPROVAL if cause.public.code == "unapproved" else SITE_FAILED
            return Message(encode_fault(number, cause.public), reply_to=message)
        if isinstance(cause, OSError) and is_disk_full(cause):
            cause = cannot_write(cause.filename or "this site's disk", cause)
        number, fault = SITE_FAILED, Fault("failed", exception=type(cause).__name__)
        detail = f"it failed with {type(cause).__name__}: {cause}"
        if isinstance(cause, InputError):
            fault, detail = cause.public, str(cause)
            number = SITE_FAILED if fault.code == "disk-full" else BAD_INPUT
        elif isinstance(cause, DivergedError):
            fault, detail = Fault("diverged"), str(cause)
        elif isinstance(cause, MemoryError | OutOfMemoryError):
            fault = Fault("out-of-memory")
        error = encode_fault(number, fault, detail if self.policy.simulated else None)
        if not self.policy.simulated and self._last_error != str(cause):
            log.error("%s", cause, exc_info=cause if fault.code == "failed" else None)
        self._last_error = str(cause)
        try:
            if self._write_log:
                self._write_log(f"sent an error: {error.reason}")
        except InputError as unlogged:  # what the log cannot hold may say nothing of the rows
            if unlogged.public != fault:
                log.error("%s", unlogged)
            error = encode_fault(SITE_FAILED, unlogged.public)
        return Message(error, reply_to=message)

    def _show(
        self, job: Job, answers: Mapping[str, Answer], disclosures: Mapping[str, Disclosure]
    ) -> None:
        """The log has every reply. The operator is shown each kind once, and then the rounds."""
        for name, answer in answers.items():
            disclosure = disclosures[name]
            line = f"Sent: {disclosure}."
            if answer.withheld:
                line = f"Withheld: {disclosure.wording} ({answer.withheld})."
            if line not in self._shown:
                log.info("%s", visible(line))
            self._shown.add(line)
        if (update := answers.get(LocalTraining.name)) and not update.withheld:
            log.info("Round %d/%d", job.instruction.round, job.instruction.plan.config.rounds)
            self._last_error = ""


def _word_reply(
    answers: Mapping[str, Answer], disclosures: Mapping[str, Disclosure], size: int
) -> str:
    sent, withheld = [], []
    for name, answer in answers.items():
        if answer.withheld:
            told = ", which the server is told" if answer.refusal else ""
            withheld.append(f"{disclosures[name].wording} ({answer.withheld}{told})")
        else:
            sent.append(str(disclosures[name]) + (f" ({answer.remark})" if answer.remark else ""))
    line = f"sent {'; '.join(sent) or 'nothing'} ({size} bytes)"
    return line + (f". Withheld: {'; '.join(withheld)}" if withheld else "")

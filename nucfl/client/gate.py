"""The one door out of a site. It applies the site's own terms, and logs what it really sends."""

import logging
from collections.abc import Callable
from dataclasses import replace

from flwr.app import Message

from nucfl.calibration.query import Query
from nucfl.client.masking import mask_work, refuse_unmasked
from nucfl.client.private import Private
from nucfl.client.protection import Protection
from nucfl.client.reply import Reply, encode_reply, list_content
from nucfl.config.plugins import is_custom
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.data.splits import SiteData
from nucfl.errors import DivergedError, Fault, InputError
from nucfl.privacy.ledger import Ledger
from nucfl.privacy.masking.site import Masker
from nucfl.protocol.faults import BAD_INPUT, SITE_FAILED, encode_fault
from nucfl.protocol.messages import Instruction, Plan
from nucfl.protocol.records import size_of

log = logging.getLogger("nucfl")


class Gate:
    """A simulated site's data and code are the user's own, so its errors may say everything."""

    def __init__(
        self,
        terms: SitePolicy,
        write_log: Callable[[str], None] | None = None,
        simulated: bool = False,
        ledger: Ledger | None = None,
    ) -> None:
        self.terms, self.simulated, self._write_log = terms, simulated, write_log
        self.ledger = ledger
        self._first_reading: object = None

    def admit(self, config: Config) -> None:
        """Refuse a run that the site's terms do not allow, before any of its code is imported."""
        if self.terms.secure_aggregation and not config.privacy.secure_aggregation:
            raise refuse_unmasked()
        for name in (config.model.name, config.strategy.name, config.calibration.loss):
            if is_custom(name) and not self.simulated and name not in self.terms.allow:
                raise InputError(
                    f"The server asks for the code {name}, which this site's operator has not "
                    f"allowed. If you trust it, start nucfl client with --allow {name}.",
                    public=Fault("code-not-allowed", name),
                )
        if self.terms.epsilon:
            self._insist_on_privacy(config)

    def _insist_on_privacy(self, config: Config) -> None:
        if not config.privacy.epsilon:
            raise InputError(
                "This site was started with --epsilon, and the server's run is not private. "
                "Ask the coordinator to set privacy.epsilon.",
                public=Fault("not-private", "privacy.epsilon"),
            )
        # Row counts and reading errors are free, so a server must not try setting after setting.
        reading = config.seed, config.data, config.evaluation, config.model.backbone
        self._first_reading = self._first_reading or reading
        if self._first_reading != reading:
            raise InputError(
                "The server has changed how the rows are read or split since this site started. "
                "If that was agreed, start the site again.",
                public=Fault("needs-restart"),
            )

    def protect(self, plan: Plan, data: SiteData) -> Protection:
        if plan.config.privacy.epsilon:
            return Private(plan, data, self.terms, self.simulated, self.ledger)
        return Protection(plan, data, self.terms, self.simulated)

    def release(
        self,
        work: Callable[[], Reply],
        message: Message,
        instruction: Instruction,
        masker: Masker | None,
    ) -> Message:
        """Do the work and send what it gives, under masks if the run has them."""
        privacy = instruction.plan.config.privacy
        reply = mask_work(message, masker, work) if privacy.secure_aggregation else work()
        return self.send(reply, message, instruction.round, bool(privacy.epsilon))

    def why_withheld(self, query: Query | type[Query], rows: int, config: Config) -> str:
        """Empty if the query may be answered."""
        if not query.suits(config):
            return "the run is not private" if query.is_noised else "it has no noised form"
        if not query.allowed_by(self.terms.share):
            return f"share = {self.terms.share}"
        if not rows:
            return "no rows"
        return f"--min-rows {self.terms.min_rows}" if rows < self.terms.min_rows else ""

    def preview(self, reply: Reply, is_noised: bool) -> str:
        """What `send` would log, for `nucfl check`."""
        reply = self._apply_share(reply)
        return list_content(encode_reply(reply), reply, is_noised)

    def _apply_share(self, reply: Reply) -> Reply:
        if self.terms.share != "none":
            return reply
        return replace(reply, metrics={k: v for k, v in reply.metrics.items() if k != "loss"})

    def send(
        self, reply: Reply, message: Message, round_number: int, is_noised: bool = False
    ) -> Message:
        reply = self._apply_share(reply)
        if not self.simulated:
            reply = replace(reply, own_model=None)
        content = encode_reply(reply)
        if self._write_log:
            line = f"round {round_number}: sent {list_content(content, reply, is_noised)}"
            line += f" ({size_of(content)} bytes)"
            if is_noised and reply.masked and reply.masked.vectors:
                line += ". All that comes from the rows was noised before it was masked"
            if withheld := [
                f"{a.query.wording} ({a.withheld})" for a in reply.answers if a.withheld
            ]:
                line += f". Withheld: {'; '.join(withheld)}"
            self._write_log(line)
        return Message(content, reply_to=message)

    def send_error(self, cause: Exception, message: Message) -> Message:
        number, fault = SITE_FAILED, Fault("failed", exception=type(cause).__name__)
        detail = f"it failed with {type(cause).__name__}: {cause}"
        if isinstance(cause, InputError):
            number, fault, detail = BAD_INPUT, cause.public, str(cause)
        elif isinstance(cause, DivergedError):
            fault, detail = Fault("diverged"), str(cause)
        error = encode_fault(number, fault, detail if self.simulated else None)
        if not self.simulated:
            log.error("%s", cause, exc_info=cause if fault.code == "failed" else None)
        if self._write_log:
            self._write_log(f"sent an error: {error.reason}")
        return Message(error, reply_to=message)

"""The one door out of a site. It applies the site's own terms, and logs what it really sends."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from nucfl.calibration.noised import NoisedQuery
from nucfl.calibration.query import Arrays, Predictions, Query
from nucfl.client.model import choose_methods
from nucfl.client.private import Noise, PrivateRun
from nucfl.config.plugins import is_custom
from nucfl.config.sections import Config
from nucfl.config.terms import Terms
from nucfl.data.splits import SiteData
from nucfl.errors import DivergedError, Fault, InputError
from nucfl.privacy.ledger import Ledger, SpentError
from nucfl.protocol import records
from nucfl.protocol.answers import pack_answers
from nucfl.protocol.faults import BAD_INPUT, SITE_FAILED, encode_fault
from nucfl.protocol.masking import Replies
from nucfl.protocol.messages import ENVELOPE, Description, Plan
from nucfl.protocol.records import records_of, size_of, to_record
from nucfl.runs.privacy import PrivacyStatement, state_privacy
from nucfl.strategies.contribution import Contribution
from nucfl.strategies.private_rules import check_private

log = logging.getLogger("nucfl")

_METRIC_WORDS = {records.EXAMPLES: "row count", records.EFFECTIVE_STEPS: "steps"}
_METRIC_WORDS[records.KEEPS_STATE] = "whether it keeps state"


@dataclass(frozen=True)
class Answer:
    query: Query
    sums: Arrays | None = None
    withheld: str = ""  # the reason, for the site's own log


@dataclass(frozen=True)
class Reply:
    """All that a site can have to send, other than an error."""

    description: Description | None = None
    contribution: Contribution | None = None  # of an additive algorithm
    update: Mapping[str, Arrays] = field(default_factory=dict)  # of any other, by record
    metrics: Mapping[str, float] = field(default_factory=dict)
    answers: Sequence[Answer] = ()
    own_model: str | None = None  # as JSON; only a simulated site lets it out
    masked: Replies | None = None  # if it is there, nothing else is sent
    is_private: bool = False  # made under differential privacy


class Gate:
    """A simulated site's data and code are the user's own, so its errors may say everything."""

    def __init__(
        self,
        terms: Terms,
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
        self._first_reading = self._first_reading or (config.seed, config.data)
        if self._first_reading != (config.seed, config.data):
            raise InputError(
                "The server has changed its seed or [data] since this site started. If that was "
                "agreed, start the site again.",
                public=Fault("needs-restart"),
            )

    def open_private_run(self, plan: Plan, data: SiteData) -> PrivateRun | None:
        if not plan.config.privacy.epsilon:
            return None
        assert self.ledger or self.simulated
        check_private(plan.config, choose_methods(plan)[0])
        return PrivateRun(plan, data, self.ledger, self.terms.epsilon)

    def state_privacy(self, name: str, config: Config, examples: int) -> PrivacyStatement | None:
        """For a real site's own report. It rests on nothing that the server says."""
        if self.simulated:
            return None
        listed = self.terms.share != "none" or config.privacy.epsilon
        statistics = ["the statistics that sent.log lists"] if listed else []
        statement = state_privacy(config, {name: examples}, [self.terms.share], statistics)
        if config.privacy.epsilon and self.ledger:
            epsilon, delta = self.ledger.spent()
            statement.headline += (
                f" This site's private runs have cost epsilon {epsilon:g} and delta {delta:.3g} "
                "in all."
            )
        return statement

    @contextmanager
    def hiding_errors(self, config: Config) -> Iterator[None]:
        """For exact work on the rows. In a private run, even that it failed must not leave."""
        try:
            yield
        except (InputError, OSError):  # the server's message or the site's disk, not the rows
            raise
        except Exception:
            if self.simulated or not config.privacy.epsilon:
                raise
            log.exception("This site could not fit its own model. The server is not told.")

    def answer(self, query: Query, predictions: Predictions, noise: Noise | None = None) -> Answer:
        """The model is not even run for a query that the terms rule out."""
        if cause := self.why_withheld(query, len(predictions.labels), private=bool(noise)):
            return Answer(query, withheld=cause)
        if noise and isinstance(query, NoisedQuery):
            try:
                return Answer(query, noise(query, predictions))
            except SpentError:
                return Answer(query, withheld="its budget is spent")
        sums = query.suppress(query.compute(predictions), self.terms.min_rows)
        return Answer(query, sums, "" if sums else f"--min-rows {self.terms.min_rows}")

    def why_withheld(self, query: Query | type[Query], rows: int, private: bool = False) -> str:
        if query.is_noised != private:
            return "it has no noised form" if private else "the run is not private"
        if not query.allowed_by(self.terms.share):
            return f"share = {self.terms.share}"
        if not rows:
            return "no rows"
        return f"--min-rows {self.terms.min_rows}" if rows < self.terms.min_rows else ""

    def preview(self, reply: Reply) -> str:
        """What `send` would log, for `nucfl check`."""
        reply = self._apply_share(reply)
        return _list_content(_encode(reply), reply)

    def _apply_share(self, reply: Reply) -> Reply:
        if self.terms.share != "none":
            return reply
        return replace(reply, metrics={k: v for k, v in reply.metrics.items() if k != "loss"})

    def send(self, reply: Reply, message: Message, round_number: int) -> Message:
        reply = self._apply_share(reply)
        if not self.simulated:
            reply = replace(reply, own_model=None)
        content = _encode(reply)
        if self._write_log:
            line = f"round {round_number}: sent {_list_content(content, reply)}"
            line += f" ({size_of(content)} bytes)"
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


def refuse_unmasked() -> InputError:
    return InputError(
        "The server asks for values without masks, which this site does not send. Its run needs "
        "privacy.secure_aggregation = true.",
        public=Fault("needs-masks"),
    )


def _encode(reply: Reply) -> RecordDict:
    if reply.masked:
        return reply.masked.to_records()
    content = RecordDict({name: to_record(arrays) for name, arrays in reply.update.items()})
    if reply.contribution:
        content[records.CONTRIBUTION] = to_record(reply.contribution.arrays)
    if reply.metrics:
        content[records.METRICS] = MetricRecord({**reply.metrics})
    if reply.description:
        content[ENVELOPE] = ConfigRecord({"description": reply.description.to_json()})
    elif reply.own_model:
        content[ENVELOPE] = ConfigRecord({"own_model": reply.own_model})
    elif reply.answers:
        answers = {answer.query.name: answer.sums for answer in reply.answers if answer.sums}
        content[ENVELOPE] = ConfigRecord({"answers": pack_answers(answers)})
    return content


def _list_content(content: RecordDict, reply: Reply) -> str:
    """In words. It is read back from the encoded message, so that the two cannot differ."""
    if reply.masked:
        return reply.masked.describe({a.query.name: a.query.wording for a in reply.answers})
    items = []
    for name, record in content.items():
        if name in (records.CONTRIBUTION, records.ARRAYS):
            items.append("a model update" + ", noised" * reply.is_private)
        elif name in records_of(content, MetricRecord):
            items.append(", ".join(_METRIC_WORDS.get(key, key) for key in record))
        elif name != ENVELOPE:
            items.append(name)
        elif "description" in record:
            moments = reply.description.data_schema.moments if reply.description else []
            scaling = " scaling sums," if any(m.count or m.withheld for m in moments) else ""
            what = (
                "declared schema, a keyed hash" if reply.is_private else f"schema,{scaling} hashes"
            )
            items.append(f"the {what} of the data, the row count and the policy")
            if reply.description and reply.description.subgroups:
                items.append("the names of its subgroups")
        else:
            sent = {key.partition("/")[0] for key in records.unpack(record["answers"])}
            queries = [answer.query for answer in reply.answers if answer.query.name in sent]
            items += [query.wording + ", noised" * query.is_noised for query in queries]
    return "; ".join(items) or "nothing"

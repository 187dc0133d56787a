"""The sites as the server knows them: who has joined, what they agreed on, and asking them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing

from flwr.app import ArrayRecord, Message, RecordDict

from nucfl.config.sections import Config
from nucfl.data.schema import agree, check_fits
from nucfl.errors import InputError, RunError, listing, reasons
from nucfl.protocol import messages
from nucfl.protocol.expected import check_answer
from nucfl.protocol.messages import ENVELOPE, Description, Orders, Plan, Split, envelope, field
from nucfl.protocol.questions import Answers, Question, allows, unpack_answers
from nucfl.protocol.records import ARRAYS, Arrays
from nucfl.runs.checkpoint import Member, Progress
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size

log = logging.getLogger("nucfl")


class Sites:
    def __init__(self, transport: Transport, config: Config, progress: Progress) -> None:
        self.transport, self.config, self.progress = transport, config, progress
        self.nodes: dict[str, int] = {}  # those that have joined, by name
        self._split = Split(
            seed=config.seed,
            reading=config.data.reading(),
            holdout=config.data.holdout,
            test=0 if progress.server_evaluates else config.data.test,
        )
        self._refused: dict[str, str] = {}
        self._awaited: list[str] = []
        self._plan_json = self._plan()

    @property
    def members(self) -> dict[str, Member]:
        return {name: self.progress.sites[name] for name in sorted(self.nodes)}

    def quorum(self, sites: int) -> int:
        strategy = self.config.strategy
        return strategy.min_clients or sample_size(sites, strategy.fraction) // 2 + 1

    def gather(self) -> None:
        """Wait for every site, up to the timeout, and agree on a schema."""
        names = self.transport.names
        if (needed := self.quorum(len(names))) > sample_size(len(names), self._fraction):
            raise InputError(
                f"strategy.min_clients is {needed}, but a round samples only "
                f"{sample_size(len(names), self._fraction)} of the {len(names)} sites."
            )
        if gone := self.progress.sites.keys() - set(names.values()):
            self._without(gone)
        described, bad_input, absent = self._describe(names, self._announce)
        if bad_input:
            raise InputError(reasons(bad_input))
        if len(described) < needed:
            raise RunError(
                f"Only {len(described)} of {len(names)} sites joined, and {needed} are needed. "
                + reasons(absent)
            )
        if absent:
            log.warning("Starting without: %s They may join later.", reasons(absent))
        if self.progress.data_schema is None:
            self.progress.data_schema = agree({n: d.data_schema for n, d in described.items()})
            self._plan_json = self._plan()
        by_name = {name: node for node, name in names.items()}
        for name, description in described.items():
            self._enrol(name, by_name[name], description)
        # A member that is away during a resume is still sampled, as if the run had never stopped.
        self.nodes.update({name: by_name[name] for name in self.progress.sites if name in by_name})

    def admit_latecomers(self) -> None:
        names = self.transport.names
        if len(self.nodes) == len(names):
            return
        late = {n: names[n] for n in self.transport.online() if names[n] not in self.nodes}
        described, refused, _ = self._describe(late, None)
        for node, name in late.items():
            try:
                if name in described:
                    self._enrol(name, node, described[name])
                    log.info("%s has joined.", name)
            except InputError as error:
                refused[name] = str(error)
        if news := {n: reason for n, reason in refused.items() if self._refused.get(n) != reason}:
            log.warning("Cannot join: %s", reasons(news))
            self._refused.update(news)

    def address(self, content: RecordDict, orders: Orders, given: Arrays | None = None) -> None:
        content[ENVELOPE] = envelope(self._plan_json, orders, given)

    def willing(self, question: Question) -> list[str]:
        return [name for name, member in self.members.items() if allows(member.share, question)]

    def ask(
        self, model: ArrayRecord, questions: list[Question], given: Arrays | None = None
    ) -> Iterator[tuple[str, Answers]]:
        """Each site's answers, in the order of their names. Those that fail are named in a note."""
        content = RecordDict({ARRAYS: model})
        self.address(content, Orders(round=self.progress.round, questions=questions), given)
        names = sorted({name for question in questions for name in self.willing(question)})
        asked = [Message(RecordDict(dict(content)), self.nodes[n], messages.ASK) for n in names]
        failed = {}
        with closing(self.transport.exchange(asked, self.config.strategy.timeout)) as replies:
            for reply in replies:
                name = self.transport.names[reply.metadata.src_node_id]
                try:
                    answers = self.read_answers(reply, questions, given)
                except ValueError as reason:
                    failed[name] = str(reason)
                    continue
                yield name, answers
        if failed:
            self.note(f"Evaluation or calibration lacks some sites. {reasons(failed)}")

    def read_answers(
        self, reply: Message, questions: Iterable[Question], given: Arrays | None = None
    ) -> Answers:
        if reply.has_error():
            raise ValueError(reply.error.reason)
        assert self.progress.data_schema
        answers = unpack_answers(field(reply, "answers"), questions)
        classes, bins = len(self.progress.data_schema.classes), self.config.evaluation.bins
        for question, answer in answers.items():
            check_answer(question, answer, given or {}, classes, bins)
        return answers

    def note(self, sentence: str) -> None:
        """Tell the user now, and the report's reader later."""
        if sentence not in self.progress.notes:
            log.warning(sentence)
            self.progress.notes.append(sentence)

    @property
    def _fraction(self) -> float:
        return self.config.strategy.fraction

    def _without(self, gone: set[str]) -> None:
        if any(self.progress.sites[name].state for name in gone):
            self.progress.state_is_stale = True
        for name in gone:
            del self.progress.sites[name]
        if not self.progress.sites:
            raise InputError(f"None of this run's sites ({listing(sorted(gone))}) is here.")
        self.note(
            f"After round {self.progress.round} the run went on without {listing(sorted(gone))}."
        )

    def _announce(self, offline: list[str]) -> None:
        if offline and offline != self._awaited:
            log.info("Waiting for %s.", listing(offline))
        self._awaited = offline

    def _describe(
        self, names: Mapping[int, str], on_waiting: Callable[[list[str]], None] | None
    ) -> tuple[dict[str, Description], dict[str, str], dict[str, str]]:
        """Descriptions; sites whose input is bad; and sites that failed in another way."""
        asked = []
        for node in sorted(names, key=names.__getitem__):
            self.address(content := RecordDict(), Orders())
            asked.append(Message(content, node, messages.DESCRIBE))
        described = {}
        bad_input: dict[str, str] = {}
        absent: dict[str, str] = {}
        timeout = self.config.strategy.timeout
        for reply in self.transport.exchange(asked, timeout, on_waiting=on_waiting):
            name = names[reply.metadata.src_node_id]
            if reply.has_error():
                kind = bad_input if reply.error.code == messages.BAD_INPUT else absent
                kind[name] = reply.error.reason or f"error {reply.error.code}"
                continue
            try:
                described[name] = Description.read(reply)
            except ValueError:
                absent[name] = "its description of its data is malformed"
        return described, bad_input, absent

    def _enrol(self, name: str, node: int, description: Description) -> None:
        assert self.progress.data_schema
        digest = description.digest
        known = self.progress.sites.get(name)
        if known and known.digest != digest:
            raise InputError(
                f"The data of {name} has changed since this run began. Restore it, or start anew."
            )
        if not known:
            check_fits(self.progress.data_schema, description.data_schema, name)
            known = Member(examples=description.examples, share=description.share, digest=digest)
        self.progress.sites[name] = known.model_copy(update={"share": description.share})
        self.nodes[name] = node

    def _plan(self) -> str:
        config = self.config
        return Plan(
            experiment=self.progress.experiment,
            split=self._split,
            data_schema=self.progress.data_schema,
            model=config.model.name,
            training=config.training,
            strategy=config.strategy,
            calibration=config.calibration,
            augment=config.data.augment,
            bins=config.evaluation.bins,
            reserve=config.decision.wanted,
        ).model_dump_json()

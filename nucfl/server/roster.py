"""Who takes part: waiting for the sites, agreeing on a schema, and admitting latecomers."""

import logging
from collections.abc import Callable, Collection, Mapping

from flwr.app import ConfigRecord, Message, RecordDict

from nucfl.calibration.query import Query
from nucfl.config.sections import Config
from nucfl.data.checks.comparison import compare_columns
from nucfl.data.schema.names import in_order
from nucfl.data.schema.schema import Schema, check_fits, merge_schemas
from nucfl.errors import InputError, QuorumLostError, list_reasons, listing
from nucfl.protocol.faults import BAD_INPUT, read_error
from nucfl.protocol.messages import DESCRIBE, ENVELOPE, Description, Instruction, Plan, read_field
from nucfl.runs.checkpoint import Member, ServerState
from nucfl.runs.records import Scope
from nucfl.server.outliers import compare_descriptions
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size

log = logging.getLogger("nucfl")


class Roster:
    def __init__(
        self,
        transport: Transport,
        config: Config,
        state: ServerState,
        backbone_hash: str | None = None,
    ) -> None:
        self.backbone_hash = backbone_hash
        self.nodes: dict[str, int] = {}  # of the sites that have joined, by name
        self._transport, self._strategy, self._state = transport, config.strategy, state
        if state.server_evaluates:  # the sites then keep no test rows
            config = config.model_copy(update={"data": config.data.model_copy(update={"test": 0})})
        self._settings = Plan.settings_of(config)
        self.config = config
        self.subgroups: dict[str, list[str]] = {name: [] for name in config.evaluation.subgroups}
        self._refused: dict[str, str] = {}
        self._awaited: list[str] = []
        self.update_plan()

    def update_plan(self) -> None:
        """Call this when the state has gained a schema or a model."""
        self._plan_json = Plan(
            experiment=self._state.experiment,
            settings=self._settings,
            data_schema=self._state.data_schema,
            frozen_hash=self._state.frozen_hash,
            backbone_hash=self.backbone_hash,
        ).to_json()

    def envelope(self, site: str, round_number: int, queries: Mapping[str, str]) -> ConfigRecord:
        digest = self._state.sites[site].digest
        return Instruction(self._plan_json, round_number, queries, digest).to_record()

    def quorum(self, asked: int) -> int:
        return self._strategy.min_clients or asked // 2 + 1

    def sampled(self, sites: int) -> int:
        return sample_size(sites, self._strategy.fraction)

    def consenting(self, query: type[Query]) -> list[str]:
        if not query.suits(self.config):
            return []
        return [n for n in sorted(self.nodes) if query.allowed_by(self._state.sites[n].share)]

    def scope(self, sites: Collection[str]) -> Scope:
        missing = set(self._transport.names.values()) - set(sites)
        return Scope(sites=sorted(sites), missing=sorted(missing))

    def gather(self) -> Schema:
        """Wait for every site, up to the timeout, and return the schema that they agree on."""
        names, state = self._transport.names, self._state
        if (needed := self.quorum(self.sampled(len(names)))) > self.sampled(len(names)):
            raise InputError(
                f"strategy.min_clients is {needed}, but a round samples only "
                f"{self.sampled(len(names))} of the {len(names)} sites."
            )
        if gone := state.sites.keys() - set(names.values()):
            self._remove(gone)
        described, bad_input, absent = self._describe(names, self._announce)
        if bad_input:
            raise InputError(list_reasons(bad_input))
        joined = f"Only {len(described)} of {len(names)} sites joined"
        if len(described) < needed:
            raise QuorumLostError(f"{joined}, and {needed} are needed. {list_reasons(absent)}")
        # A member that is away during a resume is still sampled, as if the run had never stopped.
        members = described.keys() | state.sites.keys()
        if (sampled := self.sampled(len(members))) < self.quorum(sampled):
            raise QuorumLostError(
                f"{joined}, so a round would sample {sampled}, and strategy.min_clients is "
                f"{needed}. Start the others, or raise strategy.fraction. {list_reasons(absent)}"
            )
        if absent:
            log.warning("Starting without: %s They may join later.", list_reasons(absent))
        if state.data_schema is None:
            state.data_schema = merge_schemas(
                {name: own.data_schema for name, own in described.items()}
            )
            for warning in compare_descriptions(state.data_schema, described):
                state.note(warning)
        for name, description in described.items():
            self._enrol(name, description, state.data_schema)
        self.nodes = {name: node for node, name in names.items() if name in members}
        return state.data_schema

    def admit_latecomers(self, schema: Schema) -> None:
        names = self._transport.names
        if len(self.nodes) == len(names):
            return
        late = {n: names[n] for n in self._transport.online() if names[n] not in self.nodes}
        described, refused, _ = self._describe(late, None)
        for node, name in late.items():
            try:
                if name in described:
                    self._enrol(name, described[name], schema)
                    self.nodes[name] = node
                    pair = {"the federation": schema, name: described[name].data_schema}
                    for finding in compare_columns(schema, pair):
                        self._state.note(str(finding))
                    log.info("%s has joined.", name)
            except InputError as error:
                refused[name] = str(error)
        if news := {n: reason for n, reason in refused.items() if self._refused.get(n) != reason}:
            log.warning("Cannot join: %s", list_reasons(news))
            self._refused.update(news)

    def _remove(self, gone: set[str]) -> None:
        state, names = self._state, listing(sorted(gone))
        for name in gone:
            state.state_is_stale |= state.sites.pop(name).state is not None
        if not state.sites:
            raise InputError(f"None of this run's sites ({names}) is here.")
        state.note(f"After round {state.round} the run went on without {names}.")

    def _announce(self, offline: list[str]) -> None:
        if offline and offline != self._awaited:
            log.info("Waiting for %s.", listing(offline))
        self._awaited = offline

    def _describe(
        self, names: Mapping[int, str], on_waiting: Callable[[list[str]], None] | None
    ) -> tuple[dict[str, Description], dict[str, str], dict[str, str]]:
        """Descriptions; sites whose input is bad; and sites that failed in another way."""
        envelope = Instruction(self._plan_json).to_record()
        nodes = sorted(names, key=names.__getitem__)
        asked = [Message(RecordDict({ENVELOPE: envelope}), node, DESCRIBE) for node in nodes]
        described = {}
        bad_input: dict[str, str] = {}
        absent: dict[str, str] = {}
        for reply in self._transport.exchange(asked, on_waiting=on_waiting):
            name = names[reply.metadata.src_node_id]
            if reply.has_error():
                failed = bad_input if reply.error.code == BAD_INPUT else absent
                failed[name] = str(read_error(reply.error))
                continue
            try:
                text = str(read_field(reply, "description"))
                described[name] = Description.model_validate_json(text)
            except ValueError:
                absent[name] = "its description of its data is malformed, or from a newer nucfl"
        return described, bad_input, absent

    def _enrol(self, name: str, description: Description, schema: Schema) -> None:
        if not (known := self._state.sites.get(name)):
            check_fits(schema, description.data_schema, name)
            self._state.sites[name] = Member(
                **description.model_dump(include={"examples", "share", "digest"})
            )
        elif known.digest == description.digest:
            known.share = description.share
        else:
            raise InputError(
                f"The data of {name} has changed since this run began. Restore it, or start anew."
            )
        for column, levels in self.subgroups.items():
            self.subgroups[column] = in_order([*levels, *description.subgroups.get(column, [])])

"""Who takes part: waiting for the sites, agreeing on a schema, and admitting latecomers."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from nucfl.config.data import SHARES, Share
from nucfl.config.policy import plan_settings
from nucfl.config.sections import BY_SITE, Config
from nucfl.core import Arrays, Disclosure, Request
from nucfl.data.dictionary.comparison import agree, check_joining
from nucfl.data.dictionary.sites import list_mapped
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.schema.naming import in_order
from nucfl.errors import InputError, QuorumLostError, SitesError, list_reasons, listing
from nucfl.protocol.answers import read_answer
from nucfl.protocol.faults import BAD_INPUT, STUDY_REFUSALS, read_error
from nucfl.protocol.messages import (
    ASK,
    DESCRIBE,
    ENVELOPE,
    MANY_SITES,
    Instruction,
    Plan,
    encode_requests,
)
from nucfl.protocol.records import FOLDS, to_record
from nucfl.protocol.requests import Describe, Description
from nucfl.runs.checkpoint import Member, ServerState
from nucfl.runs.records import Scope
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size

log = logging.getLogger("nucfl")


# What a request would take out of a site that has this policy.
Disclose = Callable[[type[Request], Share], Disclosure]


class Roster:
    """Its candidates are the sites that may train, or `only` one external site."""

    def __init__(
        self,
        transport: Transport,
        config: Config,
        state: ServerState,
        disclose: Disclose,
        only: str | None = None,
    ) -> None:
        self.transport, self.config, self.state, self.disclose = transport, config, state, disclose
        self.candidates = {
            name: node
            for node, name in transport.names.items()
            if (name == only if only else not config.evaluation.is_external(name))
        }
        self.nodes: dict[str, int] = {}  # of the candidates that have joined
        self.subgroups: dict[str, list[str]] = {name: [] for name in config.evaluation.subgroups}
        self.backbone_hash = state.data_schema.backbone if state.data_schema else None
        self._settings = plan_settings(config, state.server_evaluates)
        is_long = transport.is_simulated and self.sampled(len(self.candidates)) >= MANY_SITES
        self._sites = () if is_long else tuple(sorted(transport.names.values()))
        self._plan_json, self._reading = "", config.read_options()
        self._mapped = {} if transport.is_simulated else list_mapped(config, self._sites)
        self._refused: dict[str, str] = {}
        self._awaited: list[str] = []
        self._unwilling: set[str] = set()  # they refused the study when they were last asked

    def update_plan(self) -> None:
        """Call this when the state has gained a schema or a model."""
        self._plan_json = Plan(
            experiment=self.state.experiment,
            settings=self._settings,
            sites=self._sites,
            mapped=self._mapped,
            data_schema=self.state.data_schema,
            architecture=self.state.architecture,
            given=self.state.given,
            frozen_hash=self.state.frozen_hash,
            backbone_hash=self.backbone_hash,
        ).model_dump_json()

    def address(
        self, sites: Iterable[str], number: int, request: Request, arrays: Mapping[str, ArrayRecord]
    ) -> dict[str, Message]:
        """Each site's message for a request that is not a round of training."""
        encoded, messages = encode_requests([request]), {}
        self.transport.doing = f"The server is asking each site for {request.wording}."
        for site in sites:
            content = RecordDict({**arrays, ENVELOPE: self.envelope(site, number, encoded)})
            if request.split in ("test", None) and (models := self._fold_models(site)):
                content[FOLDS] = to_record(models)
            messages[site] = Message(content, self.candidates[site], ASK)
        return messages

    def _fold_models(self, site: str) -> Arrays:
        """The fit without another site would show that site's part in the final one."""
        models = self.state.fold_models
        if self.config.evaluation.folds != BY_SITE:
            return models
        return {site: models[site]} if site in models else {}

    def envelope(self, site: str, round_number: int, requests: Mapping[str, str]) -> ConfigRecord:
        digest = member.digest if (member := self.state.sites.get(site)) else ""
        return Instruction(self._plan_json, round_number, requests, digest).to_record()

    def quorum(self, asked: int) -> int:
        return self.config.strategy.min_clients or asked // 2 + 1

    def sampled(self, sites: int) -> int:
        return sample_size(sites, self.config.strategy.fraction)

    def consenting(self, request: type[Request]) -> list[str]:
        allowed = {share for share in SHARES if not self.disclose(request, share).withheld}
        return [name for name in sorted(self.nodes) if self.state.sites[name].share in allowed]

    def scope(self, sites: Collection[str]) -> Scope:
        missing = self.candidates.keys() - set(sites)
        return Scope(sites=sorted(sites), missing=sorted(missing))

    def gather(self, backbone_hash: str | None) -> dict[str, Description]:
        """Wait for every site, up to the timeout, and put the schema they agree on in the state."""
        names, state, self.backbone_hash = self.candidates, self.state, backbone_hash
        self.update_plan()
        if (needed := self.quorum(self.sampled(len(names)))) > self.sampled(len(names)):
            raise InputError(
                f"strategy.min_clients is {needed}, but a round samples only "
                f"{self.sampled(len(names))} of the {len(names)} sites."
            )
        if gone := state.sites.keys() - names.keys():
            self._remove(gone)
        described, bad_input, absent = self._describe(names, self._announce)
        if bad_input:
            raise SitesError(list_reasons(bad_input), self._word_for_sites(bad_input))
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
            schemas = {name: own.data_schema for name, own in described.items()}
            state.data_schema, mends = agree(schemas, self._reading)
            for mend in mends:
                state.note(str(mend))
        if unfit := self._enrol_each(described):
            raise SitesError(" ".join(unfit.values()), unfit)
        self.nodes = {name: node for name, node in names.items() if name in members}
        self.update_plan()
        return described

    def describe_again(self) -> dict[str, Description]:
        """For sizes that sites give only under the agreed schema. Any that fails is a latecomer."""
        described, refused, absent = self._describe(self.nodes, self._announce)
        reasons, needed = list_reasons(refused | absent), self.quorum(self.sampled(len(self.nodes)))
        if self.sampled(len(described)) < needed or not described:
            raise QuorumLostError(f"Too few sites gave their sizes. {reasons}")
        if reasons:
            self.state.note(f"The run starts without: {reasons}")
        self.transport.refuse(self._word_for_sites(refused))
        self.dismiss(self.nodes.keys() - described.keys())
        self.state.data_schema = merge_schemas({n: own.data_schema for n, own in described.items()})
        for name, description in described.items():
            self._enrol(name, description)
        self.update_plan()
        return described

    def admit_latecomers(self) -> dict[str, Description]:
        """It also brings members up to date, and returns only the sites that are new."""
        members, before = self.state.sites, set(self.nodes)
        wanted = [s for s in self.candidates if s not in before or members[s].is_outdated]
        if not wanted:
            return {}
        online = self.transport.online()
        late = {s: self.candidates[s] for s in wanted if self.candidates[s] in online}
        described, refused, _ = self._describe(late, None)
        unfit = self._enrol_each(described)
        for name in (name for name in described if name not in unfit):
            self.nodes[name] = late[name]
            log.info("%s has joined.", name)
        if news := {n: why for n, why in (refused | unfit).items() if self._refused.get(n) != why}:
            log.warning("Cannot join: %s", list_reasons(news))
            self._refused.update(news)
        self.transport.refuse(self._word_for_sites(refused) | unfit)
        return {name: own for name, own in described.items() if name in self.nodes.keys() - before}

    def dismiss(self, names: Iterable[str]) -> None:
        """Make latecomers of sites that have not trained, so that they are checked on return."""
        for name in names:
            del self.state.sites[name], self.nodes[name]

    def _remove(self, gone: set[str]) -> None:
        state, names = self.state, listing(sorted(gone))
        for name in gone:
            del state.sites[name]
        if not state.sites:
            raise InputError(f"None of this run's sites ({names}) is here.")
        state.note(f"After round {state.round} the run went on without {names}.")

    def _word_for_sites(self, bad_input: Mapping[str, str]) -> dict[str, str]:
        """A site that gave only a code has printed the whole cause itself."""
        return {n: f"{n}: {why}." for n, why in bad_input.items() if n not in self._unwilling}

    def _announce(self, offline: list[str]) -> None:
        if offline and offline != self._awaited:
            log.info("Waiting for %s.", listing(offline))
        self._awaited = offline

    def _describe(
        self, nodes: Mapping[str, int], on_waiting: Callable[[list[str]], None] | None
    ) -> tuple[dict[str, Description], dict[str, str], dict[str, str]]:
        """Descriptions; sites whose input is bad; and sites that failed in another way."""
        request, asked = encode_requests([Describe()]), []
        self.transport.doing = "The server is waiting for sites to join."
        for site in sorted(nodes):
            content = RecordDict({ENVELOPE: self.envelope(site, 0, request)})
            asked.append(Message(content, nodes[site], DESCRIBE))
        described = {}
        bad_input: dict[str, str] = {}
        absent: dict[str, str] = {}
        for reply in self.transport.exchange(asked, on_waiting=on_waiting):
            name = self.transport.names[reply.metadata.src_node_id]
            if reply.has_error():
                failed = bad_input if reply.error.code == BAD_INPUT else absent
                failed[name] = str(error := read_error(reply.error))
                self._unwilling -= {name}
                self._unwilling |= {name} if error.code in STUDY_REFUSALS else set()
                continue
            try:
                described[name] = Description.read(read_answer(reply, Describe.name))
            except ValueError:
                absent[name] = "its description of its data is malformed, or from a newer nucfl"
        return described, bad_input, absent

    def _enrol_each(self, described: Mapping[str, Description]) -> dict[str, str]:
        """Return why the run cannot take the others."""
        unfit = {}
        for name, description in described.items():
            try:
                self._enrol(name, description)
            except InputError as error:
                unfit[name] = str(error)
        return unfit

    def _enrol(self, name: str, description: Description) -> None:
        assert self.state.data_schema is not None
        if not (known := self.state.sites.get(name)):
            agreed = self.state.data_schema
            check_joining(agreed, description.data_schema, name, self._reading)
            if description.data_schema.is_grouped:
                self.state.data_schema = agreed.model_copy(update={"is_grouped": True})
            self.state.sites[name] = Member(
                **description.model_dump(include={"examples", "share", "digest"}),
                identity=description.identity,
            )
        elif known.digest == description.digest:
            known.share, known.examples = description.share, description.examples
            known.identity, known.is_outdated = description.identity, False
        else:
            raise InputError(
                f"The data of {name} has changed since this run began, or in a private run the "
                "key in its ledger has. Restore it, or start anew."
            )
        for column, levels in self.subgroups.items():
            self.subgroups[column] = in_order([*levels, *description.subgroups.get(column, [])])

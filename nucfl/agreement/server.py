"""The server's half: asking for the profile, hearing each site's verdict, and ending each one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from nucfl.agreement import labels
from nucfl.agreement.profile import Profile, Sample, publish_profile
from nucfl.agreement.reference import MARK, Reference, Verdict, judge, judge_together
from nucfl.agreement.wording import Holder, word_class_names, word_column, word_copy, word_swap
from nucfl.config.data import ReadOptions
from nucfl.core import Arrays, UnansweredError
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, is_confirmed, list_stops, unconfirmed
from nucfl.data.schema.floors import FEWEST_PUBLISHED
from nucfl.data.schema.merging import merge_schemas
from nucfl.data.schema.schema import Schema
from nucfl.drift.reference import InputReference
from nucfl.errors import RunError, SitesError, listing, visible
from nucfl.protocol.answers import read_answer
from nucfl.runs.checkpoint import ServerState
from nucfl.server.federation import SiteFederation
from nucfl.server.roster import Roster
from nucfl.server.screening import Screening

_MOST_STOPS = 12
_MOST_PROFILED = 5000  # columns of all sites together

log = logging.getLogger("nucfl")


class Agreement(Screening):
    """Without `compares_sites`, as in a partition of one source, only the server's files are."""

    requests = (Profile, Reference)

    def __init__(self, options: ReadOptions, compares_sites: bool) -> None:
        self._options, self._compares_sites = options, compares_sites

    def begin(
        self, sites: SiteFederation, described: Mapping[str, Schema], files: Sequence[Dataset]
    ) -> None:
        state, seen = sites.state, dict[str, Arrays]()
        if self._compares_sites:
            self._raise(dict(self._compare_class_names(described)))
            # Where the moments are masked, only this shows that a site has none of a column.
            large = (own for own in described.values() if own.rows >= FEWEST_PUBLISHED)
            state.sparse = sorted({c.name for s in large for c in s.columns if c.kind == "empty"})
        if not files and (not self._compares_sites or len(sites.roster.transport.names) < 2):
            return
        try:
            total = sites.sum(Profile.of(sites.schema), seen.__setitem__)
        except UnansweredError:
            state.note(
                "The sites' units and labels were not compared, since none sent its profile."
            )
            return
        reference = Reference.of(sites.schema, total.sums, list(total.sites), seen)
        state.reference = reference.model_dump(mode="json")
        if self._compares_sites:
            verdicts = self._ask(reference, sites.roster, sorted(sites.roster.nodes))
            if silent := sorted(sites.roster.nodes.keys() - verdicts.keys()):
                state.note(f"The run starts without {listing(silent)}, which compared no rows.")
                sites.roster.dismiss(silent)
            holders = (Holder(name, seen.get(name, {}).get("histograms")) for name in verdicts)
            self._end(dict(zip(holders, verdicts.values(), strict=True)), state)
        for rows in files:
            sample = Sample.of_all(rows, sites.schema)
            if site := state.marks.get(sample.mark(state.experiment)):
                self._raise({rows.origin: [word_copy(rows.origin, site)]})
            holder = Holder(rows.origin, sample.summarise(1)["histograms"], is_site=False)
            self._end({holder: judge(sample, reference.unpack(sites.schema))}, state)

    def compare_pooled(self, files: Mapping[str, Dataset]) -> None:
        """For centralised training, in which the server sees one site and cannot compare them."""
        described = {name: rows.describe((), False) for name, rows in files.items()}
        self._raise(dict(self._compare_class_names(described)))
        schema = merge_schemas(described)
        samples = {name: Sample.of_all(rows, schema) for name, rows in files.items()}
        profiles = {name: sample.summarise(1) for name, sample in samples.items()}
        reference, verdicts = judge_together(samples, profiles)
        by_holder = {Holder(n, profiles[n]["histograms"]): own for n, own in verdicts.items()}
        self._raise(self._list_stops(by_holder, reference, schema))

    def admit(self, state: ServerState, roster: Roster, name: str) -> bool:
        if state.reference is None or not self._compares_sites:
            return True
        verdicts = self._ask(Reference.model_validate(state.reference), roster, [name])
        self._end({Holder(site): verdict for site, verdict in verdicts.items()}, state)
        return name in verdicts

    def describe_inputs(self, sites: SiteFederation) -> InputReference:
        """Real sites send no profile for this. A partition's do, unless that would take long."""
        state, schema, histograms = sites.state, sites.schema, None
        is_small = 0 < len(schema.columns) * len(state.sites) <= _MOST_PROFILED
        if state.reference:
            histograms = Reference.model_validate(state.reference).unpack(schema)["histograms"]
        elif is_small and not self._compares_sites:
            with suppress(UnansweredError):  # as in a private run
                histograms = sites.sum(Profile.of(schema)).sums["histograms"]
        examples = [member.examples for member in state.sites.values()]
        return publish_profile(schema, histograms, examples, state.sparse)

    def _ask(self, reference: Reference, roster: Roster, names: list[str]) -> dict[str, Verdict]:
        """A site that gives no verdict is left out, and is asked again when it returns."""
        messages, verdicts = roster.address(names, 0, reference, {}), {}
        marks = roster.state.marks
        for reply in roster.transport.exchange(messages.values(), roster.quorum(len(names))):
            site = roster.transport.names[reply.metadata.src_node_id]
            try:
                answer = read_answer(reply, reference.name)
                verdicts[site] = Verdict.model_validate_json(answer.text)
            except ValueError as error:
                if roster.transport.is_simulated:
                    raise RunError(f"{site} could not compare its rows: {error}") from error
                log.warning("%s is left out until it compares its rows: %s", site, error)
                continue
            mark = str(answer.details.get(MARK, ""))[:64]
            if mark and (first := marks.setdefault(mark, site)) != site:
                self._raise({site: [word_copy(site, first)]})
        return verdicts

    def _end(self, verdicts: Mapping[Holder, Verdict], state: ServerState) -> None:
        assert state.data_schema and state.reference
        schema = state.data_schema
        # A site that comes later cannot change how the others' rows have been read.
        if schema.columns and not state.model:
            for holder, verdict in verdicts.items():
                for name in (n for p, n in enumerate(schema.input_names) if p in verdict.zero):
                    if not is_confirmed(name, self._options):
                        _read_zero_as_missing(state, name, holder.name)
            verdicts = {key: own.model_copy(update={"zero": []}) for key, own in verdicts.items()}
        self._raise(self._list_stops(verdicts, Reference.model_validate(state.reference), schema))

    def _list_stops(
        self, verdicts: Mapping[Holder, Verdict], reference: Reference, schema: Schema
    ) -> dict[str, list[Finding]]:
        usual, stops = reference.unpack(schema)["histograms"], dict[str, list[Finding]]()
        for holder, verdict in verdicts.items():
            places = {*verdict.differing, *verdict.constant, *verdict.zero} & {*range(len(usual))}
            stops[holder.name] = [
                *word_swap(verdict, schema, holder, self._options.label),
                *(word_column(verdict, schema, holder, p, usual[p]) for p in sorted(places)),
            ]
        return stops

    def _compare_class_names(
        self, described: Mapping[str, Schema]
    ) -> Iterator[tuple[str, list[Finding]]]:
        named = {site: own.classes for site, own in described.items() if not own.declared}
        usual, odd = labels.find_other_names(named)
        for site in odd:
            yield site, [word_class_names(Holder(site), named[site], usual, self._options.label)]

    def _raise(self, by_site: Mapping[str, Sequence[Finding]]) -> None:
        kept = {site: unconfirmed(own, self._options) for site, own in by_site.items()}
        if stops := [stop for own in kept.values() for stop in own]:
            told = {site: self._word(own) for site, own in kept.items() if own}
            raise SitesError(self._word(stops), told)

    def _word(self, stops: Sequence[Finding]) -> str:
        return list_stops(stops, "The study", self._options, _MOST_STOPS)


class ClassNames(Agreement):
    """For a given model. Sites whose risks or patients differ are what it is tested on."""

    def begin(
        self, sites: SiteFederation, described: Mapping[str, Schema], files: Sequence[Dataset]
    ) -> None:
        if self._compares_sites:
            self._raise(dict(self._compare_class_names(described)))


def _read_zero_as_missing(state: ServerState, column: str, site: str) -> None:
    assert state.data_schema
    zeros = sorted({*state.data_schema.missing_zeros, column})
    state.data_schema = state.data_schema.model_copy(update={"missing_zeros": zeros})
    state.note(
        f"Column {visible(column)} is mostly 0 at {site}, and never near 0 at the other sites, "
        "so 0 is read as missing."
    )

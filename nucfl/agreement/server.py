"""The server's half: asking for the profile, hearing each site's verdict, and ending each one."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from nucfl.agreement import labels
from nucfl.agreement.profile import Profile, Sample
from nucfl.agreement.reference import MARK, Reference, Verdict, judge
from nucfl.agreement.wording import Holder, word_class_names, word_column, word_copy, word_swap
from nucfl.config.data import ReadOptions
from nucfl.core import Arrays, UnansweredError
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, is_confirmed, list_stops, unconfirmed
from nucfl.data.schema.schema import Schema
from nucfl.errors import SitesError, visible
from nucfl.protocol.answers import read_answer
from nucfl.runs.checkpoint import ServerState
from nucfl.runtime.seeds import derive_rng
from nucfl.server.federation import SiteFederation
from nucfl.server.roster import Roster
from nucfl.server.screening import Screening

_MOST_STOPS = 12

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
        if not files and (not self._compares_sites or len(sites.roster.transport.names) < 2):
            return
        try:
            total = sites.sum(Profile.of(sites.schema), seen.__setitem__)
        except UnansweredError:  # the sites' policies or a private run keep it at the sites
            return
        reference = Reference.of(sites.schema, total.sums, list(total.sites), seen)
        state.reference = reference.model_dump(mode="json")
        if self._compares_sites:
            verdicts = self._ask(reference, sites.roster, sorted(sites.roster.nodes))
            sites.roster.dismiss(sites.roster.nodes.keys() - verdicts.keys())
            holders = (Holder(name, seen.get(name, {}).get("histograms")) for name in verdicts)
            self._end(dict(zip(holders, verdicts.values(), strict=True)), state)
        for rows in files:
            sample = Sample.of(
                rows.take(derive_rng(0, "profile").permutation(len(rows))), sites.schema
            )
            holder = Holder(rows.origin, sample.summarise(1)["histograms"], is_site=False)
            self._end({holder: judge(sample, reference.unpack(sites.schema))}, state)

    def admit(self, state: ServerState, roster: Roster, name: str) -> bool:
        if state.reference is None or not self._compares_sites:
            return True
        verdicts = self._ask(Reference.model_validate(state.reference), roster, [name])
        self._end({Holder(site): verdict for site, verdict in verdicts.items()}, state)
        return name in verdicts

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
                log.warning("%s is left out until it compares its rows: %s", site, error)
                continue
            mark = str(answer.details.get(MARK, ""))[:64]
            if mark and (first := marks.setdefault(mark, site)) != site:
                self._raise({site: [word_copy(site, first)]})
        return verdicts

    def _end(self, verdicts: Mapping[Holder, Verdict], state: ServerState) -> None:
        assert state.data_schema and state.reference
        schema, stops = state.data_schema, dict[str, list[Finding]]()
        usual = Reference.model_validate(state.reference).unpack(schema)["histograms"]
        # A site that comes later cannot change how the others' rows have been read.
        can_mend = bool(schema.columns) and not state.model
        for holder, verdict in verdicts.items():
            own = stops[holder.name] = []
            own += word_swap(verdict, schema, holder, self._options.label)
            for place, name in enumerate(schema.input_names):
                if place in verdict.zero and can_mend and not is_confirmed(name, self._options):
                    _read_zero_as_missing(state, name, holder.name)
                elif place in (*verdict.differing, *verdict.constant, *verdict.zero):
                    own.append(word_column(verdict, schema, holder, place, usual[place]))
        self._raise(stops)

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


def _read_zero_as_missing(state: ServerState, column: str, site: str) -> None:
    assert state.data_schema
    zeros = sorted({*state.data_schema.missing_zeros, column})
    state.data_schema = state.data_schema.model_copy(update={"missing_zeros": zeros})
    state.note(
        f"Column {visible(column)} is always 0 at {site}, which is far from every other site's "
        "values, so 0 is read as missing."
    )

"""The sites that train nothing, and only test the finished model."""

from contextlib import suppress
from dataclasses import replace

from nucfl.config.sections import Evaluation
from nucfl.core import UnansweredError
from nucfl.errors import InputError, QuorumLostError, RunError, suggestion
from nucfl.evaluation.evaluator import Metrics
from nucfl.server.federation import SiteFederation
from nucfl.server.learner import Measure
from nucfl.server.roster import Roster
from nucfl.server.screening import Screening


class ExternalSites:
    """Each is a federation of one with its own roster, so that no other step can count it in."""

    def __init__(self, members: Roster, screening: Screening) -> None:
        names, evaluation = members.transport.names.values(), members.config.evaluation
        for wanted in evaluation.external:
            if not any(map(Evaluation(external=[wanted]).is_external, names)):
                hint = suggestion(wanted, names)
                raise InputError(f"evaluation.external: there is no site {wanted}. {hint}")
        if not members.candidates:
            raise InputError("evaluation.external names every site, so none is left to train.")
        self._members, self._names = members, sorted(filter(evaluation.is_external, names))
        self._screening = screening
        self.present: dict[str, Roster] = {}  # those that came to be evaluated

    def check(self) -> None:
        """Refuse, before any training, a site whose data the agreed schema cannot hold, or
        is at odds with the members'."""
        transport = self._members.transport
        for name in {transport.names[node] for node in transport.online()} & set(self._names):
            with suppress(QuorumLostError):  # it is asked again at the end, with a note
                self._gather(name)

    def evaluate(self, members: SiteFederation, measure: Measure) -> dict[str, Metrics]:
        metrics = {}
        for name in self._names:
            try:
                roster = self.present[name] = self.present.get(name) or self._gather(name)
                alone = replace(members, roster=roster, state=roster.state)
                metrics[name] = measure(alone, subgroups=roster.subgroups)
                members.state.notes += [f"At {name}: {note}" for note in roster.state.notes]
                roster.state.notes = []
            except (InputError, RunError, UnansweredError) as cause:
                members.note(
                    f"The external site {name} was not evaluated: {str(cause).rstrip('.')}. "
                    "The same command with --resume asks it again."
                )
        return metrics

    def _gather(self, name: str) -> Roster:
        members, config = self._members, self._members.config
        alone = config.strategy.model_copy(update={"fraction": 1.0, "min_clients": None})
        config = config.model_copy(update={"strategy": alone})
        state = members.state.model_copy(update={"sites": {}, "notes": []})
        roster = Roster(members.transport, config, state, members.disclose, only=name)
        roster.gather(members.backbone_hash)
        if not self._screening.admit(members.state, roster, name):
            raise QuorumLostError("it did not compare its rows with the other sites'")
        state.data_schema = members.state.data_schema
        return roster

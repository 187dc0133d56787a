"""The sites of evaluation.external. They shape nothing, and each only measures the finished model.

Each is a federation of one with a roster of its own, so that no other step can count it in.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy

from nucfl.config.sections import Config, Evaluation
from nucfl.core.request import UnansweredError
from nucfl.errors import InputError, QuorumLostError, RunError, suggestion
from nucfl.evaluation.evaluator import Metrics
from nucfl.runs.checkpoint import ServerState
from nucfl.server.federation import SiteFederation
from nucfl.server.roster import Roster
from nucfl.server.transport import Transport


class ExternalSites:
    def __init__(self, transport: Transport, config: Config, state: ServerState) -> None:
        """This takes the external sites out of `transport`."""
        names, privacy = transport.names, config.privacy
        if config.evaluation.external and (privacy.secure_aggregation or privacy.epsilon):
            raise InputError(
                "evaluation.external needs one site's own exact figures, which [privacy] rules "
                "out. Remove it, and let that site run nucfl predict and nucfl audit by itself."
            )
        for wanted in config.evaluation.external:
            if not any(map(Evaluation(external=[wanted]).is_external, names.values())):
                hint = suggestion(wanted, names.values())
                raise InputError(f"evaluation.external: there is no site {wanted}. {hint}")
        self.present: dict[str, SiteFederation] = {}
        self._transports: dict[str, Transport] = {}
        for node, name in names.items():
            if config.evaluation.is_external(name):
                self._transports[name] = copy(transport)
                self._transports[name].names = {node: name}
        transport.names = {n: name for n, name in names.items() if name not in self._transports}
        if not transport.names:
            raise InputError("evaluation.external names every site, so none is left to train.")
        alone = config.strategy.model_copy(update={"fraction": 1.0, "min_clients": None})
        self._config, self._state = config.model_copy(update={"strategy": alone}), state

    def check(self, backbone_hash: str | None) -> None:
        """Refuse, before any training, a site whose data the agreed schema cannot hold."""
        for transport in self._transports.values():
            if transport.online():
                with suppress(QuorumLostError):  # it is asked again at the end, with a note
                    self._gather(transport, backbone_hash)

    def evaluate(
        self, members: SiteFederation, measure: Callable[..., Metrics]
    ) -> dict[str, Metrics]:
        figures, model = {}, members.model
        for name, transport in sorted(self._transports.items()):
            try:
                roster, state = self._gather(transport, members.roster.backbone_hash)
                self.present[name] = SiteFederation(transport, roster, model, state)
                figures[name] = measure(self.present[name], subgroups=roster.subgroups)
                self._state.notes += [f"At {name}: {note}" for note in state.notes]
            except (InputError, RunError, UnansweredError) as cause:
                self._state.note(
                    f"The external site {name} was not evaluated: {str(cause).rstrip('.')}. "
                    "The same command with --resume asks it again."
                )
        return figures

    def _gather(
        self, transport: Transport, backbone_hash: str | None
    ) -> tuple[Roster, ServerState]:
        state = self._state.model_copy(update={"sites": {}, "notes": []})
        roster = Roster(transport, self._config, state, backbone_hash)
        roster.gather()
        return roster, state

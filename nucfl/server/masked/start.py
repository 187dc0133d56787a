"""The start of a masked run: are there enough sites, and how is each column scaled?"""

import shutil

from flwr.app import Message, RecordDict

from nucfl.config.sections import Config
from nucfl.data.schema.schema import Schema, merge_schemas
from nucfl.errors import InputError, QuorumLostError, RunError
from nucfl.privacy.masking import roster as identities
from nucfl.protocol.faults import Failure, explain_failures
from nucfl.protocol.masking import SCALING
from nucfl.protocol.messages import DESCRIBE, ENVELOPE
from nucfl.protocol.scaling_sums import from_sums, scaling_layout
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.folder import RunFolder
from nucfl.server.masked.adder import Adder, Wanted
from nucfl.server.masked.federation import MaskedFederation
from nucfl.server.masked.journal import Journal
from nucfl.server.masked.steps import MaskedSum
from nucfl.server.model import ServerModel
from nucfl.server.protection import Protection
from nucfl.server.roster import Roster
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size


class Masked(Protection):
    def __init__(self, transport: Transport, config: Config, folder: RunFolder) -> None:
        super().__init__(transport, config, folder)
        known, sites = transport.identities, len(transport.names)
        self.min_cohort = needed = known.min_cohort if known else identities.MIN_COHORT
        if (sampled := sample_size(sites, config.strategy.fraction)) < needed:
            advice = "Add sites." if sites < needed else "Raise strategy.fraction."
            raise InputError(
                f"privacy.secure_aggregation needs at least {needed} sites in each sum, and a "
                f"round has {sampled}. {advice}"
            )
        path = folder.checkpoint_dir / "masks"
        if known is None and path.exists():  # simulated sites forget their slots when a run stops
            shutil.rmtree(path)
        known = known or identities.Roster.simulate(transport.names.values())
        self._adder = Adder(transport, known, Journal(path))

    def agree_on_schema(self, roster: Roster, state: ServerState) -> Schema:
        schema = roster.gather()
        return schema if state.model else self._sum_scaling(roster, state)

    def _sum_scaling(self, roster: Roster, state: ServerState) -> Schema:
        """The sites have agreed on names alone. Add their moments, and give the whole schema."""
        draft = state.data_schema
        assert draft is not None
        roster.update_plan()
        work = {
            site: Message(RecordDict({ENVELOPE: roster.envelope(site, 0, {})}), node, DESCRIBE)
            for site, node in sorted(roster.nodes.items())
        }
        wanted = Wanted(SCALING, list(work), lambda _: scaling_layout(draft))
        (total,) = self._adder.add(work, [wanted], 0, lambda one: not _lacking_roster(one))
        if lacking := _lacking_roster(total):
            raise InputError(explain_failures(lacking))
        if total.sums is None:
            raise QuorumLostError(f"The run cannot start, because {total.explain()}.")
        if total.failures:
            state.note(f"The scaling lacks some sites. {explain_failures(total.failures)}")
        try:
            rows, moments = from_sums(total.sums)
            summed = Schema.model_validate({**dict(draft), "rows": rows, "moments": moments})
        except (ValueError, OverflowError) as error:
            raise RunError("The scaling sums are impossible: some site sent false ones.") from error
        state.data_schema = merge_schemas(
            {"all": summed}
        )  # it leaves out columns with too few values
        return state.data_schema

    def make_federation(
        self, roster: Roster, model: ServerModel, state: ServerState
    ) -> MaskedFederation:
        return MaskedFederation(
            self.transport,
            roster,
            model,
            state,
            adder=self._adder,
            training=self.config.training,
            checkpoint_path=self.folder.checkpoint_path,
        )


def _lacking_roster(one: MaskedSum) -> dict[str, Failure]:
    return {site: failure for site, failure in one.failures.items() if failure.code == "no-roster"}

"""The last step of a run: giving the finished model to each site, which then makes it its own."""

import logging
from collections.abc import Sequence

from flwr.app import ArrayRecord

from nucfl.errors import list_reasons, listing
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.protocol.answers import read_answer
from nucfl.protocol.records import ARRAYS, to_record
from nucfl.protocol.requests import OWN_MODEL, Delivery
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, load_model
from nucfl.runs.records import Summary
from nucfl.runs.site_models import SimulatedSites, SiteModel, read_simulated_sites
from nucfl.runtime.files import write_atomically
from nucfl.server.model import ServerModel
from nucfl.server.roster import Roster

log = logging.getLogger("nucfl")


def deliver(
    roster: Roster,
    sites: Sequence[str],
    weights: ArrayRecord,
    card: Card,
    summary: Summary,
    folder: RunFolder,
) -> None:
    """Send the model to `sites`, and strike those that took it out of `summary.undelivered`."""
    request = Delivery(card=card.model_dump(mode="json", exclude=Delivery.NOT_SENT))
    transport, present = roster.transport, [site for site in sites if site in roster.candidates]
    messages = roster.address(present, summary.rounds, request, {ARRAYS: weights})
    failures, simulated = {}, {}
    for reply in transport.exchange(messages.values()):
        site = transport.names[reply.metadata.src_node_id]
        try:
            if text := read_answer(reply, request.name).details.get(OWN_MODEL):
                simulated[site] = SiteModel.model_validate_json(str(text))
        except ValueError as error:
            failures[site] = str(error)
    if simulated:
        stored = SimulatedSites(sites=read_simulated_sites(folder.path) | simulated)
        write_atomically(folder.sites_path, stored.model_dump_json() + "\n")
    if failures:
        log.warning(
            "Some sites were not sent their model. %s Once they are back, the same command with "
            "--resume sends it to them.",
            list_reasons(failures),
        )
    if delivered := {site for site in summary.undelivered if site in sites} - failures.keys():
        summary.undelivered = [site for site in summary.undelivered if site not in delivered]
        folder.write_summary(summary)


def deliver_again(roster: Roster, folder: RunFolder) -> Summary:
    """Send a finished run's model to the sites that lack it, or to all if none is known to.

    It takes no quorum, since the other sites may have long gone.
    """
    summary, (weights, card) = folder.summary(), load_model(folder.model_path)
    config, state, schema = roster.config, roster.state, card.data_schema
    sites = summary.undelivered or sorted(summary.sites.keys() & state.sites.keys())
    log.info(
        "The run has finished, and keeps its results. Sending its model to %s.", listing(sites)
    )
    backbone = choose_backbone(config, schema)
    model = ServerModel(config, schema, None, None, bool(state.frozen_hash), backbone)
    module = model.network.module
    module.load_state_dict({name: weights[name] for name in module.state_dict()})
    roster.transport.attachments.update(model.attachments())
    roster.update_plan()
    deliver(roster, sites, to_record(model.network.arrays()), card, summary, folder)
    return summary

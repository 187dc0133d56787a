"""Giving the finished model to each site."""

import logging
from collections.abc import Sequence

from flwr.app import ArrayRecord, Message

from nucfl.errors import list_reasons, listing
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.protocol.answers import read_answer
from nucfl.protocol.records import ARRAYS, to_record
from nucfl.protocol.requests import OWN_MODEL, Delivery
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, SimulatedSites, SiteModel, read_simulated_sites
from nucfl.runs.records import Summary
from nucfl.runtime.files import write_atomically
from nucfl.server.model import ServerModel
from nucfl.server.publishing import publish_own_metrics
from nucfl.server.roster import Roster
from nucfl.tasks.identity import open_model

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
    transport, present = roster.transport, [site for site in sites if site in roster.candidates]
    covered = set(card.scope["decision"].sites if "decision" in card.scope else ())
    messages: dict[str, Message] = {}
    # In place of the whole scope, each site is told whether the guarantees cover it.
    for is_covered in (True, False):
        sent = card.model_dump(mode="json", exclude=Delivery.NOT_SENT)
        request = Delivery(card=sent | {"needs_site": not is_covered})
        group = [site for site in present if (site in covered) == is_covered]
        messages |= roster.address(group, summary.rounds, request, {ARRAYS: weights})
    failures, simulated = {}, {}
    for reply in transport.exchange(messages.values()):
        site = transport.names[reply.metadata.src_node_id]
        try:
            if text := read_answer(reply, Delivery.name).details.get(OWN_MODEL):
                simulated[site] = SiteModel.model_validate_json(str(text))
        except ValueError as error:
            failures[site] = str(error)
    for site, own in simulated.items():
        publish_own_metrics(own.summary, summary, site)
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
    folder.pending_config_path.unlink(missing_ok=True)
    summary, (weights, card) = folder.summary(), open_model(folder.model_path)
    config, state, schema = roster.config, roster.state, card.data_schema
    sites = summary.undelivered or sorted(summary.sites.keys() & state.sites.keys())
    log.info(
        "The run has finished, and keeps its results. Sending its model to %s.", listing(sites)
    )
    backbone = choose_backbone(config, schema)
    model = ServerModel(
        config,
        state.architecture or config.model.name,
        schema,
        None,
        None,
        bool(state.frozen_hash),
        backbone,
        card.given,
    )
    module = model.network.module
    module.load_state_dict({name: weights[name] for name in module.state_dict()})
    roster.transport.attachments.update(model.attachments())
    roster.update_plan()
    deliver(roster, sites, to_record(model.network.arrays()), card, summary, folder)
    return summary

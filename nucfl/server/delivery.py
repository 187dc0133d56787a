"""The last step of a run: giving the finished model to each site, which then makes it its own."""

import logging
from collections.abc import Iterable

from flwr.app import ArrayRecord, Message, RecordDict

from nucfl.config.sections import Config
from nucfl.errors import list_reasons, listing
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.protocol.delivery import CARD, NOT_SENT, encode_card
from nucfl.protocol.faults import read_error
from nucfl.protocol.messages import DELIVER, ENVELOPE, read_field
from nucfl.protocol.records import ARRAYS, FROZEN, to_record
from nucfl.runs.checkpoint import ServerState
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card, load_model
from nucfl.runs.records import Summary
from nucfl.runs.site_models import SimulatedSites, SiteModel, read_simulated_sites
from nucfl.runtime.files import write_atomically
from nucfl.server.experiment import load_config, resolve_values
from nucfl.server.model import ServerModel
from nucfl.server.roster import Roster
from nucfl.server.transport import Transport

log = logging.getLogger("nucfl")


def deliver(
    transport: Transport,
    roster: Roster,
    weights: ArrayRecord,
    card: Card,
    summary: Summary,
    folder: RunFolder,
) -> None:
    """Send the model to the summary's `undelivered` sites, and strike out those that took it."""
    sites = summary.undelivered
    summary.undelivered = send_model(transport, roster, sites, weights, card, summary, folder)
    folder.write_summary(summary)


def send_model(
    transport: Transport,
    roster: Roster,
    sites: Iterable[str],
    weights: ArrayRecord,
    card: Card,
    summary: Summary,
    folder: RunFolder,
) -> list[str]:
    """Return the sites that did not take it."""
    record = encode_card(card.model_dump_json(exclude=NOT_SENT, exclude_defaults=True))
    nodes = {name: node for node, name in transport.names.items()}
    messages = []
    for site in (site for site in sites if site in nodes):
        envelope = roster.envelope(site, summary.rounds, {})
        content = RecordDict({ARRAYS: weights, CARD: record, ENVELOPE: envelope})
        messages.append(Message(content, nodes[site], DELIVER))
    failures, simulated = _read_replies(transport, transport.exchange(messages))
    if simulated:
        stored = SimulatedSites(sites=read_simulated_sites(folder.path) | simulated)
        write_atomically(folder.sites_path, stored.model_dump_json() + "\n")
    if failures:
        log.warning(
            "Some sites do not have their model. %s Once they are back, the same command with "
            "--resume sends it to them.",
            list_reasons(failures),
        )
    return sorted(failures)


def _read_replies(
    transport: Transport, replies: Iterable[Message]
) -> tuple[dict[str, str], dict[str, SiteModel]]:
    """Why some sites failed, and the models of those that are simulated."""
    failures, simulated = {}, {}
    for reply in replies:
        site = transport.names[reply.metadata.src_node_id]
        try:
            if reply.has_error():
                raise read_error(reply.error)
            if text := read_field(reply, "own_model"):
                simulated[site] = SiteModel.model_validate_json(str(text))
        except ValueError as error:
            failures[site] = str(error)
    return failures, simulated


def only_delivery_is_left(config: Config, folder: RunFolder) -> bool:
    """Whether this resumes a finished run as it was, whose model some sites still lack."""

    def results_depend_on(each: Config) -> object:
        values = resolve_values(each)
        return values | {"strategy": values["strategy"] | {"timeout": None, "min_clients": None}}

    if not (folder.finished and folder.summary().undelivered):
        return False
    return results_depend_on(config) == results_depend_on(load_config(folder.config_values()))


def deliver_late(
    transport: Transport, config: Config, state: ServerState, folder: RunFolder
) -> Summary:
    """It takes no quorum, since the other sites have long gone."""
    summary, (weights, card) = folder.summary(), load_model(folder.model_path)
    log.info("The run has finished. Sending its model to %s.", listing(summary.undelivered))
    backbone = choose_backbone(config, card.data_schema)
    model = ServerModel(config, card.data_schema, None, None, bool(state.frozen_hash), backbone)
    module = model.network.module
    module.load_state_dict({name: weights[name] for name in module.state_dict()})
    transport.attachments[FROZEN] = to_record(model.network.frozen_arrays())
    roster = Roster(transport, config, state, card.data_schema.backbone)
    deliver(transport, roster, to_record(model.network.arrays()), card, summary, folder)
    return summary

"""The server's end of a real federation, for `nucfl server`: one gRPC port, and no other."""

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import grpc
from flwr.app import Message

from nucfl.config.sections import Config
from nucfl.data import read
from nucfl.data.dictionary.names import own_site
from nucfl.deploy import wire
from nucfl.deploy.address import Address
from nucfl.deploy.fleet import Fleet
from nucfl.deploy.identities import read_roster
from nucfl.deploy.kits import ServerKit
from nucfl.deploy.pending import PendingMessages
from nucfl.engines import flower
from nucfl.engines.grid import BaseGrid
from nucfl.errors import InputError, SitesError, listing
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.privacy.choice import choose_aggregator
from nucfl.runs.folder import RunFolder
from nucfl.runs.records import Summary
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.transport import Transport

log = logging.getLogger("nucfl")

DISMISS_SECONDS = 10
_STOP_SECONDS = 2  # a site that is still training cannot listen, and must not hold up an error
CALLS_PER_SITE = 16


class Link(BaseGrid):
    """A message waits for its site until it is cancelled or its time to live is over."""

    def __init__(self, kit: ServerKit, folder: Path) -> None:
        super().__init__()
        self.pending = PendingMessages(folder)
        self.fleet = Fleet(kit, self.pending)
        self.names = self.fleet.names

    def wait(self, seconds: float) -> None:
        self.pending.wake_up.wait(seconds)
        self.pending.wake_up.clear()

    def cancel(self, message_id: str) -> None:
        self.pending.remove(message_id)

    def get_node_ids(self) -> Iterable[int]:
        return {node_id for node_id, site in self.fleet.presence.items() if site.online}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return [self.pending.add(wire.serialize(message)) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [reply for reply in map(self.pending.take_reply, message_ids) if reply]

    def dismiss(self, left_out: Mapping[str, str] | None = None) -> None:
        """Tell the sites that the run has finished, and those that have no model of it why not."""
        texts = dict.fromkeys(self.names.values(), "") | dict(left_out or {})
        self._tell(wire.FINISHED, texts, DISMISS_SECONDS)

    def refuse(self, by_site: Mapping[str, str]) -> None:
        """Tell each of these sites what is wrong with its data. It then exits."""
        self._tell(wire.REFUSED, by_site, DISMISS_SECONDS)

    def stop(self, error: Exception) -> None:
        """The error may speak of any site's data, so a site gets only its own part of it."""
        at_fault = error.by_site if isinstance(error, SitesError) else {}
        self.refuse(at_fault)
        text = "The coordinator has been shown why."
        if at_fault:
            text = f"It cannot take the data of {listing(sorted(at_fault))} yet."
        others = {name: text for name in self.names.values() if name not in at_fault}
        self._tell(wire.STOPPED, others, _STOP_SECONDS)

    def _tell(self, kind: str, by_site: Mapping[str, str], seconds: float) -> None:
        online = {self.names[node]: node for node in self.get_node_ids()}
        told = online.keys() & by_site.keys()
        farewells = [wire.write_farewell(kind, online[name], by_site[name]) for name in told]
        self.send_and_receive(farewells, timeout=seconds)


@contextmanager
def open_link(kit: ServerKit, listen: Address, folder: Path) -> Iterator[Link]:
    """Serve the kit's sites. `folder` holds only messages in flight, and is removed after."""
    if folder.exists():
        shutil.rmtree(folder)
    link = Link(kit, folder)
    server = _listen(kit, listen, link.fleet)
    try:
        folder.mkdir(parents=True, mode=0o700)
        yield link
    except Exception as error:
        with suppress(OSError):  # a full disk stops the link too, and `error` says so
            link.stop(error)
        raise
    finally:
        link.pending.close()
        server.stop(grace=0.2).wait()
        shutil.rmtree(folder, ignore_errors=True)  # the next start removes what is left


def _listen(kit: ServerKit, listen: Address, fleet: Fleet) -> grpc.Server:
    calls = CALLS_PER_SITE * (len(kit.sites) + 1)
    options = {
        "grpc.max_receive_message_length": wire.MAX_REQUEST_BYTES,
        "grpc.so_reuseport": 0,  # or two servers could share the port
    }
    server = grpc.server(
        ThreadPoolExecutor(calls), options=options.items(), maximum_concurrent_rpcs=calls
    )
    flower.fleet_pb2_grpc.add_FleetServicer_to_server(fleet, server)
    try:
        credentials = grpc.ssl_server_credentials([(kit.key, kit.certificate)])
        server.add_secure_port(str(listen), credentials)
    except RuntimeError as error:
        raise InputError(
            f"Cannot listen on {listen}: the port is in use, or the address is not this "
            "machine's. Stop what is using it, or give --listen HOST:PORT."
        ) from error
    server.start()
    return server


@contextmanager
def serve(kit: ServerKit, listen: Address, config: Config, folder: RunFolder) -> Iterator[Started]:
    """Given its kit and address, this is an engine. Sites are told how the run ends."""
    source, options = config.data.test_source, config.read_options()
    backbone = choose_backbone(config)
    options = options.for_site(own_site(source, options)) if source else options
    test = read(Path(source), options, test=True, backbone=backbone) if source else None
    with open_link(kit, listen, folder.checkpoint_dir / "link") as link:
        timeout, names = config.strategy.timeout, link.names
        plain = Aggregator(
            Transport(link, names, timeout, None, link.wait, link.cancel, link.refuse)
        )
        aggregator = choose_aggregator(config, folder, plain, partial(read_roster, kit.folder))
        log.info("Listening on %s (gRPC over TLS).", listen)
        yield Started(aggregator, test, real_sites=True)
        link.dismiss(_word_left_out(plain.transport, folder.summary()))


def _word_left_out(transport: Transport, summary: Summary) -> dict[str, str]:
    absent = set(transport.names.values()) - summary.sites.keys() - summary.external.keys()
    texts = dict.fromkeys(absent, "This site took no part in it, and gets no model.")
    texts |= dict.fromkeys(
        summary.undelivered,
        "This site did not take its model. Once the cause is mended, start the site again, and "
        "ask for the server to be run with --resume.",
    )
    causes = {name: transport.faults.get(name, "not connected").rstrip(".") for name in texts}
    return {
        name: f"{text}\nWhen it was last asked: {causes[name]}." for name, text in texts.items()
    }

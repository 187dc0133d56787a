"""The server's end of a real federation, for `nucfl server`: one gRPC port, and no other."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc
from flwr.app import Message, RecordDict

from nucfl.config.sections import Config
from nucfl.data import read
from nucfl.deploy.address import Address
from nucfl.deploy.fleet import Fleet
from nucfl.deploy.identities import read_roster
from nucfl.deploy.kits import ServerKit
from nucfl.deploy.pending import PendingMessages
from nucfl.deploy.wire import FINISHED, MAX_REQUEST_BYTES, serialize
from nucfl.engines.flower import fleet_pb2_grpc
from nucfl.engines.grid import BaseGrid
from nucfl.errors import InputError
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.privacy.choice import choose_aggregator
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.transport import Transport

log = logging.getLogger("nucfl")

DISMISS_SECONDS = 10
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
        return [self.pending.add(serialize(message)) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [reply for reply in map(self.pending.take_reply, message_ids) if reply]

    def dismiss(self) -> None:
        """Tell the sites that the run has finished. After a failure they wait for a resume."""
        farewells = [Message(RecordDict(), node_id, FINISHED) for node_id in self.get_node_ids()]
        self.send_and_receive(farewells, timeout=DISMISS_SECONDS)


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
    finally:
        link.pending.close()
        server.stop(grace=0.2).wait()
        shutil.rmtree(folder, ignore_errors=True)  # the next start removes what is left


def _listen(kit: ServerKit, listen: Address, fleet: Fleet) -> grpc.Server:
    calls = CALLS_PER_SITE * (len(kit.sites) + 1)
    options = {
        "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
        "grpc.so_reuseport": 0,  # or two servers could share the port
    }
    server = grpc.server(
        ThreadPoolExecutor(calls), options=options.items(), maximum_concurrent_rpcs=calls
    )
    fleet_pb2_grpc.add_FleetServicer_to_server(fleet, server)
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
    """Given its kit and address, this is an engine. It dismisses sites only if the run finishes."""
    source, options = config.data.test_source, config.read_options()
    backbone = choose_backbone(config)
    test = read(Path(source), options, test=True, backbone=backbone) if source else None
    with open_link(kit, listen, folder.checkpoint_dir / "link") as link:
        timeout = config.strategy.timeout
        plain = Aggregator(Transport(link, link.names, timeout, wait=link.wait, cancel=link.cancel))
        aggregator = choose_aggregator(config, folder, plain, partial(read_roster, kit.folder))
        log.info("Listening on %s (gRPC over TLS).", listen)
        yield Started(aggregator, test, real_sites=True)
        link.dismiss()

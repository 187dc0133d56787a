"""Running an experiment over a real federation: the work of `nucfl server`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nucfl.config.sections import Config
from nucfl.data import read
from nucfl.deploy.address import Address
from nucfl.deploy.identities import read_roster
from nucfl.deploy.kits import ServerKit
from nucfl.deploy.link import open_link
from nucfl.engines.launch import Started
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.runs.folder import RunFolder
from nucfl.server.transport import Transport

log = logging.getLogger("nucfl")


@contextmanager
def serve(kit: ServerKit, listen: Address, config: Config, folder: RunFolder) -> Iterator[Started]:
    """An engine, once it has its kit and address. Sites are dismissed only if the run finishes."""
    identities = read_roster(kit.folder) if config.privacy.secure_aggregation else None
    source, options = config.data.test_source, config.read_options()
    backbone = choose_backbone(config)
    test = read(Path(source), options, test=True, backbone=backbone) if source else None
    with open_link(kit, listen, folder.checkpoint_dir / "link") as link:
        log.info("Listening on %s (gRPC over TLS).", listen)
        timeout = config.strategy.timeout
        transport = Transport(link, link.names, timeout, wait=link.wait, cancel=link.cancel)
        transport.real_sites, transport.identities = True, identities
        yield transport, test, ()
        link.dismiss()

"""Running an experiment over a real federation: the work of `nucfl server`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from nucfl.config.sections import Config
from nucfl.data import read
from nucfl.deploy.address import Address
from nucfl.deploy.identities import read_roster
from nucfl.deploy.kits import ServerKit
from nucfl.deploy.link import open_link
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.privacy.choice import choose_aggregator
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.transport import Transport

log = logging.getLogger("nucfl")


@contextmanager
def serve(kit: ServerKit, listen: Address, config: Config, folder: RunFolder) -> Iterator[Started]:
    """An engine, once it has its kit and address. Sites are dismissed only if the run finishes."""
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

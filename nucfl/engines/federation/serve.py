"""Running an experiment over a real federation: the work of `nucfl server`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nucfl.config.sections import Config
from nucfl.data.reading import read_test_set
from nucfl.engines.federation.address import Address
from nucfl.engines.federation.kits import ServerKit
from nucfl.engines.federation.link import open_link
from nucfl.runs.folder import RunFolder
from nucfl.server.app import coordinate
from nucfl.server.transport import Transport

log = logging.getLogger("nucfl")


def serve(
    kit: ServerKit,
    listen: Address,
    config: Config,
    out: Path,
    resume: bool = False,
    on_round: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Run `config` with the kit's sites, and return the summary."""
    source = config.data.test_source
    test = read_test_set(Path(source), config.data.reading()) if source else None
    folder = RunFolder(out)
    with folder.opened(resume), open_link(kit, listen, folder.checkpoint_dir / "link") as link:
        log.info("Listening on %s (gRPC over TLS).", listen)
        transport = Transport(link, link.names, wait=link.wait, cancel=link.cancel)
        summary = coordinate(transport, config, folder, test, resume, on_round)
        link.dismiss()
    return summary

"""Sites with a real gate, log and state folder, in this process and without a network."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

from nucfl.client.app import client_app
from nucfl.client.gate import Gate
from nucfl.client.site import Site
from nucfl.client.state import DiskStore
from nucfl.config.policy import SitePolicy
from nucfl.data import read_site
from nucfl.engines.inline import InlineGrid
from nucfl.engines.launch import launch
from nucfl.privacy.ledger import Ledger
from nucfl.server.transport import Transport
from nucfl.use.adapt.folder import ModelKeeper

PRIVATE = {"privacy.epsilon": 2, "data.classes": ["0", "1", "2"], "data.bounds": {"*": [-5, 5]}}


class AnyCode:
    def __contains__(self, name):
        return True

    def __iter__(self):
        return iter(())


class RealSites(InlineGrid):
    """`exchanged` holds (site, message, reply). Add a name to `offline` to disconnect a site."""

    def __init__(self, paths, folder):
        self.paths = {Path(path).stem: Path(path) for path in paths}
        self.names = dict(enumerate(self.paths, 2))
        self.folder, self.sites, self.offline, self.exchanged = folder, {}, set(), []
        self.identities, self.maskers = None, {}  # for secure aggregation
        self.logs = {name: [] for name in self.paths}
        super().__init__(client_app(self._handle), self.names)
        for name in self.paths:
            self.start(name)

    def start(self, name, out=None, **terms):
        """Start a site, or restart it, with these terms. Its own model goes to `out`."""
        ledger = Ledger(self.folder / name)
        gate = Gate(
            SitePolicy(**{"allow": AnyCode(), **terms}), self.logs[name].append, ledger=ledger
        )
        keep = ModelKeeper(out) if out else None
        read = partial(read_site, self.paths[name])
        self.sites[name] = Site(name, read, gate, "cpu", keep=keep)

    def get_node_ids(self):
        return [node for node, name in self.names.items() if name not in self.offline]

    def launch(self, config, out, resume=False, listeners=()):
        transport = Transport(self, self.names, config.strategy.timeout, 1, self.wait, self.cancel)
        transport.identities = self.identities
        engine = lambda *_: nullcontext((transport, None, ()))  # noqa: E731
        return launch(config, engine, out, resume, listeners, with_report=False)

    def _handle(self, message, context):
        name = self.names[context.node_id]
        reply = self.sites[name].handle(
            message, DiskStore(self.folder / name), self.maskers.get(name)
        )
        self.exchanged.append((name, message, reply))
        return reply

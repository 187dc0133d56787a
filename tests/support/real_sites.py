"""Sites with a real gate, log and state folder, in this process and without a network."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from nucfl.client.site import Site, client_app
from nucfl.client.update import DiskStore
from nucfl.config.policy import SitePolicy
from nucfl.data import read_site
from nucfl.engines.grid import InlineGrid
from nucfl.engines.launch import launch
from nucfl.privacy.approval.record import ApprovalRecord, Approvals
from nucfl.privacy.choice import SitePrivacy, choose_aggregator
from nucfl.privacy.dp.ledger import Ledger
from nucfl.privacy.secagg.bonawitz.messages import Identity
from nucfl.privacy.secagg.bonawitz.site import Masker
from nucfl.privacy.secagg.bonawitz.store import DiskSlots
from nucfl.protocol.answers import read_answer
from nucfl.protocol.messages import ENVELOPE, Instruction
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.transport import Transport
from nucfl.study.parts import make_gate
from nucfl.use.adapt import ModelKeeper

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
        self.keys = {name: Identity.generate(name) for name in self.paths}
        self.refused = {}  # what the server has told the sites that it cannot take
        self.logs = {name: [] for name in self.paths}
        super().__init__(client_app(self._handle), self.names)
        for name in self.paths:
            self.start(name)

    def start(self, name, out=None, approve="any", **policy):
        """Start a site, or restart it, with this policy. Its own model goes to `out`."""
        ledger, store = self.ledger(name), DiskStore(self.folder / name)
        policy = SitePolicy(**{"allow": AnyCode(), "min_rows": 1, **policy})
        masker = self.maskers.get(name) or Masker(
            self.keys[name], None, DiskSlots(self.folder / name)
        )
        privacy = SitePrivacy(policy, ledger, lambda _: masker)
        privacy.state, record = self.folder / name, self.approval_record(name)
        privacy.approvals = Approvals(record, self.logs[name].append, approve)
        gate = make_gate(privacy, self.logs[name].append)
        keep = ModelKeeper(out) if out else None
        read = partial(read_site, self.paths[name], own=policy.own)
        self.sites[name] = Site(name, read, gate, lambda _: store, "cpu", keep=keep)

    def ledger(self, name):
        return Ledger(name, self.paths[name], self.folder / name)

    def approval_record(self, name):
        return ApprovalRecord(self.folder / "homes" / name)

    def asked(self, name, request):
        """The messages that held that request, each with the site's reply."""
        own = [(message, reply) for site, message, reply in self.exchanged if site == name]
        return [(m, r) for m, r in own if request in Instruction.read(m).requests]

    def answers(self, name):
        """Each (request's name, sums) that a site has sent without masks."""
        for site, message, reply in self.exchanged:
            for request in Instruction.read(message).requests if site == name else ():
                if reply.has_content() and (sums := read_answer(reply, request).sums):
                    yield request, sums

    def send_again(self, name, message, **changes):
        """Give a site an earlier message, with changes to its instruction."""
        message.content[ENVELOPE] = replace(Instruction.read(message), **changes).to_record()
        return self.sites[name].handle(message, None)

    def get_node_ids(self):
        return [node for node, name in self.names.items() if name not in self.offline]

    def launch(self, config, out, resume=False, listeners=()):
        transport = Transport(self, self.names, config.strategy.timeout, 1, self.wait, self.cancel)
        transport.is_simulated, transport.refuse = False, self.refused.update

        def engine(config, folder):
            plain = Aggregator(transport)
            return nullcontext(
                Started(choose_aggregator(config, folder, plain, lambda: self.identities))
            )

        return launch(config, engine, out, resume, listeners, with_report=False)

    def _handle(self, message, context):
        name = self.names[context.node_id]
        reply = self.sites[name].handle(message, context)
        self.exchanged.append((name, message, reply))
        return reply

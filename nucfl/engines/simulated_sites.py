"""The sites of a simulation, and the ClientApp that plays whichever one a message is for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from flwr.app import ArrayRecord, Context
from flwr.clientapp import ClientApp

from nucfl.client.app import client_app
from nucfl.client.site import Site
from nucfl.client.state import StateLostError, StateStore
from nucfl.config.data import SHARES, Share
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.simulated import SimulatedData
from nucfl.errors import InputError, suggestion
from nucfl.protocol.records import Arrays, from_record, to_record
from nucfl.strategies.algorithms import CENTRALISED

FIRST_NODE = 2  # Flower keeps 1 for the server


@dataclass(frozen=True)
class SimulatedSite:
    name: str
    data: Dataset | Mapping[str, Dataset]
    share: Share


def simulated_sites(config: Config, federation: SimulatedData) -> list[SimulatedSite]:
    share = config.data.share
    by_name = share if isinstance(share, dict) else dict.fromkeys(federation.sites, share)
    for name in by_name.keys() - federation.sites.keys():
        raise InputError(
            f"data.share: there is no site {name}. {suggestion(name, federation.sites)}"
        )
    sites = [
        SimulatedSite(name, data, by_name.get(name, "statistics"))
        for name, data in federation.sites.items()
    ]
    if config.strategy.name in CENTRALISED:
        strictest = min((site.share for site in sites), key=SHARES.index)
        return [SimulatedSite("pooled", dict(sorted(federation.sites.items())), strictest)]
    return sites


def simulated_app(
    sites: list[SimulatedSite], store_for: Callable[[Context], StateStore]
) -> ClientApp:
    @cache
    def warm(index: int) -> Site:
        site = sites[index]
        return Site(site.name, lambda _: site.data, site.share, device=None, allow=None)

    def site_for(context: Context) -> Site:
        return warm(int(context.node_config["partition-id"]))

    return client_app(site_for, store_for, simulated=True)


@dataclass(frozen=True)
class ContextStore:
    """State that travels with the message, for workers that share no disk with the server."""

    context: Context
    keeps_accepted: bool = False

    def load(self, experiment: str, token: str) -> Arrays:
        record = self.context.state.get(token)
        if not isinstance(record, ArrayRecord):
            raise StateLostError(token)
        return from_record(record)

    def save(self, experiment: str, token: str, state: Arrays, accepted: str | None) -> None:
        for old in list(self.context.state):
            if not (self.keeps_accepted and old == accepted):
                del self.context.state[old]
        self.context.state[token] = to_record(state)

"""The sites of a simulation, and the ClientApp that acts as whichever one a message is for."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

from flwr.app import Context
from flwr.clientapp import ClientApp

from nucfl.agreement.server import Agreement
from nucfl.client.model import ModelCache
from nucfl.client.rows import check_people, divide
from nucfl.client.site import Site, client_app
from nucfl.client.update import StateStore
from nucfl.config.data import SHARES, ReadOptions, Share
from nucfl.config.policy import SitePolicy
from nucfl.config.sections import Config
from nucfl.data.dataset import Dataset
from nucfl.data.dictionary.comparison import compare_tables, raise_for_sites
from nucfl.data.dictionary.names import site_key
from nucfl.data.dictionary.sites import check_site_names
from nucfl.data.simulation import SimulatedData, declare_digits
from nucfl.data.splits import people_of
from nucfl.errors import InputError, list_reasons, suggestion
from nucfl.learners.given.overlap import check_rows
from nucfl.privacy.choice import SitePrivacy
from nucfl.privacy.rules import declares_schema, simulated_floor
from nucfl.privacy.secagg.simulated import simulated_masker
from nucfl.strategies.algorithms import CENTRALISED
from nucfl.study.parts import make_gate

log = logging.getLogger("nucfl")


@dataclass(frozen=True)
class SimulatedSite:
    name: str
    data: Dataset | Mapping[str, Dataset]
    share: Share
    min_rows: int
    own: ReadOptions = field(default_factory=ReadOptions)  # its mapping, for its own model


def simulated_sites(config: Config, federation: SimulatedData) -> list[SimulatedSite]:
    check_site_names(config, federation.own_names)
    check_rows(config, federation.sites)
    share = config.data.share
    by_name = share if isinstance(share, dict) else dict.fromkeys(federation.sites, share)
    for name in by_name.keys() - federation.sites.keys():
        hint = suggestion(name, federation.sites)
        raise InputError(f"data.share: there is no site {name}. {hint}")
    shares: dict[str, Share] = {**dict.fromkeys(federation.sites, "statistics"), **by_name}
    floor = simulated_floor(config)
    shared = ReadOptions().model_copy(update={"map": config.data.map})
    mapped = {site_key(name): entries for name, entries in config.data.site_map.items()}
    sites = []
    for name, data in federation.sites.items():
        own = shared.model_copy(update={"site_map": {name: mapped.get(site_key(name), {})}})
        sites.append(SimulatedSite(name, data, shares[name], floor, own.for_site(name)))
    if declares_schema(config) and config.data.source == "digits" and not config.data.sites:
        sites = [replace(site, data=declare_digits(federation.sites[site.name])) for site in sites]
    if config.strategy.name in CENTRALISED:
        external = [site for site in sites if config.evaluation.is_external(site.name)]
        if members := [site for site in sites if not config.evaluation.is_external(site.name)]:
            strictest = min((site.share for site in members), key=SHARES.index)
            pooled = {name: federation.sites[name] for name in sorted(s.name for s in members)}
            if federation.own_names:  # the server sees one site, and cannot compare the files
                tables = {name: rows.describe((), False) for name, rows in pooled.items()}
                options = config.read_options()
                raise_for_sites(compare_tables(tables, options), options)
                Agreement(options, compares_sites=True).compare_pooled(pooled)
            return [SimulatedSite("pooled", pooled, strictest, floor, shared), *external]
    return sites


def start_site(
    site: SimulatedSite,
    store_for: Callable[[Context], StateStore],
    names: tuple[str, ...] = (),
    models: ModelCache | None = None,
    device: str | None = None,
) -> Site:
    """`names` are those of all the sites, with whom it masks its sums."""
    policy = SitePolicy(site.share, site.min_rows, simulated=True, own=site.own)
    gate = make_gate(SitePrivacy(policy, masker_for=partial(simulated_masker, site.name, names)))
    return Site(site.name, lambda *_: site.data, gate, store_for, device, models)


class SimulatedApp(ClientApp):
    """It acts as whichever site a message is for."""

    def __init__(
        self,
        sites: list[SimulatedSite],
        store_for: Callable[[Context], StateStore],
        device: str | None = None,
    ) -> None:
        super().__init__()
        models, names = ModelCache(), tuple(site.name for site in sites)
        self._start = cache(lambda at: start_site(sites[at], store_for, names, models, device))
        client_app(lambda message, context: self.site_of(context).handle(message, context), self)

    def site_of(self, context: Context) -> Site:
        return self._start(int(context.node_config["partition-id"]))


def check_plan(config: Config, sites: list[SimulatedSite], has_test_set: bool) -> None:
    """Say where a real site would refuse the split, and stop if every one would."""
    data = config.data.model_copy(update={"test": 0}) if has_test_set else config.data
    if data.holdout + data.test <= 0.5 or not config.trains:
        return
    refusals = {}
    sites = [site for site in sites if not config.evaluation.is_external(site.name)]
    for site in sites:
        rows = divide(site.data, site.name, config.model_copy(update={"data": data}))
        total = len(set(people_of(rows.train, rows.holdout, rows.test).tolist()))
        try:
            check_people(rows, total)
        except InputError as error:
            refusals[site.name] = str(error)
    if refusals and len(refusals) == len(sites):
        raise InputError(list_reasons(refusals))
    if refusals:
        log.warning("A real site would refuse this plan. %s", list_reasons(refusals))

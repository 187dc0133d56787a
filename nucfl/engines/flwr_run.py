"""The apps as `flwr run .` starts them. Each of Flower's simulated SuperNodes is a site."""

import logging
import shlex
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from nucfl.client.site import client_app as make_client_app
from nucfl.client.update import ContextStore
from nucfl.config.sections import Config
from nucfl.data.simulation import SimulatedData, read_simulated_data
from nucfl.engines.launch import launch
from nucfl.engines.simulated_sites import SimulatedApp, simulated_sites
from nucfl.engines.splits import list_splits
from nucfl.errors import InputError
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.privacy.choice import choose_aggregator
from nucfl.runs.events import ProgressText
from nucfl.runs.folder import RunFolder
from nucfl.server.aggregator import Aggregator
from nucfl.server.app import Started
from nucfl.server.transport import Transport
from nucfl.study.config import load_config

log = logging.getLogger("nucfl")
server_app = ServerApp()


@lru_cache(maxsize=1)
def _experiment(path: str, assignments: str, nodes: int) -> tuple[Config, SimulatedData]:
    config = load_config(path or None, shlex.split(assignments))
    data = config.data
    if data.clients is None and not (data.sites or data.site_column or data.partition == "natural"):
        config = load_config(config, [f"data.clients={nodes}"])
    backbone, options = choose_backbone(config), config.read_options()
    return config, read_simulated_data(config.data, config.seed, backbone, options=options)


@lru_cache(maxsize=1)
def _sites_app(path: str, assignments: str, nodes: int) -> ClientApp:
    return SimulatedApp(simulated_sites(*_experiment(path, assignments, nodes)), ContextStore)


def _settings(context: Context) -> tuple[str, str]:
    return str(context.run_config["config"]), str(context.run_config["set"])


def _handle(message: Message, context: Context) -> Message:
    nodes = int(context.node_config["num-partitions"])
    return _sites_app(*_settings(context), nodes)(message, context)


client_app = make_client_app(_handle)  # Flower finds this name only as an assignment


@client_app.query("place")
def _report_place(message: Message, context: Context) -> Message:
    return Message(RecordDict({"place": ConfigRecord(dict(context.node_config))}), reply_to=message)


def _partitions(grid: Grid) -> dict[int, int]:
    """Return each node's partition, once all of them have registered."""
    places: dict[int, int] = {}
    expected = 1
    while len(places) < expected:
        time.sleep(0.1)
        new_nodes = [node for node in grid.get_node_ids() if node not in places]
        asked = [Message(RecordDict(), node, "query.place") for node in new_nodes]
        for reply in grid.send_and_receive(asked) if asked else []:
            place = dict(reply.content.config_records["place"]) if reply.has_content() else {}
            if "partition-id" not in place or "num-partitions" not in place:
                raise InputError("flwr run is for simulation. For real sites, use nucfl server.")
            places[reply.metadata.src_node_id] = int(str(place["partition-id"]))
            expected = int(str(place["num-partitions"]))
    return places


@server_app.main()
def _main(grid: Grid, context: Context) -> None:
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    places = _partitions(grid)
    config, data = _experiment(*_settings(context), len(places))
    sites = simulated_sites(config, data)
    if len(sites) > len(places):
        raise InputError(
            f"The config has {len(sites)} sites, and Flower started {len(places)} nodes. "
            f'Add --federation-config "num-supernodes={len(sites)}".'
        )
    names = {node: sites[place].name for node, place in places.items() if place < len(sites)}
    transport = Transport(grid, names, config.strategy.timeout, 2, lambda _: time.sleep(0.02))
    out = Path(text) if (text := str(context.run_config["out"])) else None
    progress = ProgressText(partial(log.info, "Round %d  %s"))

    def engine(config: Config, folder: RunFolder) -> AbstractContextManager[Started]:
        aggregator = choose_aggregator(config, folder, Aggregator(transport))
        splits = partial(list_splits, config, data, sites)
        return nullcontext(
            Started(aggregator, data.test, data.notes, limited=data.limited, list_splits=splits)
        )

    finished = launch(config, engine, out, False, [progress])
    log.info("The report is %s", finished.out.absolute() / "report.html")

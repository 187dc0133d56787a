"""Reading a simulation's data, and giving its sites to Ray's workers or to this process."""

import hashlib
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial

import torch

from nucfl.client.update import DiskStore
from nucfl.config.plugins import export_functions
from nucfl.config.sections import AUTO, REGRESSION, Config
from nucfl.data.dataset import Dataset
from nucfl.data.memory import InMemory
from nucfl.data.simulation import read_simulated_data
from nucfl.data.storage import load
from nucfl.engines.blocks import BlockAggregator
from nucfl.engines.flower import FIRST_NODE
from nucfl.engines.grid import BaseGrid, InlineGrid
from nucfl.engines.ray_grid import RayGrid, plan_ray_workers
from nucfl.engines.ray_start import has_ray, start_ray
from nucfl.engines.simulated_sites import SimulatedApp, check_plan, simulated_sites
from nucfl.engines.splits import list_splits
from nucfl.learners.selection import count_patience
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.privacy.choice import choose_aggregator
from nucfl.runs.folder import RunFolder
from nucfl.runtime import usable_cpus
from nucfl.runtime.devices import choose_device, local_gpus, plan_workers
from nucfl.server.app import Started
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size

log = logging.getLogger("nucfl")

# A step of the MLP on up to this many values takes about a millisecond, and Ray starts in ten
# seconds or so.
_VALUES_PER_STEP = 50_000
_MOST_STEPS = 10_000
_STEPS_PER_MESSAGE = 2


@contextmanager
def start_sites(
    config: Config, folder: RunFolder, given: Sequence[InMemory], engine: str, is_local: bool
) -> Iterator[Started]:
    device, timeout = config.training.device, config.strategy.timeout
    if is_local and device != AUTO:  # a wrong one is named before the data is read
        choose_device(device)
    backbone, options = choose_backbone(config), config.read_options()
    data = read_simulated_data(config.data, config.seed, backbone, given=given, options=options)
    if not is_local:  # a cluster's workers may not share this machine's disk
        loaded = {name: replace(rows, x=load(rows.x)) for name, rows in data.sites.items()}
        data = replace(data, sites=loaded)
    sites = simulated_sites(config, data)
    check_plan(config, sites, data.test is not None)
    names = {FIRST_NODE + index: site.name for index, site in enumerate(sites)}
    sampled = sample_size(len(sites), config.strategy.fraction)
    splits = partial(list_splits, config, data, sites)
    is_quick = is_small(config, data.sites.values())
    if device == AUTO and engine != "ray" and is_quick and config.trains:
        device = "cpu"  # a GPU takes longer to start, and is no faster at such small steps

    @cache
    def store_of(node: int) -> DiskStore:
        # A site may be named after any value in a table, which need not make a file name.
        name = hashlib.sha256(names[node].encode()).hexdigest()[:16]
        return DiskStore(folder.checkpoint_dir / "sites" / name)

    def start(grid: BaseGrid, workers: int) -> Started:
        transport = Transport(grid, names, timeout, workers, grid.wait, grid.cancel)
        aggregator = choose_aggregator(config, folder, BlockAggregator(transport))
        return Started(
            aggregator,
            data.test,
            data.notes,
            limited=data.limited,
            list_splits=splits,
            device=device,
        )

    if engine == "auto":
        engine = "inline" if is_quick and choose_device(device).type == "cpu" else "ray"
        if engine == "ray" and not has_ray():
            log.info(
                "The sites take turns in this process. The simulation extra runs them side by side."
            )
            engine = "inline"
    if engine == "ray":
        with start_ray(None):
            plan = plan_ray_workers(device, sampled, is_local)
            grid = RayGrid(sites, store_of, plan, export_functions(config.model.name))
            with closing(grid):
                yield start(grid, grid.workers)
        return
    threads = plan_workers(device, sampled, usable_cpus(), local_gpus(device)).threads
    app = SimulatedApp(sites, lambda context: store_of(context.node_id), device)
    inline = InlineGrid(app, names, min(threads, torch.get_num_threads()))
    with torch.random.fork_rng(devices=[]):  # the sites seed the caller's generator
        yield start(inline, 1)


def is_small(config: Config, sites: Collection[Dataset]) -> bool:
    """Tell whether a simulation is over before Ray's workers would have repaid their start.

    Only the built-in dense models count, since the cost of any other is unknown.
    """
    name, training, rounds, steps = config.model.name, config.training, config.rounds, 0.0
    if not config.trains:  # one pass over the rows
        return True
    if name not in (AUTO, REGRESSION, "linear", "mlp") or config.model.finetune:
        return False
    if name == REGRESSION:
        return True
    if name == AUTO and training.keep == "best" and all(rows.kind == "table" for rows in sites):
        # On most tables a network adds nothing to the regression, and is soon given up.
        rounds = min(rounds, count_patience(training, [len(rows) for rows in sites]) + 1)
    for rows in sites:
        batches = max(len(rows) / training.batch_size, math.prod(rows.x.shape) / _VALUES_PER_STEP)
        steps += training.epochs * math.ceil(batches) + _STEPS_PER_MESSAGE
    return steps * config.strategy.fraction * rounds <= _MOST_STEPS

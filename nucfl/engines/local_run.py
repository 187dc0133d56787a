"""Reading a simulation's data, and giving its sites to Ray's workers or to this process."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from nucfl.client.state import DiskStore
from nucfl.config.plugins import export_functions
from nucfl.config.sections import Config
from nucfl.data.memory import InMemory
from nucfl.data.simulation.sites import read_simulated_data
from nucfl.engines.blocks import BlockTransport
from nucfl.engines.choice import is_small
from nucfl.engines.flower import FIRST_NODE
from nucfl.engines.inline import InlineGrid
from nucfl.engines.launch import Started
from nucfl.engines.ray_grid import RayGrid, plan_ray_workers
from nucfl.engines.ray_start import start_ray
from nucfl.engines.simulated_sites import check_plan, simulated_app, simulated_sites
from nucfl.models.backbones.chosen import choose_backbone
from nucfl.runs.folder import RunFolder
from nucfl.runtime import usable_cpus
from nucfl.runtime.devices import choose_device, local_gpus, plan_workers
from nucfl.strategies.base import sample_size


@contextmanager
def start_sites(
    config: Config, folder: RunFolder, given: Sequence[InMemory], engine: str, is_local: bool
) -> Iterator[Started]:
    device, timeout = config.training.device, config.strategy.timeout
    if is_local:
        choose_device(device)
    backbone, subgroups = choose_backbone(config), config.evaluation.subgroups
    data = read_simulated_data(config.data, config.seed, backbone, given=given, subgroups=subgroups)
    if not is_local:  # a cluster's workers may not share this machine's disk
        loaded = {name: replace(rows, x=np.asarray(rows.x)) for name, rows in data.sites.items()}
        data = replace(data, sites=loaded)
    sites = simulated_sites(config, data)
    check_plan(config, sites, data.test is not None)
    names = {FIRST_NODE + index: site.name for index, site in enumerate(sites)}
    sampled = sample_size(len(sites), config.strategy.fraction)

    @cache
    def store_of(node: int) -> DiskStore:
        # A site may be named after any value in a table, which need not make a file name.
        name = hashlib.sha256(names[node].encode()).hexdigest()[:16]
        return DiskStore(folder.checkpoint_dir / "sites" / name)

    if engine == "auto":
        is_quick = choose_device(device).type == "cpu" and is_small(config, data.sites.values())
        engine = "inline" if is_quick else "ray"
    if engine == "ray":
        with start_ray(None):
            plan = plan_ray_workers(device, sampled, is_local)
            grid = RayGrid(sites, store_of, plan, export_functions(config.model.name))
            with closing(grid):
                workers = grid.workers
                transport = BlockTransport(grid, names, timeout, workers, grid.wait, grid.cancel)
                yield transport, data.test, data.notes
        return
    threads = plan_workers(device, sampled, usable_cpus(), local_gpus(device)).threads
    app = simulated_app(sites, lambda context: store_of(context.node_id))
    inline = InlineGrid(app, names, min(threads, torch.get_num_threads()))
    with torch.random.fork_rng(devices=[]):  # the sites seed the caller's generator
        transport = BlockTransport(inline, names, timeout, 1, inline.wait, inline.cancel)
        yield transport, data.test, data.notes

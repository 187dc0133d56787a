"""A whole federation on this machine, or on a Ray cluster."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from nucfl.client.state import DiskStore
from nucfl.config.functions import export_functions
from nucfl.config.sections import Config
from nucfl.data.memory import InMemory
from nucfl.data.simulated import read_simulated_data
from nucfl.engines.blocks import BlockTransport
from nucfl.engines.flower import FIRST_NODE
from nucfl.engines.inline import InlineGrid
from nucfl.engines.launch import Started
from nucfl.engines.ray_grid import ray_grid
from nucfl.engines.ray_start import check_ray
from nucfl.engines.simulated_sites import check_plan, simulated_app, simulated_sites
from nucfl.errors import InputError, suggestion
from nucfl.runs.folder import RunFolder
from nucfl.runtime.cpus import usable_cpus
from nucfl.runtime.devices import choose_device, local_gpus, plan_workers
from nucfl.strategies.base import sample_size

ENGINES = ("ray", "inline")


@dataclass(frozen=True)
class Simulation:
    """An engine, for `launch`."""

    engine: str
    ray_address: str | None = None
    given: Sequence[InMemory] = ()

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            hint = suggestion(self.engine, ENGINES)
            raise InputError(f"There is no engine {self.engine!r}. {hint}")
        if self.engine == "ray":
            check_ray()
        elif self.ray_address:
            raise InputError("A Ray address needs the ray engine.")

    @contextmanager
    def __call__(self, config: Config, folder: RunFolder) -> Iterator[Started]:
        device, timeout = config.training.device, config.strategy.timeout
        if not self.ray_address:
            choose_device(device)
        data = read_simulated_data(config.data, config.seed, given=self.given)
        sites = simulated_sites(config, data)
        check_plan(config, sites, data.test is not None)
        names = {FIRST_NODE + index: site.name for index, site in enumerate(sites)}
        sampled = sample_size(len(sites), config.strategy.fraction)
        if self.engine == "ray":
            functions = export_functions(config.model.name)
            with ray_grid(
                sites, partial(_store, folder), device, sampled, self.ray_address, functions
            ) as grid:
                yield (
                    BlockTransport(grid, names, timeout, grid.workers, grid.wait, grid.cancel),
                    data.test,
                    data.notes,
                )
            return
        threads = plan_workers(device, sampled, usable_cpus(), local_gpus(device)).threads
        app = simulated_app(sites, lambda context: _store(folder, names[context.node_id]))
        inline = InlineGrid(app, names, min(threads, torch.get_num_threads()))
        with torch.random.fork_rng(devices=[]):  # the sites seed the caller's generator
            transport = BlockTransport(inline, names, timeout, 1, inline.wait, inline.cancel)
            yield transport, data.test, data.notes


def _store(folder: RunFolder, site: str) -> DiskStore:
    # A site may be named after any value in a table, which need not make a file name.
    return DiskStore(
        folder.checkpoint_dir / "sites" / hashlib.sha256(site.encode()).hexdigest()[:16]
    )

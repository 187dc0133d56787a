"""A whole federation on this machine, or on a Ray cluster."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nucfl.client.state import DiskStore
from nucfl.config.sections import Config
from nucfl.data.simulated import read_simulated_data
from nucfl.engines.inline import InlineGrid
from nucfl.engines.ray_grid import ray_grid
from nucfl.engines.ray_start import check_ray
from nucfl.engines.simulated_sites import FIRST_NODE, SimulatedSite, simulated_app, simulated_sites
from nucfl.errors import InputError, suggestion
from nucfl.runs.folder import RunFolder
from nucfl.runs.history import Record
from nucfl.runtime.devices import choose_device, local_gpus, plan_workers, usable_cpus
from nucfl.server.app import coordinate
from nucfl.server.transport import Transport
from nucfl.strategies.base import sample_size

ENGINES = ("ray", "inline")


def simulate(
    config: Config,
    out: Path,
    engine: str,
    resume: bool = False,
    on_round: Callable[[Record], object] | None = None,
    ray_address: str | None = None,
) -> dict[str, Any]:
    if engine not in ENGINES:
        raise InputError(f"There is no engine {engine!r}. {suggestion(engine, ENGINES)}")
    if engine == "ray":
        check_ray()
    elif ray_address:
        raise InputError("A Ray address needs the ray engine.")
    if not ray_address:
        choose_device(config.training.device)
    folder = RunFolder(out)
    folder.check(resume)
    federation = read_simulated_data(config.data, config.seed)
    sites = simulated_sites(config, federation)
    with folder.opened(resume), _transport(config, sites, folder, engine, ray_address) as transport:
        return coordinate(transport, config, folder, federation.test, resume, on_round)


def _store(folder: RunFolder, site: str) -> DiskStore:
    # A site may be named after any value in a table, which need not make a file name.
    return DiskStore(
        folder.checkpoint_dir / "sites" / hashlib.sha256(site.encode()).hexdigest()[:16]
    )


@contextmanager
def _transport(
    config: Config, sites: list[SimulatedSite], folder: RunFolder, engine: str, address: str | None
) -> Iterator[Transport]:
    names = {FIRST_NODE + index: site.name for index, site in enumerate(sites)}
    sampled, device = sample_size(len(sites), config.strategy.fraction), config.training.device
    if engine == "ray":
        with ray_grid(sites, partial(_store, folder), device, sampled, address) as grid:
            yield Transport(grid, names, grid.workers, grid.wait, grid.cancel)
        return
    threads = plan_workers(device, sampled, usable_cpus(), local_gpus()).threads
    app = simulated_app(sites, lambda context: _store(folder, names[context.node_id]))
    inline = InlineGrid(app, names, min(threads, torch.get_num_threads()))
    with torch.random.fork_rng(devices=[]):  # the sites seed the generator, which is the caller's
        yield Transport(inline, names, 1, inline.wait, inline.cancel)

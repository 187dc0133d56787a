"""Timing nucfl's own rounds, from its events."""

import statistics
import tempfile
from pathlib import Path

from nucfl.engines.launch import launch
from nucfl.engines.ray_start import start_ray
from nucfl.engines.simulation import Simulation
from nucfl.runs.events import RoundFinished
from nucfl.server.experiment import load_config


def run_rounds(config, on_round, engine="ray"):
    def listen(event):
        if isinstance(event, RoundFinished):
            on_round(event.record.seconds)

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        launch(load_config(config), Simulation(engine), out, listeners=[listen], with_report=False)


def median_rounds(configs):
    """The median round after the first, of each config in turn, on one Ray."""
    medians = []
    with start_ray(None):
        for config in configs:
            run_rounds(config, (seconds := []).append)
            medians.append(statistics.median(seconds[1:]))
    return medians

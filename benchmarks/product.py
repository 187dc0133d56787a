"""Running nucfl for the benchmarks: timing its rounds from its events, or without floors."""

import statistics
import tempfile
from contextlib import suppress
from pathlib import Path

from nucfl.engines.launch import Simulation, launch
from nucfl.engines.ray_start import start_ray
from nucfl.runs.events import RoundFinished
from nucfl.study.config import load_config


class _TrainedError(Exception):
    """Ends a run after its last round, since the final evaluation is not timed."""


def run_rounds(config, on_round, engine="ray"):
    config = load_config(config)

    def listen(event):
        if isinstance(event, RoundFinished):
            on_round(event.record.seconds)
            if event.record.round == config.rounds:
                raise _TrainedError

    with tempfile.TemporaryDirectory() as folder, suppress(_TrainedError):
        launch(config, Simulation(engine), Path(folder, "run"), listeners=[listen])


def median_rounds(configs):
    """The median round after the first, of each config in turn, on one Ray."""
    medians = []
    with start_ray(None):
        for config in configs:
            run_rounds(config, (seconds := []).append)
            medians.append(statistics.median(seconds[1:]))
    return medians


def run_without_floors(values, out, resume=False):
    config = load_config(values, ["privacy.min_rows=1"])
    return launch(config, Simulation("inline"), out, resume, with_report=False).summary

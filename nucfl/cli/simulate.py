"""`nucfl run`."""

from pathlib import Path
from typing import Annotated

import typer

from nucfl.cli.options import ConfigArgument, ResumeOption, SetOption, TrackOption


def run(
    config: ConfigArgument = None,
    assignments: SetOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder. [default: runs/N]")
    ] = None,
    engine: Annotated[
        str,
        typer.Option(
            metavar="auto|ray|inline", help="Where the sites run. auto is Ray, or inline if small."
        ),
    ] = "auto",
    resume: ResumeOption = False,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use an existing Ray cluster.")
    ] = None,
    track: TrackOption = None,
) -> None:
    """Simulate a federation on this machine."""
    from nucfl.cli.running import run_and_show
    from nucfl.engines.launch import Engine

    def make_engine() -> Engine:
        from nucfl.engines.simulation import Simulation

        return Simulation(engine, ray_address)

    again = ["run"]
    again += ["--engine", engine] if engine != "auto" else []
    again += ["--ray-address", ray_address] if ray_address else []
    run_and_show(config, assignments or [], out, resume, make_engine, again, track or [])

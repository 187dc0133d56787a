"""The commands that try a study on one machine: `nucfl run` and `nucfl check`."""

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
        from nucfl.engines.launch import Simulation

        return Simulation(engine, ray_address)

    again = ["run"]
    again += ["--engine", engine] if engine != "auto" else []
    again += ["--ray-address", ray_address] if ray_address else []
    run_and_show(config, assignments or [], out, resume, make_engine, again, track or [])


def check(
    path: Annotated[Path, typer.Argument(help="A site's file or folder.", show_default=False)],
    config: ConfigArgument = None,
    assignments: SetOption = None,
    min_rows: Annotated[int, typer.Option(metavar="N", min=0, help="As for nucfl client.")] = 0,
) -> None:
    """Say whether a file is usable, and what would leave the site. It uses no network."""
    from nucfl.config.backbone import check_backbone
    from nucfl.config.sections import Config
    from nucfl.config.settings import validate
    from nucfl.config.values import anchor_paths, merge_config, parse_assignments, read_toml

    # The config is only validated, so that no code that it names is imported.
    written = anchor_paths(read_toml(config), config.parent) if config else {}
    values = merge_config(written, parse_assignments(assignments or []))
    checked = check_backbone(validate(Config, values))

    from nucfl.use.check.checking import check_file

    typer.echo("\n".join(check_file(path, checked, min_rows)))

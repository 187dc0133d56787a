"""The commands that try a study on one machine: `nucfl run`, `check` and `compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from nucfl.cli.arguments import ConfigArgument, ResumeOption, SetOption, TrackOption
from nucfl.errors import InputError, RunError
from nucfl.runtime.terminal import show


def run(
    config: ConfigArgument = None,
    assignments: SetOption = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder. [default: runs/N]")
    ] = None,
    engine: Annotated[
        str,
        Option(
            metavar="auto|ray|inline", help="Where the sites run. auto is Ray, or inline if small."
        ),
    ] = "auto",
    resume: ResumeOption = False,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Use an existing Ray cluster.")
    ] = None,
    track: TrackOption = None,
) -> None:
    """Simulate a federation on this machine."""
    from nucfl.cli.running import run_and_show
    from nucfl.engines.launch import Simulation

    make_engine = partial(Simulation, engine, ray_address)
    again = ["run"]
    again += ["--engine", engine] if engine != "auto" else []
    again += ["--ray-address", ray_address] if ray_address else []
    run_and_show(config, assignments or [], out, resume, make_engine, again, track or [])


def check(
    path: Annotated[Path, Argument(help="A site's file or folder, or a kit.")],
    config: ConfigArgument = None,
    assignments: SetOption = None,
    min_rows: Annotated[int, Option(metavar="N", min=0, help="As for nucfl client.")] = 5,
    site: Annotated[
        str | None, Option(metavar="NAME", help="Whose file it is, for data.site_map.")
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="With the server's kit, as for nucfl server.")
    ] = None,
) -> None:
    """Say whether a file is usable, or a kit can reach its server.

    For a file it says what would leave a real site, uses no network, and writes nothing. With the
    server's kit, it listens until each site has checked its own.
    """
    if listen or (path / "kit.json").is_file():
        if config or assignments or site:
            raise InputError("A kit is checked by itself. Leave out the config and the options.")
        from nucfl.deploy.rehearsal import check_kit

        for line in check_kit(path, listen):
            show(line)
        return
    from nucfl.config.sections import Config, check_backbone
    from nucfl.config.settings import validate
    from nucfl.config.values import anchor_paths, merge_config, parse_assignments, read_toml
    from nucfl.privacy.rules import with_real_defaults

    # The config is only validated, so that no code that it names is imported.
    written = anchor_paths(read_toml(config), config.parent) if config else {}
    values = merge_config(written, parse_assignments(assignments or []))
    checked = check_backbone(validate(Config, with_real_defaults(values)))

    from nucfl.use.check import check_file

    show("\n".join(check_file(path, checked, min_rows, site)))


def compare(
    sweep: Annotated[Path, Argument(help="A sweep file (TOML).")],
    out: Annotated[Path, Option(help="Folder for runs and tables. Name it again to resume.")],
    jobs: Annotated[int, Option(min=1, help="Runs at a time. They share the cores.")] = 1,
    assignments: SetOption = None,
) -> None:
    """Run a grid of settings, methods and seeds, and write tables."""
    from nucfl.compare import formats, runner

    try:
        tables, problems = runner.compare(sweep, out, jobs, assignments or ())
    except KeyboardInterrupt:
        show("Stopped. Run the same command again to resume.", err=True)
        raise Exit(130) from None
    show(formats.to_text(tables))
    show(f"\nFull tables, with units: {out / 'comparison.html'}, and table.md, .csv, .tex.")
    if problems:
        raise RunError(
            f"{len(problems)} of the sweep's runs failed; the same command tries them again. "
            f"The first was {problems[0]}"
        )

"""`nucfl run`."""

from pathlib import Path
from typing import Annotated

import typer

from nucfl.cli.options import ConfigArgument, ResumeOption, SetOption
from nucfl.errors import InputError


def run(
    config: ConfigArgument = None,
    assignments: SetOption = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder. [default: runs/N]")
    ] = None,
    engine: Annotated[str, typer.Option(metavar="ray|inline", help="Where the sites run.")] = "ray",
    resume: ResumeOption = False,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use an existing Ray cluster.")
    ] = None,
) -> None:
    """Simulate a federation on this machine."""
    from nucfl.runs.folder import RunFolder, fresh_path
    from nucfl.server.experiment import config_for_resume, load_config

    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    out, changes = out or fresh_path(), assignments or []
    checked = config_for_resume(out, config, changes) if resume else load_config(config, changes)
    RunFolder(out).check(resume)

    from nucfl.cli.display import interruptible, progress, resume_command, show_summary

    again = ["run"]
    again += ["--engine", engine] if engine != "ray" else []
    again += ["--ray-address", ray_address] if ray_address else []
    with interruptible(resume_command(again, out, checked, config), out):
        with progress(checked.rounds) as on_round:
            from nucfl.engines.simulation import simulate
            from nucfl.report import write_report

            summary = simulate(checked, out, engine, resume, on_round, ray_address)
        write_report(out)
    show_summary(summary, out)

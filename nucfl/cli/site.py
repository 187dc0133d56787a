"""`nucfl adapt` and `nucfl monitor`."""

from pathlib import Path
from typing import Annotated

import typer

from nucfl.cli.use import Run, SiteOption

ALARM = 3
Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="Rows that the model never trained on, labelled or not."),
]


def adapt(
    run: Run,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the model and its report.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="How to read DATA, or what to promise, as in decision.coverage=0.9.",
        ),
    ] = None,
) -> None:
    """Fit a finished model to a new site's rows."""
    from nucfl.cli.display import show_site
    from nucfl.use.adapt.new_site import adapt_model

    show_site(*adapt_model(run, data, out, assignments or ()), out)


def monitor(
    run: Run,
    data: Data,
    site: SiteOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Folder for the page and the earlier looks. [default: RUN/monitor]"
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read DATA, as in data.label=NAME."),
    ] = None,
) -> None:
    """Test whether a model has stopped being right. Exit status 3 is an alarm."""
    from nucfl.use.monitor.command import monitor_file
    from nucfl.use.monitor.page import judge

    findings, page = monitor_file(run, data, out, site, assignments or ())
    notes = [f"Note: {note}" for note in findings.notes]
    print(*judge(findings).lines, *notes, f"Report: {page}", sep="\n")
    if findings.alarm:
        raise typer.Exit(ALARM)

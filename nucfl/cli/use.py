"""The commands that use a finished model: `nucfl predict`, `export`, `adapt` and `monitor`."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run or site.")]
SiteOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this simulated site's own model.")
]
ALARM = 3
Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="Rows that the model never trained on, labelled or not."),
]


def predict(
    run: Run,
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A table, an .npz, an image or a folder of images."),
    ],
    out: Annotated[
        Path | None, typer.Option(help="The CSV file to write; by default, standard output.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read INPUT, as in data.sheet=New."),
    ] = None,
    site: SiteOption = None,
) -> None:
    """Label new rows or images, with confidence and accept-or-refer."""
    from nucfl.use.predict.output import predict_file

    predict_file(run, source, out, assignments or (), site)


def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The ONNX file to write.")] = Path("model.onnx"),
    site: SiteOption = None,
) -> None:
    """Write the model as ONNX, with its scaling and calibration."""
    from nucfl.use.predict.export import export_onnx

    export_onnx(run, out, site)


def adapt(
    run: Run,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Folder for the model and its report.")],
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="How to read DATA, or what to guarantee, as in decision.coverage=0.9.",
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
            metavar="DIR", help="Folder for the page and the earlier checks. [default: RUN/monitor]"
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="How to read DATA, as in data.label=NAME."),
    ] = None,
) -> None:
    """Test whether a model has stopped being right. Exit status 3 is an alarm."""
    from nucfl.use.monitor.command import judge, monitor_file

    findings, page = monitor_file(run, data, out, site, assignments or ())
    notes = [f"Note: {note}" for note in findings.notes]
    print(*judge(findings).lines, *notes, f"Report: {page}", sep="\n")
    if findings.alarm:
        raise typer.Exit(ALARM)

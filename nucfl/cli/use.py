"""The commands that use a finished model."""

from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run or site.")]
SiteOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Use this simulated site's own model.")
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

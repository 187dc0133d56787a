"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigArgument = Annotated[
    Path | None, typer.Argument(help="A TOML file. Every key has a default.", show_default=False)
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change one key, as in strategy.name=scaffold."
    ),
]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Continue the run in --out from its last finished round.")
]
TrackOption = Annotated[
    list[str] | None,
    typer.Option(metavar="mlflow|tensorboard", help="Log the run there too. May be repeated."),
]

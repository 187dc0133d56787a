"""The arguments that commands share. `nucfl --help` reads them, so this imports nothing slow."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def set_option(help: str) -> object:
    return Option("--set", metavar="KEY=VALUE", help=help)


ConfigArgument = Annotated[
    Path | None, Argument(help="A TOML file. Every key has a default.", show_default=False)
]
SetOption = Annotated[list[str] | None, set_option("Change one key, as in strategy.name=scaffold.")]
ResumeOption = Annotated[
    bool, Option("--resume", help="Continue the run in --out from its last finished round.")
]
TrackOption = Annotated[
    list[str] | None,
    Option(metavar="mlflow|tensorboard", help="Log the run there too. May be repeated."),
]

"""The command that tries a site's file before the day."""

from pathlib import Path
from typing import Annotated

import typer

from nucfl.cli.options import ConfigArgument, SetOption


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

    # Only validated: no code that the config names is imported.
    written = anchor_paths(read_toml(config), config.parent) if config else {}
    values = merge_config(written, parse_assignments(assignments or []))
    checked = check_backbone(validate(Config, values))

    from nucfl.use.check.checking import check_file

    typer.echo("\n".join(check_file(path, checked, min_rows)))

"""The command line: the list of commands, and the exit status of each kind of failure."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from nucfl import __version__
from nucfl.cli import federation, simulate, use
from nucfl.errors import InputError, RunError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    simulate.check,
    simulate.run,
    federation.provision,
    federation.identity,
    federation.roster,
    federation.server,
    federation.client,
    federation.approve,
    use.predict,
    use.export,
    use.adapt,
    use.monitor,
    use.report,
    use.audit,
    simulate.compare,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nucfl {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning whose confidences can be trusted."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a progress bar replaces it while it is shown.
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def main(arguments: list[str] | None = None) -> None:
    # Pydantic's search for plugins reads every package's metadata, which delays a config error.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    log, notices = logging.getLogger("nucfl"), _Notices()
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    # The working folder goes last, so that a user's `module:name` is found and shadows nothing.
    sys.path.append(str(Path.cwd()))
    try:
        app(arguments, prog_name="nucfl")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        log.removeHandler(notices)

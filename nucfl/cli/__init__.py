"""The command line: the list of commands, and the exit status of each kind of failure."""

import atexit
import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nucfl import __version__
from nucfl.cli import federation, simulate, use
from nucfl.errors import InputError, RunError, keep_on_one_line, visible
from nucfl.runtime.system import is_disk_full
from nucfl.runtime.terminal import escape_unencodable, show


class _Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        """Some releases of Typer escape each bracket for Rich, though they print plain text."""
        return super().get_help(ctx).replace("\\[", "[")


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
    use.status,
    use.predict,
    use.export,
    use.adapt,
    use.monitor,
    use.report,
    use.audit,
    simulate.compare,
):
    app.command(cls=_Command)(command)


def _show_version(asked: bool) -> None:
    if asked:
        show(f"nucfl {__version__}")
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
        text = self.format(record)
        show(f"Warning: {visible(text)}" if record.levelno == logging.WARNING else text, err=True)


def main(arguments: list[str] | None = None) -> None:
    # Pydantic's search for plugins reads every package's metadata, which delays a config error.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # Otherwise Python spends half a second, as it exits, on collecting PyTorch's modules.
    atexit.register(gc.freeze)
    log, notices = logging.getLogger("nucfl"), _Notices()
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    # The working folder goes last, so that a user's `module:name` is found and shadows nothing.
    sys.path.append(str(Path.cwd()))
    escape_unencodable()
    for argument in sys.argv[1:] if arguments is None else arguments:
        keep_on_one_line(argument)
        keep_on_one_line(Path(argument).stem)  # which may become a site's name
    try:
        app(arguments, prog_name="nucfl")
    except (InputError, RunError) as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if not is_disk_full(error):
            raise
        _fail(f"Cannot write {error.filename or 'the result'}: {error.strerror or error}.", 1)
    finally:
        log.removeHandler(notices)


def _fail(message: str, status: int) -> None:
    show(f"Error: {message}", err=True)
    sys.exit(status)

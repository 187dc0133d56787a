"""The one way to the user's screen, and commands written so that they can be pasted there."""

import io
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence

from nucfl.errors import visible_lines


def show(*blocks: str, err: bool = False, end: str = "\n") -> None:
    """Print each block from a new line. No name inside one can act on the terminal."""
    # The stream is looked up each time, because a progress bar replaces it while it is shown.
    stream = sys.stderr if err else sys.stdout
    stream.write("\n".join(map(visible_lines, blocks)) + end)
    stream.flush()


def escape_unencodable() -> None:
    """A name that the terminal's encoding lacks is then spelt out, and ends no command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def word_command(words: Sequence[object], variables: Mapping[str, object] | None = None) -> str:
    """Quote a command for this system's shell. On Windows, setting variables takes PowerShell."""
    variables = variables or {}
    if sys.platform != "win32":
        settings = [f"{name}={value}" for name, value in variables.items()]
        return shlex.join(["env"] * bool(settings) + settings + list(map(str, words)))
    quoted = {name: str(value).replace("'", "''") for name, value in variables.items()}
    start = "".join(f"$env:{name}='{value}'; " for name, value in quoted.items())
    return start + " ".join(map(_quote_for_windows, words))


def _quote_for_windows(word: object) -> str:
    quoted = subprocess.list2cmdline([str(word)])
    needs_more = not quoted.startswith('"') and any(mark in quoted for mark in "&|<>^();,'#{}")
    return f'"{quoted}"' if needs_more else quoted

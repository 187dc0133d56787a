"""The command line: parse, call, print."""

from nucfl.cli.commands import main

__all__ = ["main"]

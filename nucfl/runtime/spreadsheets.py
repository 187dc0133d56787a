"""Keeping users' text inert in the CSV files that nucfl writes."""

import re

_SIGNED_NUMBER = re.compile(r"[+-][0-9.,]+([eE][+-]?[0-9]+)?")


def escape_formula(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not _SIGNED_NUMBER.fullmatch(text) else text

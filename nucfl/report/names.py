"""Names that users chose, made fit for a file system or an axis."""

import hashlib
import re


def file_name(name: str) -> str:
    """Readable and safe, and distinct for distinct names even where letter case is ignored."""
    safe = re.sub(r"[^a-z0-9.=]+", "-", name.lower())[:80].strip(".-")
    if safe == name:
        return safe
    return f"{safe}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def quote(name: str) -> str:
    """For a sentence, in which a class or site called "no" or "1" must still read as a name."""
    return f'"{label(name, 60)}"'


def label(name: str, most: int = 28) -> str:
    """One short line. A control character would make an SVG file invalid."""
    line = "".join(character if character.isprintable() else " " for character in name)
    # Both ends are kept, because similar names tend to differ in their last characters.
    return line if len(line) <= most else f"{line[: most - 9]}…{line[-8:]}"

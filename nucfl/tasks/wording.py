"""The values in which a task hands its words to a page or the terminal, and their formats."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """Sentences by their role, so that each reader can choose among them without reading them."""

    findings: Sequence[str]  # the gravest comes first
    details: Sequence[str] = ()
    warns: bool = False
    faults: Sequence[str] = ()  # why the model is of no use; these lead if there are any
    confidence: Sequence[str] = ()  # the numbers behind a finding on confidence
    deferred: Sequence[str] = ()  # such numbers that a page tells later, beside the diagrams

    @property
    def headline(self) -> str:
        return self.lines[0]

    @property
    def other_findings(self) -> list[str]:
        return [*self.faults, *self.findings][1:]

    @property
    def sentences(self) -> list[str]:
        return [*self.confidence, *self.details]

    @property
    def lines(self) -> list[str]:
        return [*self.faults, *self.findings, *self.sentences]


@dataclass(frozen=True)
class TextTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]  # each starts with its name
    caption: str = ""
    footnote: str = ""


def percent(fraction: float | None, digits: int = 1) -> str:
    return "" if fraction is None else f"{fraction:.{digits}%}"


def quote(name: str) -> str:
    """Quote a name, so that a class or site called "no" or "1" still reads as one."""
    return f'"{label(name, 60)}"'


def label(name: str, most: int = 28) -> str:
    """Fit a name on one short line. A control character would make an SVG file invalid."""
    line = "".join(character if character.isprintable() else " " for character in name)
    # Both ends are kept, because similar names tend to differ in their last characters.
    return line if len(line) <= most else f"{line[: most - 9]}…{line[-8:]}"

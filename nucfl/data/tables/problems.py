"""All of a table's bad columns in one error, with the config lines that would mend them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import tomli_w

from nucfl.config.data import ReadOptions
from nucfl.data.findings import data_error
from nucfl.data.tables.table import Cells
from nucfl.errors import InputError

T = TypeVar("T")


class Problems:
    def __init__(self, origin: str, options: ReadOptions) -> None:
        self._origin, self._options = origin, options
        self._errors: list[InputError] = []
        self._settings: dict[str, str | list[str]] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """An InputError ends the block, and is kept for `raise_any`."""
        try:
            yield
        except InputError as error:
            self._errors.append(error)

    def add(self, error: InputError) -> None:
        self._errors.append(error)

    def suggest(self, key: str, *values: str) -> None:
        """A list is suggested whole, so that the line can replace the config's own."""
        held = self._settings.get(key, getattr(self._options, key))
        if isinstance(held, list):
            self._settings[key] = list(dict.fromkeys([*held, *values]))
        else:
            self._settings[key] = values[0]

    def has_suggested(self, key: str) -> bool:
        return key in self._settings

    def raise_any(self) -> None:
        if not self._errors:
            return
        faults = [error.public for error in self._errors]
        messages = list(dict.fromkeys(str(error) for error in self._errors))
        if len(messages) > 1:
            start = re.compile(rf"^{re.escape(self._origin)},? ")
            items = [f"- {start.sub('', message)}" for message in messages]
            messages = [f"{self._origin} has {len(items)} problems:", *items]
        if self._settings:
            messages += ["If these settings say what you mean, put them in the config:", ""]
            messages.append(config_lines(self._settings))
        # Settings can mend the file only if they can mend every problem.
        first = next((fault for fault in faults if fault.key is None), faults[0])
        columns = tuple(sorted({column for fault in faults for column in fault.columns}))
        raise data_error(first.code, "\n".join(messages), first.key, columns) from self._errors[0]


def read_each(columns: Iterable[Cells], read: Callable[[Cells], T], origin: str) -> list[T]:
    """Read every column, or raise one error about all that fail."""
    problems, results = Problems(origin, ReadOptions()), []
    for cells in columns:
        with problems.collecting():
            results.append(read(cells))
    problems.raise_any()
    return results


def config_lines(settings: Mapping[str, str | list[str]]) -> str:
    def quote(text: str) -> str:
        return tomli_w.dumps({"": text}).partition(" = ")[2].strip()

    lines = ["[data]"]
    for key, value in settings.items():
        written = quote(value) if isinstance(value, str) else f"[{', '.join(map(quote, value))}]"
        lines.append(f"{key} = {written}")
    return "\n".join(lines)

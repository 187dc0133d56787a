"""What a check is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from nucfl.config.data import ReadOptions
from nucfl.data.arrays import NamedArrays
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, raise_stops

if TYPE_CHECKING:
    from nucfl.data.tables.labelled import ParsedTable


@dataclass(eq=False)
class ParsedSource:
    """A source as its format's reader left it. A folder of images has no `table` or `arrays`."""

    # Images are still paths, and a table lacks the columns that could not be read.
    dataset: Dataset
    options: ReadOptions
    own: ReadOptions  # what the data's owner has set, where `options` came from a server
    finish: Callable[[Dataset], Dataset]
    table: "ParsedTable | None" = None
    arrays: NamedArrays | None = None

    @cached_property
    def findings(self) -> list[Finding]:
        """The reader's findings, to which each check's are added."""
        return list(self.dataset.findings)

    @cached_property
    def finished(self) -> Dataset:
        """The rows with images decoded and declarations applied. Stops so far are raised first."""
        raise_stops(self.findings, self.dataset.origin, self.options)
        return self.finish(replace(self.dataset, findings=()))

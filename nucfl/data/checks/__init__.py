"""The checks on a source that has been read.

A check is a function of a `ParsedSource` that yields findings. To add one, write it and list it in
`reading.CHECKS`. The checks that compare sites or a test set return the same findings.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import ReadOptions
from nucfl.data.arrays import NamedArrays
from nucfl.data.dataset import Dataset
from nucfl.data.findings import Finding, raise_stops
from nucfl.data.images.files import decode_thumbnails
from nucfl.data.schema.declared import apply_declarations

if TYPE_CHECKING:
    from nucfl.data.people.signs import Sign
    from nucfl.data.tables.risks import RiskColumn
    from nucfl.data.tables.table import Cells, Table


class LabelColumn(NamedTuple):
    cells: "Cells"
    written: list[str]  # each distinct value, before data.label_map
    counts: dict[str, int]  # the rows of each class


@dataclass(eq=False)
class ParsedSource:
    """A source as its format's reader left it. A folder of images has no `table` or `arrays`."""

    options: ReadOptions
    own: ReadOptions  # what the data's owner has set, where `options` came from a server
    decode: bool  # false if a backbone is to prepare the texts or images
    floor: int = 1  # above 1 at a real site, whose errors the server sees
    # Images are still paths, and a table lacks the columns that could not be read.
    dataset: Dataset = field(init=False)
    findings: list[Finding] = field(default_factory=list)  # the reader's, and then each check's
    signs: list["Sign"] = field(default_factory=list)  # of whose each row is
    arrays: NamedArrays | None = None
    table: "Table | None" = None
    # The rest describes a table's columns, and is empty for other sources.
    renamed: dict[str, str] = field(default_factory=dict)  # the file's names, by the study's
    inputs: list["Cells"] = field(default_factory=list)
    ignored: list["Cells"] = field(default_factory=list)
    label: LabelColumn | None = None
    risks: "RiskColumn | None" = None  # under model.risk_column. It is none of `inputs`
    categories: dict["Cells", dict[str, int]] = field(default_factory=dict)  # the rows of each
    numbers: dict["Cells", NDArray[np.float64]] = field(default_factory=dict)  # by distinct value

    @cached_property
    def finished(self) -> Dataset:
        """The rows with images decoded and declarations applied. Stops so far are raised first."""
        dataset, options = self.dataset, self.options
        raise_stops(self.findings, dataset.origin, options)
        if self.decode and dataset.kind == "images":
            pixels = decode_thumbnails(dataset.image_files(options), options.image_size)
            dataset = replace(dataset, x=pixels)
        dataset = dataset.with_absent_columns()
        dataset = apply_declarations(dataset, options, self.decode and not options.text, self.floor)
        return self.risks.add_to(dataset) if self.risks else dataset

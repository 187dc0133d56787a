"""Rows that were given to `nucfl.run`, opened as the file that would hold them."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nucfl.config.data import IN_MEMORY, ReadOptions
from nucfl.data.arrays import NamedArrays
from nucfl.data.findings import data_error, malformed
from nucfl.data.people.columns import names_patient
from nucfl.data.schema.naming import column_key
from nucfl.data.tables.header import training_header
from nucfl.errors import InputError, listing

if TYPE_CHECKING:
    from nucfl.data.tables.table import Table

# What messages call rows that were passed to a finished model.
NEW_INPUT = "The input"


@dataclass(frozen=True, eq=False)
class InMemory:
    """A DataFrame or an (x, y) pair. Without `site`, its rows are to be partitioned."""

    rows: Any
    site: str | None = None

    def __str__(self) -> str:
        return "data" if self.site is None else f"data[{self.site!r}]"

    @property
    def name(self) -> str:
        return str(self)

    @property
    def config_value(self) -> str:
        """What the config holds in place of a path."""
        return IN_MEMORY if self.site is None else f"{IN_MEMORY} {self.site}"

    def open(self, options: ReadOptions) -> "NamedArrays | Table":
        import pandas as pd

        from nucfl.data.tables.formats import from_frame

        if isinstance(self.rows, pd.DataFrame):
            return from_frame(self._name_columns(self.rows, options.columns, options), str(self))
        if not isinstance(self.rows, tuple | list) or len(self.rows) != 2:
            kind = f"{type(self.rows).__module__.partition('.')[0]}.{type(self.rows).__name__}"
            raise InputError(
                f"{self} is a {kind.removeprefix('builtins.')}. data takes a pandas DataFrame, an "
                "(x, y) pair, or a dict of them by site. A path goes in data.source or data.sites."
            )
        x, y = self.rows
        # Rows are paired by position, where a user of pandas may expect the index to decide.
        have_index = all(isinstance(each, pd.DataFrame | pd.Series) for each in (x, y))
        if have_index and not x.index.equals(y.index) and set(x.index) == set(y.index):
            advice = "Pass y.loc[x.index] to pair them by index, or y.to_numpy() by position."
            raise malformed(self, f"has x and y with the same index in another order. {advice}")
        if isinstance(x, pd.DataFrame):
            return from_frame(self._add_labels(x, y, options), str(self))
        inputs, labels = as_array(x, f"x of {self}"), self._read_labels(y)
        return NamedArrays(str(self), {"x": lambda: inputs, "y": lambda: labels})

    def _name_columns(self, frame: Any, names: Sequence[str], options: ReadOptions) -> Any:
        """`names` are for a frame that has none. An index is read if a key names it, or if it
        shows repeated patients."""
        if names and list(frame.columns) == list(range(frame.shape[1])):
            if len(names) != frame.shape[1]:
                raise training_header(options).not_found(self, list(frame.columns))
            frame = frame.set_axis(names, axis=1)
        roles = {column_key(n) for n in (options.label, options.site_column, options.group) if n}
        for name in frame.index.names if not options.group else ():
            is_patient = names_patient(key := column_key(str(name)))
            if is_patient and frame.index.get_level_values(name).has_duplicates:
                roles.add(key)
        roles -= {column_key(str(name)) for name in frame.columns}
        levels = [n for n in frame.index.names if n is not None and column_key(str(n)) in roles]
        return frame.reset_index(levels) if levels else frame

    def _add_labels(self, x: Any, y: Any, options: ReadOptions) -> Any:
        label, labels = column_key(options.label), self._read_labels(y)
        if labels.shape not in ((len(x),), (len(x), 1)):
            raise malformed(self, f"has {len(x)} rows in x, but labels of shape {labels.shape}.")
        x = self._name_columns(x, [n for n in options.columns if column_key(n) != label], options)
        taken = {label}
        if isinstance(own := getattr(y, "name", None), str):
            taken |= {column_key(own)} - set(map(column_key, options.ignore))
        if leaks := [name for name in x.columns if column_key(str(name)) in taken]:
            problem = f"has the column {listing(leaks)} in x, which is also the name of its labels."
            raise malformed(self, f"{problem} Drop it from x, or the model will learn from it.")
        return x.assign(**{options.label: labels.reshape(-1)})

    def _read_labels(self, y: Any) -> NDArray[Any]:
        import pandas as pd

        labels = as_array(y, f"y of {self}")
        if labels.ndim and (missing := pd.isna(labels)).any():
            problem = f"{self} has no label in row {np.argwhere(missing)[0, 0]}, counting from 0."
            raise data_error("bad-labels", f"{problem} Fill it in, or remove the row.")
        # pandas holds text as objects, which no file of arrays does.
        return np.array(labels.tolist()) if labels.dtype == object else labels


def hold_data(data: object) -> list[InMemory]:
    """`nucfl.run`'s argument, as one source to partition or as one for each site."""
    if not isinstance(data, Mapping):
        return [InMemory(data)]
    names = [str(name) for name in data]
    if not names or not all(map(str.strip, names)) or len(set(names)) < len(names):
        raise InputError(f"data needs a name of its own for each site, but has {list(data)}.")
    return [InMemory(rows, name) for name, rows in zip(names, data.values(), strict=True)]


def as_array(values: Any, origin: str) -> NDArray[Any]:
    if (torch := sys.modules.get("torch")) and isinstance(values, torch.Tensor):
        tensor = values.detach().cpu()
        return np.asarray((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
    if hasattr(values, "toarray"):  # SciPy's sparse matrices, which scikit-learn's encoders give
        values = values.toarray()
    try:
        return np.asarray(values)
    except ValueError as error:
        message = f"{origin} has rows that differ in length. Give them all one shape."
        raise InputError(message) from error

"""The distinct values of many columns end to end, so that one call serves them all.

A call to pandas, or the compiling of a pattern, takes as long as reading thousands of values. Made
for each column of a wide table, such calls would be nearly all of the time that reading takes.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.data.schema.naming import matches

_FULL_WIDTH_NUMBER = "[<>\uff1c-\uff1e\u2264-\u2267]*[-.,\uff0b-\uff0e\uff10-\uff19]+"


class Pool:
    """Values of one type. The properties are those of `Cells`, which takes its part of each."""

    def __init__(self, values: pd.Series) -> None:
        self.values = values
        self._results: dict[Hashable, NDArray[Any]] = {}

    @cached_property
    def typed(self) -> NDArray[np.float64]:
        if self.values.dtype.kind in "iuf":
            return np.asarray(self.values.to_numpy(np.float64, na_value=np.nan))
        if self.values.dtype == "str":
            return np.broadcast_to(np.nan, len(self.values))
        return np.array([np.nan if isinstance(v, str) else v for v in self.values.tolist()], float)

    @cached_property
    def texts(self) -> pd.Series:
        if self.values.dtype.kind in "iuf":
            return pd.Series("", self.values.index, dtype="str")
        texts = self.spellings.where(np.isnan(self.typed), "")
        wide = texts.str.fullmatch(_FULL_WIDTH_NUMBER)
        return texts.mask(wide, texts.str.normalize("NFKC")) if wide.any() else texts

    @cached_property
    def spellings(self) -> pd.Series:
        return self.values.astype("str").fillna("")

    def each(self, function: Callable[..., NDArray[Any]], *arguments: Hashable) -> NDArray[Any]:
        if (key := (function, arguments)) not in self._results:
            self._results[key] = function(self, *arguments)
            self._results[key].flags.writeable = False
        return self._results[key]


def texts_match(pool: Pool, pattern: str) -> NDArray[np.bool_]:
    return matches(pool.texts.str.lower(), pattern)

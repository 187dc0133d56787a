"""Why a model cannot judge a row, whatever its confidence, in words."""

import logging
import math
from collections import Counter
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray

from nucfl.data.dataset import NewDataset
from nucfl.data.schema.schema import Schema
from nucfl.data.storage import chunks
from nucfl.errors import listing
from nucfl.use.predict.guard import UNSEEN, Guard, InputFault

FAULT_WORDS = {
    InputFault.OUTSIDE: "outside the training range",
    InputFault.UNSEEN: "unseen category",
    InputFault.MISSING: "missing, unlike in training",
}
_VALUES_PER_CHUNK = 2**18

log = logging.getLogger("nucfl")


def refer_rows(rows: NewDataset, guard: Guard) -> NewDataset:
    """Give each row that is referred whatever its confidence a reason, and warn of them."""
    reasons = [own or other for own, other in zip_longest(rows.reasons, _find_reasons(rows, guard))]
    if counts := Counter(filter(None, reasons)):
        kinds = "; ".join(f"{count:,} {reason}" for reason, count in counts.most_common(3))
        first = next(row for row, reason in enumerate(reasons, start=1) if reason)
        many = counts.total() >= max(5, len(reasons) / 10)
        hint = " So many suggest another unit or coding, which spoils the rest too." if many else ""
        log.warning(
            f"The model cannot judge {counts.total():,} of {len(reasons):,} rows, whatever its "
            f"confidence ({kinds}). The first is data row {first}.{hint}"
        )
    return replace(rows, reasons=reasons)


def _find_reasons(rows: NewDataset, guard: Guard) -> list[str]:
    schema, reasons, worded = guard.schema, list[str](), dict[bytes, str]()
    if schema.backbone and not schema.is_image:
        return [""] * len(rows)
    unknown = {schema.input_names.index(name): own for name, own in rows.unknown.items()}
    empty = "blank" if schema.is_image else "mostly empty"
    size = max(1, _VALUES_PER_CHUNK // max(math.prod(schema.shape), len(guard.hot_codes)))
    for chunk in chunks(rows.x, size):
        raw, start = np.array(chunk), len(reasons)
        for place, categories in unknown.items():
            raw[categories[start : start + size] != "", place] = UNSEEN
        faults, is_empty = (part.numpy() for part in guard(torch.from_numpy(raw)))
        reasons += [""] * len(raw)
        for row in np.flatnonzero(is_empty | faults.any(1)).tolist():
            if (key := faults[row].tobytes()) not in worded:
                worded[key] = _word_faults(faults[row], schema)
            reasons[start + row] = empty if is_empty[row] else worded[key]
    return reasons


def _word_faults(faults: NDArray[np.uint8], schema: Schema) -> str:
    def name(place: int) -> str:
        return schema.columns[place].name if schema.columns else f"input {place}"

    places = {words: np.flatnonzero(faults == kind).tolist() for kind, words in FAULT_WORDS.items()}
    parts = (f"{words}: {listing(map(name, own), most=10)}" for words, own in places.items() if own)
    return "; ".join(parts)

"""The table of predictions, which `nucfl predict` writes and `Model.predict` returns."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats, Mask
from nucfl.data.dataset import NewDataset
from nucfl.data.schema.naming import column_key, map_labels
from nucfl.runs.model import Card
from nucfl.tasks.inputs import Explanation
from nucfl.use.predict.decisions import decide
from nucfl.use.predict.explanation import tabulate_shares

Escape = Callable[[str], str]


def tabulate_predictions(
    inputs: NewDataset, probs: Floats, card: Card, explanation: Explanation | None, escape: Escape
) -> pd.DataFrame:
    """`escape` is applied to all of a user's text."""
    classes, reasons = card.data_schema.classes, np.array(inputs.reasons, dtype=object)
    decisions = decide(card, probs, reasons != "")
    labels = np.array([escape(name) for name in classes], dtype=object)
    own = {"label": labels[probs.argmax(1)], "confidence": probs.max(1)}
    own |= {f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)}
    if card.coverage is not None:
        own["set"] = _name_sets(decisions.members, classes, escape)
    if decisions.flagged is not None:
        own["flagged"] = _choose(decisions.flagged, "no", "yes")
    elif card.wants_flags:
        own["flagged"] = np.full(len(probs), "", object)
    own["decision"] = _choose(decisions.accept + 2 * decisions.refer, "", "accept", "refer")
    for doubt, rows in decisions.doubts.items():
        reasons[rows & (reasons == "")] = doubt
    own["reason"] = reasons
    label = column_key(card.reading.label)
    truth = [cells for cells in inputs.unused if cells.name == label]
    if truth and (card.reading.label_map or label not in ("label", "true_label")):
        # `nucfl audit` cannot know which column is the outcome, nor that its 1 means "disease".
        mapped = map_labels(truth[0].spellings, card.reading.label_map)
        own["true_label"] = np.array([escape(name) for name in mapped])[truth[0].index]
    if explanation:
        shares = tabulate_shares(explanation, labels.tolist())
        own |= {str(name): column.to_numpy() for name, column in shares.items()}
    # These come last, so that a program that reads the others by position still can.
    own |= {
        name: np.full(len(probs), escape(v), object) for name, v in card.identity.columns.items()
    }
    files = (os.fsencode(name).decode(errors="backslashreplace") for name in inputs.files)
    keys = list(map(escape, files)) or range(1, len(probs) + 1)
    copied = {"file" if inputs.files else "row": keys}
    for cells in inputs.unused:
        heading, taken = cells.heading, {name.casefold() for name in (*own, *copied)}
        while escape(heading).casefold() in taken:
            heading = f"input_{heading}"
        texts = cells.spellings.map(escape).to_numpy()
        copied[escape(heading)] = texts[cells.index]
    return pd.DataFrame(copied | own)


def _choose(places: NDArray[Any], *texts: str) -> NDArray[np.object_]:
    return np.array(texts, object)[places.astype(np.intp)]


def _name_sets(members: Mask, classes: Sequence[str], escape: Escape) -> list[str]:
    names = [re.sub(r"([|\\])", r"\\\1", name) for name in classes]

    @cache
    def name(row: bytes) -> str:
        return escape("|".join(compress(names, row)))

    return list(map(name, map(bytes, members.view(np.uint8))))


def restore_frame(table: pd.DataFrame, frame: pd.DataFrame, inputs: NewDataset) -> pd.DataFrame:
    """Give the predictions for a DataFrame its index, and its unused columns their own types.

    pandas aligns by index, so a column that is assigned back would otherwise go to other rows.
    """
    for place, cells in enumerate(inputs.unused, start=1):
        table.isetitem(place, frame.iloc[:, cells.position - 1].array)
    return table.set_axis(frame.index)

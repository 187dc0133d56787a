"""The table of predictions, which `nucfl predict` writes and `Model.predict` returns."""

import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats
from nucfl.data.dataset import NewDataset
from nucfl.data.schema.naming import column_key, map_labels
from nucfl.runs.model import Card
from nucfl.tasks.inputs import Explanation
from nucfl.use.predict.explanation import tabulate_shares

Escape = Callable[[str], str]


def tabulate_predictions(
    inputs: NewDataset, probs: Floats, card: Card, explanation: Explanation | None, escape: Escape
) -> pd.DataFrame:
    """`escape` is applied to all of a user's text."""
    classes, reasons = card.data_schema.classes, np.array(inputs.reasons, dtype=object)
    unusable = reasons != ""
    labels = np.array([escape(name) for name in classes], dtype=object)
    own = {"label": labels[probs.argmax(1)], "confidence": probs.max(1)}
    own |= {f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)}
    if card.coverage is not None:
        names = np.array([re.sub(r"([|\\])", r"\\\1", name) for name in classes], dtype=object)
        members = card.members(probs) | unusable[:, None]
        own["set"] = [escape("|".join(names[row])) for row in members]
    if card.sensitivity is not None:
        own["flagged"] = np.where(card.flags(probs) | unusable, "yes", "no")
    own["decision"], own["reason"] = _decide(probs, reasons, card)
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


def _decide(probs: Floats, reasons: NDArray[Any], card: Card) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each row's decision and reason. With no error guarantee, no row is accepted."""
    if card.max_error is None:
        return np.where(reasons == "", "", "refer"), reasons
    if card.accept_threshold is None:
        reasons = np.where(reasons == "", "no confidence is high enough", reasons)
    else:
        doubtful = (reasons == "") & ~card.accepts(probs)
        reasons = np.where(doubtful, "low confidence", reasons)
    return np.where(reasons == "", "accept", "refer"), reasons


def restore_frame(table: pd.DataFrame, frame: pd.DataFrame, inputs: NewDataset) -> pd.DataFrame:
    """Give the predictions for a DataFrame its index, and its unused columns their own types.

    pandas aligns by index, so a column that is assigned back would otherwise go to other rows.
    """
    for place, cells in enumerate(inputs.unused, start=1):
        table.isetitem(place, frame.iloc[:, cells.position - 1].array)
    return table.set_axis(frame.index)

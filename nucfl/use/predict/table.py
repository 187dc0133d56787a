"""The table of predictions, which `nucfl predict` writes and `Model.predict` returns."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nucfl.data.dataset import NewDataset
from nucfl.data.schema.naming import column_key, map_labels
from nucfl.evaluation.thresholds.decisions import Decisions
from nucfl.runs.model import Card
from nucfl.tasks import task_of
from nucfl.tasks.inputs import Explanation
from nucfl.tasks.wording import Escape
from nucfl.use.predict.explanation import tabulate_shares


def tabulate_predictions(
    inputs: NewDataset,
    outputs: Mapping[str, Any],
    by_risk: Sequence[Decisions],
    card: Card,
    explanation: Explanation | None,
    escape: Escape,
) -> pd.DataFrame:
    """`escape` is applied to all of a user's text. Every risk refers the same rows."""
    task, reasons = task_of(card.data_schema), np.array(inputs.reasons, dtype=object)
    own, decisions = task.list_columns(card, outputs, by_risk, escape), by_risk[0]
    own["decision"] = np.array(["", "accept", "refer"], object)[
        decisions.accept + 2 * decisions.refer
    ]
    for doubt, rows in decisions.doubts.items():
        reasons[rows & (reasons == "")] = doubt
    own["reason"] = reasons
    label = column_key(card.reading.label)
    truth = [cells for cells in inputs.unused if cells.name == label]
    if (
        truth
        and "label" in own
        and (card.reading.label_map or label not in ("label", "true_label"))
    ):
        # `nucfl audit` cannot know which column is the outcome, nor that its 1 means "disease".
        mapped = map_labels(truth[0].spellings, card.reading.label_map)
        own["true_label"] = np.array([escape(name) for name in mapped])[truth[0].index]
    if explanation:
        shares = tabulate_shares(explanation, list(map(escape, task.classes)))
        own |= {str(name): column.to_numpy() for name, column in shares.items()}
    # These come last, so that a program that reads the others by position still can.
    own |= {
        name: np.full(len(inputs), escape(v), object) for name, v in card.identity.columns.items()
    }
    files = (os.fsencode(name).decode(errors="backslashreplace") for name in inputs.files)
    keys = list(map(escape, files)) or range(1, len(inputs) + 1)
    copied = {"file" if inputs.files else "row": keys}
    for cells in inputs.unused:
        heading, taken = cells.heading, {name.casefold() for name in (*own, *copied)}
        while escape(heading).casefold() in taken:
            heading = f"input_{heading}"
        texts = cells.spellings.map(escape).to_numpy()
        copied[escape(heading)] = texts[cells.index]
    return pd.DataFrame(copied | own)


def restore_frame(table: pd.DataFrame, frame: pd.DataFrame, inputs: NewDataset) -> pd.DataFrame:
    """Give the predictions for a DataFrame its index, and its unused columns their own types.

    pandas aligns by index, so a column that is assigned back would otherwise go to other rows.
    """
    for place, cells in enumerate(inputs.unused, start=1):
        table.isetitem(place, frame.iloc[:, cells.position - 1].array)
    return table.set_axis(frame.index)

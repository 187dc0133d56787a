"""Why a row has its risk: the columns that `predict --explain` adds, and what they mean."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.data.schema.schema import Schema
from nucfl.errors import InputError, listing
from nucfl.tasks.inputs import Explanation, word_value
from nucfl.tasks.wording import label

_MOST_STATED = 100


def check_explicable(schema: Schema) -> None:
    if schema.risk_column:
        raise InputError(
            f"This model only recalibrates the risk in {schema.risk_column}, and knows nothing of "
            "what went into that risk. Predict without --explain."
        )
    if schema.is_image or schema.backbone:
        kind = "images or text through a backbone" if schema.backbone else "images"
        raise InputError(
            f"Only a model of a table's columns can be explained, and this one reads {kind}. "
            "Predict without --explain."
        )


def tabulate_shares(explanation: Explanation, classes: list[str]) -> pd.DataFrame:
    """The prefix keeps an input's name from being read as a formula, or as another column."""
    start, shares = explanation.start, explanation.shares
    columns = {
        "explained": np.array(classes, dtype=object)[explanation.targets],
        "log_odds": start + shares.sum(1),
        "baseline": start,
    }
    by_input = zip(explanation.baseline, shares.T, strict=True)
    return pd.DataFrame(columns | {f"share_{name}": own for name, own in by_input})


def state_method(explanation: Explanation, usable: NDArray[np.bool_]) -> str:
    """A row that is far out of range can saturate any model, so it does not count against it."""
    is_exact = explanation.is_exact[usable] if usable.any() else explanation.is_exact
    quality = (
        "The shares are exact."
        if is_exact.all()
        else "The shares are approximate (sampled Shapley values), as this model is not additive."
    )
    values = (
        label(f"{name} = {word_value(own)}", 80) for name, own in explanation.baseline.items()
    )
    return (
        f"The baseline and the shares add up to the log-odds of each risk. {quality} The baseline "
        f"is a row with {listing(values, most=_MOST_STATED)}."
    )

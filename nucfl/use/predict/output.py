"""Predictions as a CSV file: label, confidence, probabilities, set and accept-or-refer."""

import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nucfl.calibration.metrics import Floats
from nucfl.config.sections import REGRESSION
from nucfl.config.values import parse_assignments
from nucfl.data.dataset import NewDataset
from nucfl.data.schema.naming import column_key, map_labels
from nucfl.errors import InputError, visible
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card
from nucfl.runtime.files import Output, escape_formula
from nucfl.tasks.inputs import Explanation
from nucfl.use.predict.explanation import check_explicable, state_method, tabulate_shares
from nucfl.use.predict.model import FILE_KEYS, Model, change_options
from nucfl.use.predict.referrals import clip_extreme_inputs

log = logging.getLogger("nucfl")

_CSV = {"index": False, "float_format": "%.8g", "lineterminator": "\n"}


def predict_file(
    run: Path,
    source: Path,
    out: Path | None,
    assignments: Sequence[str] = (),
    site: str | None = None,
    explain: bool = False,
) -> None:
    """Write predictions to `out`, or to standard output."""
    if out is not None:
        check_destination(out, run, source)
        # Predictions with no receipt may be just what this run gives, which only its end can tell.
        Output("predict", out, recognises=_resembles_predictions).check()
    model = Model.load(run, site)
    card = model.card
    if explain:
        check_explicable(card.data_schema)
    options = change_options(card.reading, parse_assignments(assignments), FILE_KEYS)
    inputs = model.read(source, options)
    if not len(inputs.x):
        raise InputError(f"{source} has no rows to predict.")
    raw = clip_extreme_inputs(inputs.x, card.data_schema)
    probs, explanation = model.probabilities(raw), model.shares(raw) if explain else None
    table = _tabulate(inputs, probs, card, explanation)
    if out is None:
        _print(table)
    else:
        with Output("predict", out).replacing() as staged:
            table.to_csv(staged / out.name, errors="backslashreplace", compression=None, **_CSV)
        log.info(f"Wrote {len(probs):,} predictions to {out}.")
    if explanation:
        log.info(state_method(explanation, np.array(inputs.reasons) == ""))
    _state_guarantees(card, table)


def _print(table: pd.DataFrame) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        (_spell_out(table) if sys.stdout.isatty() else table).to_csv(sys.stdout, **_CSV)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # the reader has seen enough, as `head` does; the command line ends quietly
    except OSError as error:
        # Otherwise Python would try the same write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise InputError(f"Cannot write the predictions: {error.strerror}.") from error


def _spell_out(table: pd.DataFrame) -> pd.DataFrame:
    """A file or a pipe gets each cell as it is, but a terminal must not obey one."""
    texts = table.select_dtypes(exclude="number").map(visible, na_action="ignore")
    return table.assign(**texts).rename(columns=visible)


def check_destination(out: Path, run: Path, *sources: Path) -> None:
    """Refuse to write over an input, or under a name that belongs to the run, even a free one."""
    folder = RunFolder(run.parent if run.is_file() else run)
    names = [path for path in vars(folder).values() if isinstance(path, Path)]
    if out.is_dir():
        raise InputError(f"--out takes a file's name, and {out} is a folder.")
    if any(out.resolve() == path.resolve() for path in (*sources, *names)):
        raise InputError(f"--out {out} would overwrite an input. Choose another name.")


def _resembles_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(1 << 20).startswith((b"row,", b"file,"))


def _tabulate(
    inputs: NewDataset, probs: Floats, card: Card, explanation: Explanation | None
) -> pd.DataFrame:
    classes, reasons = card.data_schema.classes, np.array(inputs.reasons, dtype=object)
    unusable = reasons != ""
    labels = np.array([escape_formula(name) for name in classes], dtype=object)
    own = {"label": labels[probs.argmax(1)], "confidence": probs.max(1)}
    own |= {f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)}
    if card.coverage is not None:
        names = np.array([re.sub(r"([|\\])", r"\\\1", name) for name in classes], dtype=object)
        members = card.members(probs) | unusable[:, None]
        own["set"] = [escape_formula("|".join(names[row])) for row in members]
    if card.sensitivity is not None:
        own["flagged"] = np.where(card.flags(probs) | unusable, "yes", "no")
    own["decision"], own["reason"] = _decide(probs, reasons, card)
    label = column_key(card.reading.label)
    truth = [cells for cells in inputs.unused if cells.name == label]
    if truth and (card.reading.label_map or label not in ("label", "true_label")):
        # `nucfl audit` cannot know which column is the outcome, nor that its 1 means "disease".
        mapped = map_labels(truth[0].spellings, card.reading.label_map)
        own["true_label"] = np.array([escape_formula(name) for name in mapped])[truth[0].index]
    if explanation:
        shares = tabulate_shares(explanation, labels.tolist())
        own |= {str(name): column.to_numpy() for name, column in shares.items()}
    files = (os.fsencode(name).decode(errors="backslashreplace") for name in inputs.files)
    keys = list(map(escape_formula, files)) or range(1, len(probs) + 1)
    copied = {"file" if inputs.files else "row": keys}
    for cells in inputs.unused:
        heading, taken = cells.heading, {name.casefold() for name in (*own, *copied)}
        while escape_formula(heading).casefold() in taken:
            heading = f"input_{heading}"
        texts = cells.spellings.map(escape_formula).to_numpy()
        copied[escape_formula(heading)] = texts[cells.index]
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


def _state_guarantees(card: Card, table: pd.DataFrame) -> None:
    if card.calibrator_method == "none" and not card.site and card.model != REGRESSION:
        log.info("This model has had no calibration step. nucfl adapt fits one to labelled rows.")
    if not (card.max_error or card.coverage or card.sensitivity):
        log.info("For accept-or-refer and prediction sets, train with a [decision] section.")
    if card.max_error is not None and card.accept_threshold is None:
        log.warning(
            f"The holdout could not support at most {100 * card.max_error:g}% errors at any "
            "confidence, so every row is referred."
        )
    elif card.max_error is not None:
        accepted = (table["decision"] == "accept").sum()
        log.info(
            f"Accepted {accepted:,} of {len(table):,}, at a confidence of "
            f"{card.accept_threshold:.1%} or more. The guarantee of at most "
            f"{100 * card.max_error:g}% errors among them holds for data like "
            f"{card.site or 'the federation'}'s."
        )
    if card.coverage is not None and not card.has_sets:
        log.warning(
            f"The holdout was too small for {100 * card.coverage:g}% coverage, or stayed at the "
            "sites, so every set holds all classes."
        )
    if card.sensitivity is not None and card.risk_threshold is None:
        log.warning(
            f"The holdout was too small for {100 * card.sensitivity:g}% sensitivity, or stayed at "
            "the sites, so every row is flagged."
        )
    elif card.sensitivity is not None:
        log.info(
            f"Flagged {(table['flagged'] == 'yes').sum():,} of {len(table):,}, at a risk of "
            f"{card.risk_threshold:.2%} or more, to find at least {100 * card.sensitivity:g}% of "
            "the cases."
        )

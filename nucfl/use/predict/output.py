"""Predictions as a CSV file: label, confidence, probabilities, set and accept-or-refer."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from nucfl.config.sections import REGRESSION
from nucfl.config.values import parse_assignments
from nucfl.errors import InputError, visible
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card
from nucfl.runtime.files import Output, escape_formula
from nucfl.tasks import task_of
from nucfl.use.predict.explanation import check_explicable, state_method
from nucfl.use.predict.guarantees import log_guarantees
from nucfl.use.predict.model import Model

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
    model = Model.load(run, site).reading_as(parse_assignments(assignments))
    card = model.card
    if explain:
        check_explicable(card.data_schema)
    inputs = model.read(source, stops=True)
    if not len(inputs.x):
        raise InputError(f"{source} has no rows to predict.")
    table, explanation = model.tabulate(inputs, explain, escape_formula)
    if out is None:
        _print(table)
    else:
        with Output("predict", out).replacing() as staged:
            table.to_csv(staged / out.name, errors="backslashreplace", compression=None, **_CSV)
        log.info(f"Wrote {len(table):,} predictions to {out}.")
    log.info("%s", card.identity)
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


def _state_guarantees(card: Card, table: pd.DataFrame) -> None:
    if not card.is_calibrated and not card.site and card.model != REGRESSION:
        log.info("This model has had no calibration step. nucfl adapt fits one to labelled rows.")
    if task_of(card.data_schema).has_sets and not (card.wanted or card.threshold):
        log.info("For accept-or-refer, prediction sets and flags, train with a [decision] section.")
    if card.accept_threshold is not None:
        log.info(f"Accepted {(table['decision'] == 'accept').sum():,} of {len(table):,}.")
    if card.risk_threshold is not None:
        log.info(f"Flagged {(table['flagged'] == 'yes').sum():,} of {len(table):,}.")
    log_guarantees(card)

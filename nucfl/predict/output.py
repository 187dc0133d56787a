"""Predictions as a CSV file: label, confidence, probabilities, set and accept-or-refer."""

import csv
import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from nucfl.calibration.metrics import Floats
from nucfl.config.data import Reading
from nucfl.config.settings import validate
from nucfl.config.values import parse_assignments
from nucfl.errors import InputError, listing
from nucfl.predict.inputs import Inputs, read_inputs
from nucfl.predict.model import Model
from nucfl.runs.folder import RunFolder
from nucfl.runs.model import Card
from nucfl.runtime.files import replacing

log = logging.getLogger("nucfl")

_FILE_KEYS = ("columns", "decimal", "encoding", "missing", "sheet")
_ROWS_PER_CHUNK = 10_000
_SIGNED_NUMBER = re.compile(r"[+-][0-9.,]+([eE][+-]?[0-9]+)?")


def predict_file(
    run: Path, source: Path, out: Path | None, assignments: Sequence[str] = ()
) -> None:
    """Write predictions to `out`, or to standard output."""
    if out is not None:
        check_destination(out, run, source)
    model = Model.load(run)
    card = model.card
    inputs = read_inputs(source, card.data_schema, _reading(card.reading, assignments))
    if not len(inputs.raw):
        raise InputError(f"{source} has no rows to predict.")
    probs = model.probabilities(inputs.raw)
    if out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        _write(sys.stdout, inputs, probs, card)
    else:
        with (
            writing(out) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            _write(file, inputs, probs, card)
        log.info(f"Wrote {len(probs):,} predictions to {out}.")
    _explain(card, probs)


def check_destination(out: Path, run: Path, *sources: Path) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f"--out takes a file's name, and {out} is a folder or a device.")
    folder = RunFolder(run)
    kept = (run, folder.model_path, folder.config_path, folder.summary_path, folder.history_path)
    for path in (*sources, *kept):
        inside = path in sources and out.resolve().is_relative_to(path.resolve())
        if path.exists() and (out.samefile(path) or (inside and out.suffix.lower() != ".csv")):
            raise InputError(f"--out {out} would overwrite an input. Choose another name.")


@contextmanager
def writing(out: Path) -> Iterator[Path]:
    try:
        with replacing(out) as scratch:
            yield scratch
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name another --out.") from error


def _reading(trained: Reading, assignments: Sequence[str]) -> Reading:
    values = parse_assignments(assignments)
    changes = values.pop("data", {})
    if values or not isinstance(changes, dict) or set(changes) - set(_FILE_KEYS):
        keys = listing(f"data.{key}" for key in _FILE_KEYS)
        raise InputError(f"Here --set only says how to read the input: {keys}.")
    return validate(Reading, {**trained.model_dump(), **changes}, "data")


def as_text(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not _SIGNED_NUMBER.fullmatch(text) else text


def _write(file: TextIO, inputs: Inputs, probs: Floats, card: Card) -> None:
    key = "file" if inputs.files else "row"
    own = [key, *_predictions(probs[:0], card)]
    taken, headings = {name.casefold() for name in own}, []
    for cells in inputs.carried:
        heading = cells.heading
        while heading.casefold() in taken:
            heading = f"input_{heading}"
        taken.add(heading.casefold())
        headings.append(as_text(heading))
    texts = [np.array([as_text(text) for text in c.values], dtype=object) for c in inputs.carried]
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([key, *headings, *own[1:]])
    for start in range(0, len(probs), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        keys = [as_text(name) for name in inputs.files[rows]] or range(1, len(probs) + 1)[rows]
        carried = [t[c.index[rows]] for t, c in zip(texts, inputs.carried, strict=True)]
        writer.writerows(
            zip(keys, *carried, *_predictions(probs[rows], card).values(), strict=True)
        )


def _predictions(probs: Floats, card: Card) -> dict[str, Iterable[str]]:
    classes = card.data_schema.classes
    columns: dict[str, Iterable[str]] = {
        "label": np.array([as_text(name) for name in classes], dtype=object)[probs.argmax(1)],
        "confidence": _numbers(probs.max(1)),
    }
    columns |= {f"p_{name}": _numbers(p) for name, p in zip(classes, probs.T, strict=True)}
    if card.coverage is not None:
        names = np.array([re.sub(r"([|\\])", r"\\\1", name) for name in classes], dtype=object)
        members = probs >= (card.set_threshold or 0)
        columns["set"] = [as_text("|".join(names[row])) for row in members]
    if card.max_error is not None:
        columns["decision"] = np.where(_accepted(probs, card), "accept", "refer")
    return columns


def _numbers(values: Floats) -> list[str]:
    return [f"{value:.8g}" for value in values.tolist()]


def _accepted(probs: Floats, card: Card) -> Floats:
    threshold = np.inf if card.accept_threshold is None else card.accept_threshold
    accepted: Floats = probs.max(1) >= threshold
    return accepted


def _explain(card: Card, probs: Floats) -> None:
    if card.max_error is None and card.coverage is None:
        log.info("For accept-or-refer and prediction sets, train with a [decision] section.")
    if card.max_error is not None and card.accept_threshold is None:
        log.warning(
            f"The holdout could not support at most {100 * card.max_error:g}% errors at any "
            "confidence, so every row is referred."
        )
    elif card.max_error is not None:
        log.info(
            f"Accepted {_accepted(probs, card).sum():,} of {len(probs):,}, at a confidence of "
            f"{card.accept_threshold:.1%} or more. The promise of at most "
            f"{100 * card.max_error:g}% errors among them holds for data like the federation's."
        )
    if card.coverage is not None and card.set_threshold is None:
        log.warning(
            f"The holdout was too small for {100 * card.coverage:g}% coverage, so every set "
            "holds all classes."
        )

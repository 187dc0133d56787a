"""What a model needs, and what to do with it next, for the top of its page."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nucfl.data.dictionary.names import mapping_of, units_of
from nucfl.errors import listing
from nucfl.runs.model import Card
from nucfl.runtime.terminal import word_command
from nucfl.tasks.wording import Verdict, label

_MOST_CATEGORIES = 12
_EXAMPLE_FILES = {"table": "{}.csv", "array": "{}.npz", "images": "{}-images"}


@dataclass(frozen=True)
class Inputs:
    sentence: str
    # Of a table alone: each column's name, its values, and whether a row may lack it.
    columns: list[tuple[str, str, bool]]


@dataclass(frozen=True)
class Step:
    words: str
    command: str = ""


def list_inputs(card: Card) -> Inputs:
    """Only the columns that the model reads. A site's file may hold others."""
    schema, reading = card.data_schema, card.reading
    columns = list(_describe_columns(card))
    if schema.columns:
        names = listing((label(name) for name, *_ in columns), most=20)
        needs = f"{len(columns):,} input{'s' * (len(columns) != 1)}: {names}"
    elif reading.text:
        needs = f"the text in the column {reading.text}"
    elif schema.backbone or schema.kind == "images":
        needs = "an image"
    else:
        needs = f"{' × '.join(map(str, schema.shape))} numbers"  # noqa: RUF001
    row = "A row is one patient or case."
    if reading.named_group:
        row = f"A row is one record of a patient or case, whom {reading.group} names."
    elif schema.is_grouped:
        row = "A row is one record of a patient or case, who may have several."
    return Inputs(f"{row} The model needs {needs}.", columns)


def _describe_columns(card: Card) -> Iterator[tuple[str, str, bool]]:
    """The ranges and the gaps are those that `predict` holds a row to."""
    schema, domain = card.data_schema, card.domain
    unused, with_gaps = set(schema.unused_features), set(schema.features_with_missing)
    units, entries = units_of(card.reading), mapping_of(card.reading)
    for place, column in enumerate(schema.columns):
        name = column.name
        if column.kind == "category":
            values = listing(column.categories, most=_MOST_CATEGORIES)
            values += ", or another" * (name in domain.open_ended)
        elif name == schema.risk_column:
            values = "a risk from 0 to 1"
        elif place in unused and place in with_gaps:
            values = "only whether it is missing"
        elif column.kind == "number" and place not in unused:
            values = f"a number in {units[name]}" if name in units else "a number"
            if limits := domain.ranges.get(name):
                values += ", from {} to {}".format(*map(_round, limits))
        else:
            continue
        if (entry := entries.get(name)) and (entry.source or entry.changes_values):
            values += f" (data.map makes it from the file's {entry.source or name})"
        yield name, values, name in domain.optional or place in unused


def _round(limit: float) -> str:
    digits = max(3, len(f"{abs(limit):.0f}"))
    return np.format_float_positional(limit + 0.0, digits, fractional=False, trim="-")


def list_steps(
    folder: Path, card: Card, verdict: Verdict | None, simulated_site: str | None = None
) -> list[Step]:
    """`simulated_site` is any one site whose own model the run's folder holds."""
    reading, here = card.reading, word_command([folder])
    example = _EXAMPLE_FILES["table" if reading.text or reading.image else card.data_schema.kind]
    new, labelled = example.format("new"), example.format("labelled")
    adapt = f"nucfl adapt {here} {labelled} --out adapted"
    if verdict and verdict.faults:
        if card.site:
            check = "Check that the label and the inputs mean here what they do at the other sites."
            return [Step(f"Do not use this model. {check}")]
        study = word_command([folder / "config.toml"])
        words = "Do not use this model. Check the label and the inputs in each site's file:"
        return [Step(words, f"nucfl check {example.format('site')} {study}")]
    if not verdict or verdict.warns or verdict.is_unproven:
        work = "correct" if verdict and verdict.warns else "measure"
        words = f"Before you rely on it, {work} it on new labelled rows from where it will be used:"
        predict = f"nucfl predict adapted {new} --out predictions.csv"
        return [Step(words, adapt), Step("If that report is good, use the result:", predict)]
    steps = [Step("Use it:", f"nucfl predict {here} {new} --out predictions.csv")]
    if simulated_site:
        own = f"nucfl predict {here} {new} --site {word_command([simulated_site])}"
        steps.append(Step("At a site that took part, use its own model:", own))
    elif not card.site:
        steps.append(Step("A site that took part has its own model, in its client's --out folder."))
    if card.site:
        return [*steps, Step("Watch for a change:", f"nucfl monitor {here} {new}")]
    return [*steps, Step("At a new site, correct it first:", adapt)]

"""One look at new rows: the test of the model's outputs, and the tests of its guarantees."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from nucfl.calibration.query import StoredPredictions
from nucfl.data.storage import chunks
from nucfl.errors import InputError, visible
from nucfl.evaluation import monitoring
from nucfl.runs.model import Card
from nucfl.tasks import task_of
from nucfl.use.monitor.history import History, Look, RowKeys
from nucfl.use.predict.model import NewRows

FORMAT = 1
FALSE_ALARMS = 0.05  # for all the tests together
_NO_HOLDOUT = (
    "the model holds no record of its outputs on a holdout. Use a site's own model, or one that "
    "nucfl adapt has fitted."
)


class GuaranteeCheck(BaseModel):
    name: str
    alarm: bool
    guaranteed: float = Field(serialization_alias="promised")
    allowed: float
    misses: int  # in this file
    rows: int
    tested_misses: int  # in all the looks that the evidence rests on
    tested_rows: int


class Findings(BaseModel):
    """The content of monitor.json. The aliases here and above are keys that programs read."""

    format: int = FORMAT
    file: str
    site: str | None
    rows: int
    labelled: int = 0  # one for each group
    counted_before: int = 0
    referred: int
    outputs: monitoring.Drift | None = None
    guarantees: list[GuaranteeCheck] = Field(default_factory=list, serialization_alias="promises")
    looks: list[Look] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)

    @property
    def alarm(self) -> bool:
        return any(check and check.alarm for check in (self.outputs, *self.guarantees))


def check_rows(card: Card, rows: NewRows, history: History) -> Findings:
    """The labelled rows that are new become a look in `history`."""
    findings = Findings(
        file=visible(Path(rows.data.origin).name),
        site=card.site,
        rows=len(rows.data),
        referred=int(rows.referred.sum()),
    )
    labelled, kinds = rows.take(rows.labelled).independent(), card.guarantee_kinds
    if not card.held_out and not (kinds and len(labelled.data)):
        lack = "the rows have no labels" if kinds else "the model gives no guarantee"
        raise InputError(f"There is nothing to test: {lack}, and {_NO_HOLDOUT}")
    # The shares depend on the model alone, so they stay the same from look to look.
    level = FALSE_ALARMS / (kinds + bool(card.held_out))
    if card.held_out:
        old = monitoring.unpack_histograms(card.held_out)
        new = monitoring.output_histograms(card.federation_calibrator(rows.independent().logits))
        low = monitoring.unpack_histograms(card.held_out_low) if card.held_out_low else None
        findings.outputs = monitoring.measure_drift(old, new, level, card.data_schema.classes, low)
    if kinds and len(labelled.data):
        predictions = StoredPredictions(labelled.logits, labelled.data.y)
        task = task_of(card.data_schema)
        guarantees = task.list_guarantees(card, predictions, labelled.referred, level)
        _check_guarantees(findings, guarantees, _identify(rows.take(rows.labelled), card), history)
    findings.looks = history.looks
    findings.notes = _explain(findings, card, len(rows.labelled))
    findings.notes += rows.data.notes
    return findings


def _check_guarantees(
    findings: Findings,
    guarantees: list[monitoring.MonitoredGuarantee],
    keys: RowKeys,
    history: History,
) -> None:
    new, included = history.find_new(keys), history.find_included(keys)
    findings.labelled, findings.counted_before = len(new), int((~new).sum())
    look = Look(
        time=f"{datetime.now(UTC):%Y-%m-%d %H:%M}Z",
        file=findings.file,
        rows=int(new.sum()),
        repeats=int(keys.repeated[new].sum()),
        counts={guarantee.name: guarantee.count(new) for guarantee in guarantees},
    )
    if look.rows:
        history.add(look, keys.keys[new])
    for guarantee in guarantees:
        counts, earlier = history.since_alarm(guarantee.name)
        if monitoring.log_evidence(counts, guarantee.allowed, earlier) >= -math.log(
            guarantee.level
        ):
            look.alarms.append(guarantee.name)
        misses, applicable = guarantee.count(new | ~new)
        check = GuaranteeCheck(
            name=guarantee.name,
            # An alarm stands for as long as the rows that raised it are in the file.
            alarm=any(guarantee.name in each.alarms for each in (look, *included)),
            guaranteed=guarantee.guaranteed,
            allowed=guarantee.allowed,
            misses=misses,
            rows=applicable,
            tested_misses=sum(misses for misses, _ in counts),
            tested_rows=sum(rows for _, rows in counts),
        )
        findings.guarantees.append(check)


def _identify(rows: NewRows, card: Card) -> RowKeys:
    """A key for each of `rows.independent()`. A named group counts once, whichever of its rows is
    given. Any other is known by the values of its first row, which a growing file keeps."""
    data = rows.data
    if data.groups is not None:
        chosen = data.one_per_group(seed=0)
        if data.has_named_groups:
            return RowKeys.of(group.tobytes() for group in data.groups[chosen])
        _, first, index = np.unique(data.groups, return_index=True, return_inverse=True)
        data = data.take(first[index[chosen]])
    values: Iterable[NDArray[Any]] = chain.from_iterable(chunks(data.x))
    if card.data_schema.backbone and data.x.ndim == 2 and data.x.dtype.kind == "f":
        # A backbone's features change in their last digits with the other rows of the batch.
        values = (x > x.mean() for x in values)
    elif card.data_schema.backbone and data.x.ndim == 2:
        # Token ids are filled up to the longest text of the batch.
        values = (x[: max(data.x.shape[1], (x >= 0).sum())] for x in values)
    return RowKeys.of(x.tobytes() + y.tobytes() for x, y in zip(values, data.y, strict=True))


def _measure_slack(card: Card) -> float:
    """The most by which merging the held-out outputs can shorten a distance from them."""
    if not (card.held_out and card.held_out_low):
        return 0.0
    high, low = map(monitoring.unpack_histograms, (card.held_out, card.held_out_low))
    return float((low - high).cumsum(1).max(1).min() / high[0].sum())


def _explain(findings: Findings, card: Card, labelled: int) -> list[str]:
    """Note what was not tested, and what else a reader could take wrongly."""
    notes, outputs = [], findings.outputs
    alarms = [look for look in findings.looks if look.alarms]
    if alarms and not any(check.alarm for check in findings.guarantees):
        notes.append(
            f"This same model raised an alarm on {alarms[-1].time}, with {alarms[-1].file}. "
            "Its guarantees are now being tested afresh."
        )
    if not card.guarantee_kinds:
        notes.append("The model gives no guarantee, so labels have nothing to test.")
    elif not labelled:
        notes.append(
            f"No labels were found (data.label is {card.reading.label}), so the guarantees were "
            "not tested. A change in the outcomes alone would go unseen."
        )
    elif labelled < findings.rows:
        notes.append(
            f"{findings.rows - labelled:,} rows have no label. The guarantees' tests hold only if "
            "which rows get one does not depend on the model's being wrong."
        )
    if card.has_sets and not card.rows:
        notes.append("The prediction sets were not tested, because they rest on so few people.")
    if findings.counted_before:
        unit = "groups" if card.grouped else "rows"
        notes.append(
            f"{findings.counted_before:,} of the {findings.labelled:,} labelled {unit} were "
            "counted in an earlier look, and not again."
        )
    if outputs is None:
        notes.append(f"The outputs were not tested, because {_NO_HOLDOUT}")
    elif outputs.limit + _measure_slack(card) > 0.5:
        notes.append(
            f"With {outputs.held_out_rows:,} held-out rows and {outputs.rows:,} new ones, "
            f"{'no' if outputs.limit > 1 else 'only a gross'} change in the outputs can be found."
        )
    elif outputs.alarm and card.site is None:
        notes.append(
            "This is the federation's model, whose holdout is the mix of all sites. Any one site "
            "differs from that mix, so monitor a site's rows with its own model."
        )
    return notes

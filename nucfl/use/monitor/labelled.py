"""The tests of a file's labelled rows: of the model's measures, and of its guarantees."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nucfl.calibration.metrics import Labels, Mask
from nucfl.data.people.signs import BLANK
from nucfl.data.storage import chunks
from nucfl.evaluation.monitoring import MonitoredGuarantee, log_evidence
from nucfl.evaluation.spending import Measure, Window, list_spans, share_of_look
from nucfl.runs.model import Card
from nucfl.tasks import task_of
from nucfl.use.monitor.findings import Findings, GuaranteeCheck, MeasureCheck
from nucfl.use.monitor.history import (
    Departure,
    Figures,
    History,
    Labelled,
    Look,
    RowKeys,
    hash_row,
)
from nucfl.use.predict.model import NewRows

# A file that relabels more rows than this share of those outside its commonest class has not
# corrected a few slips. It is another account of the same rows, and replaces the earlier one.
_FEW_CORRECTIONS = 0.1


def choose_rows(rows: NewRows, with_labels: bool = False) -> Labels:
    """One row of each group, drawn by its content, so that the file's order does not matter."""
    data = rows.data
    if data.groups is None:
        return np.arange(len(data))
    ids = np.zeros(len(data)) if data.ids is None else data.ids % 2**32
    # A backbone's outputs change in their last digits with the other rows of the batch.
    content = np.column_stack([rows.logits.round(2) + 0.0, data.y * with_labels, ids])
    order = np.argsort(RowKeys.of(row.tobytes() for row in content).keys)
    return np.sort(order[np.unique(data.groups[order], return_index=True)[1]])


def check_labels(
    findings: Findings, card: Card, rows: NewRows, history: History, levels: tuple[float, float]
) -> None:
    """`levels` are for the measures, and for each kind of guarantee. Anything new makes a look."""
    task, data, chosen = task_of(card.data_schema), rows.data, choose_rows(rows, with_labels=True)
    people, labelled = _identify(rows, chosen, card)
    is_new, places = history.match(labelled)
    findings.relabelled = int((places >= 0).sum())
    labels = data.y if data.outcomes is None else np.column_stack([data.y, data.outcomes == 1])
    minority = len(data) - np.unique(labels, axis=0, return_counts=True)[1].max()
    relabels = bool(findings.relabelled > _FEW_CORRECTIONS * minority)

    is_unseen = history.find_new(people)
    is_known = ~is_new if data.groups is None else np.isin(data.groups, data.groups[~is_new])
    is_counted = (is_unseen & ~is_known[chosen]) | relabels
    findings.labelled, findings.counted_before = len(chosen), int((~is_counted).sum())
    one = rows.take(chosen)
    guarantees = task.list_guarantees(card, one.predictions, one.referred, levels[1])
    look = Look(
        time=f"{datetime.now(UTC):%Y-%m-%d %H:%M}Z",
        file=findings.file,
        rows=int(is_counted.sum()),
        repeats=int(people.repeated[is_counted].sum()),
        counts={guarantee.name: guarantee.count(is_counted) for guarantee in guarantees},
        measured_rows=int((is_new | relabels).sum()),
        digest=labelled.digest,
        relabels=relabels,
    )
    # An alarm stands for as long as the rows that raised it are in the file.
    same_people, same_rows = history.find_included(people), history.find_repeated(labelled, is_new)
    if relabels:
        same_people = same_rows = []
    if has_news := bool(is_new.any() or findings.relabelled or look.rows):
        history.count(labelled, is_new, places, relabels)
        history.add(look, people.keys[is_unseen | relabels])
    included = [*same_people, *same_rows]
    findings.guarantees = [_check_guarantee(each, look, included, history) for each in guarantees]

    assert history.counted is not None
    latest = (labelled.take(is_new) if is_new.any() and not relabels else labelled).window
    so_far, measures = history.counted.window, task.list_measures(card)
    findings.measured_rows, findings.rows_so_far = len(latest.people), len(so_far.people)
    for measure in measures:
        look.measures[measure.key] = figures = Figures(
            this_look=measure.estimate(latest),
            so_far=measure.estimate(so_far),
            allowed=measure.limits(latest),
        )
        if has_news:
            level = levels[0] / len(measures)
            whole = labelled.window if findings.relabelled and not relabels else None
            figures.departure = find_departure(measure, history, level, whole)
            look.alarms += [measure.name] if figures.departure else []
        findings.measures.append(_report(measure, figures, [*same_rows, look], card))


def find_departure(
    measure: Measure, history: History, level: float, whole: Window | None = None
) -> Departure | None:
    """Test the history's last look. `whole` is its file, if that changed earlier looks' labels."""
    counted = history.counted
    assert counted is not None
    number, windows, spans = len(history.looks), [whole] if whole else [], [1] if whole else []
    for span in list_spans(number - history.since_alarm(measure.name)):
        if (is_inside := counted.looks >= number - span).any():
            windows.append(counted.take(is_inside).window)
            spans.append(span)
    if (found := measure.find_departure(windows, level * share_of_look(number))) is None:
        return None
    window, span = windows[found[0]], spans[found[0]]
    estimate, allowed = measure.estimate(window), measure.limits(window)
    return Departure(
        side=found[1], found=estimate, allowed=allowed, rows=len(window.people), looks=span
    )


def _report(measure: Measure, figures: Figures, looks: Sequence[Look], card: Card) -> MeasureCheck:
    earlier = (look.measures.get(measure.key) for look in reversed(looks))
    departure = next((each.departure for each in earlier if each and each.departure), None)
    fields: dict[str, Any] = dict(figures) | {"departure": departure}
    return MeasureCheck(
        **fields,
        key=measure.key,
        name=measure.name,
        alarm=departure is not None,
        reference=card.reference.measures.get(measure.key),
        meaning=measure.meanings[departure.side > 0] if departure else None,
        is_share=measure.is_share,
        needs_training=measure.needs_training,
    )


def _check_guarantee(
    guarantee: MonitoredGuarantee, look: Look, included: Sequence[Look], history: History
) -> GuaranteeCheck:
    earlier = history.since_alarm(guarantee.name)
    counts = [each.counts.get(guarantee.name, (0, 0)) for each in history.looks[earlier:]]
    if log_evidence(counts, guarantee.allowed, earlier) >= -math.log(guarantee.level):
        look.alarms.append(guarantee.name)
    everyone: Mask = np.ones(len(guarantee.applies), bool)
    misses, applicable = guarantee.count(everyone)
    return GuaranteeCheck(
        name=guarantee.name,
        alarm=any(guarantee.name in each.alarms for each in (look, *included)),
        guaranteed=guarantee.guaranteed,
        allowed=guarantee.allowed,
        misses=misses,
        rows=applicable,
        tested_misses=sum(misses for misses, _ in counts),
        tested_rows=sum(rows for _, rows in counts),
    )


def _identify(rows: NewRows, chosen: Labels, card: Card) -> tuple[RowKeys, Labelled]:
    """A key for each chosen row's person, and every row as the history keeps it.

    A named group is known by its id. Any other is known by the values of its first row, which a
    growing file keeps.
    """
    data, first = rows.data, chosen
    names = data.groups if data.has_named_groups else None
    inputs, whole = [], []
    labels = data.y if data.outcomes is None else np.nan_to_num(data.outcomes, nan=-1)
    for place, (x, y) in enumerate(zip(_read_contents(rows, card), labels, strict=True)):
        name = b"" if names is None else names[place].tobytes()
        inputs.append(hash_row(name + x)[:8])
        whole.append(hash_row(name + x + y.tobytes()))
    if data.groups is not None:
        _, starts, index = np.unique(data.groups, return_index=True, return_inverse=True)
        first = starts[index[chosen]]
    if names is None:
        people = RowKeys.of_hashes(whole[place] for place in first)
    else:
        people = RowKeys.of(name.tobytes() for name in names[chosen])
    keys = RowKeys.of_hashes(whole).keys
    owners = keys.view(np.int64)
    if data.groups is not None:
        owners = data.groups
    elif data.ids is not None:  # nobody has two rows here, but may have had one in another file
        owners = np.where(data.ids == BLANK, owners, data.ids & np.iinfo(np.int64).max)
    outcomes = task_of(card.data_schema).record_outcomes(card, rows.predictions)
    hashes = np.frombuffer(b"".join(inputs), "<u8")
    return people, Labelled(keys, hashes, owners, outcomes, np.zeros(len(keys), np.int64))


def _read_contents(rows: NewRows, card: Card) -> Iterable[bytes]:
    data = rows.data
    values: Iterable[NDArray[Any]] = chain.from_iterable(chunks(data.x))
    if card.data_schema.backbone and data.x.ndim == 2 and data.x.dtype.kind == "f":
        # A backbone's features change in their last digits with the other rows of the batch.
        values = (x > x.mean() for x in values)
    elif card.data_schema.backbone and data.x.ndim == 2:
        # Token ids are filled up to the longest text of the batch.
        values = (x[: max(data.x.shape[1], (x >= 0).sum())] for x in values)
    return (x.tobytes() for x in values)

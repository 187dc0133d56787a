"""One look at new rows: which tests it runs, and how they share the chance of a false alarm."""

from pathlib import Path

import torch

from nucfl.drift.moves import compare_inputs
from nucfl.drift.sample import FEWEST_COMPARED
from nucfl.errors import InputError, visible
from nucfl.evaluation import monitoring
from nucfl.evaluation.intervals import upper_tail
from nucfl.evaluation.spending import share_of_look
from nucfl.runs.model import Card
from nucfl.tasks import task_of
from nucfl.use.monitor.findings import Findings
from nucfl.use.monitor.history import History
from nucfl.use.monitor.labelled import check_labels, choose_rows
from nucfl.use.predict.model import NewRows

# The chance that each kind of test ever raises a false alarm, over all looks.
LEVELS = {
    "measures": 0.02,
    "guarantees": 0.015,
    "inputs": 0.01,
    "outputs": 0.004,
    "referrals": 0.001,
}
FALSE_ALARMS = sum(LEVELS.values())
_MOST_REFERRED = 0.5
_NO_HOLDOUT = (
    "the model holds no record of its outputs on held-out rows. Use a site's own model, or one "
    "that nucfl adapt has fitted."
)


def check_rows(card: Card, rows: NewRows, history: History) -> Findings:
    """The file, and its labelled rows that are new, join `history`."""
    findings = Findings(
        file=visible(Path(rows.data.origin).name),
        site=card.site,
        rows=len(rows.data),
        referred=int(rows.referred.sum()),
        reference_rows=card.reference.rows,
        reference_cases=card.reference.cases,
    )
    _check_without_labels(findings, card, rows, history)
    if len(rows.labelled):
        levels = divide_levels(card.guarantee_kinds)
        check_labels(findings, card, rows.take(rows.labelled), history, levels)
    elif not (findings.inputs or findings.outputs or findings.alarm):
        raise InputError(f"There is nothing to test: the rows have no labels, and {_NO_HOLDOUT}")
    findings.looks = history.looks
    findings.notes = _explain(findings, card, len(rows.labelled))
    findings.notes += rows.data.notes
    return findings


def divide_levels(guarantee_kinds: int) -> tuple[float, float]:
    """The level of all the measures, and of each kind of guarantee. They depend on the model alone,
    so they stay the same from look to look."""
    if not guarantee_kinds:
        return LEVELS["measures"] + LEVELS["guarantees"], 0.0
    return LEVELS["measures"], LEVELS["guarantees"] / guarantee_kinds


def _check_without_labels(findings: Findings, card: Card, rows: NewRows, history: History) -> None:
    """Each test spends `share` of its level on this file."""
    data, rows = rows.data, rows.take(choose_rows(rows))
    task = task_of(card.data_schema)
    logits = task.reduce(torch.from_numpy(rows.logits), task.risks[0]).numpy()
    new = monitoring.output_histograms(card.federation_calibrator(logits))
    share = share_of_look(history.number_file(new.tobytes()))
    level = LEVELS["inputs"] * share
    inputs = compare_inputs(
        data, card.data_schema, card.input_reference, card.reading.in_use(), level
    )
    if inputs.shifts or inputs.people >= FEWEST_COMPARED:
        findings.inputs = inputs
        inputs.alarm &= bool(inputs.shifts) or _is_of_one_site(card, inputs.is_own)
    if card.held_out:
        old, classes = monitoring.unpack_histograms(card.held_out), card.data_schema.classes
        low = monitoring.unpack_histograms(card.held_out_low) if card.held_out_low else None
        findings.outputs = monitoring.measure_drift(
            old, new, LEVELS["outputs"] * share, classes, low
        )
        findings.outputs.alarm &= _is_of_one_site(card, card.site is not None)
    chance = upper_tail(int(rows.referred.sum()), len(rows.referred), _MOST_REFERRED)
    findings.is_mostly_referred = chance <= LEVELS["referrals"] * share


def _is_of_one_site(card: Card, is_own: bool) -> bool:
    """Any one site's rows differ from a mix of sites, though the model be right for them."""
    return is_own or (card.site is None and not card.reference.is_mix)


def _measure_slack(card: Card) -> float:
    """The most by which merging the held-out outputs can shorten a distance from them."""
    if not (card.held_out and card.held_out_low):
        return 0.0
    high, low = map(monitoring.unpack_histograms, (card.held_out, card.held_out_low))
    return float((low - high).cumsum(1).max(1).min() / high[0].sum())


def _explain(findings: Findings, card: Card, labelled: int) -> list[str]:
    """Note what was not tested, and what else a reader could take wrongly."""
    notes, outputs = [], findings.outputs
    alarms = [look for look in findings.looks if look.alarms and not look.is_withdrawn]
    standing = [check.alarm for check in findings.measures]
    standing += [check.alarm for check in findings.guarantees]
    if alarms and not any(standing):
        notes.append(
            f"This same model raised an alarm on {alarms[-1].time}, with {alarms[-1].file}. "
            "It is now being tested afresh."
        )
    if not labelled:
        notes.append(
            f"No labels were found (data.label is {card.reading.label}), so the model's "
            f"predictions{' and guarantees' * bool(card.guarantee_kinds)} were not tested against "
            "outcomes. A change in the outcomes alone would go unseen."
        )
    elif labelled < findings.rows:
        notes.append(
            f"{findings.rows - labelled:,} rows have no label. The tests hold only if which rows "
            "get one does not depend on the outcome, as it does where deaths are recorded sooner."
        )
    if labelled and not all(check.reference for check in findings.measures):
        notes.append(
            "The model holds no reference for some measures, so those are compared with what right "
            "predictions would give. One that nucfl adapt has fitted holds its own."
        )
    if findings.referred:
        notes.append(
            f"The model cannot judge {findings.referred:,} of the {findings.rows:,} rows. They "
            "count in every measure, and neither for nor against a guarantee."
        )
    if card.has_sets and not card.rows:
        notes.append("The prediction sets were not tested, because they rest on so few people.")
    if findings.relabelled:
        notes.append(
            f"{findings.relabelled:,} rows had another label in an earlier look. They now count "
            "with this one."
        )
    if findings.counted_before:
        unit = "groups" if findings.labelled < labelled or card.grouped else "rows"
        notes.append(
            f"{findings.counted_before:,} of the {findings.labelled:,} labelled {unit} were "
            "counted in an earlier look. No row counts twice."
        )
    if (inputs := findings.inputs) and inputs.shifts and labelled:
        notes.append(
            "Later looks will not count these rows, since their inputs may be misread. Give the "
            "file again once that is settled."
        )
    elif inputs and inputs.moved and not inputs.alarm:
        notes.append(
            "The inputs were compared with those of all the sites together, from which any one "
            "site's differ. So only a move that would stop nucfl predict raises an alarm."
        )
    if labelled and not any(check.this_look for check in findings.measures):
        notes.append(
            "These rows give no measure: too few have a known outcome, as when follow-up ends "
            "before the model's horizon."
        )
    if outputs is None:
        notes += [f"The outputs were not tested, because {_NO_HOLDOUT}"] * (not card.findings)
    elif not _is_of_one_site(card, card.site is not None):
        notes.append(
            "This is the federation's model, and any one site's rows differ from the mix of all. "
            "So its outputs alone raise no alarm. To test them, use the site's own model."
        )
    elif outputs.limit + _measure_slack(card) > 0.5:
        notes.append(
            f"With {outputs.held_out_rows:,} held-out rows and {outputs.rows:,} new ones, "
            f"{'no' if outputs.limit > 1 else 'only a gross'} change in the outputs can be found."
        )
    return notes

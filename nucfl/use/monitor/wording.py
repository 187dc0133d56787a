"""What a look found, in the words of the terminal and the page."""

from nucfl.drift.moves import InputMoves
from nucfl.errors import listing
from nucfl.evaluation.monitoring import Drift
from nucfl.evaluation.reference import Estimate
from nucfl.evaluation.spending import Limits
from nucfl.tasks.wording import TextTable, Verdict
from nucfl.use.monitor.findings import Findings, GuaranteeCheck, MeasureCheck

_MOST_LISTED = 6  # with a guarantee for each class, the page has the rest
_REFIT = "refit on recent labelled rows: nucfl adapt."


def judge(findings: Findings) -> Verdict:
    outputs, broken = findings.outputs, [check for check in findings.guarantees if check.alarm]
    failed = [check for check in findings.measures if check.alarm]
    shifts = findings.inputs.shifts if findings.inputs else []
    sentences = [*shifts[:_MOST_LISTED], *map(_word_departure, failed)]
    if findings.is_mostly_referred:
        sentences.append(f"It cannot judge {findings.referred:,} of the {findings.rows:,} rows.")
    sentences += [_word_outputs(outputs)] if outputs and outputs.alarm else []
    sentences += map(_word_guarantee, (broken or findings.guarantees)[:_MOST_LISTED])
    sentences += [_word_outputs(outputs)] if outputs and not outputs.alarm else []
    sentences += [_word_inputs(findings.inputs)] if findings.inputs else []
    if shifts:
        headline = "Alarm: some inputs have shifted so far that the model's results are wrong."
        sentences.append("nucfl predict stops at this file. Mend it, or say how to read it.")
    elif broken:
        headline = "Alarm: the model no longer meets its guarantees."
        sentences.append(f"Stop relying on them, and {_REFIT}")
    elif failed:
        headline = "Alarm: the model's predictions are not coming true."
        sentences.append(
            f"Check that the labels and inputs are coded as in training. If they are, {_REFIT}"
        )
    elif findings.alarm:
        headline = "Alarm: these rows are unlike those that the model was fitted to."
        sentences.append(
            f"Look for a changed unit, device or population. If the change is real, {_REFIT}"
        )
    else:
        headline = "No alarm from these rows."
        sentences.append(
            "That is no proof that all is well: a small change takes many rows to show."
        )
    if any(check.needs_training for check in failed) and not shifts:
        sentences.append("That mends calibration. If the model still errs more, train it again.")
    return Verdict([headline], sentences, findings.alarm)


def tabulate_measures(findings: Findings) -> TextTable | None:
    if not findings.measures:
        return None
    rows = [
        [
            check.name,
            *(
                word_estimate(each, check.is_share)
                for each in (check.this_look, check.so_far, check.reference)
            ),
            word_limits(check.allowed, check.is_share),
            "Alarm" if check.alarm else "No alarm",
        ]
        for check in findings.measures
    ]
    counted = f"This look has {findings.measured_rows:,} labelled rows"
    counted += f", of {findings.rows_so_far:,} so far."
    if findings.reference_rows:
        cases = findings.reference_cases
        counted += f" The reference is {findings.reference_rows:,} rows that were held out"
        counted += "." if cases is None else f", with {cases:,} cases."
    headings = ["Measure", "This look", "So far", "Reference", "Allowed", "Result"]
    return TextTable(headings, rows, footnote=f"{counted} Brackets hold 95% intervals.")


def word_value(value: float, is_share: bool) -> str:
    return f"{value:.1%}" if is_share else f"{value:.2f}"


def word_estimate(estimate: Estimate | None, is_share: bool) -> str:
    if estimate is None:
        return "n/a"
    value, low, high = (word_value(v, is_share) for v in (estimate.value, *estimate.interval))
    return f"{value} ({low} to {high})"


def word_limits(limits: Limits, is_share: bool) -> str:
    low, high = (None if limit is None else word_value(limit, is_share) for limit in limits)
    return f"{low} to {high}" if low and high else f"at least {low}" if low else f"at most {high}"


def _word_departure(check: MeasureCheck) -> str:
    departure = check.departure
    assert departure is not None
    found = word_estimate(departure.found, check.is_share) if departure.found else "out of range"
    looks = f" of {departure.looks} looks" if departure.looks > 1 else ""
    allowed = word_limits(departure.allowed, check.is_share)
    before = check.reference and word_value(check.reference.value, check.is_share)
    return (
        f"{check.meaning}. {check.name} is {found} in {departure.rows:,} rows{looks}, where "
        f"{allowed} is allowed{f' and the reference is {before}' if before else ''}."
    )


def _word_guarantee(check: GuaranteeCheck) -> str:
    found = "no such rows"
    if check.rows:
        found = f"{check.misses:,} of {check.rows:,} ({check.misses / check.rows:.1%})"
    if check.tested_rows > check.rows:
        rate = check.tested_misses / check.tested_rows
        found += f", and {rate:.1%} of {check.tested_rows:,} with the earlier looks"
    verdict = "more than chance explains" if check.alarm else "no alarm"
    is_over = check.misses > check.guaranteed * check.rows
    if is_over and not check.alarm and check.allowed > check.guaranteed:
        verdict += f", as a valid threshold from this holdout may miss up to {check.allowed:.1%}"
    return f"{check.name}: {found}, against {100 * check.guaranteed:.4g}% guaranteed; {verdict}."


def _word_inputs(moves: InputMoves) -> str:
    whose = "this site's own rows" if moves.is_own else "the training rows"
    if not moves.moved:
        return f"No input has measurably moved from {whose}."
    return f"These inputs have moved from {whose}: {listing(m.name for m in moves.moved)}."


def _word_outputs(check: Drift) -> str:
    return (
        f"The model's outputs {'differ' if check.differs else 'do not measurably differ'} from "
        f"those on its holdout: the distance is {check.distance:.2f}, and the limit is "
        f"{check.limit:.2f}."
    )

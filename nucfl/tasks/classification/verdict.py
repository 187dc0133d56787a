"""What the metrics mean, in words that claim no more than the rows can show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nucfl.errors import listing
from nucfl.evaluation.evaluator import Measurement, Metrics, beyond_noise
from nucfl.evaluation.intervals import Z
from nucfl.evaluation.risk_metrics import Agreement, ClinicalMetrics, RiskMetrics
from nucfl.tasks.wording import Verdict, quote

# Where chance alone reaches this ECE, finding nothing says little about the model.
_TOO_NOISY = 0.05
# On fewer rows than this, finding nothing is no news.
_FEWEST_ROWS = 30
_MOST_FINDINGS = 3
_MOST_NAMED = 3
# Miscalibration is stated as a fact if its p-value is under the first of these after allowing for
# all the tests. It is stated as a doubt if it is under that by itself, and under the second among
# the tests of its kind.
_CERTAIN, _DOUBTFUL = 0.05, 0.25
_OVERALL_TESTS = 3  # the mean, the slope and the curve
# With fewer events or non-events than this, finding no miscalibration says little.
_FEWEST_OUTCOMES = 20
_ADVISED_OUTCOMES = 100


def judge(
    metrics: Metrics,
    method: str,
    delivered: bool = True,
    external: Mapping[str, Metrics] | None = None,
) -> Verdict:
    """The gravest finding leads: a class or skill that is missing, then risks, then confidence."""
    external, clinical = external or {}, metrics.clinical
    base = judge_confidence(metrics.raw, metrics.calibrated, method, delivered)
    faults, findings, miscalibration = state_faults(metrics), list(base.findings), []
    told = len(base.confidence)
    if clinical:
        elsewhere = {name: each.clinical for name, each in external.items() if each.clinical}
        miscalibration = find_miscalibration(clinical, elsewhere)[:_MOST_FINDINGS]
        if clinical.named:
            findings, told = miscalibration or [state_agreement(clinical)], 0
            if base.warns and not miscalibration:
                # With two classes, confidence and risk are one number seen two ways.
                doubt = [f"The predicted {name_risk(clinical)} may be off."]
                findings = [*(doubt if len(metrics.by_class) == 2 else findings), base.headline]
        else:
            findings = (findings + miscalibration if base.warns else miscalibration) or findings
            # What a delivered post-hoc step did is told further down, beside the diagrams.
            told = 2 if delivered else told
        if faults and clinical.auroc_interval and clinical.auroc_interval[0] > 0.5:
            advice = "Its risks still rank better than a coin, so they say more than its answers."
            findings = [advice, *findings]
    new_sites = [_state_new_site(*pair) for pair in list(external.items())[:_MOST_FINDINGS]]
    return Verdict(
        findings=findings + new_sites,
        details=describe_risks(clinical) if clinical else (),
        warns=base.warns or bool(miscalibration or faults),
        faults=faults,
        confidence=base.confidence[:told],
        deferred=base.confidence[told:],
    )


def _state_new_site(name: str, metrics: Metrics) -> str:
    final, clinical = metrics.final, metrics.clinical
    auroc = f" (AUROC {clinical.auroc:.2f})" if clinical and clinical.auroc is not None else ""
    return (
        f"At {quote(name)}, which took no part, it was right on {final['accuracy']:.1%} of "
        f"{final['count']:,} rows{auroc}, and {finding(final)}."
    )


def finding(metrics: Measurement) -> str:
    """A phrase to follow "the model is"."""
    if not beyond_noise(metrics):
        return "not measurably miscalibrated"
    gap = metrics["confidence"] - metrics["accuracy"]
    if abs(gap) < metrics["ece"] / 2:
        return f"miscalibrated in both directions, by {_points(metrics['ece'])}"
    return f"{'overconfident' if gap > 0 else 'underconfident'} by {_points(abs(gap))}"


def judge_confidence(
    raw: Measurement, calibrated: Measurement | None, method: str, delivered: bool = True
) -> Verdict:
    """Judge the model that the reader has, and then say what the post-hoc `method` does.

    With `delivered`, that model includes the method.
    """
    final = calibrated if calibrated and delivered else raw
    model = f"After {method}, the model" if calibrated and delivered else "The model"
    if beyond_noise(final):
        headline = f"{model} is {finding(final)}."
    elif final["noise_floor"] > _TOO_NOISY or final["count"] < _FEWEST_ROWS:
        headline = "There are too few rows to tell how well the model is calibrated."
    else:
        headline = f"{model}'s confidence matches its accuracy, as far as these rows can tell."
    sentences = [
        f"On {final['count']:,} rows it was {final['confidence']:.1%} sure on average, and right "
        f"{final['accuracy']:.1%} of the time.",
        f"Its confidence is typically off by {_points(final['ece'])} (ECE); a perfectly calibrated "
        f"model would seem off by about {100 * final['noise_floor']:.1f} on this many rows.",
    ]
    if calibrated and delivered:
        sentences += [f"Before {method} it was {finding(raw)}.", _change(raw, calibrated)]
    elif calibrated:
        sentences += [f"With {method} it is {finding(calibrated)}.", _change(raw, calibrated)]
    return Verdict([headline], warns=beyond_noise(final), confidence=sentences)


def _change(raw: Measurement, calibrated: Measurement) -> str:
    change = f"ECE went from {raw['ece']:.2%} to {calibrated['ece']:.2%}"
    if calibrated["ece_interval"][1] < raw["ece_interval"][0]:
        return f"{change}, a gain larger than noise."
    if calibrated["ece_interval"][0] > raw["ece_interval"][1]:
        return f"{change}: the step made calibration worse, by more than noise."
    return f"{change}; the two intervals overlap, so that change may be noise."


def _points(fraction: float) -> str:
    return f"{100 * fraction:.{1 if fraction >= 0.001 else 2}f} percentage points"


def state_faults(metrics: Metrics | None) -> list[str]:
    """Say, with the evidence, if a class is never predicted or the base rate is not beaten."""
    if metrics is None or metrics.base_rate is None:  # the rows were not counted by class
        return []
    by_class, base = metrics.by_class, metrics.base_rate
    present = sorted((each for each in by_class if each.rows), key=lambda each: -each.rows)
    rows, faults, evidence = metrics.final["count"], [], []
    if missed := [each for each in present if each.predicted == 0]:
        names = listing((quote(each.name) for each in missed), most=_MOST_NAMED)
        faults.append(f"never predicts {names}")
        lost = sum(each.rows for each in missed)
        evidence.append(f"It misses every such row: {lost:,} among the {rows:,} tested.")
    accuracy = metrics.final["accuracy"]
    is_behind = accuracy <= base.accuracy + 1e-12
    # Where the rows hold one class only, no model could beat the base rate.
    if base.accuracy < 1 and (is_behind or (base.p_value >= 0.05 and rows >= _FEWEST_ROWS)):
        faults.append(f"{'is' if is_behind else 'may be'} no better than the base rate")
        evidence.append(
            f"It is right {accuracy:.1%} of the time; always answering {quote(base.name)} is right "
            f"{base.accuracy:.1%} of the time."
        )
    return [f"The model {', and '.join(faults)}.", " ".join(evidence)] if faults else []


@dataclass(frozen=True)
class _Miscalibration:
    subject: str
    fault: str
    alone: float  # its p-value
    tests: int  # how many there are of its kind

    @property
    def p_value(self) -> float:
        return self.alone * self.tests


def _format_risks(metrics: Agreement) -> tuple[str, str]:
    """Format the predicted and observed risks, with enough digits to show their difference."""
    pair = metrics.mean_risk, metrics.prevalence
    digits = 0 if abs(pair[0] - pair[1]) >= 0.03 else 1 if max(pair) >= 0.01 else 2
    return f"{pair[0]:.{digits}%}", f"{pair[1]:.{digits}%}"


def name_risk(clinical: ClinicalMetrics) -> str:
    return f"{'risk' if clinical.named else 'probability'} of {quote(clinical.positive)}"


def find_miscalibration(
    clinical: ClinicalMetrics, external: Mapping[str, RiskMetrics]
) -> list[str]:
    """Say wherever risks and outcomes differ by more than chance, the clearest first."""
    risk, bands = name_risk(clinical), clinical.curve
    places: list[Mapping[str, Agreement]] = [
        {f"At {quote(name)}, the": each for name, each in clinical.sites.items() if each},
        {f"At {quote(name)}, a new site, the": each for name, each in external.items()},
        {
            f"Where {quote(column)} is {quote(level)}, the": each
            for column, levels in clinical.subgroups.items()
            for level, each in levels.items()
            if each
        },
    ]
    certain = _CERTAIN / (1 + sum(map(bool, places)))
    overall = [_test_mean("The", clinical, risk, _OVERALL_TESTS), *_test_slope(clinical, risk)]
    in_part = "In part of its range, the"
    overall += [_test_mean(in_part, band, risk, _OVERALL_TESTS * len(bands)) for band in bands]
    # These are views of the same rows, so the plainest that is certain speaks for all.
    plainest = (each for each in overall if each.p_value < certain)
    found = [next(plainest, min(overall, key=lambda each: each.p_value))]
    found += [_test_mean(*pair, risk, len(kind)) for kind in places for pair in kind.items()]
    return [
        f"{each.subject} {'is' if each.p_value < certain else 'may be'} {each.fault}."
        for each in sorted(found, key=lambda each: each.p_value)
        if each.alone < _CERTAIN and each.p_value < _DOUBTFUL
    ]


def _test_mean(place: str, metrics: Agreement, risk: str, tests: int) -> _Miscalibration:
    predicted, observed = _format_risks(metrics)
    fault = (
        f"too {'low' if metrics.prevalence > metrics.mean_risk else 'high'}: {predicted} on "
        f"average, against {observed} observed in {metrics.rows:,} rows"
    )
    return _Miscalibration(f"{place} predicted {risk}", fault, metrics.p_value, tests)


def _test_slope(metrics: RiskMetrics, risk: str) -> list[_Miscalibration]:
    if metrics.slope is None or metrics.slope_interval is None:
        return []
    error = (metrics.slope_interval[1] - metrics.slope) / Z
    fault = "too extreme: high risks are overstated, and low ones understated"
    if metrics.slope > 1:
        fault = "too timid: high risks are understated, and low ones overstated"
    p_value = math.erfc(abs(metrics.slope - 1) / error / math.sqrt(2))
    return [_Miscalibration(f"The predicted {risk}", fault, p_value, _OVERALL_TESTS)]


def state_agreement(clinical: ClinicalMetrics) -> str:
    """The headline where `find_miscalibration` finds none."""
    risk = name_risk(clinical)
    if min(clinical.observed, clinical.rows - clinical.observed) >= _FEWEST_OUTCOMES:
        return f"The predicted {risk} matches what happened, as far as these rows can tell."
    predicted, observed = _format_risks(clinical)
    return (
        f"The predicted {risk} averages {predicted}, against {observed} observed. It takes more "
        "rows to confirm the risks."
    )


def describe_risks(clinical: ClinicalMetrics) -> list[str]:
    positive, (predicted, observed) = quote(clinical.positive), _format_risks(clinical)
    sentences = [
        f"Of {clinical.rows:,} test rows, {clinical.observed:,} ({observed}) were {positive}; the "
        f"model expected {clinical.expected:,.0f} ({predicted})."
    ]
    if clinical.auroc is not None:
        sentences.append(
            f"Given one row that is {positive} and one that is not, it ranks them rightly "
            f"{clinical.auroc:.0%} of the time (AUROC {clinical.auroc:.2f}; a coin gives 0.50)."
        )
    if clinical.auroc_interval and clinical.auroc_interval[0] <= 0.5:
        sentences.append("These rows do not show that it ranks better than a coin.")
    if min(clinical.observed, clinical.rows - clinical.observed) < _ADVISED_OUTCOMES:
        sentences.append(
            f"The metrics are rough: a firm check takes about {_ADVISED_OUTCOMES} rows of each "
            "outcome."
        )
    return sentences
